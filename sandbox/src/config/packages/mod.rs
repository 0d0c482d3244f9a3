//! Finds the package indexes that the host's apt, npm, pip and cargo use. A policy allows them by
//! naming the preset (a named set of network rules) `packages`.
//!
//! Each submodule has a type with two functions. `query` reads the tool's settings on the host, and
//! `apply` allows its indexes and writes the guest's configuration.

mod apt;
mod cargo;
mod npm;
mod pip;

use std::path::Path;
use std::thread;

use belljar_policy::packages::{IndexKind, Mirrors};
use belljar_policy::{Layer, Notice, NoticeKind, Origin, Policy};
use belljar_protocol::GuestFile;
use tracing::{Span, warn};
use url::Url;

use super::Error;
use crate::Dirs;
use crate::host_tools::{HostTools, ToolResult};

/// The limit on a host file that is copied to the guest, such as an apt key.
const MAX_COPY_BYTES: u64 = 4 << 20;

/// Collects the indexes, and the guest's configuration for them.
#[derive(Default)]
struct MirrorCollector {
    mirrors: Mirrors,
    warnings: Vec<String>,
}

impl MirrorCollector {
    /// Allows the index at `url`, and returns its URL for the guest. Returns `None` if `url` cannot
    /// be an index. A login in `url` is not passed on, and causes a warning.
    fn add(&mut self, kind: IndexKind, url: &str) -> Option<Url> {
        let url = Url::parse(url.trim()).ok()?;
        let for_guest = self.mirrors.add(kind, &url)?;
        if !url.username().is_empty() {
            self.warnings.push(format!(
                "the login for {for_guest} stays on the host. To use it, bind it as a secret"
            ));
        }
        Some(for_guest)
    }

    /// Applies the result of one tool's query, or adds a warning if the query failed. If the
    /// query's thread panicked, the panic continues here.
    fn add_result<T>(
        &mut self,
        tool: &str,
        result: thread::Result<ToolResult<T>>,
        apply: impl FnOnce(T, &mut Self),
    ) {
        match result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok(result) => apply(result, self),
            Err(reason) => {
                // The user gets the reason as a notice. It can quote the tool's configuration.
                warn!(tool, "cannot read the package manager's settings");
                self.warnings
                    .push(format!("nothing is allowed for {tool}: {reason}"));
            }
        }
    }
}

/// Runs the host's package managers, and returns their indexes. A tool that is missing or fails
/// adds no index, and adds a warning to `notices`.
pub(super) fn find_mirrors(
    dirs: &Dirs,
    workspace: &Path,
    notices: &mut Vec<Notice>,
) -> Result<Mirrors, Error> {
    let host = &HostTools::new(dirs, workspace).map_err(|error| Error::State(error.into()))?;
    let mut collector = MirrorCollector::default();
    let span = Span::current();
    // The tools run in parallel, because npm and pip take about a second each to start.
    thread::scope(|scope| {
        let apt = scope.spawn(|| span.in_scope(|| apt::Sources::query(host)));
        let npm = scope.spawn(|| span.in_scope(|| npm::Registries::query(host)));
        let pip = scope.spawn(|| span.in_scope(|| pip::Settings::query(host)));
        let cargo = scope.spawn(|| span.in_scope(|| cargo::Registries::query(host)));
        collector.add_result("apt", apt.join(), apt::Sources::apply);
        collector.add_result("npm", npm.join(), npm::Registries::apply);
        collector.add_result("pip", pip.join(), pip::Settings::apply);
        collector.add_result("cargo", cargo.join(), cargo::Registries::apply);
    });

    collector.warnings.dedup();
    let origin = Origin {
        file: Some("preset packages".into()),
        ..Layer::User.into()
    };
    notices.extend(
        collector
            .warnings
            .iter()
            .map(|text| Notice::new(NoticeKind::Warning, &origin, text)),
    );
    Ok(collector.mirrors)
}

/// Returns the files that point the guest's package managers at the user's mirrors. Fails if a host
/// file that is to be copied, such as an apt key, cannot be read.
pub(crate) fn guest_files(policy: &Policy) -> Result<Vec<GuestFile>, Error> {
    let Mirrors { files, copies, .. } = &policy.mirrors;
    let written = files.iter().map(|(path, text)| {
        Ok(GuestFile {
            path: path.clone(),
            contents: text.clone().into(),
        })
    });
    let copied = copies.iter().map(|path| {
        let read = |file| crate::files::read_with_limit(file, MAX_COPY_BYTES);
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
