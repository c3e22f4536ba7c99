//! `inspect --watch`: live traffic rates. RDMA bypasses the kernel's network stack, so its rates
//! come from the counters of each port.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpushim_host::system::files::{attribute, names_in};
use serde::Serialize;

use super::summary::Summary;
use crate::output;

/// The files that count what a port has received and sent, and the bytes per unit that they count.
/// Each driver has one of these pairs.
const COUNTERS: [([&str; 2], u64); 3] = [
    (["counters/port_rcv_data", "counters/port_xmit_data"], 4),
    (["hw_counters/rx_bytes", "hw_counters/tx_bytes"], 1),
    (["hw_counters/rcvd_bytes", "hw_counters/sent_bytes"], 1),
];

/// An RDMA device or an interface of a container.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Link<'a> {
    container: &'a str,
    kind: &'static str,
    device: String,
}

/// The bytes that each link has received and sent, or `None` if its driver does not count bytes.
type Reading<'a> = BTreeMap<Link<'a>, Option<[u64; 2]>>;

/// A link's rates in bits per second.
#[derive(Serialize)]
struct Rate<'a> {
    #[serde(flatten)]
    link: &'a Link<'a>,
    receive: Option<f64>,
    transmit: Option<f64>,
}

pub fn run(
    containers: &[Summary],
    interval: Duration,
    count: Option<u64>,
    json: bool,
) -> Result<()> {
    if !json {
        output::line("Traffic. An RDMA device's rates include every other user of its ports.")?;
    }
    let mut previous = read(containers);
    let mut previous_time = Instant::now();
    for _ in 0..count.unwrap_or(u64::MAX) {
        thread::sleep(interval);
        ensure!(
            containers.iter().any(|container| container.process.is_alive()),
            "the containers have stopped"
        );
        let current = read(containers);
        let seconds = previous_time.elapsed().as_secs_f64();
        previous_time = Instant::now();
        print(&rates(&previous, &current, seconds), json)?;
        previous = current;
    }
    Ok(())
}

fn read(containers: &[Summary]) -> Reading<'_> {
    let mut reading = Reading::new();
    for Summary { name: container, rdma, process, .. } in containers {
        for device in rdma {
            let link = Link { container, kind: "rdma", device: device.clone() };
            reading.insert(link, rdma_bytes(device));
        }
        for (device, bytes) in process.interface_bytes() {
            reading.insert(Link { container, kind: "interface", device }, Some(bytes));
        }
    }
    reading
}

/// The bytes that all the ports of `device` have received and sent.
fn rdma_bytes(device: &str) -> Option<[u64; 2]> {
    let ports = Path::new("/sys/class/infiniband").join(device).join("ports");
    names_in(&ports)
        .into_iter()
        .filter_map(|port| port_bytes(&ports.join(port)))
        .reduce(|a, b| [a[0].wrapping_add(b[0]), a[1].wrapping_add(b[1])])
}

fn port_bytes(port: &Path) -> Option<[u64; 2]> {
    COUNTERS.into_iter().find_map(|([received, sent], unit)| {
        let bytes =
            |file| Some(attribute(port.join(file))?.parse::<u64>().ok()?.wrapping_mul(unit));
        Some([bytes(received)?, bytes(sent)?])
    })
}

fn rates<'a>(previous: &Reading<'a>, current: &'a Reading<'a>, seconds: f64) -> Vec<Rate<'a>> {
    let mut rates = Vec::new();
    for (link, new) in current {
        let old = previous.get(link).copied().flatten();
        let rate = |direction: usize| {
            let bytes = (*new)?[direction].saturating_sub(old?[direction]);
            Some(bytes as f64 * 8.0 / seconds)
        };
        rates.push(Rate { link, receive: rate(0), transmit: rate(1) });
    }
    rates
}

fn print(rates: &[Rate], json: bool) -> Result<()> {
    if json {
        return output::line(&serde_json::to_string(rates)?);
    }
    let speed = |bits: Option<f64>| match bits {
        None => "no counter".into(),
        Some(bits @ 1e9..) => format!("{:6.1} Gb/s", bits / 1e9),
        Some(bits) => format!("{:6.1} Mb/s", bits / 1e6),
    };
    let row = |Rate { link, receive, transmit }: &Rate| {
        vec![
            link.container.into(),
            link.kind.into(),
            link.device.clone(),
            format!("in {}", speed(*receive)),
            format!("out {}", speed(*transmit)),
        ]
    };
    output::grid(&rates.iter().map(row).collect::<Vec<_>>())?;
    output::line("")
}
