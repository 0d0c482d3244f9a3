//! The terms of all that a release holds besides our own code.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{copy, write};
use crate::cargo;
use crate::process::capture_stdout;

const LICENCE_FILES: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];

pub fn add(docs: &Path, kernel: &Path) -> Result<()> {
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
    write(&docs.join("crates.txt"), crates()?)
}

/// The package that the kernel was built from, as its own banner names it.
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

/// Every crate in the program and its agent, with the licence files that it came with.
fn crates() -> Result<String> {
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

    let (mut page, mut texts) = (String::new(), BTreeMap::<String, Vec<String>>::new());
    for package in metadata["packages"]
        .as_array()
        .context("cargo lists no package")?
    {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let (name, version) = (field("name"), format!("v{}", field("version")));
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
            if file.path().is_file() && LICENCE_FILES.iter().any(|start| upper.starts_with(start)) {
                let text = String::from_utf8_lossy(&fs::read(file.path())?).into_owned();
                texts.entry(text).or_default().push(name.into());
            }
        }
    }
    for (text, names) in texts {
        page += &format!("\n{}\n{}\n\n{text}", "=".repeat(80), names.join(", "));
    }
    Ok(page)
}
