//! A GPU's MIG devices, from NVML.

use anyhow::{Context, Result};
use gpushim_core::wire::inventory::{GpuInfo, Mig};
use gpushim_host::probe::nvidia::procfs::capability_minor;
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use tracing::debug;

/// The MIG devices of `device` that the caller may use. `parent` describes the whole GPU.
pub fn devices(device: &Device, parent: &GpuInfo) -> Result<Vec<GpuInfo>> {
    let mut devices = Vec::new();
    for index in 0..device.mig_device_count()? {
        match device.mig_device_by_index(index) {
            Err(error @ (NvmlError::NotFound | NvmlError::NoPermission)) => {
                debug!("skipping MIG device {index} of {}: {error}", parent.pci);
            }
            mig => devices.push(describe(&mig?, parent)?),
        }
    }
    Ok(devices)
}

fn describe(mig: &Device, parent: &GpuInfo) -> Result<GpuInfo> {
    let (gpu_instance, compute_instance) = instance_ids(mig)?;
    let capability = |path: String| {
        capability_minor(&path).with_context(|| format!("the driver lacks the capability {path}"))
    };
    let instance_dir = format!("gpu{}/mig/gi{gpu_instance}", parent.minor);
    let caps = [
        capability(format!("{instance_dir}/access"))?,
        capability(format!("{instance_dir}/ci{compute_instance}/access"))?,
    ];
    let model = mig.name()?;
    let uuid = mig.uuid()?;
    debug!("NVML reports MIG device {uuid} ({model}) on {}", parent.pci);
    Ok(GpuInfo {
        uuid,
        // Only the "gfx" profiles support graphics, so only they get DRM device nodes.
        drm: if model.contains("gfx") { parent.drm.clone() } else { Vec::new() },
        model,
        mig: Some(Mig { gpu_uuid: parent.uuid.clone(), gpu_instance, compute_instance, caps }),
        ..parent.clone()
    })
}

/// The GPU instance and the compute instance. nvml-wrapper has no method for either.
fn instance_ids(mig: &Device) -> Result<(u32, u32), NvmlError> {
    let library = mig.nvml().lib();
    let get_gpu_instance = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let get_compute_instance = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let (mut gpu_instance, mut compute_instance) = (0, 0);
    // SAFETY: the handle lives as long as `mig`, and each call writes one number to its pointer.
    unsafe {
        nvml_try(get_gpu_instance(mig.handle(), &mut gpu_instance))?;
        nvml_try(get_compute_instance(mig.handle(), &mut compute_instance))?;
    }
    Ok((gpu_instance, compute_instance))
}
