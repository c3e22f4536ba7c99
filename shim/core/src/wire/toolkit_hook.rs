//! The command lines of `nvidia-ctk hook` and `nvidia-cdi-hook`, which NVIDIA's CDI specs call and
//! gpushim stands in for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpushim_cdi::HookStage;

use crate::vendor::cuda_compat;

const CTK: &str = "nvidia-ctk";
const CDI_HOOK: &str = "nvidia-cdi-hook";

/// What one call asks for. Every path is a path in the container.
#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    CreateSymlinks(Vec<Link>),
    UpdateLdcache(Vec<PathBuf>),
    EnableCudaCompat {
        dir: PathBuf,
        driver_version: String,
    },
    Chmod {
        mode: u32,
        paths: Vec<PathBuf>,
    },
    DisableDeviceNodeModification,
    UpdateApplicationProfile,
    /// gpushim sets no limit, and so refuses a container that asks for one.
    ApplyCudaMemoryLimits,
    Noop,
    /// The toolkit warns of a hook that it does not know, and lets the container start. This holds
    /// the warning.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub path: PathBuf,
    pub target: PathBuf,
}

/// Returns the name of `program` if it is one of the toolkit's two.
pub fn name_of(program: &Path) -> Option<&'static str> {
    [CTK, CDI_HOOK].into_iter().find(|name| program.ends_with(name))
}

impl Task {
    /// `args` starts with the program's name, as a hook's arguments do. Returns `None` if the call is
    /// not one of the toolkit's hooks.
    pub fn parse(program: &Path, args: &[String]) -> Option<Result<Self>> {
        let mut words = skip_global_options(args.get(1..).unwrap_or_default());
        if name_of(program)? == CTK {
            let (_, rest) = words.split_first().filter(|(first, _)| *first == "hook")?;
            words = skip_global_options(rest);
        }
        Some(match words.split_first() {
            Some((name, options)) => Self::parse_hook(name, options).with_context(|| name.clone()),
            None => Ok(Self::Unknown("it names no hook".into())),
        })
    }

    /// Like `parse`, and also returns `None` if gpushim cannot do that hook's work at `stage`. Only a
    /// `createContainer` hook sees the container's mounts.
    pub fn parse_at(stage: HookStage, program: &Path, args: &[String]) -> Option<Result<Self>> {
        let task = Self::parse(program, args)?;
        let needs_no_mounts =
            matches!(task, Ok(Self::ApplyCudaMemoryLimits | Self::Noop | Self::Unknown(_)));
        (stage == HookStage::CreateContainer
            || (stage == HookStage::CreateRuntime && needs_no_mounts))
            .then_some(task)
    }

    /// Like `parse`, for a call that has reached gpushim, where only `args` still names the program.
    pub fn parse_call(args: &[String]) -> Option<Result<Self>> {
        Self::parse(args.first()?.as_ref(), args)
    }

    fn parse_hook(name: &str, words: &[String]) -> Result<Self> {
        let options = |known| Options::parse(words, known);
        Ok(match name {
            "create-symlinks" => {
                let options = options(&["link"])?;
                Self::CreateSymlinks(options.list("link").map(parse_link).collect::<Result<_>>()?)
            }
            // gpushim runs no `ldconfig`, so its path is of no use.
            "update-ldcache" => {
                Self::UpdateLdcache(options(&["folder", "ldconfig-path"])?.paths("folder")?)
            }
            "enable-cuda-compat" => Self::cuda_compat(&options(&[
                "host-driver-version",
                "host-cuda-version",
                "cuda-compat-container-root",
            ])?)?,
            "chmod" => {
                let options = options(&["mode", "path"])?;
                let mode = options.last("mode").and_then(|mode| u32::from_str_radix(mode, 8).ok());
                let mode = mode.context("--mode must be an octal number")?;
                // The toolkit never sets the setuid, setgid or sticky bit either.
                Self::Chmod { mode: mode & 0o777, paths: options.paths("path")? }
            }
            "disable-device-node-modification" => {
                options(&[]).map(|_| Self::DisableDeviceNodeModification)?
            }
            "update-application-profile" => options(&[]).map(|_| Self::UpdateApplicationProfile)?,
            "apply-cuda-memory-limits" => {
                options(&["driver-root", "gpu-id"]).map(|_| Self::ApplyCudaMemoryLimits)?
            }
            "noop" => Self::Noop,
            _ => Self::Unknown(format!("gpushim does not know the hook {name:?}")),
        })
    }

    fn cuda_compat(options: &Options) -> Result<Self> {
        let dir = options.last("cuda-compat-container-root").unwrap_or(cuda_compat::USUAL_DIR);
        Ok(match (options.last("host-driver-version"), options.last("host-cuda-version")) {
            (Some(version), _) => {
                Self::EnableCudaCompat { dir: parse_path(dir)?, driver_version: version.into() }
            }
            // Only Jetson's specs give the version of CUDA alone.
            (None, Some(_)) => Self::Unknown("enable-cuda-compat names no driver version".into()),
            (None, None) => Self::Noop,
        })
    }
}

/// These options only set up the toolkit's logging and configuration.
fn skip_global_options(mut words: &[String]) -> &[String] {
    while let Some((name, value)) = words.first().and_then(|word| split_option(word)) {
        let count = match name {
            "config" if value.is_none() => 2,
            "config" | "debug" | "d" | "quiet" => 1,
            _ => break,
        };
        words = words.get(count..).unwrap_or_default();
    }
    words
}

/// An option has one dash or two, and may hold its value after `=`.
fn split_option(word: &str) -> Option<(&str, Option<&str>)> {
    let option = word.strip_prefix("--").or(word.strip_prefix('-'))?;
    Some(option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value))))
}

/// The options of one hook, as names and values.
struct Options<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Options<'a> {
    fn parse(mut words: &'a [String], known: &[&str]) -> Result<Self> {
        let mut options = Vec::new();
        while let [word, rest @ ..] = skip_global_options(words) {
            words = rest;
            let Some((name, value)) = split_option(word).filter(|(name, _)| known.contains(name))
            else {
                bail!("unknown argument {word:?}");
            };
            let value = value.or_else(|| words.split_off_first().map(String::as_str));
            options.push((name, value.with_context(|| format!("--{name} needs a value"))?));
        }
        Ok(Self(options))
    }

    /// An empty value is the same as none.
    fn last(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.0.iter().rfind(|(other, _)| *other == name)?;
        (!value.is_empty()).then_some(value)
    }

    /// A list is given by repeating its option, or with commas.
    fn list(&self, name: &str) -> impl Iterator<Item = &'a str> {
        let given = self.0.iter().filter(move |(other, _)| *other == name);
        given.flat_map(|(_, value)| value.split(','))
    }

    fn paths(&self, name: &str) -> Result<Vec<PathBuf>> {
        self.list(name).map(parse_path).collect()
    }
}

fn parse_link(text: &str) -> Result<Link> {
    match text.split("::").collect::<Vec<_>>()[..] {
        [target, path] if !target.is_empty() && Path::new(path).file_name().is_some() => {
            Ok(Link { path: parse_path(path)?, target: target.into() })
        }
        _ => bail!("--link {text:?} is not of the form TARGET::PATH"),
    }
}

/// A line break would start another entry in the loader's configuration.
fn parse_path(text: &str) -> Result<PathBuf> {
    ensure!(!text.trim().is_empty() && !text.contains('\n'), "{text:?} is not a path");
    Ok(Path::new("/").join(text))
}
