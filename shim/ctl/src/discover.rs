//! `gpushimctl discover`: refreshes the cached inventory, prepares the host for it, and lists it.

use anyhow::Result;
use gpushim_config::Config;
use gpushim_host::log::PassOver;
use gpushim_host::prepare;
use gpushim_host::probe::gpus;
use gpushim_host::probe::nvidia::discovery;

use crate::list;

pub fn run(json: bool, config: &Config) -> Result<()> {
    discovery::refresh(config)?;
    // If this fails, `list` fails too, after showing the rest of the host.
    prepare::inventory(gpus::default_vendor(), config).pass_over("cannot prepare the host");
    list::run(json, config)
}
