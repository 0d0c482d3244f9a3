//! Named sets of network rules. Each is a policy file that holds only `[network]` rules.

use crate::document::Network;
use crate::{Document, Error, ValueError};

/// The preset that has no list of its own: it is made from the user's package managers' set-up.
pub const PACKAGES: &str = "packages";

/// The name and text of each preset that comes with belljar.
pub const BUILT_IN: [(&str, &str); 6] = [
    ("actions", include_str!("../../presets/actions.toml")),
    ("claude", include_str!("../../presets/claude.toml")),
    ("codex", include_str!("../../presets/codex.toml")),
    ("gemini", include_str!("../../presets/gemini.toml")),
    ("github", include_str!("../../presets/github.toml")),
    ("gitlab", include_str!("../../presets/gitlab.toml")),
];

/// Whether `name` is belljar's own, so that no user's preset can have it.
pub fn is_reserved(name: &str) -> bool {
    name == PACKAGES || BUILT_IN.iter().any(|(built_in, _)| *built_in == name)
}

/// Checks that `name` could be a preset's. Such a name is safe as part of a file's name.
pub fn check_name(name: &str) -> Result<(), ValueError> {
    let fits =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte);
    if (1..=64).contains(&name.len()) && name.bytes().all(fits) {
        return Ok(());
    }
    Err(ValueError::new(
        name,
        "a preset's name",
        "use up to 64 lower-case letters, digits, `-` and `_`",
    ))
}

/// Reads a preset's file.
pub fn parse(file_name: &str, text: &str) -> Result<Document, Error> {
    let preset = Document::parse(file_name, text)?;
    let rules_alone = Document {
        network: Network {
            mode: None,
            presets: Vec::new(),
            ..preset.network.clone()
        },
        source: preset.source.clone(),
        ..Document::default()
    };
    if preset != rules_alone {
        return Err(Error::new(format!(
            "{file_name}: a preset holds only `allow`, `deny` and `tunnel`, under [network]"
        )));
    }
    Ok(preset)
}

pub(crate) fn built_in(name: &str) -> Option<Result<Document, Error>> {
    let (_, text) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name)?;
    Some(parse(&format!("preset {name}"), text))
}
