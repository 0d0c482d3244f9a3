//! Parses a coding agent's JSON or TOML settings, and changes them for the guest. The coding
//! agent's recipe lists which of the user's settings to `keep` or `drop`, and which to `set`.

use jsonc_parser::ParseOptions;
use serde_json::{Map, Value};

use super::definition::{Pointer, Settings};

pub(super) type Table = Map<String, Value>;

/// The format of a settings file.
#[derive(Clone, Copy)]
pub(super) enum Format {
    /// JSON with comments, which Gemini CLI allows.
    Json,
    Toml,
}

impl Format {
    /// Returns the format that the extension of `path` implies.
    pub fn of(path: &str) -> Option<Self> {
        match path.rsplit_once('.')?.1 {
            "json" => Some(Self::Json),
            "toml" => Some(Self::Toml),
            _ => None,
        }
    }

    /// Parses `text`, or returns `None` if it is invalid. The parser's error is dropped, since it
    /// may quote a secret.
    pub fn parse(self, text: &str) -> Option<Table> {
        let text = text.trim_start_matches('\u{feff}');
        match self {
            Self::Toml => toml::from_str(text).ok(),
            Self::Json => {
                let parsed = jsonc_parser::parse_to_serde_value::<Option<Table>>(
                    text,
                    &ParseOptions::default(),
                );
                parsed.ok().map(Option::unwrap_or_default)
            }
        }
    }

    /// Writes `table` in this format. Returns `None` if the format cannot represent it, as with a
    /// null in TOML.
    pub fn render(self, table: &Table) -> Option<String> {
        match self {
            Self::Toml => toml::to_string(table).ok(),
            Self::Json => serde_json::to_string_pretty(table).ok(),
        }
    }
}

/// Returns `table` without the settings in `rules.drop`, and with only those in `rules.keep` if
/// that is given. `expand` replaces variables such as `{workspace}` in the rules' keys.
pub(super) fn select(mut table: Table, rules: &Settings, expand: &dyn Fn(&str) -> String) -> Table {
    let keys = |pointer: &Pointer| -> Vec<_> { pointer.keys().map(|key| expand(&key)).collect() };
    for pointer in &rules.drop {
        remove_at(&mut table, &keys(pointer));
    }
    let Some(keep) = &rules.keep else {
        return table;
    };
    let mut kept = Table::new();
    for keys in keep.iter().map(keys) {
        let nest = |inner, key: String| Value::Object(Table::from_iter([(key, inner)]));
        let nested = remove_at(&mut table, &keys).map(|it| keys.into_iter().rev().fold(it, nest));
        if let Some(Value::Object(nested)) = nested {
            merge(&mut kept, nested);
        }
    }
    kept
}

/// Removes and returns the value at the path `keys`.
fn remove_at(table: &mut Table, keys: &[String]) -> Option<Value> {
    match keys {
        [] => None,
        [key] => table.remove(key),
        [key, rest @ ..] => remove_at(table.get_mut(key)?.as_object_mut()?, rest),
    }
}

/// Merges `over` into `table`. Nested tables are merged, and any other value is replaced.
pub(super) fn merge(table: &mut Table, over: Table) {
    for (key, value) in over {
        match (table.get_mut(&key), value) {
            (Some(Value::Object(ours)), Value::Object(theirs)) => merge(ours, theirs),
            (_, value) => {
                table.insert(key, value);
            }
        }
    }
}

/// Returns `set` with `expand` applied to each key and string.
pub(super) fn expand_table(set: &Table, expand: &dyn Fn(&str) -> String) -> Table {
    fn expand_value(it: &Value, expand: &dyn Fn(&str) -> String) -> Value {
        match it {
            Value::String(text) => expand(text).into(),
            Value::Array(items) => items.iter().map(|it| expand_value(it, expand)).collect(),
            Value::Object(table) => expand_table(table, expand).into(),
            other => other.clone(),
        }
    }
    let mut table = Table::new();
    for (key, it) in set {
        merge(
            &mut table,
            Table::from_iter([(expand(key), expand_value(it, expand))]),
        );
    }
    table
}

/// Calls `change` on every string in `table`, at any depth.
pub(super) fn for_each_string(table: &mut Table, change: &mut dyn FnMut(&mut String)) {
    fn visit(value: &mut Value, change: &mut dyn FnMut(&mut String)) {
        match value {
            Value::String(text) => change(text),
            Value::Array(items) => items.iter_mut().for_each(|it| visit(it, change)),
            Value::Object(table) => for_each_string(table, change),
            _ => {}
        }
    }
    table.values_mut().for_each(|it| visit(it, change));
}
