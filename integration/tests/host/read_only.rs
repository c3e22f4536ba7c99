//! The commands that only report load no kernel module and make no device node.

use crate::support::*;

const CALLS: &str = "/run/modprobe-calls";

/// A state of the host that a start repairs.
struct Case {
    name: &'static str,
    damage: fn() -> Result<()>,
    annotation: (&'static str, &'static str),
    /// Whether `explain` can know the plan without the repair.
    has_plan: bool,
}

const GPU_0: (&str, &str) = ("gpushim/gpus", "0");

const CASES: [Case; 7] = [
    Case {
        name: "the driver is not loaded",
        damage: || Ok(fs::remove_file("/proc/driver/nvidia/version")?),
        annotation: GPU_0,
        has_plan: false,
    },
    Case {
        name: "the uvm device nodes are missing",
        damage: remove_uvm_nodes,
        annotation: GPU_0,
        has_plan: true,
    },
    Case {
        name: "nvidia-uvm is not loaded",
        damage: || remove_uvm_nodes().and_then(|()| driver::list_majors(None)),
        annotation: GPU_0,
        has_plan: true,
    },
    Case {
        name: "the uvm device nodes have a stale major",
        damage: || driver::list_majors(Some(127)),
        annotation: GPU_0,
        has_plan: true,
    },
    Case {
        name: "/dev/nvidia-modeset is missing",
        damage: || Ok(fs::remove_file("/dev/nvidia-modeset")?),
        annotation: GPU_0,
        has_plan: true,
    },
    Case {
        name: "a MIG device's capability nodes are missing",
        damage: || run("rm -rf /dev/nvidia-caps").map(drop),
        annotation: ("gpushim/gpus", "1:0"),
        has_plan: true,
    },
    Case {
        name: "a spec file lists a uvm device node that is missing",
        damage: || remove_uvm_nodes().and_then(|()| write_nvidia_spec()),
        annotation: ("cdi.k8s.io/a", "nvidia.com/gpu=0"),
        has_plan: true,
    },
];

fn remove_uvm_nodes() -> Result<()> {
    run("rm /dev/nvidia-uvm /dev/nvidia-uvm-tools").map(drop)
}

fn write_nvidia_spec() -> Result<()> {
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [{ "name": "0", "containerEdits": { "deviceNodes": [{ "path": "/dev/nvidia1" }] } }],
        "containerEdits": { "deviceNodes": [{ "path": "/dev/nvidiactl" }, { "path": "/dev/nvidia-uvm" }] },
    });
    write("/etc/cdi/nvidia.json", spec.to_string())
}

/// Installs a `modprobe` and an `nvidia-modprobe` that log each call, and can load `nvidia-uvm`.
fn install_modprobes() -> Result<()> {
    let majors = format!("195 nvidia\n{} nvidia-caps\n127 nvidia-uvm", driver::CAPS_MAJOR);
    let script = format!(
        "#!/bin/sh\necho \"$0 $*\" >>{CALLS}\n\
         [ \"$*\" != '-u -c0' ] || echo '{majors}' >{SCRATCH}/devices"
    );
    for program in ["/usr/bin/modprobe", "/usr/sbin/modprobe", "/usr/bin/nvidia-modprobe"] {
        write_program(program, &script)?;
    }
    Ok(())
}

/// Returns a line for each call of a modprobe so far, and for each device node with its numbers.
fn calls_and_device_nodes() -> Result<Vec<String>> {
    let calls = fs::read_to_string(CALLS).unwrap_or_default();
    let nodes = run("find /dev -type c -exec stat -c %n=%t:%T {} +")?;
    Ok(calls.lines().chain(nodes.lines()).map(String::from).collect())
}

/// Makes the host whole, and then does the case's damage to it.
fn set_up(case: &Case) -> Result<()> {
    run(&format!("rm -rf /etc/cdi /run/gpushim/inventory.json {CALLS}"))?;
    driver::load_module(&Mig4.machine(), driver::VERSION, driver::UVM_MAJOR)?;
    (case.damage)()
}

fn assert_a_start_carries_out_the_plan(bundle: &Bundle, case: &str) -> Result<()> {
    let plan = json_of(&format!("explain --bundle {}", bundle.dir.display()))?;
    let nodes = plan["edits"]["deviceNodes"].as_array().context("the plan has no device nodes")?;
    let mut planned: Vec<_> = nodes.iter().filter_map(|node| node["path"].as_str()).collect();
    planned.sort();

    let report = bundle.probe()?;
    assert_eq!(planned, [report.drm, report.open].concat(), "{case}");
    // CUDA gives a MIG device's UUID without the prefix that tells it from a GPU's.
    let gpus = plan["gpus"].to_string().replace("MIG-", "GPU-");
    assert_eq!(gpus, json!(report.cuda).to_string(), "{case}");
    Ok(())
}

#[test]
fn only_a_start_loads_a_module_or_makes_a_device_node() {
    on_host(Mig4, || {
        let running = asking("gpus=0")?;
        running.script("sleep 600")?.start("gpushim")?;
        install_modprobes()?;
        let mut changes = Vec::new();
        for case in &CASES {
            let bundle = asking("")?;
            bundle.annotate(case.annotation.0, case.annotation.1)?;
            let explain = format!("explain --bundle {}", bundle.dir.display());
            let inspect = format!("inspect {}", running.id);
            for words in
                [&explain, "explain --gpus all", "list", "topo", "labels", "doctor", &inspect]
            {
                set_up(case)?;
                let before = calls_and_device_nodes()?;
                // A command may fail on a damaged host, but it may not repair the host.
                command(&format!("gpushimctl {words}")).output()?;
                for line in calls_and_device_nodes()? {
                    if !before.contains(&line) {
                        changes.push(format!("{}: `{words}`: {line}", case.name));
                    }
                }
            }
            if case.has_plan {
                set_up(case)?;
                assert_a_start_carries_out_the_plan(&bundle, case.name).context(case.name)?;
            }
        }
        assert!(changes.is_empty(), "{}", changes.join("\n"));
        Ok(())
    });
}
