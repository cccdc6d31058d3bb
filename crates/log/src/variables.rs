//! Reads environment variables. Surrounding spaces are ignored, and an empty value means unset.

use std::env::{self, VarError};
use std::fmt::Display;

use allring_plan::{ErrorKind, Fault};

/// Parses the first of `names` that is set. A bad value is an error that names the variable.
pub fn variable<T, E: Display>(
    names: &[&str],
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, Fault> {
    let bad = |text| Fault::new(ErrorKind::Configuration, text);
    for name in names {
        match env::var(name) {
            Err(VarError::NotUnicode(_)) => return Err(bad(format!("{name} is not valid UTF-8"))),
            Ok(value) if !value.trim().is_empty() => {
                let parsed = parse(value.trim());
                return parsed.map(Some).map_err(|error| bad(format!("{name}={value:?}: {error}")));
            }
            _ => {}
        }
    }
    Ok(None)
}

/// The first of `names` that is set, as text.
pub fn text_variable(names: &[&str]) -> Result<Option<String>, Fault> {
    variable(names, str::parse)
}

pub fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 0 or 1"),
    }
}
