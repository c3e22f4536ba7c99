//! NCCL's topology files, in which a cloud describes the PCI tree that its hypervisor flattens.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::files;
use gpushim_config::PciAddress;
use roxmltree::{Document, Node};

use super::pci::Place;
use crate::sys::{attribute, names_in};

/// Where Azure's images and AWS's NCCL plugin keep theirs, one for each kind of machine.
const DIRS: [&str; 4] = [
    "/opt/microsoft",
    "/opt/amazon/ofi-nccl/share/aws-ofi-nccl/xml",
    "/opt/aws-ofi-nccl/share/aws-ofi-nccl/xml",
    "/var/run/nvidia-topologyd",
];

pub struct Topology {
    pub file: PathBuf,
    gpus: Vec<Place>,
    nics: Vec<Place>,
}

impl Topology {
    pub fn read(file: &Path) -> Result<Self> {
        let parse = || Self::parse(file, str::from_utf8(&files::read(file, 1 << 20)?)?);
        parse().with_context(|| format!("cannot read the topology file {}", file.display()))
    }

    fn parse(file: &Path, text: &str) -> Result<Self> {
        let document = Document::parse(text)?;
        let of_class = |prefix: &str| -> Vec<Place> {
            let is_wanted = |node: &Node| {
                node.attribute("class").is_some_and(|class| class.starts_with(prefix))
            };
            document.descendants().filter(is_wanted).filter_map(place).collect()
        };
        Ok(Self { file: file.into(), gpus: of_class("0x03"), nics: of_class("0x02") })
    }

    /// The file that lists this node's GPUs and is closest to listing its RDMA devices.
    pub fn find(gpus: &[Place], nics: &[&Place]) -> Option<Self> {
        let named = attribute("/etc/nccl.conf").and_then(|text| {
            text.lines()
                .find_map(|line| Some(PathBuf::from(line.trim().strip_prefix("NCCL_TOPO_FILE=")?)))
        });
        let in_dirs = DIRS
            .iter()
            .flat_map(|dir| names_in(dir).into_iter().map(move |name| Path::new(dir).join(name)));
        let files = named
            .into_iter()
            .chain(in_dirs.filter(|file| file.extension().is_some_and(|e| e == "xml")));
        let fitting = files.filter_map(|file| Self::read(&file).ok()).filter_map(|topology| {
            let known = nics.iter().filter(|nic| topology.place_of(nic).is_some()).count();
            let same_gpus = topology.gpus.len() == gpus.len()
                && gpus.iter().all(|gpu| topology.place_of(gpu).is_some());
            (same_gpus && known > 0).then_some(((Reverse(known), topology.nics.len()), topology))
        });
        fitting.min_by_key(|(rank, _)| *rank).map(|(_, topology)| topology)
    }

    /// Where the file puts the device that sysfs has at `place`.
    pub fn place_of(&self, place: &Place) -> Option<&Place> {
        self.gpus.iter().chain(&self.nics).find(|listed| listed.address == place.address)
    }
}

fn place(device: Node) -> Option<Place> {
    let numa_node = device.ancestors().find_map(|node| node.attribute("numaid"))?;
    let switches = device.ancestors().skip(1).filter_map(|node| node.attribute("busid"));
    // NCCL takes a processor for a host bridge.
    let mut bridges: Vec<String> =
        switches.map(String::from).chain([format!("cpu{numa_node}")]).collect();
    bridges.reverse();
    let address = PciAddress::parse(device.attribute("busid")?)?;
    Some(Place { address: Some(address), bridges, numa_node: numa_node.parse().ok() })
}
