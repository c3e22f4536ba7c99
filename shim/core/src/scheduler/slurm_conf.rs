//! Reading from `slurm.conf` whether the cluster schedules GPUs.

/// What one configuration file says about GPUs.
#[derive(Debug, Default, PartialEq)]
pub struct GpuSettings {
    pub schedules_gpus: bool,
    /// Further files to read. A relative path starts at this file's directory.
    pub includes: Vec<String>,
}

pub fn parse(text: &str) -> GpuSettings {
    let mut settings = GpuSettings::default();
    for line in text.lines() {
        let setting = line.split('#').next().unwrap_or_default();
        let words = setting.split(|c: char| c.is_whitespace() || "=,\"".contains(c));
        let mut words = words.filter(|word| !word.is_empty());
        match &*words.next().unwrap_or_default().to_ascii_lowercase() {
            "grestypes" => {
                settings.schedules_gpus |= words.any(|kind| kind.eq_ignore_ascii_case("gpu"));
            }
            "include" => settings.includes.extend(words.next().map(String::from)),
            _ => {}
        }
    }
    settings
}

/// Whether a file's name could be meant by an `Include` with `*`, or with `%c` for the cluster's name.
pub fn include_matches(pattern: &str, name: &str) -> bool {
    let pattern = pattern.replace("%c", "*");
    let (start, end) = (pattern.split('*').next(), pattern.rsplit('*').next());
    start.is_some_and(|start| name.starts_with(start)) && end.is_some_and(|end| name.ends_with(end))
}
