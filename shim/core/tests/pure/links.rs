//! Which links the ledger takes for its own.

use gpushim_core::wire::link::{LedgerEntry, Link, Mark, Ownership};
use proptest::prelude::*;

/// 5bb4d72's entry for a child of interface 3, with `mark` added.
fn entry(mark: Option<Mark>) -> serde_json::Result<LedgerEntry> {
    let text = include_str!("../../../../fixtures/5bb4d72/net/links/7316-enp94s0f1np1");
    Ok(LedgerEntry { mark, ..serde_json::from_str(text)? })
}

fn any_link() -> impl Strategy<Value = Link> {
    let name = prop::sample::select(vec!["enp94s0f1np1", "eth0"]);
    let group = prop_oneof![0..2u32, (0..4u64).prop_map(|cookie| Mark::new(cookie, 3).group)];
    let mac = prop::sample::select(vec![[2, 0x67, 10, 200, 37, 1], [2, 0x42, 172, 17, 0, 2]]);
    (name, group, mac, prop::option::of(2..5u32)).prop_map(|(name, group, mac, parent)| Link {
        name: name.into(),
        group,
        mac: mac.into(),
        parent,
    })
}

proptest! {
    #[test]
    fn a_link_is_ours_exactly_if_it_is_a_child_with_our_mark(link in any_link(), cookie in 0..4u64) {
        let mark = Mark::new(cookie, 3);
        let is_ours = entry(Some(mark))?.ownership_of(&link) == Ownership::Ours;
        prop_assert_eq!(is_ours, link.parent.is_some() && link.group == mark.group);
    }

    #[test]
    fn an_old_entry_owns_no_marked_link_and_none_that_is_not_a_child(link in any_link()) {
        let ownership = entry(None)?.ownership_of(&link);
        if link.parent.is_none() || link.group > 1 {
            prop_assert_eq!(ownership, Ownership::Foreign);
        } else if link.parent == Some(3) {
            let is_unlike = link.name == "eth0" && link.mac[1] != 0x67;
            prop_assert_eq!(ownership, if is_unlike { Ownership::Altered } else { Ownership::Ours });
        }
    }
}
