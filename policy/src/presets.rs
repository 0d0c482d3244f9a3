//! Named sets of network rules. Each is a policy file that holds only `[network]` rules.

use crate::document::Network;
use crate::error::ErrorKind;
pub use crate::names::check_preset_name as check_name;
use crate::packages::Mirrors;
use crate::syntax::Source;
use crate::{Document, Error};

/// The preset that has no list of its own: it is made from the user's package managers' set-up.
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

/// Whether `name` is belljar's own, so that no user's preset can have it.
pub fn is_reserved(name: &str) -> bool {
    name == PACKAGES || BUILT_IN.iter().any(|(built_in, _)| *built_in == name)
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
        return Err(Error::new(
            ErrorKind::InvalidPreset,
            format!(
                "{file_name}: a preset holds only `allow`, `deny` and `tunnel`, under [network]"
            ),
        ));
    }
    Ok(preset)
}

pub(crate) fn built_in(name: &str) -> Option<Result<Document, Error>> {
    let (_, text) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name)?;
    Some(parse(&format!("preset {name}"), text))
}

/// Builds the `packages` preset from the user's mirrors.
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
