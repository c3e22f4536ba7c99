//! The GPUs and their links, from NVML.

use anyhow::{Context, Result};
use gpushim::node::gpu::{GpuFacts, Mig};
use gpushim::node::nvidia::extras::capability_minor;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    NVML_NVLINK_MAX_LINKS, nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as SWITCH,
};

pub fn read(nvml: &Nvml) -> Result<Vec<GpuFacts>> {
    let mut gpus = Vec::new();
    for index in 0..nvml.device_count().context("NVML cannot count the GPUs")? {
        let device = match nvml.device_by_index(index) {
            Err(NvmlError::NoPermission) => continue,
            device => device.map_err(Into::into),
        };
        // Leaving a failed GPU out would shift the indices of the rest.
        gpus.extend(device.and_then(|device| describe(&device)).with_context(|| {
            format!("NVML cannot read GPU {index} (reset it, or drain it with nvidia-smi)")
        })?);
    }
    gpus.sort_by_key(|gpu| gpu.pci);
    (0..).zip(&mut gpus).for_each(|(order, gpu)| gpu.order = order);
    Ok(gpus)
}

/// The GPU's MIG devices, or else itself.
fn describe(device: &Device) -> Result<Vec<GpuFacts>> {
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
        mig: None,
    };
    if device.mig_mode().is_ok_and(|mode| mode.current == 1) {
        let devices = mig_devices(device, &gpu)?;
        return Ok(if devices.is_empty() { vec![gpu] } else { devices });
    }
    for number in 0..NVML_NVLINK_MAX_LINKS {
        let link = device.link_wrapper_for(number);
        match link.is_active() {
            Ok(true) => {}
            Ok(false) | Err(NvmlError::NotSupported | NvmlError::InvalidArg) => continue,
            Err(error) => return Err(error.into()),
        }
        if ends_at_switch(device, number).unwrap_or(false) {
            gpu.domain = Some(0);
            gpu.links_to_switch += 1;
        } else if let Ok(remote) = link.remote_pci_info() {
            gpu.links.extend(remote.bus_id.parse::<gpushim_config::PciAddress>());
        }
    }
    Ok(vec![gpu])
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
        devices.push(GpuFacts {
            uuid: mig.uuid()?,
            model: mig.name()?,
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
