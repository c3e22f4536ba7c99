//! Reading the variables in a container's environment that the vendors' toolkits take as a request.

use anyhow::{Context, Result, ensure};
use gpushim_config::words;

use super::asked::{Asked, origin};
use crate::container::Container;

pub type Words<'a> = Asked<Vec<&'a str>>;

/// The words of a variable, or `None` if it is unset, is empty or includes `void`.
pub fn read<'a>(container: &'a Container, name: &str) -> Result<Option<Words<'a>>> {
    let Some(text) = container.env(name) else { return Ok(None) };
    let origin = origin(name, text);
    let value = words::split(text).with_context(|| origin.clone())?;
    let asks = !value.is_empty() && !value.iter().any(|word| word.eq_ignore_ascii_case("void"));
    Ok(asks.then_some(Asked { value, origin }))
}

/// The same as `read`, except that `none`, `disabled` and `false` also give `None`.
pub fn read_unless_off<'a>(container: &'a Container, name: &str) -> Result<Option<Words<'a>>> {
    let asked = read(container, name)?;
    Ok(asked.filter(|asked| !is_one_of(&asked.value, &["none", "disabled", "false"])))
}

/// Returns the origin of a variable that is set to `on`, and fails for a value that it does not know.
pub fn read_switch(container: &Container, name: &str, on: &str) -> Result<Option<String>> {
    let Some(asked) = read_unless_off(container, name)? else { return Ok(None) };
    ensure!(is_one_of(&asked.value, &[on]), "{asked}: unknown value; use \"{on}\", or unset it");
    Ok(Some(asked.origin))
}

pub fn is_one_of(words: &[&str], keywords: &[&str]) -> bool {
    words.iter().all(|word| keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword)))
}
