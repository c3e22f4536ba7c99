//! Building the process of an `exec` that has no `--process`, from its flags, as runc does.

use anyhow::{Context, Result};
use gpushim_cdi::bundle::Document;

/// The command of an `exec`, and the flags that describe its process.
#[derive(Debug, Default, PartialEq)]
pub struct ExecFlags {
    pub command: Vec<String>,
    pub env: Vec<String>,
    pub cwd: Option<String>,
    /// `UID` or `UID:GID`.
    pub user: Option<String>,
    pub groups: Vec<String>,
    pub capabilities: Vec<String>,
    pub apparmor: Option<String>,
    pub selinux_label: Option<String>,
    pub no_new_privileges: Option<bool>,
    pub terminal: bool,
}

impl ExecFlags {
    /// `process` is that of the container's configuration.
    pub fn apply(&self, process: &mut Document) -> Result<()> {
        process.set(&["args"], &self.command)?;
        process.set(&["terminal"], &self.terminal)?;
        process.extend(&["env"], &self.env)?;
        for (field, value) in [
            ("cwd", &self.cwd),
            ("apparmorProfile", &self.apparmor),
            ("selinuxLabel", &self.selinux_label),
        ] {
            if let Some(value) = value {
                process.set(&[field], value)?;
            }
        }
        if let Some(value) = self.no_new_privileges {
            process.set(&["noNewPrivileges"], &value)?;
        }
        if let Some(user) = &self.user {
            for (field, id) in ["uid", "gid"].into_iter().zip(user.splitn(2, ':')) {
                process.set(&["user", field], &number("--user", id)?)?;
            }
        }
        for group in &self.groups {
            process.extend(&["user", "additionalGids"], [number("--additional-gids", group)?])?;
        }
        self.add_capabilities(process)
    }

    /// crun's `--cap` and `--user` replace the container's capabilities and groups, where runc's add
    /// to them or keep them. Call this before `apply`.
    pub fn clear_as_crun_does(&self, process: &mut Document) -> Result<()> {
        if !self.capabilities.is_empty() {
            process.set(&["capabilities"], &Document::default())?;
        }
        if self.user.is_some() {
            process.list(&["user", "additionalGids"])?.clear();
        }
        Ok(())
    }

    fn add_capabilities(&self, process: &mut Document) -> Result<()> {
        for set in ["bounding", "effective", "permitted"] {
            process.extend(&["capabilities", set], &self.capabilities)?;
        }
        // The kernel refuses an ambient capability that is not also inheritable.
        let inheritable: Vec<String> = process.get(&["capabilities", "inheritable"])?;
        let ambient = self.capabilities.iter().filter(|name| inheritable.contains(name));
        process.extend(&["capabilities", "ambient"], ambient)
    }
}

fn number(flag: &str, id: &str) -> Result<u32> {
    id.parse().ok().with_context(|| format!("{flag}: {id:?} is not a numeric ID"))
}
