//! Every check of what a container may have. A request is only a wish, and these checks bound it.

mod admit;
mod allocation;
pub mod kubelet;
mod pod;

pub use self::admit::{Admitted, admit};
pub use self::allocation::{Allocation, AllocationSource, gpus_of_job};
pub use self::pod::Pod;
