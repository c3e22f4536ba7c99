//! The demo runs, with runc and with its embedded runtime.

use gpushim_integration::isolate::on_host;
use gpushim_integration::machines::Model;
use gpushim_integration::shell::{on_path, run};

#[test]
fn the_demo_reports_from_the_inside_with_runc_and_without() {
    on_host(Model::Plain, || {
        let gpus = Model::Pairs4.machine().gpus;
        let inside = [
            format!("own GPU    NVIDIA A40 {}", gpus[2].uuid),
            format!("peer       NVIDIA A40 {}", gpus[3].uuid),
            "RDMA       rdma_cm uverbs0".into(),
            "interface  enp94s0f1np1 10.200.37.1/16".into(),
        ];
        for embedded in [false, true] {
            while embedded && let Some(runc) = on_path("runc") {
                std::fs::remove_file(runc)?;
            }
            let output = run(env!("CARGO_BIN_EXE_demo"))?;
            assert!(inside.iter().all(|line| output.contains(line)), "{output}");
            assert_eq!(output.contains("embedded libcontainer"), embedded);
        }
        Ok(())
    });
}
