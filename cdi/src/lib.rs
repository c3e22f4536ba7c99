//! The Container Device Interface, versions 0.3.0 to 1.1.0: the spec format, the registry of spec
//! files, and the edits that they make to an OCI bundle. This crate does no I/O.

mod apply;
pub mod bundle;
mod name;
mod parse;
mod registry;
mod spec;
mod validate;

pub use apply::DEFAULT_HOOK_ENV;
pub use name::QualifiedName;
pub use registry::{Problem, Registry, SpecFile};
pub use spec::{
    ContainerEdits, Device, DeviceNode, Hook, HookStage, IntelRdt, Mount, NetDevice, NodeType, Spec,
};
