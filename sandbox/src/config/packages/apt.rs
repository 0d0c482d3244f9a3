//! Finds apt's archives, which are the servers that it downloads packages from.
//!
//! The `base` image is made from the host's system-wide sources, so a guest usually has them
//! already. The guest's sources are replaced only if `APT_CONFIG` is set, or an archive is on the
//! host's loopback.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::packages::IndexKind;
use tracing::warn;

use super::collector::MirrorCollector;
use crate::host_tools::{HostTools, ToolResult};

const GUEST_DIRECTORY: &str = "/etc/apt/host-sources.d";

/// The host's apt sources.
#[derive(Default)]
pub(super) struct Sources {
    urls: BTreeSet<String>,
    /// The text of each sources file, and its extension, which tells apt its format.
    files: Vec<(String, &'static str)>,
    has_custom_config: bool,
}

impl Sources {
    /// Runs `apt-get indextargets`, and reads the sources files and mirror lists that it names. A
    /// file that cannot be read is skipped.
    pub fn query(host: &HostTools) -> ToolResult<Self> {
        if !host.has("apt-get") {
            return Ok(Self::default());
        }
        let format = "$(REPO_URI) $(SOURCESENTRY)";
        let targets = host.stdout(&[
            "apt-get",
            "indextargets",
            "--no-release-info",
            "--format",
            format,
        ])?;

        let mut urls = BTreeSet::new();
        let mut paths = BTreeSet::new();
        for (url, entry) in targets.lines().filter_map(|line| line.split_once(' ')) {
            paths.extend(entry.rsplit_once(':').map(|(path, _line)| path));
            // Cloud images list their mirrors in a file (apt-transport-mirror(1)).
            let Some(list_path) = url.strip_prefix("mirror+file:") else {
                urls.insert(url.to_owned());
                continue;
            };
            let list = read_or_warn(list_path.trim_end_matches('/')).unwrap_or_default();
            for line in list.lines() {
                urls.extend(line.split_whitespace().next().map(str::to_owned));
            }
        }

        let mut files = Vec::new();
        for path in paths {
            let extension = if path.ends_with(".sources") {
                "sources"
            } else {
                "list"
            };
            if let Some(text) = read_or_warn(path) {
                files.push((text, extension));
            }
        }
        Ok(Self {
            urls,
            files,
            has_custom_config: host.variable("APT_CONFIG").is_some(),
        })
    }

    /// Allows the archives, and gives the guest the host's sources if it needs them.
    pub fn apply(self, collector: &mut MirrorCollector) {
        let urls: Vec<_> = self
            .urls
            .iter()
            .filter_map(|url| collector.add(IndexKind::Redirects, url))
            .collect();
        if !self.has_custom_config && !urls.iter().any(|url| collector.mirrors.is_loopback(url)) {
            return;
        }

        collector.replaces_apt_sources = true;
        let settings = format!(
            "Dir::Etc::sourcelist \"/dev/null\";\nDir::Etc::sourceparts \"{GUEST_DIRECTORY}\";\n"
        );
        collector
            .mirrors
            .files
            .insert("/etc/apt/apt.conf.d/90host-sources".into(), settings);
        for (number, (text, extension)) in self.files.iter().enumerate() {
            // A comment may hold an old entry, with its password.
            let lines = text
                .lines()
                .filter(|line| !line.trim_start().starts_with('#'));
            let text = lines
                .map(|line| rewrite_line(line.split(" #").next().unwrap_or(line), collector))
                .collect();
            collector
                .mirrors
                .files
                .insert(format!("{GUEST_DIRECTORY}/{number}.{extension}"), text);
        }
    }
}

/// Returns a line of a sources file, in either format, with the guest's URLs. The key files that it
/// names are marked for copying to the guest.
fn rewrite_line(line: &str, collector: &mut MirrorCollector) -> String {
    let mut result = String::new();
    for piece in line.split_inclusive([' ', '\t']) {
        let word = piece.trim_end();
        match collector.add(IndexKind::Redirects, word) {
            Some(url) => result += &format!("{url} "),
            None => result += piece,
        }
        let is_key = |path: &&Path| {
            path.is_absolute()
                && path.is_file()
                && path
                    .extension()
                    .is_some_and(|end| end == "gpg" || end == "asc" || end == "pgp")
        };
        collector.mirrors.copies.extend(
            word.split(['=', ',', ']'])
                .map(Path::new)
                .filter(is_key)
                .map(PathBuf::from),
        );
    }
    result + "\n"
}

/// Reads one of apt's files, or logs why it cannot be read.
fn read_or_warn(path: &str) -> Option<String> {
    fs::read_to_string(path)
        .inspect_err(|error| warn!(%error, path, "cannot read apt's file, so it is skipped"))
        .ok()
}
