//! Ruling a request out without parsing the bundle, as most containers make none.

use std::env;

use super::keys;
use crate::node::gpu::Vendor;

/// Every request in a bundle, and our mark on one that we have edited, holds one of these.
const EXACT: [&str; 3] = ["_VISIBLE_DEVICES", "GPUSHIM_", "io.gpushim."];
const IN_ANY_CASE: [&str; 3] = ["gpushim/", r"gpushim\/", "cdi.k8s.io"];
/// It can spell any letter of those. Go writes it for `&`, `<` and `>`.
const ESCAPE: &str = r"\u00";

/// False only where `Request::read` would find nothing but what `[defaults]` adds.
pub fn may_ask(config_json: &[u8]) -> bool {
    let text = str::from_utf8(config_json)
        .map_or_else(|_| String::from_utf8_lossy(config_json), Into::into);
    if EXACT.iter().any(|word| text.contains(word)) {
        return true;
    }
    let text = text.to_ascii_lowercase();
    let is_unusual = |code: &str| !["26", "3c", "3e"].iter().any(|usual| code.starts_with(usual));
    let ours = keys::NAMES.into_iter().map(keys::variable);
    let mut variables = ours.chain(Vendor::ALL.map(|vendor| vendor.visible_devices().into()));
    IN_ANY_CASE.iter().any(|word| text.contains(word))
        || text.contains(ESCAPE) && text.split(ESCAPE).skip(1).any(is_unusual)
        || variables.any(|name| env::var_os(name).is_some())
}
