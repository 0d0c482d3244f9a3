//! Reads the INI dialects of npm, pip and dnf.

use std::collections::BTreeMap;

use configparser::ini::Ini;

/// Values by section and key.
pub(super) type Sections = BTreeMap<String, BTreeMap<String, String>>;

/// Parses the format of Python's `configparser`, in which an indented line continues a value.
pub(super) fn python(text: &str) -> Option<Sections> {
    let mut settings = Ini::new().defaults();
    settings.multiline = true;
    settings.enable_inline_comments = false;
    parse(Ini::new_from_defaults(settings), text)
}

/// Returns the top-level settings of an `.npmrc`, whose keys may contain `:`.
pub(super) fn npmrc(text: &str) -> Option<BTreeMap<String, String>> {
    let mut settings = Ini::new_cs().defaults();
    settings.delimiters = vec!['='];
    let top_level = settings.default_section.clone();
    let mut sections = parse(Ini::new_from_defaults(settings), text)?;
    let mut values = sections.remove(&top_level).unwrap_or_default();
    for value in values.values_mut() {
        *value = value.trim_matches(['"', '\'']).into();
    }
    Some(values)
}

fn parse(mut parser: Ini, text: &str) -> Option<Sections> {
    let mut sections = Sections::new();
    for (name, values) in parser.read(text.into()).ok()? {
        let values = values.into_iter();
        let with_value = values.filter_map(|(key, value)| Some((key, value?)));
        sections.insert(name, with_value.collect());
    }
    Some(sections)
}
