//! How long a cached discovery is trusted.

use std::time::{Duration, SystemTime};

use gpushim_core::request::Purpose;
use gpushim_core::wire::inventory::{CachedDiscovery, Discovery, FORMAT, Fingerprint};
use proptest::prelude::*;

const DISCOVERED_AT: u64 = 1_000_000;

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

/// For how many seconds the links have been as they are, and which doubts the discovery has.
type State = (u64, [bool; 3]);

fn states() -> impl Strategy<Value = State> {
    (0..8000u64, any::<[bool; 3]>())
}

fn cache((lasted, [is_partial, has_fault, links_may_be_down]): State) -> CachedDiscovery {
    CachedDiscovery {
        fingerprint: Fingerprint {
            format: FORMAT,
            driver_root: "/".into(),
            kernel_driver: String::new(),
            listed: Vec::new(),
            bindings: Vec::new(),
            drm_changed: None,
            fabric_manager_changed: None,
            mig_instances: Vec::new(),
        },
        watched_times: Vec::new(),
        discovered_at: at(DISCOVERED_AT),
        links_unchanged_since: at(DISCOVERED_AT - lasted),
        is_partial,
        is_withdrawn: false,
        cards: Vec::new(),
        may_sleep: Vec::new(),
        vanished: Vec::new(),
        discovery: Discovery {
            fabric_fault: has_fault.then(String::new),
            links_may_be_down,
            ..Discovery::default()
        },
        stored: None,
        store_after: None,
    }
}

proptest! {
    #[test]
    fn every_cache_expires_and_no_later_for_peers(state in states(), age in 1..8000u64) {
        let cached = cache(state);
        let now = at(DISCOVERED_AT + age);
        let [gpus, links] = [Purpose::Gpus, Purpose::Links].map(|use_| cached.is_fresh(use_, now, now));
        let has_fault = cached.is_partial || cached.discovery.fabric_fault.is_some();
        prop_assert!(has_fault || gpus == (age < 3600));
        prop_assert!(!has_fault || !gpus || age < 60);
        prop_assert!(!links || (gpus && age < 600));
    }

    #[test]
    fn a_start_accepts_its_own_discovery_unless_that_is_withdrawn(state in states(), age in 0..8000u64) {
        let cached = cache(state);
        let (asked_at, now) = (at(DISCOVERED_AT - 1), at(DISCOVERED_AT + age));
        prop_assert!(cached.is_fresh(Purpose::Links, asked_at, now));
        let withdrawn = CachedDiscovery { is_withdrawn: true, ..cached };
        prop_assert!(!withdrawn.is_fresh(Purpose::Gpus, asked_at, now));
    }

    #[test]
    fn a_clock_that_is_set_back_ends_a_cache(state in states(), back in 1..8000u64) {
        let cached = cache(state);
        let now = at(DISCOVERED_AT - back);
        prop_assert!(!cached.is_fresh(Purpose::Gpus, now, now));
    }
}
