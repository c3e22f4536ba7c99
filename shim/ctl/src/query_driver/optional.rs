//! NVML's answers to questions that not every GPU can answer.

use std::fmt::Display;

use gpushim_host::log::PassOver;
use nvml_wrapper::error::NvmlError;

/// Returns `None` if the GPU has no answer. An error that says that the GPU has failed is kept.
pub fn optional<T>(
    answer: Result<T, NvmlError>,
    context: impl Display,
) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(error),
        answer => Ok(answer.pass_over(context)),
    }
}
