//! Ruling a request out without parsing the bundle, as most containers make none.

use std::env;

use gpushim_cdi::bundle::view::text_of;

use super::keys;
use crate::node::gpu::Vendor;

/// Every request in a bundle, and our mark on one that we have edited, holds one of these.
const EXACT: [&str; 3] = ["_VISIBLE_DEVICES", "GPUSHIM_", "io.gpushim."];
/// Or one of these, in any letter case: a word, and the rare character that follows it.
const IN_ANY_CASE: [(&str, char); 3] = [("gpushim", '/'), ("gpushim", '\\'), ("cdi.k", '8')];
/// It can spell any letter of those. Go writes it for `&`, `<` and `>`.
const ESCAPE: &str = r"\u00";

/// False only where `Request::read` would find nothing but what `[defaults]` adds.
pub fn may_ask(config_json: &[u8]) -> bool {
    let text = text_of(config_json);
    let holds = |&(word, next): &(&str, char)| {
        let mut found = text
            .match_indices(next)
            .filter_map(|(at, _)| text.get(at.checked_sub(word.len())?..at));
        found.any(|found| found.eq_ignore_ascii_case(word))
    };
    let is_unusual = |code: &str| !["26", "3c", "3e"].iter().any(|usual| code.starts_with(usual));
    let ours = keys::NAMES.into_iter().map(keys::variable);
    let mut variables = ours.chain(Vendor::ALL.map(|vendor| vendor.visible_devices().into()));
    EXACT.iter().any(|word| text.contains(word))
        || IN_ANY_CASE.iter().any(holds)
        || text.contains(ESCAPE) && text.split(ESCAPE).skip(1).any(is_unusual)
        || variables.any(|name| env::var_os(name).is_some())
}
