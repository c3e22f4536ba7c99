//! What gpushim logs, and where.

use crate::support::*;

/// Starts a container, and returns the level and message of each line in its JSON log.
fn logged(bundle: &Bundle, variables: &str) -> Result<Vec<(String, String)>> {
    let log = scratch_dir("log")?.join("log.json");
    let words = format!("env {variables} gpushim --log {} --log-format json run", log.display());
    bundle.command(&words).succeed()?;
    let mut lines = Vec::new();
    for line in fs::read_to_string(log).unwrap_or_default().lines() {
        let line: Value = serde_json::from_str(line)?;
        let field =
            |name: &str| line[name].as_str().map(String::from).context("a field is missing");
        field("time")?;
        lines.push((field("level")?, field("msg")?));
    }
    Ok(lines)
}

fn has(lines: &[(String, String)], level: &str, text: &str) -> bool {
    lines.iter().any(|(found, message)| found == level && message.contains(text))
}

#[test]
fn debug_adds_each_probe_and_each_error_that_is_passed_over() {
    on_host(Pairs4, || {
        fs::remove_file("/dev/nvidia-modeset")?;
        let bundle = asking("gpus=0 rdma=nearest")?;
        let debug = logged(&bundle, "GPUSHIM_LOG=Debug")?;
        for text in [
            "probing NVIDIA's GPUs",
            "discovery: loading NVML from",
            "probing the RDMA devices",
            "probing the network interfaces",
            "passed over: Vulkan will not work: /dev/nvidia-modeset",
        ] {
            assert!(has(&debug, "debug", text), "{text:?} is not in {debug:#?}");
        }

        // The image cannot turn it on.
        let usual = logged(bundle.env("GPUSHIM_LOG=debug")?, "")?;
        assert!(
            has(&usual, "info", "gpushim: own GPU 0") && !has(&usual, "debug", ""),
            "{usual:#?}"
        );
        assert_eq!(logged(&asking("")?, "")?, []);
        assert!(has(&logged(&asking("")?, "GPUSHIM_LOG=loud")?, "warning", "use \"debug\""));

        let output = command("env GPUSHIM_LOG=debug gpushimctl list --json").output()?;
        assert_has(
            &String::from_utf8(output.stderr)?,
            "gpushimctl: debug: probing the RDMA devices",
        );
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout)?, json_of("list")?);
        Ok(())
    });
}
