//! Uninstalling and checking an install after others have edited its files, and old receipts.

use serde_json::{Value, json};

use super::host::{Host, config_of, options};
use crate::install::engine::Engine::{Containerd, Docker, Enroot, Slurm};
use crate::install::plan::Options;
use crate::install::receipt::Receipt;

const FORMAT_1: &str = include_str!("../../../tests/fixtures/receipt-format-1.json");

#[test]
fn a_default_that_the_user_set_is_removed_with_the_runtime() {
    let mut host = Host::default();
    let edits = host.install(Docker, &options(Docker)).unwrap();
    let mut document = host.document(Docker);
    document["default-runtime"] = "gpushim".into();
    host.write(config_of(Docker), &document.to_string(), 0o644);
    host.uninstall(&edits);
    assert_eq!(host.document(Docker), json!({}));
}

#[test]
fn a_runtime_that_was_replaced_comes_back_beside_later_edits() {
    let before = json!({ "runtimes": { "nvidia": { "path": "nvidia-container-runtime" } } });
    let mut host = Host::with(&[(config_of(Docker), &before.to_string())]);
    let edits = host.install(Docker, &Options { name: "nvidia", ..options(Docker) }).unwrap();
    let mut document = host.document(Docker);
    document["runtimes"]["nvidia"]["runtimeArgs"] = json!(["--debug"]);
    host.write(config_of(Docker), &document.to_string(), 0o644);
    host.uninstall(&edits);
    assert_eq!(
        host.document(Docker)["runtimes"]["nvidia"],
        json!({ "path": "nvidia-container-runtime", "runtimeArgs": ["--debug"] })
    );
}

#[test]
fn an_edit_that_breaks_an_install_is_named() {
    let (stock_hook, hook) =
        ("/etc/enroot/hooks.d/98-nvidia.sh", "/etc/enroot/hooks.d/98-gpushim.sh");
    let systemd_for_runc = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes]\n\
        runc.options.SystemdCgroup = true\ngpushim.options.BinaryName = '/usr/bin/gpushim'\n";
    for (engine, path, text, mode, problem) in [
        (Docker, config_of(Docker), "{}", 0o644, "no longer names gpushim"),
        (Containerd, config_of(Containerd), systemd_for_runc, 0o644, "different cgroup drivers"),
        (Slurm, config_of(Slurm), "", 0o644, "has lost gpushim's lines"),
        (Enroot, stock_hook, "upgraded", 0o755, "has had its mode changed"),
        (Enroot, hook, "", 0o644, "has had its mode changed"),
    ] {
        let mut host = Host::default();
        host.write(stock_hook, "stock", 0o755);
        let edits = host.install(engine, &options(engine)).unwrap();
        host.write(path, text, mode);
        assert!(host.problem(&edits).unwrap().contains(problem), "{engine}");
    }
}

#[test]
fn the_cgroup_driver_of_a_default_runtime_other_than_runc_is_no_fault() {
    let text = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\n\
                default_runtime_name = 'nvidia'\nruntimes.runc.options.SystemdCgroup = false\n\
                runtimes.nvidia.options.SystemdCgroup = true\n";
    let mut host = Host::with(&[(config_of(Containerd), text)]);
    let edits = host.install(Containerd, &options(Containerd)).unwrap();
    assert_eq!(host.problem(&edits), None);
}

#[test]
fn a_receipt_of_format_1_is_undone_and_is_what_an_install_still_writes() {
    let original = Host::with(&[(config_of(Docker), "{\n  \"debug\": true\n}\n")]);
    let mut host = original.clone();
    let options = Options { program: "/usr/local/bin/gpushim", default: true, ..options(Docker) };
    let edits = host.install(Docker, &options).unwrap();
    assert_eq!(
        serde_json::to_value(Receipt::new(Docker, &options, edits, Vec::new())).unwrap(),
        serde_json::from_str::<Value>(FORMAT_1).unwrap()
    );
    host.uninstall(&Receipt::parse(FORMAT_1.as_bytes()).unwrap().edits);
    assert_eq!(host, original);
}

#[test]
fn a_receipt_of_a_later_format_is_refused() {
    let newer = FORMAT_1.replace("\"format\": 1", "\"format\": 2");
    assert!(Receipt::parse(newer.as_bytes()).err().unwrap().to_string().contains("newer"));
}
