//! Asks the user's own apt, npm, pip and cargo where packages come from.

mod apt;
mod cargo;
mod npm;
mod pip;

use std::path::Path;
use std::thread;

use belljar_policy::packages::{IndexKind, Mirrors};
use belljar_policy::{Layer, Notice, NoticeKind, Origin, Policy};
use belljar_protocol::GuestFile;
use url::Url;

use super::Error;
use crate::Dirs;
use crate::host_tools::{Answer, HostTools};

/// Collects the indexes, and the guest's configuration for them.
#[derive(Default)]
struct Found {
    mirrors: Mirrors,
    warnings: Vec<String>,
}

impl Found {
    /// Allows the index at `url`, and gives its URL for the guest.
    fn add(&mut self, kind: IndexKind, url: &str) -> Option<Url> {
        let url = Url::parse(url.trim()).ok()?;
        let for_guest = self.mirrors.add(kind, &url)?;
        if !url.username().is_empty() {
            self.warnings.push(format!(
                "the login for {for_guest} stays on the host. To use it, bind it with --secret"
            ));
        }
        Some(for_guest)
    }

    fn take<T>(
        &mut self,
        tool: &str,
        answer: thread::Result<Answer<T>>,
        apply: impl FnOnce(T, &mut Self),
    ) {
        match answer.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok(answer) => apply(answer, self),
            Err(reason) => self
                .warnings
                .push(format!("nothing is allowed for {tool}: {reason}")),
        }
    }
}

/// A package manager that is missing or fails costs only its own indexes, with a warning.
pub(super) fn ask(
    dirs: &Dirs,
    workspace: &Path,
    notices: &mut Vec<Notice>,
) -> Result<Mirrors, Error> {
    let host = &HostTools::new(dirs, workspace).map_err(|error| Error::State(error.into()))?;
    let mut found = Found::default();
    // npm and pip take about a second each to start.
    thread::scope(|scope| {
        let apt = scope.spawn(|| apt::Sources::ask(host));
        let npm = scope.spawn(|| npm::Registries::ask(host));
        let pip = scope.spawn(|| pip::Settings::ask(host));
        let cargo = scope.spawn(|| cargo::Registries::ask(host));
        found.take("apt", apt.join(), apt::Sources::apply);
        found.take("npm", npm.join(), npm::Registries::apply);
        found.take("pip", pip.join(), pip::Settings::apply);
        found.take("cargo", cargo.join(), cargo::Registries::apply);
    });
    found.warnings.dedup();
    let origin = Origin {
        file: Some("preset packages".into()),
        ..Layer::User.into()
    };
    notices.extend(
        found
            .warnings
            .iter()
            .map(|text| Notice::new(NoticeKind::Warning, &origin, text)),
    );
    Ok(found.mirrors)
}

/// The files that point the guest's package managers at the user's mirrors.
pub(crate) fn guest_files(policy: &Policy) -> Result<Vec<GuestFile>, Error> {
    let Mirrors { files, copies, .. } = &policy.mirrors;
    let written = files.iter().map(|(path, text)| {
        Ok(GuestFile {
            path: path.clone(),
            contents: text.clone().into(),
        })
    });
    let copied = copies.iter().map(|path| {
        let read = |file| crate::files::read_within(file, 4 << 20);
        let contents = crate::files::open_regular(path)
            .and_then(read)
            .map_err(|error| Error::Read(path.clone(), error))?;
        Ok(GuestFile {
            path: path.to_string_lossy().into_owned(),
            contents,
        })
    });
    written.chain(copied).collect()
}
