//! Reads the sources that an image has for its distribution's package manager: apt, apk or dnf.

use std::path::{Path, PathBuf};

use belljar_images::ImageFiles;
use belljar_policy::packages::IndexKind;
use serde::{Deserialize, Serialize};

use super::ini;

const MAX_FILE_BYTES: u64 = 256 << 10;
const MAX_FILES: usize = 64;
const MAX_SOURCES: usize = 256;

/// A package source that an image names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Source {
    pub manager: String,
    pub kind: IndexKind,
    pub url: String,
}

/// Returns the sources that are turned on. What cannot be read or parsed is left out.
pub(super) fn read_sources(image: &ImageFiles) -> Vec<Source> {
    let mut sources = Vec::new();
    let mut add = |manager: &str, kind, url: &str| {
        // A variable such as `$releasever` stands for a part of the path.
        let url = match url.split_once('$') {
            Some((fixed, _)) if !fixed.contains('?') => fixed.trim_end_matches(|c| c != '/'),
            _ => url,
        };
        let source = Source {
            manager: manager.into(),
            kind,
            url: url.into(),
        };
        if url.starts_with("http") && sources.len() < MAX_SOURCES && !sources.contains(&source) {
            sources.push(source);
        }
    };

    for url in apt_urls(image) {
        add("apt", IndexKind::Redirects, &url);
    }
    let mut apk_files = files_in(image, "/etc/apk/repositories.d", "list");
    apk_files.push("/etc/apk/repositories".into());
    for path in apk_files {
        for word in without_comments(&read(image, &path)).split_whitespace() {
            add("apk", IndexKind::Redirects, word);
        }
    }
    for path in files_in(image, "/etc/yum.repos.d", "repo") {
        let repositories = ini::python(&read(image, &path)).unwrap_or_default();
        for repository in repositories.values() {
            if repository.get("enabled").is_some_and(|it| is_false(it)) {
                continue;
            }
            for (key, kind) in [
                ("baseurl", IndexKind::Redirects),
                ("gpgkey", IndexKind::Redirects),
                ("metalink", IndexKind::Dnf),
                ("mirrorlist", IndexKind::Dnf),
            ] {
                let value = repository.get(key).map_or("", String::as_str);
                for url in value.split([',', ' ', '\t', '\n']) {
                    add("dnf", kind, url);
                }
            }
        }
    }
    sources
}

/// Returns the URLs in apt's sources, in both formats of sources.list(5).
fn apt_urls(image: &ImageFiles) -> Vec<String> {
    const PARTS: &str = "/etc/apt/sources.list.d";
    let mut words = Vec::new();
    let mut lists = vec![PathBuf::from("/etc/apt/sources.list")];
    lists.extend(files_in(image, PARTS, "list"));
    for path in lists {
        let text = without_comments(&read(image, &path));
        words.extend(text.split_whitespace().map(str::to_owned));
    }
    for path in files_in(image, PARTS, "sources") {
        let text = without_comments(&read(image, &path));
        // A stanza's fields have the form of an INI section's.
        for stanza in text.split("\n\n") {
            let parsed = ini::python(stanza).unwrap_or_default();
            let fields = parsed.into_values().next().unwrap_or_default();
            if !fields.get("enabled").is_some_and(|it| is_false(it)) {
                let urls = fields.get("uris").map_or("", String::as_str);
                words.extend(urls.split_whitespace().map(str::to_owned));
            }
        }
    }

    // Cloud images list their mirrors in a file (apt-transport-mirror(1)).
    let mirror_lists = words
        .iter()
        .filter_map(|it| it.strip_prefix("mirror+file:"));
    let mirror_lists: Vec<PathBuf> = mirror_lists.take(MAX_FILES).map(Into::into).collect();
    for path in mirror_lists {
        let text = without_comments(&read(image, &path));
        words.extend(text.split_whitespace().map(str::to_owned));
    }
    words
}

fn is_false(value: &str) -> bool {
    ["0", "no", "false", "off"].contains(&&*value.to_ascii_lowercase())
}

/// Returns `text` with plain line ends, and without what follows a `#`.
fn without_comments(text: &str) -> String {
    let mut result = String::new();
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        result += line.split('#').next().unwrap_or_default().trim_end();
        result.push('\n');
    }
    result
}

/// Returns the files in `directory` that have `extension`. Most images lack the directory.
fn files_in(image: &ImageFiles, directory: &str, extension: &str) -> Vec<PathBuf> {
    let directory = Path::new(directory);
    let names = image.list(directory, MAX_FILES).unwrap_or_default();
    let mut paths: Vec<_> = names.iter().map(|name| directory.join(name)).collect();
    paths.retain(|path| path.extension().is_some_and(|end| end == extension));
    paths
}

/// Returns a file's text, which is empty if the image lacks the file.
fn read(image: &ImageFiles, path: &Path) -> String {
    let bytes = image.read(path, MAX_FILE_BYTES).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}
