//! The data files in `tests/differential/`, whose README describes them.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// One file of `cases/`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    #[serde(skip)]
    pub name: String,
    #[serde(default)]
    pub home: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(rename = "case")]
    pub cases: Vec<Case>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub setup: String,
    pub run: Option<String>,
    pub python: Option<String>,
    pub exit: i32,
    pub meanwhile: String,
    pub kept: Vec<PathBuf>,
    pub differs: Option<String>,
    pub sandbox_output: Option<String>,
    pub root: bool,
    pub slow: bool,
}

/// An entry of `differences.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Difference {
    pub what: String,
    pub why: String,
    pub suite: Option<String>,
}

/// Returns the path of `name` in `tests/differential/`.
pub fn path(name: &str) -> PathBuf {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    PathBuf::from(package).join("differential").join(name)
}

/// Reads every file of `cases/`, in the order of their names.
pub fn groups() -> Vec<Group> {
    let files = fs::read_dir(path("cases")).unwrap();
    let mut files: Vec<PathBuf> = files.map(|file| file.unwrap().path()).collect();
    files.sort();
    let read = |file: PathBuf| Group {
        name: file.file_stem().unwrap().to_str().unwrap().into(),
        ..toml::from_str(&fs::read_to_string(&file).unwrap())
            .unwrap_or_else(|error| panic!("{}: {error}", file.display()))
    };
    files.into_iter().map(read).collect()
}

/// Reads the allowed differences, by their ids.
pub fn differences() -> BTreeMap<String, Difference> {
    toml::from_str(&fs::read_to_string(path("differences.toml")).unwrap()).unwrap()
}
