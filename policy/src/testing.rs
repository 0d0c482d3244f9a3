//! Test helpers that build a policy and check its decisions.

use std::path::Path;

use crate::import::{self, Context, Import};
use crate::paths::PathRules;
use crate::{Document, Error, HostName, Layers, NetworkRules, Policy, Verdict};

/// Parses `text` as a policy file. Panics if it is invalid.
pub fn document(text: &str) -> Document {
    Document::parse("test.toml", text).unwrap_or_else(|error| panic!("{error}"))
}

/// Imports `text` as a file in `directory`. The workspace is `/home/me/app`, and `/link` is a
/// symlink to it.
pub fn import_from(directory: &str, text: &str) -> Result<Import, Error> {
    let workspace = Path::new("/home/me/app");
    let resolve_links = |path: &Path| match path.strip_prefix("/link") {
        Ok(rest) => workspace.join(rest),
        Err(_) => path.to_owned(),
    };
    let context = Context {
        workspace,
        home: Path::new("/home/me"),
        directory: Path::new(directory),
        resolve_links: &resolve_links,
    };
    import::read("theirs", text, context)
}

/// Resolves a policy whose only layer is `document`. Panics if that fails.
pub fn resolve(document: Document) -> Policy {
    let layers = Layers {
        files: vec![document],
        ..Layers::default()
    };
    Policy::resolve(&layers)
        .unwrap_or_else(|error| panic!("{error}"))
        .0
}

/// Returns the verdict for `host:port` or `METHOD host:port/path`. The port defaults to 443.
pub fn verdict(policy: &Policy, query: &str) -> Verdict {
    let rules = NetworkRules::new(policy);
    let (method, target) = query.split_once(' ').unwrap_or(("", query));
    let (authority, path) = target.split_at(target.find('/').unwrap_or(target.len()));
    let (host, port) = authority.rsplit_once(':').unwrap_or((authority, "443"));
    let host: HostName = host.parse().unwrap();
    let port: u16 = port.parse().unwrap();
    match method {
        "" => rules.connect(&host, port),
        _ => rules.request(&host, port, method, &path.parse().unwrap()),
    }
}

/// Asserts expectations such as `allow a.test:22`, `deny GET a.test/x`, `none b.test` (no rule
/// matches) and `hide ./.env`.
#[track_caller]
pub fn check(policy: &Policy, expectations: &[&str]) {
    let files = PathRules::new(&policy.files, false).unwrap();
    for line in expectations {
        let (expected, query) = line.split_once(' ').unwrap();
        let found = match query.strip_prefix("./") {
            Some(path) => files
                .decide(Path::new(path), path.ends_with('/'))
                .disposition
                .to_string(),
            None => match verdict(policy, query) {
                Verdict::Allow(_) => "allow",
                Verdict::Deny(_) => "deny",
                Verdict::NoRule => "none",
            }
            .to_owned(),
        };
        assert_eq!(found, expected, "{query}, under\n{}", policy.to_toml());
    }
}
