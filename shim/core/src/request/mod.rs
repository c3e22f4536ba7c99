//! What a container asks for, read from its annotations, the caller's `GPUSHIM_` variables, and
//! vendor variables such as `NVIDIA_VISIBLE_DEVICES`.

mod annotations;
mod asked;
pub mod cdi;
mod defaults;
mod model;
mod needs;
mod variables;

pub use self::annotations::Scope;
pub use self::asked::Asked;
pub use self::model::Request;
pub use self::needs::{GpuNeeds, Needs};
pub use self::variables::{Companion, VendorRdma, asks_for_gpus_of};
