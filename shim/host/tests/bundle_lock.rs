//! Taking turns to edit a bundle, and waiting for the claims of earlier starts.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use gpushim_host::bundle::Bundle;
use gpushim_host::bundle_lock::{BundleLock, ClaimRule};
use tempfile::TempDir;

fn lock(dir: &Path, has_created_its_container: fn(u32) -> bool) -> Result<BundleLock> {
    let rule = ClaimRule { has_created_its_container, timeout: Duration::ZERO };
    BundleLock::take(&dir.join("config.json"), Duration::ZERO, Some(rule))
}

fn edit(dir: &Path, value: u32, lock: &mut BundleLock) -> Result<()> {
    let bundle = Bundle::open(dir)?;
    let mut document = bundle.document()?;
    document.set(&["value"], &value)?;
    bundle.save(document, lock)
}

#[test]
fn an_edit_is_refused_while_another_start_has_the_turn_or_needs_the_file() -> Result<()> {
    let temporary = TempDir::new()?;
    let dir = temporary.path();
    fs::write(dir.join("config.json"), "{}")?;
    let mut first = lock(dir, |_| false)?;
    edit(dir, 1, &mut first)?;
    assert!(lock(dir, |_| false).is_err_and(|error| error.to_string().contains("has locked")));
    first.leave_claim()?;

    let mut second = lock(dir, |_| false)?;
    edit(dir, 1, &mut second)?;
    let refusal = edit(dir, 2, &mut second).unwrap_err().to_string();
    assert!(refusal.contains("is using this bundle with another request"), "{refusal}");
    assert!(Bundle::open(dir)?.restore(&mut second).is_err());
    second.leave_claim()?;

    edit(dir, 2, &mut lock(dir, |_| true)?)?;
    assert!(fs::read_to_string(dir.join("config.json"))?.starts_with(r#"{"value":2"#));
    Ok(())
}
