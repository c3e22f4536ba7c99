//! The GPUs and their links, from NVML.

use anyhow::{Context, Result};
use gpushim::node::nvidia::GpuFacts;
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
        gpus.push(device.and_then(|device| describe(&device)).with_context(|| {
            format!("NVML cannot read GPU {index} (reset it, or drain it with nvidia-smi)")
        })?);
    }
    gpus.sort_by_key(|gpu| gpu.pci);
    Ok(gpus)
}

fn describe(device: &Device) -> Result<GpuFacts> {
    let mut gpu = GpuFacts {
        uuid: device.uuid()?,
        pci: device.pci_info()?.bus_id.parse()?,
        model: device.name()?,
        minor: device.minor_number()?,
        nvlink: Vec::new(),
        nvswitch: false,
    };
    for number in 0..NVML_NVLINK_MAX_LINKS {
        let link = device.link_wrapper_for(number);
        match link.is_active() {
            Ok(true) => {}
            Ok(false) | Err(NvmlError::NotSupported | NvmlError::InvalidArg) => continue,
            Err(error) => return Err(error.into()),
        }
        if ends_at_switch(device, number).unwrap_or(false) {
            gpu.nvswitch = true;
        } else if let Ok(remote) = link.remote_pci_info() {
            gpu.nvlink.extend(remote.bus_id.parse::<gpushim_config::PciAddress>());
        }
    }
    gpu.nvlink.sort();
    gpu.nvlink.dedup();
    Ok(gpu)
}

/// The wrapper's `remote_device_type` drops the answer, so NVML is asked directly.
fn ends_at_switch(device: &Device, link: u32) -> Result<bool, NvmlError> {
    let ask = nvml_sym(device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref())?;
    let mut remote_type = 0;
    // SAFETY: the handle lives as long as `device`, and NVML writes one enum through the pointer.
    nvml_try(unsafe { ask(device.handle(), link, &mut remote_type) })?;
    Ok(remote_type == SWITCH)
}
