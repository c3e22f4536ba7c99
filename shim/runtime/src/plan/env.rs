//! The variables that keep CUDA, NCCL and UCX to what was chosen.

use anyhow::{Context, Result, ensure};
use gpushim_config::{GpuSelector, Net, words};
use serde::{Deserialize, Serialize};

use super::{Inputs, Plan, net, rdma};
use crate::allocation::job::{Job, names_no_gpu};
use crate::allocation::{GpuSet, uuid_starts_with};
use crate::node::network::Namespace;
use crate::node::nvidia::VISIBLE_DEVICES;

pub const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

/// The own GPUs, in PCI order, as CUDA numbers them inside the container.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct CudaView(Vec<OwnGpu>);

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct OwnGpu {
    uuid: String,
    /// Among the GPUs that the container can open. vLLM and others cannot read a UUID here.
    ordinal: usize,
}

impl CudaView {
    fn all(&self) -> String {
        words::join(self.0.iter().map(|gpu| gpu.ordinal), ",")
    }

    /// Rewrites a value that counts within the own GPUs, so that it names the same ones.
    pub fn translate(&self, value: &str) -> Result<String> {
        if names_no_gpu(value) {
            return Ok(value.to_owned());
        }
        if value.trim().eq_ignore_ascii_case("all") {
            return Ok(self.all());
        }
        // CUDA reads such a list up to the first entry that names nothing.
        let words = words::split(value)?;
        let ordinals: Vec<usize> = words.iter().map_while(|word| self.ordinal_of(word)).collect();
        ensure!(
            !ordinals.is_empty(),
            "{VISIBLE_DEVICES}={value} names none of the container's own GPUs; count those from 0 \
             (it has {}), or unset it",
            self.0.len()
        );
        Ok(words::join(ordinals, ","))
    }

    fn ordinal_of(&self, word: &str) -> Option<usize> {
        match word.parse().ok()? {
            GpuSelector::Indices(index, last) if index == last => Some(self.0.get(index)?.ordinal),
            GpuSelector::UuidPrefix(prefix) => {
                let mut found = self.0.iter().filter(|gpu| uuid_starts_with(&gpu.uuid, &prefix));
                found.next().filter(|_| found.next().is_none()).map(|gpu| gpu.ordinal)
            }
            _ => None,
        }
    }
}

pub(super) fn hide_other_gpus(
    plan: &mut Plan,
    inputs: &Inputs,
    own: &GpuSet,
    peers: &GpuSet,
) -> Result<()> {
    let (container, all) = (inputs.container, &inputs.inventory.gpus);
    let opens = |gpu: &usize| {
        own.contains(gpu) || peers.contains(gpu) || container.can_open(&all[*gpu].node)
    };
    let open: Vec<usize> = (0..all.len()).filter(opens).collect();
    let ordinal = |gpu: usize| open.partition_point(|other| *other < gpu);
    let current = plan.env(VISIBLE_DEVICES, container);
    // A job's value counts among the caller's GPUs, which are not the container's.
    let job = Job::of(container).filter(|job| job.has_gpus() && job.visible == current);
    if open.len() == own.len() && job.is_none() || open.is_empty() {
        return Ok(());
    }

    let own_gpu =
        |gpu: &usize| OwnGpu { uuid: all[*gpu].facts.uuid.clone(), ordinal: ordinal(*gpu) };
    let view = CudaView(own.iter().map(own_gpu).collect());
    let value = match (job, current) {
        (Some(job), _) => {
            let job_order = job.gpus(all)?;
            let mut gpus: Vec<usize> = own.iter().copied().collect();
            gpus.sort_by_key(|gpu| job_order.iter().position(|other| other == gpu));
            words::join(gpus.into_iter().map(ordinal), ",")
        }
        (None, Some(value)) if !own.is_empty() => {
            view.translate(value).context("the container's environment")?
        }
        (None, _) => view.all(),
    };
    let reason = format!("the own GPUs among the {} that the container can open", open.len());
    plan.set_env(VISIBLE_DEVICES, &value, &reason);
    plan.set_env(DEVICE_ORDER, "PCI_BUS_ID", "the order that those are counted in");
    plan.cuda = Some(view);
    Ok(())
}

/// Sets a library's variable only where the library would choose wrongly, and never over the user's.
pub(super) fn steer_libraries(
    plan: &mut Plan,
    inputs: &Inputs,
    devices: &[rdma::Chosen],
    interfaces: &[net::Chosen],
) {
    let Inputs { container, request, inventory, .. } = *inputs;
    let mut offer = |name: &str, value: String, reason: &str| match plan.env(name, container) {
        None => plan.set_env(name, &value, reason),
        Some(_) => plan.note(name, "left as it was set"),
    };
    let mut names: Vec<&str> = interfaces.iter().map(|interface| &*interface.name).collect();
    if request.net.as_ref().is_some_and(|net| matches!(net.value, Net::Named(_))) {
        // Without the "=", NCCL matches each name as a prefix.
        offer("NCCL_SOCKET_IFNAME", format!("={}", names.join(",")), "the interfaces asked for");
    }

    let others_visible = inventory.fabric.devices.iter().any(|other| {
        !devices.iter().any(|chosen| chosen.device.name == other.name)
            && other.node.as_ref().is_some_and(|node| container.can_open(node))
    });
    if devices.is_empty() || !others_visible {
        return;
    }
    let ports = devices.iter().flat_map(|rdma::Chosen { device, .. }| {
        device.active_ports().map(|port| format!("{}:{}", device.name, port.number))
    });
    let ports = words::join(ports, ",");
    let reason = "the container can open other RDMA devices too";
    offer("NCCL_IB_HCA", format!("={ports}"), reason);
    // A list with no interface in it would turn UCX's TCP off.
    if names.is_empty() {
        let present = match &inventory.network.namespace {
            Namespace::Host => inventory.network.interfaces.as_slice(),
            Namespace::Joined(interfaces) => interfaces,
            Namespace::New => &[],
        };
        let usable =
            present.iter().filter(|link| link.up && link.address.is_some() && link.name != "lo");
        names.extend(usable.map(|link| &*link.name));
    }
    let names = if names.is_empty() { "eth0".into() } else { names.join(",") };
    offer("UCX_NET_DEVICES", format!("{ports},{names}"), reason);
}
