//! Files that keep the driver's libraries away from the host's other GPUs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_core::wire::driver::Content;

use super::overmount::Overmount;
use crate::log::PassOver;
use crate::probe::nvidia::procfs;
use crate::system::files::attribute;
use crate::system::rootfs::Root;

/// EGL and Vulkan list every GPU that the kernel has, unless an application profile masks some.
pub fn gpu_profile(mask: u64) -> (PathBuf, Content) {
    let profile = serde_json::json!({
        "profiles": [{ "name": "gpushim", "settings": ["EGLVisibleDGPUDevices", mask] }],
        "rules": [{ "pattern": [], "profile": "gpushim" }],
    });
    let path = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";
    (path.into(), Content::Text(profile.to_string()))
}

/// While the module's parameters allow it, the driver's libraries create a device node for every GPU of
/// the host. The container is shown a copy that forbids that.
pub fn mask_parameters(image: &Root) -> Result<Option<Overmount>> {
    const ALLOWED: &str = "ModifyDeviceFiles: 1";
    let target = Path::new(procfs::DIR).join("params");
    let Some(handle) = image.find_without_links(&target).pass_over(target.display()) else {
        return Ok(None);
    };
    let Some(text) = attribute(&target).filter(|text| text.contains(ALLOWED)) else {
        return Ok(None);
    };
    fs::write("params", text.replace(ALLOWED, "ModifyDeviceFiles: 0") + "\n")?;
    Ok(Some(Overmount { source: "params".into(), target, handle }))
}
