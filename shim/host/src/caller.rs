//! Describing the process that has called gpushim.

use gpushim_cdi::bundle::Env;
use gpushim_core::caller::Caller;

use crate::system::privileges::in_user_namespace;

pub fn current() -> Caller {
    let entries =
        std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    Caller { env: Env(entries.collect()), in_user_namespace: in_user_namespace(), is_enroot: false }
}
