//! `gpushimctl list`, `discover` and `explain`.

use crate::support::*;

#[test]
fn list_and_discover_show_the_host() {
    on_host(Pairs4, || {
        write("/etc/cdi/torn.json", "{")?;
        let listing = json_of("discover")?;
        assert!(Path::new("/run/gpushim/inventory.json").exists());
        assert_eq!(listing, json_of("list")?);
        let gpu = &listing["gpus"][2];
        assert_eq!(
            json!([gpu["pci"], gpu["node"], gpu["nvlink"], gpu["nearestRdma"]]),
            json!(["0000:86:00.0", "/dev/nvidia3", ["3"], "mlx5_1"])
        );

        let text = run("gpushimctl list")?;
        for part in [
            "driver 570.124.06",
            "has no active port",
            "10.200.0.0/16",
            "warning: /etc/cdi/torn.json",
        ] {
            assert_has(&text, part);
        }
        Ok(())
    });
}

#[test]
fn explain_changes_nothing_and_says_what_the_container_then_gets() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=1 peers=nvlink rdma=nearest")?;
        let before = fs::read(bundle.config_path())?;
        let plan = json_of(&format!("explain --bundle {}", bundle.dir.display()))?;
        assert_eq!(fs::read(bundle.config_path())?, before);
        assert_eq!(names("/run/gpushim"), ["inventory.json", "inventory.lock"]);

        let report = bundle.probe()?;
        assert_eq!(plan["gpus"], json!(report.cuda));
        let mut nodes: Vec<_> = plan["edits"]["deviceNodes"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|node| node["path"].as_str())
            .collect();
        nodes.sort();
        assert_eq!(nodes, [report.drm, report.open].concat());

        let by_flags = json_of("explain --gpus 1 --peers nvlink --rdma nearest")?;
        assert_eq!(
            (&by_flags["peers"], &by_flags["interfaces"]),
            (&plan["peers"], &plan["interfaces"])
        );
        assert_has(
            &run("gpushimctl explain --gpus 1 --peers nvlink")?,
            "gpushim/peers=nvlink: NVLink to GPU 1",
        );
        assert_has(&run("gpushimctl explain --gpus none")?, "Nothing would be added");
        Ok(())
    });
}
