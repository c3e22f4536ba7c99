//! Hundreds of containers share bundles while starts are killed, state is wiped and the driver changes.
//! Each reports from the inside what it computes on.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use fastrand::Rng;
use gpushim_integration::machines::Machine;

use crate::shared_bundles::{asking_command, shared};
use crate::support::*;

const PROCESS: &str = "/run/process.json";

/// `STRESS_LIVES` and `STRESS_SEED` change the defaults.
fn setting(name: &str, default: usize) -> Result<usize> {
    Ok(std::env::var(format!("STRESS_{name}")).map_or(Ok(default), |text| text.parse())?)
}

struct Stress {
    bundles: Vec<Bundle>,
    /// The generation of the loaded driver. A reload waits until no container is up, as on a real host.
    loaded: RwLock<u64>,
    /// The generation of the driver's files.
    installed: Mutex<u64>,
    /// The disturbances that have begun, and those that have ended.
    begun: AtomicUsize,
    ended: AtomicUsize,
    reports: AtomicUsize,
    errors: AtomicUsize,
}

/// Each generation of the driver has another version, and numbers the GPUs' device nodes differently.
fn driver_of(generation: u64) -> (Machine, String) {
    let mut machine = Pairs4.machine();
    for gpu in &mut machine.gpus {
        gpu.minor = (gpu.minor + generation) % 4;
    }
    let version = format!("{}.10.01", 570 + generation);
    (machine, if generation == 0 { driver::VERSION.into() } else { version })
}

impl Stress {
    fn disturb(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        self.begun.fetch_add(1, SeqCst);
        let outcome = change();
        self.ended.fetch_add(1, SeqCst);
        outcome
    }

    fn upgrade_packages(&self) -> Result<()> {
        let mut installed = self.installed.lock().expect("no thread has panicked");
        let (old, (machine, new)) = (driver_of(*installed).1, driver_of(*installed + 1));
        *installed += 1;
        driver::install_files(&machine, &new, "/".as_ref())?;
        let dir = driver::library_dir("/".as_ref());
        let mut obsolete = names(&dir).into_iter().filter(|name| name.ends_with(&old));
        Ok(obsolete.try_for_each(|name| fs::remove_file(dir.join(name)))?)
    }

    fn reload_driver(&self) -> Result<()> {
        let mut loaded = self.loaded.write().expect("no thread has panicked");
        self.upgrade_packages()?;
        *loaded = *self.installed.lock().expect("no thread has panicked");
        let (machine, version) = driver_of(*loaded);
        driver::load_module(&machine, &version, driver::UVM_MAJOR + *loaded % 2)?;
        // A driver outlasts the next upgrade only once it has been discovered.
        run("gpushimctl discover").map(drop)
    }

    /// Starts one container, enters it and stops it.
    fn live(&self, id: &str, rng: &mut Rng) -> Result<()> {
        if rng.u32(..60) == 0 {
            self.reload_driver()?;
        }
        let loaded = self.loaded.read().expect("no thread has panicked");
        let calm = self.ended.load(SeqCst);
        let own = [&[][..], &[0], &[1], &[2], &[3], &[1, 2]][rng.usize(..6)];
        let peers = ["none", "nvlink", "all"][rng.usize(..3)];
        let list = own.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let request = if own.is_empty() { list } else { format!("GPUS={list} PEERS={peers}") };

        let judge = |output: &str, gpus: &[usize]| {
            let Ok(report) = output.parse::<Report>() else {
                assert_has(output, "gpushim: ");
                assert!(self.begun.load(SeqCst) > calm, "{id} failed with no cause: {output}");
                assert!(!own.is_empty(), "{id} asked for nothing: {output}");
                self.errors.fetch_add(1, SeqCst);
                return false;
            };
            let expected = uuids(Pairs4, gpus).filter(|_| !own.is_empty());
            assert_eq!(report.cuda, expected, "{id} with {request}");
            assert_eq!(report.cuda_driver, expected.map(|_| 570 + *loaded as i32), "{id}");
            if peers == "none" || own.is_empty() {
                assert_eq!(report.gpu_minors().len(), own.len(), "{id} with {request}");
            }
            self.reports.fetch_add(1, SeqCst);
            true
        };

        let words = ["gpushim run", "gpushim run -d", "gpushim-crun run", "gpushim-crun run -d"];
        let bundle = &self.bundles[rng.usize(..self.bundles.len())];
        let mut start = asking_command(words[rng.usize(..4)], bundle, id, &request);
        let (mut runtime, log) = background(&mut start)?;
        let delay = Duration::from_micros(rng.u64(..30_000));
        match rng.u32(..40) {
            0..4 => {
                std::thread::sleep(delay);
                runtime.kill()?;
            }
            // A start may add files meanwhile, so that the directory itself stays.
            4 | 5 => self.disturb(|| {
                std::thread::sleep(delay);
                Ok(command("rm -rf /run/gpushim").output().map(drop)?)
            })?,
            6 => self.disturb(|| self.upgrade_packages())?,
            _ => {}
        }

        let output = || fs::read_to_string(&log).unwrap_or_default();
        let mut exit = None;
        wait_until("the container reports, or its start fails", || {
            exit = runtime.try_wait().ok().flatten().filter(|status| !status.success());
            exit.is_some() || output().ends_with("}\n")
        })?;
        let was_killed = exit.is_some_and(|status| status.signal().is_some());
        if !was_killed && judge(&output(), own) {
            let (flags, gpus) = match rng.u32(..3) {
                0 => (format!("--process {PROCESS} {id}"), own),
                1 => (format!("{id} probe"), own),
                _ => (
                    format!("--env CUDA_VISIBLE_DEVICES=0 {id} /usr/bin/probe"),
                    own.get(..1).unwrap_or(own),
                ),
            };
            let exec = command(&format!("gpushim exec {flags}")).output()?;
            judge(&String::from_utf8([exec.stderr, exec.stdout].concat())?, gpus);
            run(&format!("gpushim kill {id} KILL"))?;
            runtime.wait()?;
        }
        // A container that ran in the foreground, or never started, is gone already.
        command(&format!("gpushim delete --force {id}")).output()?;
        if !was_killed {
            command(&format!("gpushim state {id}")).fail()?;
        }
        Ok(())
    }
}

#[test]
fn no_container_computes_on_a_wrong_device_and_every_failure_is_a_clear_error() {
    on_host(Pairs4, || {
        let (lives, seed) = (setting("LIVES", 500)?, setting("SEED", 15)?);
        let user = json!({ "uid": 0, "gid": 0 });
        let process =
            json!({ "args": ["probe"], "cwd": "/", "env": ["PATH=/usr/bin"], "user": user });
        write(PROCESS, process.to_string())?;
        shim_for("crun")?;
        run("gpushimctl discover")?;
        let bundles = vec![shared(asking("")?)?, shared(asking("")?)?, shared(asking("")?)?];
        bundles[1].edit(|config| config["root"]["path"] = json!(bundles[0].root()))?;
        let [begun, ended, reports, errors, next] = Default::default();
        let (loaded, installed) = Default::default();
        let stress = Stress { bundles, loaded, installed, begun, ended, reports, errors };

        // Each life has its own random numbers, so the seed decides them whichever thread runs it.
        let work = || {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, SeqCst));
            numbers.take_while(|number| *number < lives).try_for_each(|number| {
                let (id, rng) = (format!("life-{number}"), (seed * lives + number) as u64);
                stress.live(&id, &mut Rng::with_seed(rng)).context(id)
            })
        };
        at_once(6, work).into_iter().collect::<Result<()>>()?;

        let [reports, errors] = [stress.reports, stress.errors].map(AtomicUsize::into_inner);
        println!("{lives} lives gave {reports} reports and {errors} errors");
        assert!(reports > lives, "most starts and execs must succeed");
        Ok(())
    });
}
