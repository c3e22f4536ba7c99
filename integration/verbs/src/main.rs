//! Opens each RDMA device that this process can, and moves bytes over it.

mod transfer;

use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ibverbs::{Device, GidEntry};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use self::transfer::Partner;

/// Proves each RDMA device by moving bytes over it: to itself, or to a copy of this elsewhere.
#[derive(Parser)]
struct Args {
    /// Wait on this TCP port for a copy that sends. The two pair their devices off in order.
    #[arg(long, value_name = "PORT")]
    listen: Option<u16>,
    /// Send to the copy that listens there.
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "listen")]
    connect: Option<String>,
    /// The size of the buffer that is pinned and sent, in MiB.
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=1024))]
    size: u32,
}

fn main() -> ExitCode {
    run(&Args::parse()).map_or_else(
        |error| {
            eprintln!("verbs-probe: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: &Args) -> Result<()> {
    const REMEDY: &str = "ask with gpushim/rdma, and put the device's verbs provider in the image";
    let devices = ibverbs::devices().with_context(|| format!("no RDMA device; {REMEDY}"))?;
    ensure!(!devices.is_empty(), "no RDMA device; {REMEDY}");
    let partner = match (args.listen, &args.connect) {
        (Some(port), _) => Partner::Sender(TcpListener::bind(("0.0.0.0", port))?.accept()?.0),
        (_, Some(address)) => {
            Partner::Receiver(TcpStream::connect(address).context(address.clone())?)
        }
        _ => Partner::Itself,
    };
    let memlock = match getrlimit(Resource::RLIMIT_MEMLOCK)?.0 {
        RLIM_INFINITY => "unlimited".into(),
        bytes => format!("{} KiB", bytes >> 10),
    };
    for device in &devices {
        let name = device.name().unwrap_or_default().to_string_lossy();
        let (gid, rate) = probe(&device, &partner, (args.size as usize) << 20)
            .with_context(|| format!("{name} (memlock {memlock})"))?;
        println!("{name}: GID {gid}, memlock {memlock}, {:.2} Gb/s", rate / 1e9);
    }
    Ok(())
}

/// Returns the GID that was used, and the rate in bits a second.
fn probe(device: &Device, partner: &Partner, bytes: usize) -> Result<(String, f64)> {
    let context = device.open().context("cannot open it, or its port is down")?;
    let address = |entry: &GidEntry| {
        Ipv6Addr::from(
            u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id()),
        )
    };
    // The table holds every namespace's GIDs. RoCE can use those whose interface is in this one.
    let is_local = |entry: &&GidEntry| {
        let address = address(entry);
        std::net::UdpSocket::bind((address.to_canonical(), 0)).is_ok()
            && !address.is_unicast_link_local()
    };
    let first_port = || context.gid_table().iter().filter(|entry| entry.port_num == 1);
    // RoCE v2 has the highest type.
    let entry = first_port()
        .filter(is_local)
        .max_by_key(|entry| (entry.gid_type, address(entry).to_canonical().is_ipv4()));
    let entry =
        entry.or(first_port().next()).context("it has no GID; give its interface an address")?;
    let rate = transfer::run(&context, entry.gid_index, partner, bytes)?;
    Ok((format!("{} ({})", entry.gid_index, address(entry)), rate))
}
