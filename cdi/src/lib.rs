//! The Container Device Interface, versions 0.3.0 to 1.1.0: spec files, the registry of them, and
//! the edits that they make to an OCI bundle.

mod apply;
pub mod bundle;
pub mod files;
mod host_node;
pub mod listing;
mod name;
mod parse;
mod registry;
mod spec;
mod validate;

pub use name::QualifiedName;
pub use registry::{Problem, Registry, SpecFile};
pub use spec::{
    ContainerEdits, Device, DeviceNode, Hook, HookStage, IntelRdt, Mount, NetDevice, NodeType, Spec,
};
