//! What a plan may write to each kind of root, and what it leaves there to undo that.

use std::path::{Path, PathBuf};

use gpushim_core::facts::root::{ImageFacts, RootFacts};
use gpushim_core::wire::driver::{DIR_IN_LIB, RootWrites, is_in_driver_dir};
use gpushim_core::wire::image::{journal_entry, journal_paths, original_of, with_original};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::*;

#[test]
fn an_engines_own_storage_is_a_layer_and_a_users_directory_is_not() {
    for (path, expected) in [
        ("/var/lib/docker/vfs/dir/4f2a", RootWrites::UntilStop),
        ("/home/a/.local/share/containers/storage/overlay/4f2a/merged", RootWrites::UntilStop),
        ("/run/containerd/io.containerd.runtime.v2.task/k8s.io/4f2a/rootfs", RootWrites::UntilStop),
        ("/home/a/images/pytorch", RootWrites::Permanent),
    ] {
        let mut scenario = Scenario::new().ask("gpus=0");
        (scenario.root.is_overlay, scenario.bundle["root"]["path"]) = (false, path.into());
        let driver = scenario.plan().expect("a plan").driver.expect("a driver");
        assert_eq!(driver.writes, expected, "{path}");
    }
}

#[test]
fn what_the_image_has_is_hidden_and_an_unread_image_is_searched() {
    let mut scenario =
        Scenario::new().ask("gpus=0").env("LD_LIBRARY_PATH=/opt/a:/usr/local/cuda/compat");
    let hidden = |scenario: &Scenario| {
        scenario.plan().expect("a plan").driver.expect("a driver").search_dirs
    };
    assert_eq!(hidden(&scenario).last(), Some(&PathBuf::from("/opt/a")));
    scenario.root.image = Some(ImageFacts {
        has_only_musl: true,
        missing_dirs: Vec::new(),
        driver_dirs: vec!["/usr/lib64".into()],
    });
    assert_eq!(hidden(&scenario), [Path::new("/usr/lib64")]);
    assert!(warnings(&scenario.plan().expect("a plan")).contains("glibc"));
}

proptest! {
    #[test]
    fn a_protected_root_gets_no_write_and_no_mount_point(facts in any::<[bool; 5]>()) {
        let [is_writable, is_hosts_root, is_overlay, has_plain_lib_dir, readonly] = facts;
        let mut scenario = Scenario::new().ask("gpus=0");
        scenario.root = RootFacts { is_writable, is_hosts_root, is_overlay, has_plain_lib_dir, image: None };
        scenario.bundle["root"]["readonly"] = readonly.into();
        let plan = scenario.plan().expect("a plan");
        let driver = plan.driver.as_ref().expect("a driver");
        let is_protected = !is_writable || is_hosts_root || (readonly && !is_overlay);
        prop_assert_eq!(driver.writes == RootWrites::None, is_protected);
        prop_assert!(is_in_driver_dir(&driver.dir));
        prop_assert_eq!(driver.dir == Path::new(DIR_IN_LIB), !is_protected && has_plain_lib_dir);
        prop_assert_eq!(env_of(&plan, "LD_LIBRARY_PATH").is_some(), is_protected);
    }

    #[test]
    fn the_original_cache_comes_back_whole(cache in vec(any::<u8>(), 0..64), original in vec(any::<u8>(), 0..64)) {
        let both = with_original(cache.clone(), &original);
        prop_assert!(both.starts_with(&cache));
        prop_assert_eq!(original_of(&both), Some(&original[..]));
        prop_assert_eq!(original_of(&cache), None);
        // A length that points before the file's start is refused.
        prop_assert_eq!(original_of(&both[cache.len() + 1..]), None);
    }

    #[test]
    fn a_journal_lists_the_paths_that_were_written_to_it(paths in vec("/[^\0]{0,20}", 0..8)) {
        let journal: Vec<u8> = paths.iter().flat_map(|path| journal_entry(path.as_ref())).collect();
        prop_assert_eq!(journal_paths(&journal), paths.iter().map(Path::new).collect::<Vec<_>>());
    }
}
