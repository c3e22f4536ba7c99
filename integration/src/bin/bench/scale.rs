//! Measures time and memory as each input grows tenfold.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use gpushim_integration::bundle::Bundle;
use gpushim_integration::machines::{Gpu, Machine, Model, address, uuid};
use gpushim_integration::shell::{self, Outcome, at_once, on_path};
use gpushim_integration::{host, image};
use serde_json::{Value, json};

use crate::measure::{Table, Who, time};
use crate::rig::{ALL_GPUS, IDLE, PEAK_FILE, Rig, read_peak};
use crate::runtime::{WITHOUT_PEER, ask_by_name, idle_row, in_pod, write_checkpoint, write_specs};

pub fn run(rig: &Rig, table: &Table) -> Result<()> {
    let row = |what: String, ask: &dyn Fn(&Bundle) -> Result<&Bundle>| {
        idle_row(rig, table, &format!("`create` alone, {what}"), WITHOUT_PEER, 25, ask)
    };
    for count in [1, 100, 1000] {
        write_specs(count)?;
        row(format!("{count} spec files"), &ask_by_name)?;
    }
    fs::remove_dir_all("/etc/cdi")?;
    for kilobytes in [100, 1000] {
        let variables: Vec<Value> =
            (0..kilobytes * 10).map(|n| format!("V{n:06}={}", "x".repeat(89)).into()).collect();
        row(format!("8 GPUs, a bundle of {kilobytes} KB"), &|bundle| {
            bundle.edit(|config| config["process"]["env"] = json!(variables))?.env(ALL_GPUS)
        })?;
    }
    for count in [100, 1000] {
        let device = |minor| json!({ "path": format!("/dev/other{minor}"), "type": "c", "major": 240, "minor": minor });
        let rule = |minor| json!({ "allow": true, "type": "c", "major": 240, "minor": minor, "access": "rwm" });
        row(format!("8 GPUs, {count} other devices in the bundle"), &|bundle| {
            let add = |config: &mut Value| {
                config["linux"]["devices"] = (0..count).map(device).collect();
                config["linux"]["resources"]["devices"] = (0..count).map(rule).collect();
            };
            bundle.edit(add)?.env(ALL_GPUS)
        })?;
    }
    for entries in [100, 1000] {
        write_checkpoint(entries)?;
        row(format!("8 GPUs, a kubelet checkpoint of {entries} entries"), &in_pod)?;
    }
    let create = rig.idle_create(|bundle| bundle.env(ALL_GPUS))?;
    table.row("`create` alone, 8 GPUs, no inventory yet", 25, WITHOUT_PEER, |who| {
        let _ = fs::remove_file("/run/gpushim/inventory.json");
        time(&mut create(who)?)
    })?;
    [10, 100].into_iter().try_for_each(|count| together(rig, table, count))?;
    [500, 5000].into_iter().try_for_each(|count| libraries(rig, table, count))?;

    let template = Model::Nvswitch8.machine().gpus.remove(0);
    for count in [1, 6, 64] {
        let gpu = |minor| Gpu {
            uuid: uuid(minor),
            pci: address(0xb0 + minor),
            minor,
            ..template.clone()
        };
        fs::remove_dir_all("/proc/driver/nvidia")?;
        host::add_hardware(&Machine { gpus: (0..count).map(gpu).collect(), ..Machine::default() })?;
        // Otherwise gpushim would take the earlier GPUs for failed ones.
        shell::run("gpushimctl discover")?;
        row(format!("a host with {count} GPUs"), &|bundle| bundle.env(ALL_GPUS))?;
    }
    Ok(())
}

fn together(rig: &Rig, table: &Table, count: usize) -> Result<()> {
    table.row(&format!("{count} of `create` alone at once, 8 GPUs"), 3, WITHOUT_PEER, |who| {
        let bundles = (0..count)
            .map(|_| {
                rig.bundle().and_then(|bundle| bundle.env(ALL_GPUS).map(drop).map(|()| bundle))
            })
            .collect::<Result<Vec<_>>>()?;
        let commands = std::sync::Mutex::new(
            bundles
                .iter()
                .map(|bundle| rig.create(who, IDLE, bundle))
                .collect::<Result<Vec<_>>>()?,
        );
        let began = Instant::now();
        let next = || commands.lock().ok()?.pop();
        at_once(count, || time(&mut next().context("no command")?))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        let taken = began.elapsed().as_secs_f64() * 1e3;
        bundles.into_iter().try_for_each(Bundle::remove).map(|()| taken)
    })
}

/// Prints a row for an image with `count` libraries, with the driver hook's peak memory.
fn libraries(rig: &Rig, table: &Table, count: usize) -> Result<()> {
    let image = image::small()?;
    image::add_libraries(&image, count)?;
    let rig =
        Rig { image, everyone: Vec::new(), programs: rig.programs.clone(), running: Vec::new() };
    let peak = on_path("time").map(|time| {
        let bundle = rig.bundle()?;
        rig.create(Who::Gpushim, IDLE, bundle.env(ALL_GPUS)?)?.succeed()?;
        bundle.wrap_hook(
            "createContainer",
            &[&time.to_string_lossy(), "-f", "%M", "-o", PEAK_FILE],
        )?;
        bundle.command("runc run").succeed().and_then(|_| read_peak())
    });
    let case = format!("Start, 8 GPUs, {count} libraries in the image");
    table.row_with_memory(&case, 50, WITHOUT_PEER, peak.transpose()?, |who| {
        rig.start(who, "runc", |bundle| bundle.env(ALL_GPUS))
    })
}
