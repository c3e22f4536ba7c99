//! An edit of `config.json` loses nothing, can be repeated and can be undone.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use gpushim_integration::host::network::NEIGHBOUR_ADDRESS;

use crate::support::*;

const CAPTURED: [&str; 3] = [
    include_str!("../bundles/docker.json"),
    include_str!("../bundles/containerd.json"),
    include_str!("../bundles/podman.json"),
];

fn add_unknown_fields(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(add_unknown_fields),
        Value::Object(fields) => {
            fields.values_mut().for_each(add_unknown_fields);
            fields.insert("fromANewerEngine".into(), "kept".into());
        }
        _ => {}
    }
}

/// Returns the values of `before` that `after` lacks.
fn lost(before: &Value, after: &Value) -> Vec<Value> {
    match (before, after) {
        (Value::Object(fields), _) => {
            fields.iter().flat_map(|(key, value)| lost(value, &after[key])).collect()
        }
        (Value::Array(items), Value::Array(now)) => {
            let nearest = |item| now.iter().map(|other| lost(item, other)).min_by_key(Vec::len);
            items.iter().flat_map(|item| nearest(item).unwrap_or(vec![item.clone()])).collect()
        }
        _ if before == after => Vec::new(),
        _ => vec![before.clone()],
    }
}

fn identity(bundle: &Bundle) -> Result<(Vec<u8>, u64, Vec<String>)> {
    Ok((
        fs::read(bundle.config_path())?,
        bundle.config_path().metadata()?.ino(),
        names(&bundle.dir),
    ))
}

#[test]
fn captured_bundles_lose_nothing_and_a_second_create_changes_nothing() {
    on_host(Pairs4, || {
        for captured in CAPTURED {
            let bundle = asking("")?;
            write(bundle.config_path(), captured)?;
            let before = identity(&bundle)?;
            edit_only(&bundle)?;
            assert!(identity(&bundle)? == before, "a bundle with no request was touched");

            let mut original: Value = serde_json::from_str(captured)?;
            for path in original["linux"]["namespaces"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|ns| ns["path"].as_str())
            {
                run(&format!("ip netns add {}", path.trim_start_matches("/run/netns/")))?;
            }
            add_unknown_fields(&mut original);
            write(bundle.config_path(), original.to_string())?;
            edit_only(bundle.ask("gpus=0 peers=nvlink rdma=nearest")?)?;
            let edited = bundle.config()?;
            assert_eq!(edited["linux"]["devices"].as_array().map(Vec::len), Some(10));
            let mut changed = lost(&original, &edited);
            changed.retain(|value| !value.as_str().is_some_and(|text| text.starts_with("size=")));
            assert_eq!(changed, [format!("PATH={}", host::PATH)]);

            let after = identity(&bundle)?;
            edit_only(&bundle)?;
            assert!(identity(&bundle)? == after, "the second create changed the bundle");
        }
        Ok(())
    });
}

#[test]
fn the_same_bundle_runs_under_runc_youki_and_crun() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=3 peers=nvlink rdma=nearest net=nearest")?;
        bundle.script(&format!(
            "set -e; ping -c 1 -W 5 {NEIGHBOUR_ADDRESS}; nvidia-smi; {MKNOD_AND_PROBE}"
        ))?;
        edit_only(&bundle)?;
        let edited = identity(&bundle)?;
        for runtime in ["runc", "youki", "crun"] {
            let report: Report =
                bundle.command(&format!("{} run", shim_for(runtime)?)).succeed()?.parse()?;
            assert_eq!(report.gpu_minors(), [2, 3], "{runtime}");
            assert_eq!(report.denied, ["/dev/nvidia0", "/dev/nvidia1"], "{runtime}");
            assert_eq!(report.var("CUDA_VISIBLE_DEVICES"), Some("1"), "{runtime}");
            assert_eq!(report.rdma_nodes(), ["rdma_cm", "uverbs0"], "{runtime}");
            assert_eq!(report.cuda, uuids(Pairs4, &[3]), "{runtime}");
            assert_eq!((leases(), names("/run/gpushim/containers")), (vec![], vec![]), "{runtime}");
            assert!(identity(&bundle)? == edited, "{runtime}");
        }
        Ok(())
    });
}

#[test]
fn a_users_bundle_survives_a_power_cut() {
    on_host(Pairs4, || {
        let mut bundle = asking("")?;
        let root = bundle.root();
        let original = bundle.edit(|config| config["root"]["path"] = json!(root))?.config()?;
        // By default ext4 flushes a file that is renamed over another. XFS, for one, does not.
        run("mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 /run/disk 8M")?;
        bundle.dir = mount_disk("/run/disk", "noauto_da_alloc")?;
        let (live, shim) = (bundle.dir.clone(), shim_for("true")?);
        write(bundle.config_path(), original.to_string())?;
        fs::File::open(bundle.config_path())?.sync_all()?;

        for (cut, gpus) in ["0", "1", "none"].into_iter().enumerate() {
            bundle.dir.clone_from(&live);
            bundle.command(&format!("{shim} create")).env("GPUSHIM_GPUS", gpus).succeed()?;
            // This commits the journal, with every rename so far, but no other file's content.
            fs::File::create(live.join(format!("commit-{cut}")))?.sync_all()?;
            let copy = format!("/run/disk-{cut}");
            fs::copy("/run/disk", &copy)?;

            bundle.dir = mount_disk(&copy, "rw")?;
            assert_eq!(bundle.probe()?.open, [""; 0]);
            assert_eq!(bundle.config()?, original);
        }
        Ok(())
    });
}

/// Mounts the filesystem in `file`. Its loop device is freed when the host ends.
fn mount_disk(file: &str, options: &str) -> Result<PathBuf> {
    let dir = scratch_dir("disk")?;
    let script = "mount -t devtmpfs dev /dev && mount --no-mtab -o \"loop,$0\" \"$1\" \"$2\"; \
                  status=$?; umount -l /dev; exit $status";
    command("sh -c").args([script, options, file]).arg(&dir).succeed().map(|_| dir)
}

#[test]
fn only_a_users_bundle_on_a_disk_is_flushed_or_locked() {
    on_host(Pairs4, || {
        let (image, shim) = (image::small()?, shim_for("true")?);
        run("gpushimctl discover")?;
        for (dir, is_flushed, is_locked) in [
            ("/var/bundles/a", true, true),
            ("/run/bundles/b", false, true),
            ("/var/lib/containerd/io.containerd.runtime.v2.task/moby/c", false, false),
            ("/var/lib/containers/storage/overlay-containers/d/userdata", false, false),
            ("/var/spool/slurmd/oci-job1-0/task-0", false, false),
        ] {
            let bundle = Bundle::at(dir.into(), &image)?;
            let traced = format!("strace -f -o /run/trace -e fsync,fdatasync,fcntl {shim} create");
            bundle.ask("gpus=0")?.command(&traced).succeed()?;
            let trace = fs::read_to_string("/run/trace")?;
            let seen = (trace.contains("sync("), trace.contains("F_OFD_SETLK"));
            assert_eq!(seen, (is_flushed, is_locked), "{dir}");
        }
        Ok(())
    });
}

#[test]
fn a_changed_request_starts_from_the_original() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0 peers=all")?;
        assert_eq!(bundle.probe()?.gpu_minors(), [0, 1, 2, 3]);

        let second = bundle.ask("gpus=2 peers=none")?.env("BY_HAND=1")?.probe()?;
        assert_eq!((second.gpu_minors(), second.var("BY_HAND")), (vec![3], Some("1")));
        assert_eq!(second.cuda, uuids(Pairs4, &[2]));

        assert_eq!(bundle.ask("gpus=none")?.probe()?.open, [""; 0]);
        assert_eq!(names(&bundle.dir), ["config.json", "rootfs"]);
        Ok(())
    });
}
