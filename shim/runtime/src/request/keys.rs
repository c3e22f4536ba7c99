//! The `gpushim/` annotations, and the caller's `GPUSHIM_` variables that stand in for them.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use gpushim_config::words;

use super::{Asked, Scope, origin};
use crate::container::Container;
use crate::container::pod;

const PREFIX: &str = "gpushim/";
pub(super) const NAMES: [&str; 5] = ["gpus", "peers", "rdma", "net", "mps"];

pub(super) fn variable(name: &str) -> String {
    ["GPUSHIM_", &name.to_ascii_uppercase()].concat()
}

/// For each of `NAMES`, every spelling of it that was given.
#[derive(Default)]
pub(super) struct Keys<'a>([Vec<Asked<&'a str>>; NAMES.len()]);

fn place_of(name: &str) -> Option<usize> {
    NAMES.iter().position(|known| *known == name)
}

impl<'a> Keys<'a> {
    pub fn read(scope: Scope, container: &'a Container) -> Result<Self> {
        let (Self(mut keys), Self(mut containers_own)) = Default::default();
        let (in_pod, own_name) =
            (pod::is_pod(&container.bundle), pod::container_name(&container.bundle));
        for (key, value) in &container.bundle.annotations {
            let key = key.trim();
            let lower_case = key.to_ascii_lowercase();
            let Some(name) = lower_case.strip_prefix(PREFIX) else { continue };
            let (name, only_for) = match name.split_once('.').filter(|_| in_pod) {
                Some((name, container)) => (name, Some(container)),
                None => (name, None),
            };
            let Some(place) = place_of(name) else {
                bail!(
                    "unknown annotation {key:?}; {}the keys are {}",
                    words::suggestion(name, NAMES).replacen('"', &format!("\"{PREFIX}"), 1),
                    words::join(NAMES.map(|name| format!("{PREFIX}{name}")), ", ")
                );
            };
            let given = Asked { value: &**value, origin: origin(key, value) };
            match only_for {
                None if scope == Scope::Whole => keys[place].push(given),
                Some(_) if only_for == own_name => containers_own[place].push(given),
                _ => {}
            }
        }
        for ((name, given), own) in NAMES.into_iter().zip(&mut keys).zip(containers_own) {
            if !own.is_empty() {
                *given = own;
            }
            if !given.is_empty() {
                continue;
            }
            let variable = variable(name);
            let is_set = |value: &&str| !value.trim().is_empty();
            if let Some(value) = container.caller_env.get(&variable).filter(is_set) {
                given.push(Asked { value, origin: origin(&variable, value) });
            } else if let Some(value) = container.bundle.process.env.get(&variable).filter(is_set) {
                bail!(
                    "{variable} is set in the container's environment, which an image can write, \
                     so it is not trusted; use the annotation {} instead",
                    origin(&format!("{PREFIX}{name}"), value)
                );
            }
        }
        Ok(Self(keys))
    }

    pub fn get<T: FromStr<Err = Error> + PartialEq>(&self, name: &str) -> Result<Option<Asked<T>>> {
        let mut found: Option<Asked<T>> = None;
        for given in place_of(name).into_iter().flat_map(|place| &self.0[place]) {
            let value = given.value.parse().with_context(|| given.origin.clone())?;
            if let Some(other) = &found {
                ensure!(other.value == value, "{other} and {given} disagree; remove one");
            }
            found = Some(Asked { value, origin: given.origin.clone() });
        }
        Ok(found)
    }
}
