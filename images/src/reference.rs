//! Parses image references: the text with which a user names an image.
//!
//! Only the text decides whether a reference is a path or a name. Whether such a file exists does
//! not matter, so a guest cannot replace a named image by leaving a file in the workspace.

use std::path::Path;

use oci_spec::distribution::Reference;

use crate::{Error, Result};

/// The name of the default image.
pub const BASE: &str = "base";

const ARCHIVE_SUFFIXES: [&str; 7] = [
    ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst", ".tar.xz", ".txz",
];

/// Returns the path of the tar or directory that `reference` names, or `None` if it is not a path.
pub fn local_path(reference: &str) -> Option<&Path> {
    LocalReference::parse(reference).map(|local| local.path)
}

/// A reference to an image on the host: a tar, or the directory of an OCI layout.
#[derive(Debug, PartialEq)]
pub(crate) struct LocalReference<'a> {
    pub path: &'a Path,
    /// Selects one image if the tar or layout holds several.
    pub name: Option<&'a str>,
}

impl<'a> LocalReference<'a> {
    /// Returns `None` if `text` is neither a path nor `oci:PATH[:NAME]`.
    pub fn parse(text: &'a str) -> Option<Self> {
        if let Some(rest) = text.strip_prefix("oci:") {
            // A colon starts the name, as in skopeo, unless it is part of an existing path.
            let (path, name) = match rest.split_once(':') {
                Some((path, name)) if !Path::new(rest).exists() => (path, Some(name)),
                _ => (rest, None),
            };
            return Some(Self {
                path: Path::new(path),
                name,
            });
        }
        let is_path = text.starts_with(['/', '.'])
            || ARCHIVE_SUFFIXES.iter().any(|suffix| text.ends_with(suffix));
        if !is_path {
            return None;
        }
        Some(Self {
            path: Path::new(text),
            name: None,
        })
    }
}

/// A reference to an image in a registry.
pub(crate) struct RegistryReference {
    pub parsed: Reference,
    /// The canonical spelling, under which the image is stored.
    pub name: String,
}

impl RegistryReference {
    /// Parses `[docker://][REGISTRY/]NAME[:TAG][@DIGEST]`. In the canonical name, the tag defaults
    /// to `latest`, Docker Hub's prefix is left out, and `base:latest` becomes [`BASE`].
    pub fn parse(text: &str) -> Result<Self> {
        let without_scheme = text.strip_prefix("docker://").unwrap_or(text);
        let parsed = without_scheme
            .parse::<Reference>()
            .map_err(|reason| Error::BadReference {
                text: text.into(),
                reason: reason.to_string(),
            })?;

        let full_name = parsed.whole();
        let name = match shorten_docker_hub_name(&full_name) {
            "base:latest" => BASE,
            name => name,
        };
        Ok(Self {
            name: name.into(),
            parsed,
        })
    }
}

/// Removes `docker.io/` or `docker.io/library/`, unless the rest would then name another registry.
fn shorten_docker_hub_name(full_name: &str) -> &str {
    let Some(path) = full_name.strip_prefix("docker.io/") else {
        return full_name;
    };
    match path.split_once('/') {
        Some(("library", image)) if !image.contains('/') => image,
        Some((owner, _)) if !owner.contains('.') && owner != "localhost" => path,
        _ => full_name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canonical_names_round_trip() {
        for (text, name) in [
            ("debian", "debian:latest"),
            ("docker://index.docker.io/library/debian:12", "debian:12"),
            ("docker.io/me/app", "me/app:latest"),
            (
                "docker.io/example.test/app",
                "docker.io/example.test/app:latest",
            ),
            ("localhost:5000/app", "localhost:5000/app:latest"),
            ("base:latest", BASE),
        ] {
            assert_eq!(RegistryReference::parse(text).unwrap().name, name);
            assert_eq!(RegistryReference::parse(name).unwrap().name, name);
        }
    }

    #[test]
    fn local_references_need_path_syntax() {
        let local = |path, name| {
            Some(LocalReference {
                path: Path::new(path),
                name,
            })
        };
        assert_eq!(
            LocalReference::parse("out/root.tar.gz"),
            local("out/root.tar.gz", None)
        );
        assert_eq!(LocalReference::parse("../rootfs"), local("../rootfs", None));
        assert_eq!(
            LocalReference::parse("oci:dir:app:v1"),
            local("dir", Some("app:v1"))
        );
        // `src` exists in the test's working directory, and is still not a path.
        assert_eq!(LocalReference::parse("src"), None);
    }
}
