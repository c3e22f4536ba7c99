//! Making the container a client of the host's MPS daemon.

use anyhow::{Context, Result, ensure};
use gpushim_cdi::Mount;

use super::{Inputs, Plan};
use crate::container::pod;

pub(super) fn add(plan: &mut Plan, inputs: &Inputs, has_gpu: bool) -> Result<()> {
    let Inputs { container, config, request, inventory, .. } = *inputs;
    let Some(asked) = &request.mps else { return Ok(()) };
    let daemon = inventory.mps.as_ref().filter(|_| has_gpu);
    let daemon =
        daemon.with_context(|| format!("{asked}: MPS needs an NVIDIA GPU; add gpushim/gpus"))?;
    let (pipe_dir, shm_dir) = (&config.mps.pipe_dir, &config.mps.shm_dir);
    let uid = container.bundle.process.user.uid;
    // An unmapped root shows as nobody, so inside a user namespace the owner says nothing.
    ensure!(
        daemon.uid == 0 || daemon.uid == uid || container.remapped,
        "{asked}: the daemon in {} serves user {} alone, and the container's is {uid}; run as that \
         user, or start the daemon as root",
        pipe_dir.display(),
        daemon.uid
    );

    if !daemon.shares_shm {
        // Podman and containerd bind a folder of their own, where Docker makes a tmpfs.
        let shared = container.bundle.mount_at("/dev/shm").filter(|shm| {
            let engines = shm.source.ends_with("userdata/shm")
                && shm.source.starts_with(&container.dir)
                || pod::sandbox_id(&container.bundle)
                    .is_some_and(|id| shm.source.iter().any(|dir| dir == id));
            shm.is_bind() && !engines
        });
        ensure!(
            shared.is_none(),
            "{asked}: MPS needs the daemon's {} as /dev/shm, and the container shares another; \
             mount the daemon's, or share none",
            shm_dir.display()
        );
        plan.edits.mounts.push(Mount::bind(shm_dir, "/dev/shm", "rw"));
    }
    // Connecting to a socket needs no right to write its folder.
    plan.edits.mounts.push(Mount::bind(pipe_dir, pipe_dir, "ro"));
    plan.set_env("CUDA_MPS_PIPE_DIRECTORY", &pipe_dir.to_string_lossy(), &asked.origin);
    plan.note("/dev/shm", format!("the MPS daemon's, from {}", shm_dir.display()));
    Ok(())
}
