//! apt's archives.
//!
//! The `base` image is made from the system's sources, so a guest usually has them already. It gets
//! the user's in their place only where those differ: `APT_CONFIG` is set, or one is on loopback.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::packages::IndexKind;

use super::Found;
use crate::host_tools::{Answer, HostTools};

const GUEST_DIRECTORY: &str = "/etc/apt/host-sources.d";

pub(super) struct Sources {
    urls: BTreeSet<String>,
    /// The text of each file that lists some, and its extension, which tells its format.
    files: Vec<(String, &'static str)>,
    is_users_own: bool,
}

impl Sources {
    pub fn ask(host: &HostTools) -> Answer<Self> {
        let format = "$(REPO_URI) $(SOURCESENTRY)";
        let targets = host.ask(&[
            "apt-get",
            "indextargets",
            "--no-release-info",
            "--format",
            format,
        ])?;
        let (mut urls, mut paths) = (BTreeSet::new(), BTreeSet::new());
        for (url, entry) in targets.lines().filter_map(|line| line.split_once(' ')) {
            paths.extend(entry.rsplit_once(':').map(|(path, _line)| path));
            // Cloud images keep their mirrors in a list of their own (apt-transport-mirror(1)).
            match url
                .strip_prefix("mirror+file:")
                .map(|list| fs::read_to_string(list.trim_end_matches('/')))
            {
                Some(list) => urls.extend(
                    list.iter()
                        .flat_map(|list| list.lines())
                        .filter_map(|line| line.split_whitespace().next())
                        .map(str::to_owned),
                ),
                None => drop(urls.insert(url.to_owned())),
            }
        }
        let read = |path: &str| {
            Some((
                fs::read_to_string(path).ok()?,
                if path.ends_with(".sources") {
                    "sources"
                } else {
                    "list"
                },
            ))
        };
        let files = paths.into_iter().filter_map(read).collect();
        Ok(Self {
            urls,
            files,
            is_users_own: host.variable("APT_CONFIG").is_some(),
        })
    }

    pub fn apply(self, found: &mut Found) {
        let urls: Vec<_> = self
            .urls
            .iter()
            .filter_map(|url| found.add(IndexKind::Redirects, url))
            .collect();
        if !self.is_users_own && !urls.iter().any(|url| found.mirrors.is_loopback(url)) {
            return;
        }
        let settings = format!(
            "Dir::Etc::sourcelist \"/dev/null\";\nDir::Etc::sourceparts \"{GUEST_DIRECTORY}\";\n"
        );
        found
            .mirrors
            .files
            .insert("/etc/apt/apt.conf.d/90host-sources".into(), settings);
        for (number, (text, extension)) in self.files.iter().enumerate() {
            // A comment may hold an old entry, with its password.
            let lines = text
                .lines()
                .filter(|line| !line.trim_start().starts_with('#'));
            let text = lines
                .map(|line| for_guest(line.split(" #").next().unwrap_or(line), found))
                .collect();
            found
                .mirrors
                .files
                .insert(format!("{GUEST_DIRECTORY}/{number}.{extension}"), text);
        }
    }
}

/// A line of either format, with the guest's URLs. The keys that it names are copied in.
fn for_guest(line: &str, found: &mut Found) -> String {
    let mut result = String::new();
    for piece in line.split_inclusive([' ', '\t']) {
        let word = piece.trim_end();
        match found.add(IndexKind::Redirects, word) {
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
        found.mirrors.copies.extend(
            word.split(['=', ',', ']'])
                .map(Path::new)
                .filter(is_key)
                .map(PathBuf::from),
        );
    }
    result + "\n"
}
