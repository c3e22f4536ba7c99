//! Live rates. RDMA bypasses the kernel's network stack, so only a port's own counters show it.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpushim::sys::{attribute, names_in};
use serde::Serialize;

use super::Inspected;
use crate::output;

/// What a port has received and sent, and the bytes in each unit. A driver has one of these sets.
const COUNTERS: [([&str; 2], u64); 3] = [
    (["counters/port_rcv_data", "counters/port_xmit_data"], 4),
    (["hw_counters/rx_bytes", "hw_counters/tx_bytes"], 1),
    (["hw_counters/rcvd_bytes", "hw_counters/sent_bytes"], 1),
];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rate<'a> {
    container: &'a str,
    kind: &'static str,
    device: String,
    /// In bits a second. `None` where the driver counts no bytes.
    receive: Option<f64>,
    transmit: Option<f64>,
}

type Reading<'a> = BTreeMap<(&'a str, &'static str, String), Option<[u64; 2]>>;

pub(super) fn run(
    containers: &[Inspected],
    interval: Duration,
    count: Option<u64>,
    json: bool,
) -> Result<()> {
    if !json {
        output::line("Rates. An RDMA device's are the whole port's, whoever uses it.")?;
    }
    let (mut before, mut began) = (read(containers), Instant::now());
    for _ in 0..count.unwrap_or(u64::MAX) {
        thread::sleep(interval);
        ensure!(
            containers.iter().any(|container| container.process.is_alive()),
            "the containers have stopped"
        );
        let (now, seconds) = (read(containers), began.elapsed().as_secs_f64());
        began = Instant::now();
        let rates = now.iter().map(|(key, bytes)| {
            let pair = bytes.zip(before.get(key).copied().flatten());
            let [receive, transmit] = [0, 1].map(|way| {
                pair.map(|(now, old)| now[way].saturating_sub(old[way]) as f64 * 8.0 / seconds)
            });
            Rate { container: key.0, kind: key.1, device: key.2.clone(), receive, transmit }
        });
        show(&rates.collect::<Vec<_>>(), json)?;
        before = now;
    }
    Ok(())
}

fn read(containers: &[Inspected]) -> Reading<'_> {
    let mut reading = Reading::new();
    for Inspected { name, rdma, process, .. } in containers {
        reading.extend(
            rdma.iter().map(|device| ((&**name, "rdma", device.clone()), port_bytes(device))),
        );
        reading.extend(
            process
                .interface_bytes()
                .into_iter()
                .map(|(link, bytes)| ((&**name, "interface", link), Some(bytes))),
        );
    }
    reading
}

fn port_bytes(device: &str) -> Option<[u64; 2]> {
    let ports = Path::new("/sys/class/infiniband").join(device).join("ports");
    let of_port = |port: String| {
        COUNTERS.iter().find_map(|(files, unit)| {
            let [received, sent] =
                files.map(|file| attribute(ports.join(&port).join(file))?.parse::<u64>().ok());
            Some([received?.wrapping_mul(*unit), sent?.wrapping_mul(*unit)])
        })
    };
    names_in(&ports)
        .into_iter()
        .filter_map(of_port)
        .reduce(|a, b| [0, 1].map(|way| a[way].wrapping_add(b[way])))
}

fn show(rates: &[Rate], json: bool) -> Result<()> {
    if json {
        return output::line(&serde_json::to_string(rates)?);
    }
    let speed = |bits: Option<f64>| match bits {
        None => "no counter".into(),
        Some(bits @ 1e9..) => format!("{:6.1} Gb/s", bits / 1e9),
        Some(bits) => format!("{:6.1} Mb/s", bits / 1e6),
    };
    let row = |rate: &Rate| {
        let [receive, transmit] = [rate.receive, rate.transmit].map(speed);
        vec![
            rate.container.into(),
            rate.kind.into(),
            rate.device.clone(),
            format!("in {receive}"),
            format!("out {transmit}"),
        ]
    };
    output::grid(&rates.iter().map(row).collect::<Vec<_>>())?;
    output::line("")
}
