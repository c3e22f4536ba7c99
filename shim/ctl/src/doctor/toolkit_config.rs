//! Checks for options in the configuration of NVIDIA's toolkit that change how a request is read.
//! gpushim does not follow that file, so a site that relied on one must be told.

use std::fs;
use std::path::Path;

use gpushim_config::Config;
use gpushim_core::request::cdi;
use gpushim_host::log::PassOver;
use toml_edit::{DocumentMut, Item};

use super::finding::Finding;

const FILE: &str = "/etc/nvidia-container-runtime/config.toml";

struct ToolkitOption {
    /// The tables and the key, joined by dots.
    key: &'static str,
    /// Whether gpushim behaves otherwise than this value says.
    differs: fn(&Item, &Config) -> bool,
    what_gpushim_does: &'static str,
}

const OPTIONS: [ToolkitOption; 7] = [
    ToolkitOption {
        key: "accept-nvidia-visible-devices-envvar-when-unprivileged",
        differs: |value, _| value.as_bool() == Some(false),
        what_gpushim_does: "limits a pod or a job to its allocation, and lets any other container ask",
    },
    ToolkitOption {
        key: "supported-driver-capabilities",
        differs: |value, _| {
            let all = ["compute", "display", "graphics", "ngx", "utility", "video"];
            value
                .as_str()
                .is_some_and(|list| list != "all" && !all.iter().all(|c| list.contains(c)))
        },
        what_gpushim_does: "gives all of the driver's 64-bit libraries",
    },
    ToolkitOption {
        key: "features.ignore-imex-channel-requests",
        differs: |value, _| value.as_bool() == Some(true),
        what_gpushim_does: "gives a pod IMEX channels only with a grant, and lets any other container ask",
    },
    ToolkitOption {
        key: "nvidia-container-runtime.mode",
        differs: |value, _| value.as_str() == Some("csv"),
        what_gpushim_does: "does not support Jetson",
    },
    ToolkitOption {
        key: "nvidia-container-runtime.modes.cdi.default-kind",
        differs: |value, _| value.as_str().is_some_and(|kind| !kind.ends_with("nvidia.com/gpu")),
        what_gpushim_does: "takes a plain name for one of the host's GPUs",
    },
    ToolkitOption {
        key: "nvidia-container-runtime.modes.cdi.annotation-prefixes",
        differs: |value, _| strings(value).any(|prefix| !cdi::is_annotation(prefix)),
        what_gpushim_does: "reads only cdi.k8s.io/ and nvidia.cdi.k8s.io/",
    },
    ToolkitOption {
        key: "nvidia-container-runtime.modes.cdi.spec-dirs",
        differs: |value, config| {
            strings(value).any(|dir| !config.cdi_dirs.iter().any(|known| known == Path::new(dir)))
        },
        what_gpushim_does: "reads the directories in its own cdi_dirs",
    },
];

pub fn check(config: &Config) -> Vec<Finding> {
    let text = fs::read_to_string(FILE).pass_over(FILE).unwrap_or_default();
    let document = text.parse::<DocumentMut>().pass_over(FILE).unwrap_or_default();
    let finding = |option: &ToolkitOption| {
        let ToolkitOption { key, differs, what_gpushim_does } = option;
        let value = key.split('.').try_fold(document.as_item(), |table, name| table.get(name))?;
        let problem = format!("{key} in {FILE} has no effect; gpushim {what_gpushim_does}");
        differs(value, config)
            .then(|| Finding::warning("toolkit config", problem, format!("sudoedit {FILE}")))
    };
    OPTIONS.iter().filter_map(finding).collect()
}

fn strings(value: &Item) -> impl Iterator<Item = &str> {
    value.as_array().into_iter().flatten().filter_map(|item| item.as_str())
}
