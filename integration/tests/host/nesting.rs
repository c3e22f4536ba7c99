//! Containers inside containers inside a job.

use crate::support::*;

/// Returns a container that starts `inner` through gpushim, with `prefix` before the command.
fn around(inner: &Bundle, requests: &str, prefix: &str) -> Result<Bundle> {
    let image = image::small()?;
    for name in ["gpushim", "gpushimctl", "runc"] {
        image::add_program(&image, &on_path(name).context(name)?, &format!("usr/bin/{name}"))?;
    }
    let bundle = Bundle::new(&image)?;
    bundle.ask(requests)?.script(&format!(
        "gpushimctl list --json | grep -c uuid; {prefix} gpushim run --no-pivot --bundle {} {}",
        inner.dir.display(),
        inner.id
    ))?;
    share_the_hosts_view(&bundle)?;
    add_bind(&bundle, SCRATCH, SCRATCH)?;
    let status = fs::read_to_string("/proc/self/status")?;
    let capabilities = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapBnd:")?.trim(), 16).ok())
        .context("no capabilities")?;
    assert!(capabilities >> 21 & 1 == 1, "nesting needs CAP_SYS_ADMIN");
    for set in ["bounding", "effective", "permitted"] {
        bundle.push(&format!("/process/capabilities/{set}"), "CAP_SYS_ADMIN")?;
    }
    Ok(bundle)
}

/// Gives the container the host's `/proc` and `/sys`, as only those show the simulated driver.
fn share_the_hosts_view(bundle: &Bundle) -> Result<()> {
    bundle.share_namespace("pid", None)?.share_namespace("network", None)?.edit(|config| {
        let is_kept = |mount: &&Value| {
            mount["destination"].as_str().is_some_and(|path| path.starts_with("/dev"))
        };
        config["mounts"] = json!(
            config["mounts"].as_array().into_iter().flatten().filter(is_kept).collect::<Vec<_>>()
        );
        for key in ["seccomp", "sysctl", "maskedPaths", "readonlyPaths", "cgroupsPath"] {
            config["linux"][key] = Value::Null;
        }
    })?;
    ["/proc", "/sys"].iter().try_for_each(|dir| add_bind(bundle, dir, dir))
}

#[test]
fn an_index_means_the_same_at_every_depth() {
    on_host(Nvswitch8, || {
        let three_deep = |allocated: &str, requests: [&str; 3], scheduler: &str| {
            let innermost = asking(requests[2])?;
            share_the_hosts_view(innermost.env("NVIDIA_VISIBLE_DEVICES=all")?)?;
            let outermost = around(&around(&innermost, requests[1], scheduler)?, requests[0], "")?;
            // The job gets one processor, as when a scheduler binds it to one socket.
            let job = format!(
                "taskset -c 0 env SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES={allocated} gpushim run"
            );
            let output = outermost.command(&job).succeed()?;
            anyhow::Ok((
                output.lines().take(2).collect::<Vec<_>>().join(" "),
                output.parse::<Report>()?.cuda,
            ))
        };
        assert_eq!(
            three_deep("2,3,4,5", ["", "gpus=all", ""], "")?,
            ("4 4".into(), uuids(Nvswitch8, &[2, 3, 4, 5]))
        );
        assert_eq!(three_deep("2,3", ["", "gpus=all", "gpus=0"], "")?.1, uuids(Nvswitch8, &[2]));
        assert_eq!(
            three_deep("2,3,4,5", ["gpus=1-3", "gpus=1,2", "gpus=1"], "")?,
            ("3 2".into(), uuids(Nvswitch8, &[5]))
        );
        let flux = |allocated| {
            three_deep(
                "2,3",
                ["", "gpus=all", ""],
                &format!("FLUX_JOB_ID=f1 CUDA_VISIBLE_DEVICES={allocated}"),
            )
        };
        assert_eq!((flux("1")?.1, flux("-1")?.1), (uuids(Nvswitch8, &[3]), None));
        Ok(())
    });
}
