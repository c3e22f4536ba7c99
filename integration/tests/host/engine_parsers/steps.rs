//! The steps that these tests share.

use crate::support::*;

pub const PROGRAM: &str = "/usr/local/bin/gpushim";

/// Lists the files that an installer could touch, with their contents.
pub fn engine_files() -> Result<String> {
    let dirs = "/etc/docker /etc/containers /etc/containerd /etc/crio /etc/site /var/lib/gpushim /var/lib/rancher";
    let script = format!("find {dirs} -type f 2>/dev/null | sort | xargs -r tail -v -n +1");
    command("sh -c").arg(script).succeed()
}

pub fn ctl(words: &str) -> Result<String> {
    run(&format!("gpushimctl {words}"))
}

/// Checks that the command fails with `advice`, and changes nothing.
#[track_caller]
pub fn assert_advised(words: &str, advice: &str) -> Result<()> {
    let before = engine_files()?;
    assert_has(&command(&format!("gpushimctl {words}")).fail()?, advice);
    assert_eq!(engine_files()?, before);
    Ok(())
}

pub fn replace_in(path: &str, old: &str, new: &str) -> Result<()> {
    let text = fs::read_to_string(path)?;
    assert_has(&text, old);
    write(path, text.replace(old, new))
}

/// Gives `engine` a unit that runs `words`, and takes variables from `/etc/default/ENGINE`.
pub fn add_unit(engine: &str, words: &str) -> Result<()> {
    let unit = format!("[Service]\nEnvironmentFile=-/etc/default/%N\nExecStart={words}\n");
    write(format!("/usr/lib/systemd/system/{engine}.service"), unit)
}

pub fn parse_toml(text: &str) -> Result<Value> {
    Ok(toml_edit::de::from_str(text)?)
}

/// Checks that `doctor` reports `trouble` with `engine`, runs its fix, and checks that this cures it.
pub fn follow_doctor(engine: &str, trouble: &str) -> Result<()> {
    let findings = || {
        let output = command("gpushimctl doctor --json").output()?;
        let mut findings: Vec<Value> = serde_json::from_slice(&output.stdout)?;
        findings.retain(|finding| {
            finding["check"] == "engines"
                && finding["status"] != "ok"
                && finding["finding"].to_string().contains(engine)
        });
        anyhow::Ok(findings)
    };
    let finding = findings()?.into_iter().next().context("doctor reports nothing")?;
    assert_has(&finding["finding"].to_string(), trouble);
    let fix = finding["fix"].as_str().context("no fix")?;
    command("sh -c").arg(fix.replace("sudo ", "")).succeed()?;
    assert_eq!(findings()?, [] as [Value; 0]);
    Ok(())
}
