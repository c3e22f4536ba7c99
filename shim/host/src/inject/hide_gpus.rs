//! Files that keep the driver's libraries away from the host's other GPUs.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::overmount::Overmount;
use crate::log::PassOver;
use crate::probe::nvidia::procfs;
use crate::system::files::attribute;
use crate::system::rootfs::Root;

pub const PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";

/// EGL and Vulkan list every GPU that the kernel has, unless an application profile masks some.
pub fn gpu_profile(mask: u64) -> String {
    let profile = serde_json::json!({
        "profiles": [{ "name": "gpushim", "settings": ["EGLVisibleDGPUDevices", mask] }],
        "rules": [{ "pattern": [], "profile": "gpushim" }],
    });
    profile.to_string()
}

/// While the module's parameters allow it, the driver's libraries create a device node for every GPU of
/// the host. The container is shown a copy that forbids that.
pub fn mask_parameters(image: &Root, dir: &Path) -> Result<Option<Overmount>> {
    const ALLOWED: &str = "ModifyDeviceFiles: 1";
    let target = Path::new(procfs::DIR).join("params");
    let Some(handle) = image.find_without_links(&target).pass_over(target.display()) else {
        return Ok(None);
    };
    let Some(text) = attribute(&target).filter(|text| text.contains(ALLOWED)) else {
        return Ok(None);
    };
    let source = dir.join("params");
    fs::write(&source, text.replace(ALLOWED, "ModifyDeviceFiles: 0") + "\n")?;
    Ok(Some(Overmount { source, target, handle }))
}
