//! Telling GPUs from the other resources that a site has named, as in Grid Engine's resource maps.

use gpushim_cdi::bundle::Env;
use gpushim_config::words;

/// The letters before the number in the name of a GPU's model, as in `a100` or `mi300x`.
const MODEL_SERIES: &[&str] = &["a", "b", "gb", "gh", "h", "k", "l", "mi", "p", "rtx", "t", "v"];

/// The first variable that starts with `prefix` and lists GPUs, going by its name or its UUIDs.
pub fn gpus<'a>(env: &'a Env, prefix: &str) -> Option<(&'a str, &'a str)> {
    find(env, prefix, |resource, value| is_model(resource) || value.starts_with("GPU-"))
}

/// The first variable that starts with `prefix` and lists numbers that could be GPUs' indices.
pub fn possible_gpus<'a>(env: &'a Env, prefix: &str) -> Option<(&'a str, &'a str)> {
    let is_index = |word: &&str| word.len() <= 2 && word.parse::<u8>().is_ok();
    find(env, prefix, |_, value| {
        words::split(value).is_ok_and(|words| !words.is_empty() && words.iter().all(is_index))
    })
}

fn find<'a>(
    env: &'a Env,
    prefix: &str,
    test: impl Fn(&str, &str) -> bool,
) -> Option<(&'a str, &'a str)> {
    let mut variables = env.0.iter().map(|entry| Env::split(entry));
    variables.find(|(name, value)| name.strip_prefix(prefix).is_some_and(|rest| test(rest, value)))
}

fn is_model(resource: &str) -> bool {
    let name = resource.to_ascii_lowercase();
    let name = name.strip_prefix("gpu_").unwrap_or(&name);
    name.split_once(|c: char| c.is_ascii_digit())
        .is_some_and(|(series, rest)| MODEL_SERIES.contains(&series) && !rest.contains('_'))
}
