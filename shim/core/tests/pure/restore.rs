//! Comparing what a container had at its checkpoint with what a restore would give it.

use std::path::PathBuf;

use gpushim_core::restore::check_unchanged;
use gpushim_core::wire::checkpoint::{MountedDriver, Resources};
use gpushim_core::wire::driver::{DIR_IN_DEV, DIR_IN_LIB, SOCKETS};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::{collection, option};

fn resources() -> impl Strategy<Value = Resources> {
    let gpus = || subsequence(vec!["GPU-a".to_owned(), "GPU-b".into()], 0..=2);
    let path = || select(vec![PathBuf::from("/dev/a"), "/dev/b".into()]);
    let driver = (select(vec!["570.1", "570.12"]), select(vec![DIR_IN_LIB, DIR_IN_DEV])).prop_map(
        |(version, dir)| MountedDriver {
            version: version.into(),
            dir: dir.into(),
            is_stored: true,
        },
    );
    (
        option::of(driver),
        (gpus(), gpus()),
        collection::btree_map(path(), (0..2i64, 0..2i64), 0..=2),
        collection::btree_set(path(), 0..=2),
        collection::btree_set(0..2u32, 0..=2),
        (option::of(0..2u64), option::of("[12]g")),
    )
        .prop_map(
            |(driver, (gpus, peers), device_nodes, mount_points, groups, (memlock, shm_size))| {
                let rest = Resources::default();
                Resources {
                    driver,
                    gpus,
                    peers,
                    device_nodes,
                    mount_points,
                    groups,
                    memlock,
                    shm_size,
                    ..rest
                }
            },
        )
}

proptest! {
    #[test]
    fn any_one_difference_is_refused(then in resources(), other in resources(), field in 0..8) {
        let mut now = then.clone();
        match field {
            0 => now.driver = other.driver,
            1 => now.gpus = other.gpus,
            2 => now.peers = other.peers,
            3 => now.device_nodes = other.device_nodes,
            4 => now.mount_points = other.mount_points,
            5 => now.groups = other.groups,
            6 => now.memlock = other.memlock,
            _ => now.shm_size = other.shm_size,
        }
        let stored = serde_json::from_slice(&serde_json::to_vec(&then)?)?;
        prop_assert_eq!(check_unchanged(&stored, &now).is_ok(), then == now);
    }
}

#[test]
fn a_daemons_socket_may_appear_but_not_go() {
    let without = Resources::default();
    let with = Resources { mount_points: [SOCKETS[0].into()].into(), ..Resources::default() };
    assert!(check_unchanged(&without, &with).is_ok());
    let error = check_unchanged(&with, &without).unwrap_err().to_string();
    assert_eq!(error, format!("its mounts would change from {} to none", SOCKETS[0]));
}

#[test]
fn a_driver_that_is_not_stored_is_refused_on_either_side() {
    let with = |is_stored| {
        let driver = MountedDriver { version: "570.1".into(), dir: DIR_IN_LIB.into(), is_stored };
        Resources { driver: Some(driver), ..Resources::default() }
    };
    for (then, now) in [(true, false), (false, true), (false, false)] {
        let error = check_unchanged(&with(then), &with(now)).unwrap_err();
        assert!(error.to_string().contains("stored copy"), "{error}");
    }
}
