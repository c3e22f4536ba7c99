//! The GPUs and their NVLinks, from NVML.

use anyhow::{Context, Result, bail};
use gpushim_config::PciAddress;
use gpushim_core::wire::inventory::{Discovery, GpuInfo};
use gpushim_host::log::PassOver;
use gpushim_host::system::files::names_in;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as SWITCH;
use tracing::debug;

use super::mig;

/// Current drivers allow more links per GPU than the constant in the bindings does.
const MAX_LINKS: u32 = 36;

/// Fills in the GPU fields of a `Discovery`. A failed GPU is an error only if no other GPU works.
pub fn read(nvml: &Nvml) -> Result<Discovery> {
    let mut found = Discovery::default();
    let count = nvml.device_count().context("NVML cannot count the GPUs")?;
    debug!("NVML counts {count} GPUs");
    for index in 0..count {
        let added = match nvml.device_by_index(index) {
            Ok(device) => add(&mut found, &device),
            Err(NvmlError::NoPermission) => {
                debug!("skipping GPU {index}, which the caller may not open");
                continue;
            }
            Err(error) => Err(error.into()),
        };
        if let Err(error) = added {
            debug!("NVML cannot read GPU {index}: {error:#}");
            found.failure = Some(format!(
                "NVML cannot read GPU {index} ({error:#}); reset it, or drain it with nvidia-smi"
            ));
        }
    }
    if found.gpus.is_empty()
        && let Some(failure) = &found.failure
    {
        bail!("{failure}");
    }
    found.gpus.sort_by_key(|gpu| gpu.pci);
    for (order, gpu) in (0..).zip(&mut found.gpus) {
        gpu.order = order;
    }
    Ok(found)
}

/// Adds the GPU's MIG devices if it has any, and otherwise the GPU itself.
fn add(found: &mut Discovery, device: &Device) -> Result<()> {
    let pci = device.pci_info()?.bus_id.parse()?;
    let mut gpu = GpuInfo {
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
    debug!("NVML reports {} ({}) at {pci}, minor {}", gpu.uuid, gpu.model, gpu.minor);
    let mig_mode = device.mig_mode().pass_over(format_args!("cannot read the MIG mode of {pci}"));
    if mig_mode.is_some_and(|mode| mode.current == 1) {
        let devices = mig::devices(device, &gpu)?;
        if !devices.is_empty() {
            found.gpus.extend(devices);
            return Ok(());
        }
        found.unsettled = true;
    } else {
        read_links(device, &mut gpu);
    }
    found.gpus.push(gpu);
    Ok(())
}

/// Fills in the GPU's NVLinks. As in NCCL, a link that cannot be read counts as absent.
fn read_links(device: &Device, gpu: &mut GpuInfo) {
    for number in 0..MAX_LINKS {
        let name = format!("NVLink {number} of {}", gpu.pci);
        let link = device.link_wrapper_for(number);
        if link.is_active().pass_over(format_args!("cannot read the state of {name}")) != Some(true)
        {
            continue;
        }
        let is_switch = ends_at_switch(device, number);
        if is_switch.pass_over(format_args!("cannot read the remote type of {name}")) == Some(true)
        {
            debug!("{name} ends at an NVSwitch");
            gpu.domain = Some(0);
            gpu.links_to_switch += 1;
        } else if let Some(remote) =
            link.remote_pci_info().pass_over(format_args!("cannot follow {name}"))
        {
            debug!("{name} ends at {}", remote.bus_id);
            gpu.links.extend(
                remote.bus_id.parse::<PciAddress>().pass_over("cannot parse a PCI address"),
            );
        }
    }
}

/// Calls NVML directly, because nvml-wrapper's `remote_device_type` discards the answer.
fn ends_at_switch(device: &Device, link: u32) -> Result<bool, NvmlError> {
    let ask = nvml_sym(device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref())?;
    let mut remote_type = 0;
    // SAFETY: the handle lives as long as `device`, and NVML writes one enum through the pointer.
    nvml_try(unsafe { ask(device.handle(), link, &mut remote_type) })?;
    Ok(remote_type == SWITCH)
}
