//! What the user may write for an image. The text alone decides, never a file that happens to
//! exist, so nothing that a guest leaves in the workspace can stand in for a name.

use std::path::Path;

use crate::{Error, Result};

/// The name of the default image.
pub const BASE: &str = "base";

const ARCHIVE_ENDINGS: [&str; 7] = [
    ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst", ".tar.xz", ".txz",
];

/// The tar or the directory that `reference` names on this host, if it names one.
pub fn local_path(reference: &str) -> Option<&Path> {
    Local::parse(reference).map(|local| local.path)
}

/// An image on this host: a tar, or the directory of an OCI layout.
#[derive(Debug, PartialEq)]
pub(crate) struct Local<'a> {
    pub path: &'a Path,
    /// Which image, where there are several.
    pub name: Option<&'a str>,
}

impl<'a> Local<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        if let Some(rest) = text.strip_prefix("oci:") {
            // A colon starts the name, as in skopeo, unless it is part of the directory's own.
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
            || ARCHIVE_ENDINGS.iter().any(|ending| text.ends_with(ending));
        is_path.then(|| Self {
            path: Path::new(text),
            name: None,
        })
    }
}

/// A registry reference, and the one spelling under which it is stored.
pub(crate) struct Named {
    pub reference: oci_spec::distribution::Reference,
    pub name: String,
}

impl Named {
    pub fn parse(text: &str) -> Result<Self> {
        let parsed = text.strip_prefix("docker://").unwrap_or(text).parse();
        let reference: oci_spec::distribution::Reference =
            parsed.map_err(|reason| Error::BadReference {
                text: text.into(),
                reason: format!("{reason}"),
            })?;
        let whole = reference.whole();
        // Docker Hub's names are shortened, unless the rest would then read as another registry's.
        let name = match whole
            .strip_prefix("docker.io/")
            .map(|rest| (rest, rest.split_once('/')))
        {
            Some((_, Some(("library", rest)))) if !rest.contains('/') => rest,
            Some((rest, Some((first, _)))) if !first.contains('.') && first != "localhost" => rest,
            _ => &whole,
        };
        let name = if name == "base:latest" { BASE } else { name };
        Ok(Self {
            name: name.into(),
            reference,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_image_has_one_name_and_it_reads_back_the_same() {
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
            assert_eq!(Named::parse(text).unwrap().name, name);
            assert_eq!(Named::parse(name).unwrap().name, name);
        }
    }

    #[test]
    fn only_what_looks_like_a_path_is_one() {
        let local = |path, name| {
            Some(Local {
                path: Path::new(path),
                name,
            })
        };
        assert_eq!(
            Local::parse("out/root.tar.gz"),
            local("out/root.tar.gz", None)
        );
        assert_eq!(Local::parse("../rootfs"), local("../rootfs", None));
        assert_eq!(Local::parse("oci:dir:app:v1"), local("dir", Some("app:v1")));
        // This one exists where the tests run.
        assert_eq!(Local::parse("src"), None);
    }
}
