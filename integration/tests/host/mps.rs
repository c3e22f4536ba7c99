//! Containers that are clients of the host's MPS daemon.

use std::os::unix::net::UnixListener;

use crate::support::*;

#[test]
fn a_client_gets_the_daemons_pipe_and_memory_and_never_runs_without() {
    on_host(Pairs4, || {
        configure("[mps]\npipe_dir = '/run/mps/pipe'\nshm_dir = '/run/mps/shm'")?;
        write("/run/mps/shm/server", "shared")?;
        let client = || asking("gpus=2 mps=on");
        assert_refused(&client()?, "no MPS daemon listens in /run/mps/pipe")?;

        fs::create_dir("/run/mps/pipe")?;
        let daemon = UnixListener::bind("/run/mps/pipe/control")?;
        let script =
            "[ -S $CUDA_MPS_PIPE_DIRECTORY/control ] && grep shared /dev/shm/server && probe";
        let report = client()?.script(script)?.probe()?;
        assert_eq!(report.var("CUDA_VISIBLE_DEVICES"), Some(&*Pairs4.machine().gpus[2].uuid));
        assert_refused(&asking("mps=on")?, "add gpushim/gpus")?;

        let sharing = client()?;
        add_bind(&sharing, "/dev/shm", "/dev/shm")?;
        assert_refused(&sharing, "the container shares another")?;
        add_bind(&sharing, "/run/mps/shm", "/dev/shm")?;
        sharing.script(script)?.run()?;

        run("chown 1000 /run/mps/pipe")?;
        assert_refused(&client()?, "serves user 1000 alone")?;
        run("chown 0 /run/mps/pipe")?;
        run("chown 1000 /run/mps/pipe/control")?;
        assert_refused(&client()?, "serves user 1000 alone")?;

        // A daemon that was killed leaves its socket.
        drop(daemon);
        assert_refused(&client()?, "no MPS daemon listens")
    });
}
