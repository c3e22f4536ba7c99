//! What earlier releases stored is still read whole.

use anyhow::Result;
use gpushim_cdi::Spec;
use gpushim_cdi::bundle::{Document, View};
use gpushim_config::Config;
use gpushim_core::wire::backup::{self, Backup};
use gpushim_core::wire::driver::DriverMount;
use gpushim_core::wire::hook::{DRIVER_FIELD, Hook};
use gpushim_core::wire::inventory::{self, CachedDiscovery};
use gpushim_core::wire::link::LedgerEntry;
use gpushim_core::wire::state::{ContainerState, StateLocation};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

macro_rules! fixture {
    ($path:literal) => {
        include_str!(concat!("../../../../fixtures/5bb4d72/", $path))
    };
}

/// Writing the value again gives the same JSON, so no field was dropped or renamed.
#[track_caller]
fn assert_round_trip<T: DeserializeOwned + Serialize>(text: &str) -> Result<T> {
    let value: T = serde_json::from_str(text)?;
    assert_eq!(serde_json::to_value(&value)?, serde_json::from_str::<Value>(text)?);
    Ok(value)
}

#[test]
fn every_hook_argument_is_read() -> Result<()> {
    assert_round_trip::<Hook>(fixture!("hooks/driver.json"))?;
    assert_round_trip::<Hook>(fixture!("hooks/driverInBundle.json"))?;
    assert_round_trip::<Hook>(fixture!("hooks/attach.json"))?;
    assert_round_trip::<Hook>(fixture!("hooks/release.json"))?;
    let mount: Value = Document::parse(fixture!("bundle/config.json"))?.get(&[DRIVER_FIELD])?;
    assert_round_trip::<DriverMount>(&mount.to_string()).map(drop)
}

#[test]
fn container_state_is_read_and_found_under_the_same_name() -> Result<()> {
    let state: ContainerState =
        assert_round_trip(fixture!("containers/cbf29ce484222325-45627c193a5b605c"))?;
    let location = StateLocation::new("/run/gpushim".into(), state.runtime_root.as_deref());
    assert_eq!(location.key(&state.id), "cbf29ce484222325-45627c193a5b605c");
    Ok(())
}

#[test]
fn a_ledger_entry_is_read() -> Result<()> {
    assert_round_trip::<LedgerEntry>(fixture!("net/links/7316-enp94s0f1np1")).map(drop)
}

#[test]
fn a_backup_gives_the_original_bundle_back() -> Result<()> {
    let edited = fixture!("bundle/config.json").as_bytes();
    assert_eq!(backup::file_name_in(&View::parse(edited)?), Some("gpushim-history-1.json"));
    let original =
        Backup::parse(fixture!("bundle/gpushim-history-1.json").as_bytes())?.undo_edit(edited)?;
    assert_eq!(str::from_utf8(&original)?, fixture!("bundle/original.json").trim());
    Ok(())
}

#[test]
fn configurations_and_generated_specs_are_read() -> Result<()> {
    assert_eq!(Config::parse(fixture!("config.toml"))?, Config::default());
    assert_ne!(Config::parse(fixture!("config-every-key.toml"))?, Config::default());
    let spec = Spec::parse(fixture!("cdi/gpushim-gpushim.io-gpu.json").as_bytes())?;
    assert_round_trip::<Hook>(&spec.container_edits.hooks[0].args[2]).map(drop)
}

#[test]
fn an_older_inventory_is_not_taken_for_a_current_one() {
    let cached = serde_json::from_str::<CachedDiscovery>(fixture!("inventory.json"));
    assert!(!cached.is_ok_and(|cached| cached.fingerprint.format == inventory::FORMAT));
}
