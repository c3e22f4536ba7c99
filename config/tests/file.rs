use std::path::PathBuf;

use gpushim_config::{Config, Permission, Rdma};
use proptest::prelude::*;

const FULL: &str = r#"runtimes = ["youki", "/opt/runc"]
driver_root = "/run/nvidia/driver"

[defaults]
rdma = "auto"

[rdma]
devices = ["mlx5_?"]

[[network]]
interface = "enp94*"
mode = "macvlan"
subnet = "10.200.0.0/16"

[[kubernetes.grant]]
namespaces = ["training-*"]
allow = ["rdma", "net"]
"#;

#[test]
fn an_empty_file_means_the_defaults() {
    assert_eq!(Config::parse("").unwrap(), Config::default());
}

#[test]
fn the_packaged_file_means_the_defaults_and_its_examples_are_valid() {
    let packaged = include_str!("../../packaging/config.toml");
    assert_eq!(Config::parse(packaged).unwrap(), Config::default());
    let uncommented = packaged.replace("\n#", "\n").replace("\n ", "\n# ");
    assert_eq!(Config::parse(&uncommented).unwrap().networks.len(), 1);
}

#[test]
fn every_section_is_read() {
    let config = Config::parse(FULL).unwrap();
    assert_eq!(config.defaults.rdma, Rdma::Auto);
    assert!(config.rdma.includes("MLX5_3") && !config.rdma.includes("mlx5_10"));
    assert!(config.networks[0].interface.matches("enp94s0f1np1"));
    assert_eq!(config.kubernetes.grants[0].allow, [Permission::Rdma, Permission::Net]);
}

#[test]
fn a_file_saved_on_windows_or_typed_loosely_reads_the_same() {
    let typed = FULL.replace("\"auto\"", "' Auto ' # why").replace("macvlan", "MACVLAN");
    let saved = format!("\u{feff}{}", typed.replace('\n', "\r\n"));
    assert_eq!(Config::parse(&saved).unwrap(), Config::parse(FULL).unwrap());
}

#[test]
fn a_fault_is_named_with_its_line() {
    for (text, expected) in [
        ("\nruntime = []", "line 2: unknown field `runtime`, expected one of `runtimes`"),
        ("discovery_timeout = 0", "from 1 to 3600"),
        ("runtimes = []", "runtimes is empty"),
        ("runtimes = ['bin/runc']", "plain name or an absolute path"),
        ("cdi_dirs = ['cdi']", "cdi_dirs: \"cdi\" must be an absolute path"),
        ("[[network]]\ninterface = 'a'\nsubnet = '10.1.2.3/16'", "write \"10.1.0.0/16\""),
        ("[[network]]\ninterface = 'a'", "needs either subnet or ipam"),
        ("[defaults\n", "line 1: "),
    ] {
        let message = Config::parse(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

proptest! {
    #[test]
    fn runtimes_survive_a_fault_further_down(damage in "[ -~]{0,30}") {
        let text = format!("{FULL}{damage}\n[");
        prop_assert!(Config::parse(&text).is_err());
        let expected = [PathBuf::from("youki"), PathBuf::from("/opt/runc")];
        prop_assert_eq!(Config::salvage_from(&text).runtimes, expected);
    }
}
