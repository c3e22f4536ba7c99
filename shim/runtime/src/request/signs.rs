//! Ruling a request out without parsing the bundle, as most containers make none.

use std::env;

use super::keys;
use crate::node::gpu::Vendor;

/// Every request in a bundle, and our mark on one that we have edited, holds one of these words.
const WORDS: [&str; 6] =
    ["gpushim/", r"gpushim\/", "gpushim_", "gpushim.", "cdi.k8s.io", "_visible_devices"];
/// It can spell any letter of those. Go writes it for `&`, `<` and `>`.
const ESCAPE: &str = r"\u00";

/// False only where `Request::read` would find nothing but what `[defaults]` adds.
pub fn may_ask(config_json: &[u8]) -> bool {
    let ours = keys::NAMES.into_iter().map(keys::variable);
    let mut variables = ours.chain(Vendor::ALL.map(|vendor| vendor.visible_devices().into()));
    let mut text = String::from_utf8_lossy(config_json).into_owned();
    text.make_ascii_lowercase();
    let is_unusual = |code: &str| !["26", "3c", "3e"].iter().any(|usual| code.starts_with(usual));
    WORDS.iter().any(|word| text.contains(word))
        || text.contains(ESCAPE) && text.split(ESCAPE).skip(1).any(is_unusual)
        || variables.any(|name| env::var_os(name).is_some())
}
