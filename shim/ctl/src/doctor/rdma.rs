//! RDMA devices, their way to the GPUs' memory, and the interfaces on offer.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use gpushim::node::network::interfaces;
use gpushim::node::nvidia::PROC;
use gpushim::node::pci::Closeness;
use gpushim::node::rdma::{Fabric, LinkLayer, RdmaDevice};
use gpushim::plan::pairing::pair;
use gpushim::plan::usable_rdma;
use gpushim::resolve;
use gpushim::rootfs::Root;
use gpushim::sys::{attribute, memlock_ceiling};
use gpushim_config::{Config, PciAddress, words};
use nix::sys::resource::RLIM_INFINITY;

use super::{Finding, or_ok, quoted};
use crate::caller::is_root;
use crate::explain::typical_container;

pub fn examine(
    fabric: &Fabric,
    config: &Config,
    nvidia: bool,
    image: Option<&Root>,
) -> Vec<Finding> {
    let offered: Vec<_> =
        fabric.devices.iter().filter(|device| config.rdma.includes(&device.name)).collect();
    if offered.is_empty() {
        return vec![Finding::ok("rdma", "this node has no RDMA device on offer")];
    }
    let active: Vec<_> =
        offered.iter().copied().filter(|device| device.link_layer().is_some()).collect();
    let mut findings = ports(fabric, &offered, &active);
    if active.is_empty() {
        return findings;
    }
    findings.extend(nodes(fabric, &active));
    findings.push(memlock());
    findings.extend(mtu(&active));
    if !fabric.gpu_places.is_empty() {
        findings.extend(gpu_direct(fabric, nvidia));
        findings.extend(access_control(fabric, config));
    }
    findings.extend(image.into_iter().flat_map(|image| providers(image, &active)));
    findings
}

/// A card's second port, or a NIC that is used for nothing, is often dark on purpose.
fn ports(fabric: &Fabric, offered: &[&RdmaDevice], active: &[&RdmaDevice]) -> Vec<Finding> {
    let card = |device: &RdmaDevice| device.place.address.map(PciAddress::first_function);
    let is_missed = |device: &&&RdmaDevice| {
        let beside_gpu = fabric
            .gpu_places
            .iter()
            .any(|gpu| gpu.closeness(&device.place) > Closeness::HostBridge);
        let is_infiniband =
            device.ports.iter().any(|port| port.link_layer == LinkLayer::InfiniBand);
        device.link_layer().is_none()
            && (beside_gpu || is_infiniband && active.is_empty())
            && !active.iter().any(|other| card(other) == card(device))
    };
    let faults = offered.iter().filter(is_missed).map(|device| {
        let name = &device.name;
        let fix = format!(
            "rdma link show {}/1  # then check its cable, its switch and the subnet manager",
            quoted(name)
        );
        Finding::fault("ports", format!("{name} has no active port"), fix)
    });
    or_ok(faults, "ports", format!("{} of {} RDMA devices are active", active.len(), offered.len()))
}

fn nodes(fabric: &Fabric, active: &[&RdmaDevice]) -> Option<Finding> {
    let mut missing: Vec<_> =
        active.iter().filter(|device| device.node.is_none()).map(|device| &*device.name).collect();
    let needs_manager = active.iter().any(|device| device.link_layer() != Some(LinkLayer::Other));
    missing.extend((needs_manager && fabric.connection_manager.is_none()).then_some("rdma_cm"));
    let finding = format!("/dev/infiniband has no node for {}", missing.join(", "));
    (!missing.is_empty())
        .then(|| Finding::fault("nodes", finding, "sudo modprobe -a ib_uverbs rdma_ucm"))
}

fn memlock() -> Finding {
    let fix = "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/memlock.conf  # for a service: LimitMEMLOCK=infinity";
    match memlock_ceiling().unwrap_or(0) {
        RLIM_INFINITY => Finding::ok("memlock", "unlimited"),
        bytes => {
            let finding = format!("this user's containers can pin {} KiB at most", bytes >> 10);
            // Not even a queue pair fits in the old default of 64 KiB.
            if bytes < 1 << 20 {
                Finding::fault("memlock", finding, fix)
            } else {
                Finding::warning("memlock", finding, fix)
            }
        }
    }
}

fn mtu(active: &[&RdmaDevice]) -> Vec<Finding> {
    const LARGEST_PACKET: u32 = 4096 + 104;
    let ports = active
        .iter()
        .flat_map(|device| device.active_ports())
        .filter(|port| port.link_layer == LinkLayer::Ethernet);
    let read = |name: &String| {
        Some((name.clone(), attribute(format!("/sys/class/net/{name}/mtu"))?.parse::<u32>().ok()?))
    };
    let links: BTreeSet<_> = ports.filter_map(|port| read(port.interface.as_ref()?)).collect();
    let small = links.iter().filter(|(_, mtu)| *mtu < LARGEST_PACKET).map(|(name, mtu)| {
        let fix =
            format!("sudo ip link set {} mtu 9000  # and the same on its switch", quoted(name));
        Finding::warning(
            "mtu",
            format!("{name} has {mtu}, so RoCE cannot send its 4096-byte packets"),
            fix,
        )
    });
    if links.is_empty() {
        Vec::new()
    } else {
        or_ok(small, "mtu", "RoCE can send its largest packets")
    }
}

fn gpu_direct(fabric: &Fabric, nvidia: bool) -> Vec<Finding> {
    let has_peer_memory = ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"]
        .iter()
        .any(|name| Path::new("/sys/module").join(name).exists());
    let has_dma_buf =
        attribute(format!("{PROC}/version")).is_some_and(|banner| banner.contains("Open Kernel"));
    let unreachable = (nvidia && !has_peer_memory && !has_dma_buf).then(|| {
        Finding::warning(
            "gpudirect",
            "RDMA cannot reach GPU memory, and copies through the host's",
            "sudo modprobe nvidia-peermem",
        )
    });
    let mut addresses = fabric.gpu_places.iter().filter_map(|place| place.address);
    let is_translated = |address: &PciAddress| {
        attribute(format!("/sys/bus/pci/devices/{address}/iommu_group/type"))
            .is_some_and(|kind| kind.starts_with("DMA"))
    };
    let translated = addresses.find(is_translated).map(|address| {
        let fix = "sudo sed -i 's/^GRUB_CMDLINE_LINUX=\"/&iommu=pt /' /etc/default/grub  # then update GRUB, and reboot";
        Finding::warning("gpudirect", format!("the IOMMU translates for the GPU at {address}"), fix)
    });
    or_ok(unreachable.into_iter().chain(translated), "gpudirect", "RDMA can reach GPU memory")
}

/// With ACS on, a switch sends what a NIC writes to the GPU beside it up through the processor.
fn access_control(fabric: &Fabric, config: &Config) -> Vec<Finding> {
    if !is_root() {
        return vec![Finding::ok("acs", "not checked, as only root can read it")];
    }
    let pairs = pair(&fabric.gpu_places, &usable_rdma(fabric, config));
    let mut ports = BTreeSet::new();
    for gpu in &fabric.gpu_places {
        if let Some((device, Closeness::Switch(shared))) =
            gpu.address.and_then(|address| pairs.get(&address))
        {
            ports.extend(
                [gpu, &device.place]
                    .into_iter()
                    .flat_map(|place| place.bridges.iter().skip(*shared)),
            );
        }
    }
    ports.retain(|port| {
        fs::read(format!("/sys/bus/pci/devices/{port}/config")).is_ok_and(|space| redirects(&space))
    });
    let (count, list) = (ports.len(), words::join(ports, " "));
    let fix = format!(
        "for port in {list}; do sudo setpci -s $port ECAP_ACS+6.w=0000; done  # not where a VM is given these devices"
    );
    let warning = (count > 0).then(|| {
        Finding::warning(
            "acs",
            format!("{count} switch ports send GPU traffic through the processor"),
            fix,
        )
    });
    or_ok(warning, "acs", "off between each GPU and its RDMA device")
}

/// Follows the list of extended capabilities in a device's configuration space to that of ACS.
fn redirects(space: &[u8]) -> bool {
    const ACS: u32 = 0x000d;
    const REDIRECT_REQUESTS_OR_COMPLETIONS: u32 = 0b1100 << 16;
    let word = |at: usize| space.get(at..)?.first_chunk().copied().map(u32::from_le_bytes);
    let offsets = std::iter::successors(Some(0x100), |at| {
        Some((word(*at)? >> 20) as usize).filter(|next| *next >= 0x100)
    });
    let acs = offsets
        .take(space.len() / 8)
        .find(|at| word(*at).is_some_and(|header| header & 0xffff == ACS));
    acs.and_then(|at| word(at + 4))
        .is_some_and(|control| control & REDIRECT_REQUESTS_OR_COMPLETIONS != 0)
}

fn providers(image: &Root, active: &[&RdmaDevice]) -> Vec<Finding> {
    let provider = |device: &&RdmaDevice| {
        let driver = Path::new("/sys/class/infiniband")
            .join(&device.name)
            .join("device/driver")
            .read_link()
            .ok();
        let driver =
            driver.as_ref().and_then(|link| link.file_name()?.to_str()).unwrap_or(&device.name);
        let known = [
            ("mlx5", "mlx5"),
            ("mlx4", "mlx4"),
            ("efa", "efa"),
            ("bnxt", "bnxt_re"),
            ("ice", "irdma"),
            ("rxe", "rxe"),
        ];
        known
            .into_iter()
            .find(|(prefix, _)| driver.starts_with(prefix))
            .map(|(_, provider)| provider)
    };
    let mut needed: BTreeSet<_> = active.iter().filter_map(provider).collect();
    let has = |name: &str| {
        ["/etc", "/usr/etc", "/usr/local/etc"]
            .iter()
            .any(|etc| image.find(format!("{etc}/libibverbs.d/{name}.driver").as_ref()).is_ok())
    };
    needed.retain(|name| !has(name));
    let fix =
        "apt-get install ibverbs-providers  # in the image; on Red Hat: dnf install libibverbs";
    let faults = needed.iter().map(|name| {
        Finding::fault(
            "image",
            format!("it has no verbs provider for {name}, so NCCL would fall back to TCP"),
            fix,
        )
    });
    or_ok(faults, "image", "it has the verbs providers")
}

/// An entry that matches nothing is for the cluster's other nodes.
pub fn networks(config: &Config) -> Vec<Finding> {
    let names: Vec<_> = interfaces()
        .unwrap_or_default()
        .into_iter()
        .map(|link| link.name)
        .filter(|name| config.network_for(name).is_some())
        .collect();
    let check = |name: &String| {
        let mut container = typical_container(false)?;
        container.caller_env = Default::default();
        container.bundle.annotations.insert("gpushim/net".into(), name.clone());
        resolve(&container, config).map(drop)
    };
    let faults = names.iter().filter_map(|name| {
        let fix = format!("ip address show {}; sudoedit {}", quoted(name), quoted(&config.path));
        check(name).err().map(|error| Finding::fault("interfaces", format!("{error:#}"), fix))
    });
    if names.is_empty() || !is_root() {
        Vec::new()
    } else {
        or_ok(faults, "interfaces", format!("{} can be attached", names.join(", ")))
    }
}
