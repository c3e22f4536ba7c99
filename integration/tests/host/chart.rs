//! The Helm chart, on a real one-node cluster.

use gpushim_integration::containerd::{self, CONFIG};
use gpushim_integration::kubernetes::{self, NODE, Pod, container, kubectl, with_cluster};

use crate::support::*;

/// Makes the equivalent of packaging/Containerfile's image from the real machine's files.
fn agent_image() -> Result<std::path::PathBuf> {
    let image = image::small()?;
    for name in ["curl", "jq", "nsenter", "dash"] {
        image::add_program(&image, &on_path(name).context(name)?, &format!("usr/bin/{name}"))?;
    }
    link("/usr/bin/dash", image.join("bin/sh"))?;
    for name in ["gpushim", "gpushimctl"] {
        image::add_program(&image, &product(name)?, &format!("usr/local/bin/{name}"))?;
    }
    copy_program(
        format!("{PACKAGING}/helm/node-agent.sh"),
        image.join("usr/local/bin/node-agent"),
    )?;
    Ok(image)
}

fn helm(words: &str) -> Result<String> {
    let logs =
        || kubectl("logs --namespace kube-system daemonset/gpushim").succeed().unwrap_or_default();
    with_cluster(&format!("helm {words} --namespace kube-system"))
        .current_dir(PACKAGING)
        .succeed()
        .with_context(logs)
}

#[test]
fn the_chart_sets_a_tainted_node_up_and_leaves_it_as_it_was() {
    on_host(Pairs4, || {
        host::remove_product()?;
        containerd::configure()?;
        let mut engine = kubernetes::start(&image::small()?)?;
        containerd::import(&agent_image()?, "gpushim:0.1.0")?;

        // The host has no systemd, so a script stands in for systemctl and this thread restarts
        // containerd for it.
        write_program(
            "/usr/local/sbin/systemctl",
            "#!/bin/sh\necho \"$*\" >>/run/restarts; touch /run/restart\nwhile [ -e /run/restart ]; do sleep 0.1; done",
        )?;
        std::thread::spawn(move || -> Result<()> {
            loop {
                if Path::new("/run/restart").exists() {
                    engine.kill().and_then(|()| engine.wait())?;
                    engine = containerd::start()?;
                    fs::remove_file("/run/restart")?;
                }
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
        });
        let restarts = || {
            fs::read_to_string("/run/restarts")
                .unwrap_or_default()
                .matches("restart containerd")
                .count()
        };
        let labels = || {
            kubernetes::get(&format!("node {NODE}"))
                .map(|node| node["metadata"]["labels"].clone())
                .unwrap_or_default()
        };
        let state = || {
            anyhow::Ok((
                fs::read(CONFIG)?,
                names("/usr/local/bin"),
                names("/etc"),
                names("/var/lib").contains(&"gpushim".into()),
                labels(),
            ))
        };
        kubectl(&format!("taint node {NODE} nvidia.com/gpu=present:NoSchedule")).succeed()?;
        let before = state()?;

        assert_has(&helm("lint helm/gpushim")?, "0 chart(s) failed");
        let install = "upgrade --install gpushim helm/gpushim --wait --timeout 90s";
        helm(install)?;
        wait_until("the node is labelled", || labels()["nvidia.com/gpu.present"] == "true")?;
        assert_eq!(
            [&labels()["gpushim/rdma"], &labels()["gpushim/gpu.model"]],
            ["roce", "NVIDIA-A40"]
        );

        let network = format!(
            "config.network[0].interface={FAST_INTERFACE},config.network[0].subnet=10.200.0.0/16"
        );
        helm(&format!("{install} --set config.defaults.rdma=auto,{network}"))?;
        wait_until("the configuration is there", || Path::new(host::CONFIG).exists())?;
        assert_has(&fs::read_to_string(CONFIG)?, "runtimes.gpushim");
        assert_eq!(restarts(), 1);
        kubernetes::start_plugin("--shares 2")?;
        let pod = Pod::new("job", &[container("main", 1)]).create()?;
        let report = pod.report("main")?;
        assert_eq!((report.gpu_minors().len(), report.rdma_nodes().len(), restarts()), (1, 2, 1));
        pod.delete()?;

        helm("uninstall gpushim --timeout 90s")?;
        assert_eq!((state()?, restarts()), (before, 2));
        Ok(())
    });
}
