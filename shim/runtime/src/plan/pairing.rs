//! Pairing every GPU of the node with an RDMA device.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use gpushim_config::PciAddress;

use crate::node::pci::{Closeness, Place};
use crate::node::rdma::RdmaDevice;

/// For each GPU, the nearest of `devices`. All are of one link layer, since ranks on different
/// fabrics cannot reach each other: the one that PCIe ties to the GPUs, else the one with a device
/// for each, else InfiniBand. A NUMA node says nothing here, as a management NIC is in one too.
///
/// The result depends on the node and on `devices`, never on who else is running.
pub fn pair<'a>(
    gpus: &[Place],
    devices: &[&'a RdmaDevice],
) -> HashMap<PciAddress, (&'a RdmaDevice, Closeness)> {
    let layers: BTreeSet<_> = devices.iter().filter_map(|device| device.link_layer()).collect();
    let candidates = layers.into_iter().map(|layer| {
        let mut fabric = devices.to_vec();
        fabric.retain(|device| device.link_layer() == Some(layer));
        let cards = fabric.iter().filter(|device| !device.is_virtual).count();
        let enough = if cards > 0 { cards } else { fabric.len() } >= gpus.len();
        let pairs = pair_off(gpus, &fabric);
        let at_least = |level| pairs.iter().filter(|(_, closeness)| *closeness >= level).count();
        let nearness = [Closeness::Switch(0), Closeness::HostBridge].map(at_least);
        ((nearness, enough, layer), pairs)
    });
    let pairs = candidates.max_by_key(|(rank, _)| *rank).into_iter().flat_map(|(_, pairs)| pairs);
    gpus.iter().zip(pairs).filter_map(|(gpu, pair)| Some((gpu.address?, pair))).collect()
}

/// Among equally near devices a GPU takes a card, as its virtual functions are there to be handed to
/// others; then the fastest, as a slower one is most often the storage fabric's; then the least used;
/// and then the first in PCI order.
fn pair_off<'a>(gpus: &[Place], devices: &[&'a RdmaDevice]) -> Vec<(&'a RdmaDevice, Closeness)> {
    let nearest = |gpu: &Place| devices.iter().map(|device| gpu.closeness(&device.place)).max();
    // A GPU with a device on its own switch chooses before one that only shares its NUMA node.
    let mut turns: Vec<usize> = (0..gpus.len()).collect();
    turns.sort_by_cached_key(|gpu| Reverse(nearest(&gpus[*gpu])));

    let mut users = vec![0usize; devices.len()];
    let mut pairs = vec![None; gpus.len()];
    for gpu in turns {
        let closeness = |device: usize| gpus[gpu].closeness(&devices[device].place);
        let best = (0..devices.len()).min_by_key(|device| {
            let rank = (closeness(*device), !devices[*device].is_virtual, devices[*device].rate());
            (Reverse(rank), users[*device])
        });
        if let Some(device) = best {
            users[device] += 1;
            pairs[gpu] = Some((devices[device], closeness(device)));
        }
    }
    pairs.into_iter().flatten().collect()
}
