//! Presets are named sets of network rules. Each is a policy file that has only `[network]` rules.

use crate::document::Network;
use crate::error::ErrorKind;
pub use crate::names::check_preset_name as check_name;
use crate::packages::Mirrors;
use crate::syntax::Source;
use crate::{Document, Error};

/// The name of the preset that is generated from the user's package manager configuration.
pub const PACKAGES: &str = "packages";

/// The name and text of each preset that comes with belljar.
pub const BUILT_IN: [(&str, &str); 6] = [
    ("actions", include_str!("../presets/actions.toml")),
    ("claude", include_str!("../presets/claude.toml")),
    ("codex", include_str!("../presets/codex.toml")),
    ("gemini", include_str!("../presets/gemini.toml")),
    ("github", include_str!("../presets/github.toml")),
    ("gitlab", include_str!("../presets/gitlab.toml")),
];

/// Returns whether `name` belongs to a built-in preset, so that a user's preset cannot use it.
pub fn is_reserved(name: &str) -> bool {
    name == PACKAGES || BUILT_IN.iter().any(|(built_in, _)| *built_in == name)
}

/// Parses a preset file. Fails if the file has anything but `allow`, `deny` and `tunnel`.
pub fn parse(file_name: &str, text: &str) -> Result<Document, Error> {
    let preset = Document::parse(file_name, text)?;
    let rules_only = Document {
        network: Network {
            mode: None,
            presets: Vec::new(),
            publish: Vec::new(),
            host_ports: Vec::new(),
            ..preset.network.clone()
        },
        source: preset.source.clone(),
        ..Document::default()
    };
    if preset != rules_only {
        return Err(Error::new(
            ErrorKind::InvalidPreset,
            format!(
                "{file_name}: a preset can contain only `allow`, `deny` and `tunnel`, under [network]"
            ),
        ));
    }
    Ok(preset)
}

/// Parses the built-in preset called `name`. Returns `None` if there is no such preset.
pub(crate) fn built_in(name: &str) -> Option<Result<Document, Error>> {
    let (_, text) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name)?;
    Some(parse(&format!("preset {name}"), text))
}

/// Builds the `packages` preset, which allows downloads from the user's package indexes.
pub(crate) fn from_mirrors(mirrors: &Mirrors) -> Document {
    // The source only gives the rules a name for their origin. Empty text is never too large.
    let source = Source::new("preset packages", "").ok().map(Into::into);
    let mut preset = Document {
        source,
        ..Document::default()
    };
    for rule in &mirrors.rules {
        preset.allow(rule.clone());
    }
    preset
}
