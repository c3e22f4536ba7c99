//! The CDI format. As in the reference library, an empty string or list is the same as none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    pub cdi_version: String,
    pub kind: String,
    #[serde(skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    pub devices: Vec<Device>,
    /// Edits that are applied once, if any of the spec's devices is requested.
    #[serde(skip_serializing_if = "is_default")]
    pub container_edits: ContainerEdits,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    pub container_edits: ContainerEdits,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ContainerEdits {
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "is_default")]
    pub net_devices: Vec<NetDevice>,
    #[serde(skip_serializing_if = "is_default")]
    pub hooks: Vec<Hook>,
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "is_default")]
    pub intel_rdt: Option<IntelRdt>,
    #[serde(skip_serializing_if = "is_default")]
    pub additional_gids: Vec<u32>,
}

impl ContainerEdits {
    pub fn is_empty(&self) -> bool {
        is_default(self)
    }

    pub fn append(&mut self, other: Self) {
        self.env.extend(other.env);
        self.device_nodes.extend(other.device_nodes);
        self.net_devices.extend(other.net_devices);
        self.hooks.extend(other.hooks);
        self.mounts.extend(other.mounts);
        self.intel_rdt = other.intel_rdt.or(self.intel_rdt.take());
        self.additional_gids.extend(other.additional_gids);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: PathBuf,
    #[serde(skip_serializing_if = "is_default")]
    pub host_path: Option<PathBuf>,
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub node_type: Option<NodeType>,
    #[serde(skip_serializing_if = "is_default")]
    pub major: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub minor: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub file_mode: Option<u32>,
    /// Letters of `rwm`, or `none`. Empty means `rwm`.
    #[serde(skip_serializing_if = "is_default")]
    pub permissions: String,
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub gid: Option<u32>,
}

impl DeviceNode {
    /// The path of the host's device node that this one stands for.
    pub fn on_host(&self) -> &Path {
        self.host_path.as_deref().unwrap_or(&self.path)
    }

    pub fn is_same_device(&self, other: &Self) -> bool {
        (self.node_type, self.major, self.minor) == (other.node_type, other.major, other.minor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum NodeType {
    #[serde(rename = "b")]
    Block,
    #[serde(rename = "c")]
    Char,
    #[serde(rename = "u")]
    Unbuffered,
    #[serde(rename = "p")]
    Fifo,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    #[serde(skip_serializing_if = "is_default")]
    pub options: Vec<String>,
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub fs_type: Option<String>,
    /// In a user namespace, a spec's bind mounts are ID-mapped. This turns that off, because not
    /// every caller or filesystem supports it.
    #[serde(skip)]
    pub never_idmapped: bool,
}

impl Mount {
    /// A bind mount with `nosuid`, `nodev` and `noexec`. `access` is `ro` or `rw`.
    pub fn bind(from: impl Into<PathBuf>, to: impl Into<PathBuf>, access: &str) -> Self {
        let options = ["rbind", access, "nosuid", "nodev", "noexec", "rprivate"];
        Self {
            host_path: from.into(),
            container_path: to.into(),
            options: options.map(String::from).into(),
            fs_type: Some("bind".into()),
            never_idmapped: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: HookStage,
    pub path: PathBuf,
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum HookStage {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

impl HookStage {
    pub const ALL: [Self; 6] = [
        Self::Prestart,
        Self::CreateRuntime,
        Self::CreateContainer,
        Self::StartContainer,
        Self::Poststart,
        Self::Poststop,
    ];

    /// The stage's key in a bundle's `hooks`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Prestart => "prestart",
            Self::CreateRuntime => "createRuntime",
            Self::CreateContainer => "createContainer",
            Self::StartContainer => "startContainer",
            Self::Poststart => "poststart",
            Self::Poststop => "poststop",
        }
    }
}

/// The field names are the same as in a bundle, so the value is copied there unchanged.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct IntelRdt {
    #[serde(rename = "closID", skip_serializing_if = "is_default")]
    pub clos_id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub schemata: Option<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub l3_cache_schema: String,
    #[serde(skip_serializing_if = "is_default")]
    pub mem_bw_schema: String,
    #[serde(skip_serializing_if = "is_default")]
    pub enable_monitoring: bool,
    #[serde(rename = "enableCMT", skip_serializing_if = "is_default")]
    pub enable_cmt: bool,
    #[serde(rename = "enableMBM", skip_serializing_if = "is_default")]
    pub enable_mbm: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NetDevice {
    pub host_interface_name: String,
    pub name: String,
}
