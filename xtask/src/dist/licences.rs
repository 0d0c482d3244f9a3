//! The licences of the third-party code in a release.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{copy, write};
use crate::cargo;
use crate::process::capture_stdout;

const LICENCE_FILE_PREFIXES: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];

/// Writes the licence texts, the copyright notice and the list of crates to `docs`.
pub fn write_all(docs: &Path, kernel: &Path) -> Result<()> {
    for name in ["GPL-2", "LGPL-2.1"] {
        copy(
            &Path::new("/usr/share/common-licenses").join(name),
            &docs.join(name),
        )?;
    }
    let libc = capture_stdout(Command::new("dpkg-query").args([
        "--show",
        "--showformat=${source:Package}=${source:Version}",
        "libc6-dev:amd64",
    ]))?;
    let notice = include_str!("copyright.txt")
        .replace("{kernel}", &kernel_source(kernel)?)
        .replace("{libc}", &libc);
    write(&docs.join("copyright"), notice)?;
    write(&docs.join("crates.txt"), crate_licences()?)
}

/// Returns the Debian package that `kernel` was built from, which its version banner names.
fn kernel_source(kernel: &Path) -> Result<String> {
    let found = capture_stdout(
        Command::new("grep")
            .args(["-aoE", "linux-source-[0-9.]+=[[:graph:]]+"])
            .arg(kernel),
    );
    let source = found
        .ok()
        .and_then(|found| found.lines().next().map(String::from));
    source.with_context(|| {
        format!("{kernel:?} does not name its source. Delete it, and it will be built again")
    })
}

/// Returns the text of `crates.txt`: every third-party crate in belljar and the guest agent, then
/// each distinct licence text with the crates that use it.
fn crate_licences() -> Result<String> {
    let tree = [
        "tree",
        "--locked",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "-pbelljar",
        "-pbelljar-guest-agent",
    ];
    let tree = capture_stdout(cargo::command().args(tree))?;
    let used: BTreeSet<Vec<&str>> = tree
        .lines()
        .map(|line| line.split(' ').take(2).collect())
        .collect();
    let metadata = [
        "metadata",
        "--locked",
        "--format-version=1",
        "--filter-platform=x86_64-unknown-linux-gnu",
    ];
    let metadata: Value = serde_json::from_str(&capture_stdout(cargo::command().args(metadata))?)?;

    let mut page = String::new();
    let mut crates_by_licence = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"]
        .as_array()
        .context("cargo lists no package")?
    {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = field("name");
        let version = format!("v{}", field("version"));
        if package["source"].is_null() || !used.contains(&vec![name, &version]) {
            continue;
        }
        page += &format!(
            "{name} {version}: {} {}\n",
            field("license"),
            field("repository")
        );
        for file in fs::read_dir(Path::new(field("manifest_path")).with_file_name(""))? {
            let file = file?;
            let upper = file.file_name().to_string_lossy().to_uppercase();
            if file.path().is_file()
                && LICENCE_FILE_PREFIXES
                    .iter()
                    .any(|start| upper.starts_with(start))
            {
                let text = String::from_utf8_lossy(&fs::read(file.path())?).into_owned();
                crates_by_licence.entry(text).or_default().push(name.into());
            }
        }
    }

    for (text, names) in crates_by_licence {
        page += &format!("\n{}\n{}\n\n{text}", "=".repeat(80), names.join(", "));
    }
    Ok(page)
}
