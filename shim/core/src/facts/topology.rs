//! NCCL's topology files, in which a cloud describes the PCI tree that its hypervisor flattens.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_config::PciAddress;
use roxmltree::{Document, Node};

use super::pci::PciPath;
use super::rdma::Fabric;

pub struct Topology {
    pub file: PathBuf,
    gpus: Vec<PciPath>,
    nics: Vec<PciPath>,
}

impl Topology {
    pub fn parse(file: &Path, text: &str) -> Result<Self> {
        const DISPLAY_CLASS: &str = "0x03";
        const NETWORK_CLASS: &str = "0x02";
        let document = Document::parse(text)?;
        let of_class = |prefix: &str| -> Vec<PciPath> {
            let is_wanted = |node: &Node| {
                node.attribute("class").is_some_and(|class| class.starts_with(prefix))
            };
            document.descendants().filter(is_wanted).filter_map(pci_path).collect()
        };
        Ok(Self { file: file.into(), gpus: of_class(DISPLAY_CLASS), nics: of_class(NETWORK_CLASS) })
    }

    /// A cloud image has a file for each kind of machine. This picks, among those that list exactly
    /// the host's GPUs, the one that lists most of its RDMA devices and the fewest others.
    pub fn best_fit(candidates: impl Iterator<Item = Self>, fabric: &Fabric) -> Option<Self> {
        let ranked = candidates.filter_map(|topology| {
            let lists = |path: &PciPath| topology.find(path).is_some();
            let known_nics = fabric.devices.iter().filter(|nic| lists(&nic.pci)).count();
            let same_gpus =
                topology.gpus.len() == fabric.gpu_paths.len() && fabric.gpu_paths.iter().all(lists);
            let rank = (Reverse(known_nics), topology.nics.len());
            (same_gpus && known_nics > 0).then_some((rank, topology))
        });
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, topology)| topology)
    }

    /// Replaces the PCI paths from sysfs with the file's, for each device that the file lists.
    pub fn apply_to(self, fabric: &mut Fabric) {
        let nics = fabric.devices.iter_mut().map(|device| &mut device.pci);
        for path in fabric.gpu_paths.iter_mut().chain(nics) {
            if let Some(listed) = self.find(path) {
                path.clone_from(listed);
            }
        }
        fabric.topology = Some(self.file);
    }

    fn find(&self, path: &PciPath) -> Option<&PciPath> {
        self.gpus.iter().chain(&self.nics).find(|listed| listed.address == path.address)
    }
}

fn pci_path(device: Node) -> Option<PciPath> {
    let numa_node = device.ancestors().find_map(|node| node.attribute("numaid"))?;
    let switches = device.ancestors().skip(1).filter_map(|node| node.attribute("busid"));
    // In NCCL's model, a processor takes the place of the host bridge.
    let mut bridges: Vec<String> =
        switches.map(String::from).chain([format!("cpu{numa_node}")]).collect();
    bridges.reverse();
    let address = PciAddress::parse(device.attribute("busid")?)?;
    Some(PciPath { address: Some(address), bridges, numa_node: numa_node.parse().ok() })
}
