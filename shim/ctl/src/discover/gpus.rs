//! The GPUs and their links, from NVML.

use anyhow::{Context, Result, bail};
use gpushim::node::gpu::{GpuFacts, Mig};
use gpushim::node::nvidia::Discovery;
use gpushim::node::nvidia::extras::capability_minor;
use gpushim::sys::names_in;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as SWITCH;

/// Current drivers allow more links than the bindings know of.
const MAX_LINKS: u32 = 36;

/// The part of a discovery that is about GPUs.
pub fn read(nvml: &Nvml) -> Result<Discovery> {
    let mut found = Discovery::default();
    for index in 0..nvml.device_count().context("NVML cannot count the GPUs")? {
        let device = match nvml.device_by_index(index) {
            Err(NvmlError::NoPermission) => continue,
            device => device.map_err(Into::into),
        };
        if let Err(error) = device.and_then(|device| add(&mut found, &device)) {
            found.failure = Some(format!(
                "NVML cannot read GPU {index} ({error:#}); reset it, or drain it with nvidia-smi"
            ));
        }
    }
    if let Some(failure) = found.failure.as_ref().filter(|_| found.gpus.is_empty()) {
        bail!("{failure}");
    }
    found.gpus.sort_by_key(|gpu| gpu.pci);
    (0..).zip(&mut found.gpus).for_each(|(order, gpu)| gpu.order = order);
    Ok(found)
}

/// Adds the GPU's MIG devices, or else itself.
fn add(found: &mut Discovery, device: &Device) -> Result<()> {
    let pci = device.pci_info()?.bus_id.parse()?;
    let mut gpu = GpuFacts {
        uuid: device.uuid()?,
        pci,
        card: pci,
        model: device.name()?,
        minor: device.minor_number()?,
        order: 0,
        links: Vec::new(),
        links_to_switch: 0,
        domain: None,
        drm: names_in(format!("/sys/bus/pci/devices/{pci}/drm")),
        mig: None,
    };
    if device.mig_mode().is_ok_and(|mode| mode.current == 1) {
        let devices = mig_devices(device, &gpu)?;
        found.unsettled |= devices.is_empty();
        found.gpus.extend(if devices.is_empty() { vec![gpu] } else { devices });
        return Ok(());
    }
    for number in 0..MAX_LINKS {
        let link = device.link_wrapper_for(number);
        // As for NCCL, a link that cannot be read is no link.
        if !link.is_active().unwrap_or(false) {
            continue;
        }
        if ends_at_switch(device, number).unwrap_or(false) {
            gpu.domain = Some(0);
            gpu.links_to_switch += 1;
        } else if let Ok(remote) = link.remote_pci_info() {
            gpu.links.extend(remote.bus_id.parse::<gpushim_config::PciAddress>());
        }
    }
    found.gpus.push(gpu);
    Ok(())
}

fn mig_devices(device: &Device, parent: &GpuFacts) -> Result<Vec<GpuFacts>> {
    let mut devices = Vec::new();
    for index in 0..device.mig_device_count()? {
        let mig = match device.mig_device_by_index(index) {
            Err(NvmlError::NotFound | NvmlError::NoPermission) => continue,
            mig => mig?,
        };
        let (gpu_instance, compute_instance) = instance_ids(&mig)?;
        let cap = |below: &str| {
            let path = format!("gpu{}/mig/gi{gpu_instance}/{below}access", parent.minor);
            capability_minor(&path)
                .with_context(|| format!("the driver lacks the capability {path}"))
        };
        let caps = [cap("")?, cap(&format!("ci{compute_instance}/"))?];
        let model = mig.name()?;
        devices.push(GpuFacts {
            uuid: mig.uuid()?,
            // Only these profiles can draw.
            drm: if model.contains("gfx") { parent.drm.clone() } else { Vec::new() },
            model,
            mig: Some(Mig { gpu_uuid: parent.uuid.clone(), gpu_instance, compute_instance, caps }),
            ..parent.clone()
        });
    }
    Ok(devices)
}

/// The wrapper has no call for these.
fn instance_ids(mig: &Device) -> Result<(u32, u32), NvmlError> {
    let library = mig.nvml().lib();
    let [gpu, compute] =
        [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(
            |call| {
                let mut id = 0;
                // SAFETY: the handle lives as long as `mig`, and NVML writes one number through the pointer.
                nvml_try(unsafe { nvml_sym(call.as_ref())?(mig.handle(), &mut id) }).map(|()| id)
            },
        );
    Ok((gpu?, compute?))
}

/// The wrapper's `remote_device_type` drops the answer, so NVML is asked directly.
fn ends_at_switch(device: &Device, link: u32) -> Result<bool, NvmlError> {
    let ask = nvml_sym(device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref())?;
    let mut remote_type = 0;
    // SAFETY: the handle lives as long as `device`, and NVML writes one enum through the pointer.
    nvml_try(unsafe { ask(device.handle(), link, &mut remote_type) })?;
    Ok(remote_type == SWITCH)
}
