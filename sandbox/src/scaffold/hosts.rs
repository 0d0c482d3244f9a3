//! Finds the hosts from which a project's lock files and settings make its tools download.
//!
//! Only the host and the port of a URL are kept, and a git repository's path. A login never is.

use std::collections::HashSet;

use belljar_policy::{HostName, HostPattern, Rule};
use regex::Regex;
use url::Url;

use super::tree::Directory;

/// Each file, and a pattern for what stands before a URL that is downloaded. The patterns keep out
/// the links to home pages and sponsors.
const SOURCES: [(&str, &str); 16] = [
    (".npmrc", r"^[ \t]*[@\w:-]*registry[ \t]*="),
    (".yarnrc.yml", r"^[ \t]*npmRegistryServer:"),
    ("package-lock.json", r#""resolved"[ \t]*:"#),
    ("npm-shrinkwrap.json", r#""resolved"[ \t]*:"#),
    ("yarn.lock", r"^[ \t]+resolved"),
    ("pnpm-lock.yaml", r"tarball:"),
    ("uv.lock", r"(?:registry|url|git) ="),
    ("poetry.lock", r"^url ="),
    ("Pipfile", r"^url[ \t]*="),
    ("requirements.txt", r"^[^#\n]*?"),
    ("Cargo.lock", r"^source ="),
    (".cargo/config.toml", r"^[ \t]*(?:index|registry)[ \t]*="),
    ("pom.xml", r"<(?:r|pluginR)epository>(?s:.)*?<url>"),
    (
        "build.gradle",
        r"maven[ \t]*[{(]\s*(?:url[ \t=]*)?(?:uri\()?",
    ),
    (
        "build.gradle.kts",
        r"maven[ \t]*[{(]\s*(?:url[ \t=]*)?(?:uri\()?",
    ),
    (
        "gradle/wrapper/gradle-wrapper.properties",
        r"^distributionUrl[ \t]*=",
    ),
];

/// The most that one directory's files can add.
const MAX_DOWNLOADS: usize = 100;

/// A host that a file names.
pub(super) struct Download {
    pub host: HostName,
    pub port: u16,
    /// A rule that allows only reading: `GET` and `HEAD`, or a fetch of one repository.
    pub rule: Rule,
    pub file: &'static str,
}

/// Returns the downloads that the files in `directory` name, without repeats.
pub(super) fn downloads(directory: &Directory) -> Vec<Download> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    for (file, before) in SOURCES {
        let mut text = directory.text(file);
        if text.is_empty() {
            continue;
        }
        // Maven only uploads to these repositories.
        if let Some(start) = text.find("<distributionManagement>")
            && let Some(length) = text[start..].find("</distributionManagement>")
        {
            text.replace_range(start..start + length, "");
        }
        // A properties file has a backslash before the colon.
        let pattern = format!(r#"(?m)({before})\s*["']?(\w+\+)?(https?\\?://[^\s"'<>,}}]+)"#);
        let pattern = Regex::new(&pattern).expect("the patterns are valid");
        for groups in pattern.captures_iter(&text) {
            let prefix = groups.get(2).map_or("", |it| it.as_str());
            // In Cargo's lock file, this is the default registry under a name that is never fetched.
            if prefix == "registry+" {
                continue;
            }
            let is_git = prefix == "git+" || groups[1].starts_with("git =");
            if found.len() < MAX_DOWNLOADS
                && let Some(download) = parse(&groups[3].replace("\\:", ":"), is_git, file)
                && seen.insert(download.rule.clone())
            {
                found.push(download);
            }
        }
    }
    found
}

/// Returns `None` for a malformed URL, and for one that leads to an address or to this computer. A
/// project has no reason to send every user there.
fn parse(url: &str, is_git: bool, file: &'static str) -> Option<Download> {
    let url = Url::parse(url).ok()?;
    let host: HostName = url.domain()?.parse().ok()?;
    if host.as_str().rsplit('.').next() == Some("localhost") {
        return None;
    }
    let port = url.port_or_known_default()?;
    let mut rule = Rule::from(HostPattern::for_connection(&host, port));
    // pip puts the revision after an `@`.
    let path = url.path().split('@').next()?;
    if is_git || path.ends_with(".git") {
        let is_literal = |c: char| c.is_ascii_alphanumeric() || "/._-~".contains(c);
        let repository = Some(path).filter(|path| path.chars().all(is_literal))?;
        rule.repos = Some(vec![repository.parse().ok()?]);
        rule.push = Some(Vec::new());
    } else {
        rule.methods = Some(vec!["GET".parse().ok()?, "HEAD".parse().ok()?]);
    }
    Some(Download {
        host,
        port,
        rule,
        file,
    })
}
