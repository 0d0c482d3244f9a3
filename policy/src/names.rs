//! Validates the names of presets (named sets of network rules) and of environment variables.

use crate::ValueError;

/// Fails if `name` is not a valid preset name. A valid name is safe to use in a file name.
pub fn check_preset_name(name: &str) -> Result<(), ValueError> {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte);
    if (1..=64).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(ValueError::new(
        name,
        "a preset's name",
        "use up to 64 lower-case letters, digits, `-` and `_`",
    ))
}

/// Returns whether `name` is a valid environment variable name for a secret.
pub(crate) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
