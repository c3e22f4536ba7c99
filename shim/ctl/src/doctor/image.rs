//! Checks that an image has a libibverbs provider for each of the host's RDMA devices.

use std::collections::BTreeSet;
use std::path::Path;

use gpushim_core::facts::rdma::RdmaDevice;
use gpushim_host::log::PassOver;
use gpushim_host::system::rootfs::Root;

use super::finding::{Finding, problems_or_ok};

/// The start of a kernel driver's name, and the provider that its devices need.
const PROVIDERS: [(&str, &str); 6] = [
    ("mlx5", "mlx5"),
    ("mlx4", "mlx4"),
    ("efa", "efa"),
    ("bnxt", "bnxt_re"),
    ("ice", "irdma"),
    ("rxe", "rxe"),
];

pub fn check(image: &Root, devices: &[&RdmaDevice]) -> Vec<Finding> {
    let needed: BTreeSet<_> = devices.iter().filter_map(|device| provider_for(device)).collect();
    let mut faults = Vec::new();
    for provider in needed {
        if !has_provider(image, provider) {
            faults.push(Finding::fault(
                "image",
                format!(
                    "the image has no verbs provider for {provider}, so NCCL would fall back to TCP"
                ),
                "apt-get install ibverbs-providers  \
                 # in the image; on Red Hat: dnf install libibverbs",
            ));
        }
    }
    problems_or_ok(faults, "image", "the image has the verbs providers")
}

fn provider_for(device: &RdmaDevice) -> Option<&'static str> {
    let link = Path::new("/sys/class/infiniband").join(&device.name).join("device/driver");
    let target = link.read_link().pass_over(format_args!("cannot read {}", link.display()));
    // A software device such as rxe0 has no driver link, but is usually named after its driver.
    let driver =
        target.as_ref().and_then(|path| path.file_name()?.to_str()).unwrap_or(&device.name);
    let (_, provider) = PROVIDERS.into_iter().find(|(prefix, _)| driver.starts_with(prefix))?;
    Some(provider)
}

fn has_provider(image: &Root, provider: &str) -> bool {
    ["/etc", "/usr/etc", "/usr/local/etc"]
        .iter()
        .any(|etc| image.find(format!("{etc}/libibverbs.d/{provider}.driver").as_ref()).is_ok())
}
