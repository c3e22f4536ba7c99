//! The vendors' variables in the container's environment.

use anyhow::{Context, Result, bail};
use gpushim_cdi::QualifiedName;
use gpushim_cdi::bundle::Env;
use gpushim_config::{Gpus, words};

use super::{Asked, Request, origin};

const NVIDIA: &str = "NVIDIA_VISIBLE_DEVICES";

pub(super) struct VisibleDevices {
    pub gpus: Option<Asked<Gpus>>,
    pub cdi: Vec<QualifiedName>,
}

/// `NVIDIA_VISIBLE_DEVICES`, unless it is unset, empty or `void`.
pub(super) fn visible_devices(env: &Env) -> Result<Option<VisibleDevices>> {
    let Some(value) = env.get(NVIDIA).filter(|value| asks(value)) else { return Ok(None) };
    let origin = origin(NVIDIA, value);
    let parse = || -> Result<_> {
        let (cdi, plain): (Vec<_>, Vec<_>) =
            words::split(value)?.into_iter().partition(|word| word.contains('='));
        let gpus = (!plain.is_empty()).then(|| plain.join(",").parse()).transpose()?;
        Ok(Some(VisibleDevices {
            gpus: gpus.map(|value| Asked { value, origin: origin.clone() }),
            cdi: cdi.into_iter().map(str::parse).collect::<Result<_>>()?,
        }))
    };
    parse().with_context(|| origin.clone())
}

/// Ignoring one of these would start the container with less than it asked for.
pub(super) fn refuse_unsupported(env: &Env, request: &Request) -> Result<()> {
    let wants_gpus = request.vendor_gpus.is_some()
        || request.gpus.as_ref().is_some_and(|gpus| gpus.value != Gpus::None);
    let unsupported = [
        ("AMD_VISIBLE_DEVICES", request.gpus.is_none()),
        ("MELLANOX_VISIBLE_DEVICES", request.rdma.is_none()),
        ("NVIDIA_MOFED", wants_gpus && request.rdma.is_none()),
        ("NVIDIA_GDS", wants_gpus),
        ("NVIDIA_GDRCOPY", wants_gpus),
        ("NVIDIA_NVSWITCH", wants_gpus),
        ("NVIDIA_IMEX_CHANNELS", wants_gpus),
        ("NVIDIA_MIG_CONFIG_DEVICES", wants_gpus),
        ("NVIDIA_MIG_MONITOR_DEVICES", wants_gpus),
    ];
    for (name, applies) in unsupported {
        let is_off = |value: &str| ["none", "disabled"].contains(&&*value.trim().to_lowercase());
        if let Some(value) = env.get(name).filter(|value| applies && asks(value) && !is_off(value))
        {
            bail!("{}: this version cannot honour that variable; unset it", origin(name, value));
        }
    }
    Ok(())
}

fn asks(value: &str) -> bool {
    let is_void = |word: &&str| word.eq_ignore_ascii_case("void");
    !words::split(value).is_ok_and(|words| words.iter().all(is_void))
}
