//! Pairing every GPU of the host with its nearest RDMA device.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpushim_config::PciAddress;

use crate::facts::pci::{Closeness, PciPath};
use crate::facts::rdma::{LinkLayer, RdmaDevice};

type Pair<'a> = (&'a RdmaDevice, Closeness);

/// How likely the devices of one link layer are to be the compute fabric. The fields are compared in
/// order. Sharing a NUMA node does not count, because a management NIC does that too.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FabricRank {
    gpus_with_device_on_switch: usize,
    gpus_with_device_on_host_bridge: usize,
    has_device_for_each_gpu: bool,
    link_layer: LinkLayer,
}

/// Returns the nearest of `devices` for each GPU, by the GPU's address.
///
/// All the chosen devices have one link layer, because ranks on different fabrics cannot reach each
/// other. The result depends only on the hardware, and never on which containers are running.
pub fn pair<'a>(gpus: &[PciPath], devices: &[&'a RdmaDevice]) -> BTreeMap<PciAddress, Pair<'a>> {
    let layers: BTreeSet<_> = devices.iter().filter_map(|device| device.link_layer()).collect();
    let candidates = layers.into_iter().map(|link_layer| {
        let mut fabric = devices.to_vec();
        fabric.retain(|device| device.link_layer() == Some(link_layer));
        let pairs = pair_within(gpus, &fabric);
        let at_least = |level| pairs.iter().filter(|(_, closeness)| *closeness >= level).count();
        // Virtual functions count only in a virtual machine, which has nothing else.
        let cards = fabric.iter().filter(|device| !device.is_virtual).count();
        let count = if cards > 0 { cards } else { fabric.len() };
        let rank = FabricRank {
            gpus_with_device_on_switch: at_least(Closeness::Switch(0)),
            gpus_with_device_on_host_bridge: at_least(Closeness::HostBridge),
            has_device_for_each_gpu: count >= gpus.len(),
            link_layer,
        };
        (rank, pairs)
    });
    let best = candidates.max_by(|(a, _), (b, _)| a.cmp(b)).map(|(_, pairs)| pairs);
    let pairs = gpus.iter().zip(best.unwrap_or_default());
    pairs.filter_map(|(gpu, pair)| Some((gpu.address?, pair))).collect()
}

/// Returns a pair for each GPU, in order. Among equally near devices, a GPU prefers:
///
/// 1. a physical card, because virtual functions are there to be handed to others;
/// 2. the fastest, because a slower device usually serves storage;
/// 3. the one that the fewest GPUs have taken;
/// 4. the first in PCI order.
fn pair_within<'a>(gpus: &[PciPath], devices: &[&'a RdmaDevice]) -> Vec<Pair<'a>> {
    // A GPU with a device on its switch chooses before a GPU that only shares that device's NUMA node.
    let nearest = |gpu: &PciPath| devices.iter().map(|device| gpu.closeness(&device.pci)).max();
    let mut turns: Vec<usize> = (0..gpus.len()).collect();
    turns.sort_by_cached_key(|gpu| Reverse(nearest(&gpus[*gpu])));

    let mut users = vec![0usize; devices.len()];
    let mut pairs = vec![None; gpus.len()];
    for gpu in turns {
        let closeness = |device: usize| gpus[gpu].closeness(&devices[device].pci);
        let best = (0..devices.len()).min_by_key(|device| {
            let merit = (closeness(*device), !devices[*device].is_virtual, devices[*device].rate());
            (Reverse(merit), users[*device])
        });
        if let Some(device) = best {
            users[device] += 1;
            pairs[gpu] = Some((devices[device], closeness(device)));
        }
    }
    pairs.into_iter().flatten().collect()
}
