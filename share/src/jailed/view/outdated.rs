//! Notices when the guest uses its own installed packages, although the host has changed its copy of
//! them since. A mixture of two installations would not work, so the guest's stay, and the user is
//! told.
//!
//! Nothing is searched: a file is compared with the host's when the guest reads it, or misses it.

use std::fs::Metadata;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_policy::paths::{Disposition, Kind, Scope, is_cache_by_name};
use tracing::debug;

use super::ServedView;
use crate::common::disk::{RootDir, Store, kind_of, parent};
use crate::common::view::{Entry, Layer};

/// Two files of one size count as equal if this much of them is.
const MAX_COMPARED_BYTES: u64 = 256 << 10;

impl ServedView {
    /// Call this when the guest reads the file or the symlink `entry`, at `path`.
    pub(crate) fn check_local_copy(&mut self, path: &Path, entry: &Entry) {
        if entry.layer == Layer::Local {
            self.check_package(path, entry.scope, |view, on_host| {
                Ok(view.changed_at(path, on_host)? > ctime(&entry.meta)
                    && !view.is_same_as_host(path, &entry.meta, on_host)?)
            });
        }
    }

    /// Call this when the guest finds nothing at `path`. `dir` is the scope of its directory.
    pub(crate) fn check_local_removal(&mut self, dir: Scope, path: &Path) {
        let scope = self.rules.step(dir, path, Kind::Directory);
        self.check_package(path, scope, |view, on_host| {
            let store = view.store(Layer::Local)?;
            let mut removed_at = None;
            for removed in path.ancestors().filter(|it| it.file_name().is_some()) {
                let whiteout = store.dir.stat(&Store::whiteout_file(removed))?;
                removed_at = removed_at.max(whiteout.as_ref().map(ctime));
            }
            let changed_at = view.changed_at(path, on_host)?;
            Ok(removed_at.is_some_and(|time| changed_at > time))
        });
    }

    /// Reports `path`, once in a run, if it is in a package and the host's entry there `is_newer`.
    fn check_package(
        &mut self,
        path: &Path,
        scope: Scope,
        is_newer: impl FnOnce(&Self, &Metadata) -> io::Result<bool>,
    ) {
        if self.has_reported_outdated || !scope.has_local_name() {
            return;
        }
        let is_outdated = self.host.stat(path).and_then(|on_host| {
            let Some(on_host) = on_host else {
                return Ok(false);
            };
            let is_local = self.disposition(path, kind_of(&on_host)) == Disposition::Local;
            Ok(is_local && !is_in_cache(path) && is_newer(self, &on_host)?)
        });
        match is_outdated {
            Ok(true) => {
                self.has_reported_outdated = true;
                self.broker.report_outdated(self.index, path);
            }
            Ok(false) => {}
            Err(error) => debug!(%error, ?path, "cannot compare a local file with the host's"),
        }
    }

    /// Returns when the host put its entry at `path`, or last changed it.
    fn changed_at(&self, path: &Path, on_host: &Metadata) -> io::Result<(i64, i64)> {
        if on_host.is_dir() || on_host.nlink() == 1 {
            return Ok(ctime(on_host));
        }
        // pnpm and uv link files from a store, so another project's installation changes the ctime.
        let dir = self.host.stat(parent(path))?;
        Ok(dir.map_or(ctime(on_host), |dir| ctime(&dir).min(ctime(on_host))))
    }

    fn is_same_as_host(
        &self,
        path: &Path,
        copy: &Metadata,
        on_host: &Metadata,
    ) -> io::Result<bool> {
        if copy.file_type() != on_host.file_type() || copy.len() != on_host.len() {
            return Ok(false);
        }
        let local = self.root(Layer::Local)?;
        if copy.is_symlink() {
            return Ok(local.read_link(path)? == self.host.read_link(path)?);
        }
        let start = |root: &RootDir| {
            let mut bytes = Vec::new();
            let mut file = root.open_regular(path)?.take(MAX_COMPARED_BYTES);
            file.read_to_end(&mut bytes).map(|_| bytes)
        };
        Ok(start(local)? == start(&self.host)?)
    }
}

fn ctime(meta: &Metadata) -> (i64, i64) {
    (meta.ctime(), meta.ctime_nsec())
}

/// Returns whether `path` is in a cache, which its program checks by itself. Many keep theirs in
/// `node_modules`, under a name that begins with a dot. pnpm has the packages themselves there.
fn is_in_cache(path: &Path) -> bool {
    path.ancestors().any(|path| {
        let name = path.file_name().unwrap_or_default();
        let is_dotted = name.as_encoded_bytes().starts_with(b".") && name != ".pnpm";
        is_cache_by_name(path) || (is_dotted && parent(path).ends_with("node_modules"))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use crate::testing::{Fixture, Guest, TOP};

    /// Returns whether a guest that reads `path` is reported, after `change` by an earlier guest and
    /// then the host's write of `content`.
    fn is_reported(change: impl Fn(&Guest), path: &str, content: Option<&str>) -> bool {
        let fixture = Fixture::new(&[("node_modules/a/i.js", "v0")]);
        change(&fixture.start());
        // File timestamps advance only with the kernel's tick.
        std::thread::sleep(Duration::from_millis(20));
        if let Some(content) = content {
            fixture.put(path, content);
        }
        let guest = fixture.start();
        let (sender, reports) = mpsc::channel();
        guest
            .host
            .on_outdated_local(move |found| drop(sender.send(found)));
        _ = guest.read(path);
        // The broker handles calls in order.
        guest.chmod(TOP, 0o755).unwrap();
        let report = reports.try_recv();
        report.is_ok_and(|found| found.shared_dir == fixture.path("."))
    }

    #[test]
    fn only_newer_packages_are_reported() {
        for (path, on_host, expected) in [
            ("node_modules/a/i.js", Some("v2"), true),
            (".venv/lib/m.py", Some("version 2"), true),
            ("node_modules/a/i.js", Some("v1"), false),
            ("node_modules/a/i.js", None, false),
            ("node_modules/.vite/deps.js", Some("v2"), false),
            (".venv/__pycache__/m.pyc", Some("v2"), false),
        ] {
            let install = |guest: &Guest| guest.put(path, "v1");
            assert_eq!(is_reported(install, path, on_host), expected, "{path}");
        }
    }

    /// After `npm ci`, nothing of the host's shows in the directory.
    #[test]
    fn package_added_after_reinstall() {
        let reinstall = |guest: &Guest| {
            guest.remove_all("node_modules");
            guest.put("node_modules/b/i.js", "v1");
        };
        assert!(is_reported(reinstall, "node_modules/c/i.js", Some("v1")));
        assert!(!is_reported(reinstall, "node_modules/a/i.js", None));
    }
}
