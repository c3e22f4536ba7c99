//! Choosing between the host's CUDA library and an image's forward-compatibility library.

use std::io::Cursor;

use gpushim_core::vendor::cuda_compat::is_preferred;
use gpushim_host::inject::compat::supported_drivers;
use proptest::prelude::*;

#[test]
fn only_a_note_lets_a_newer_library_of_the_same_branch_win() {
    assert!(is_preferred("570.211.01", Some(&[535, 570]), "570.86.15"));
    assert!(!is_preferred("570.211.01", None, "570.86.15"));
    assert!(!is_preferred("570.86.15", Some(&[570]), "570.86.15"));
    assert!(!is_preferred("1", None, "570.86.15"));
    assert!(!is_preferred("580.x", None, "570.86.15"));
}

proptest! {
    #[test]
    fn a_damaged_library_has_no_note(damage in prop::collection::vec((0..64usize, any::<u8>()), 0..6)) {
        let mut library = std::fs::read("/bin/true").unwrap();
        for (at, byte) in damage {
            library[at] = byte;
        }
        prop_assert_eq!(supported_drivers(Cursor::new(library)).unwrap_or_default(), None);
    }
}
