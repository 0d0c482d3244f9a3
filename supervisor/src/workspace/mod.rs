//! A sandbox's shares, which are the host's files that its guest sees: the project's directory (the
//! workspace) and any further volumes.
//!
//! A held change is a guest's write to the workspace that reaches the host only when the user
//! applies it.

mod databases;
mod edits;
pub mod journals;
mod leftovers;
mod masked;
mod unhidden;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_protocol::Mount;
pub use belljar_share::{
    Action, Applied, ApplyOptions, Branch, BranchState, Change, Checkpoint, CheckpointKind,
    Conflict, Counts, Discarded, Error, Expired, Expiry, Held, HeldRef, HostVersion, Journal,
    LandedChange, LandedChanges, Line, LineKind, LocalFiles, MaskConflict, MaskedFile, Notable,
    Pass, Patch, Pending, Progress, Reset, Restored, Run, Summary, UndoOptions, Undone, Unhidden,
    Unrestorable,
};
pub use belljar_share::{FreeSpace, USER_PATH_VARIABLE, mount_point};
use belljar_share::{Handoff, Host, JournalSpec, MaskedFiles};
use tokio::task::JoinSet;
use tracing::{Instrument, warn};

use self::leftovers::Leftovers;
pub use self::masked::mask_copy;
use crate::error::{Diagnostic, Result};
use crate::event::{EventSink, RunEvent};
use crate::guest::Guest;
use crate::reserve::Reserve;
pub use crate::spec::Volume;
use crate::spec::{Boot, GUEST_HOME, Spec};
use crate::state::OwnedDir;

/// The directory of held changes, in a sandbox's directory.
pub(crate) const HELD: &str = "held";

/// The supervisor's side of one running sandbox's file server.
pub(crate) struct Workspace {
    host: Host,
    masked_files: Arc<MaskedFiles>,
    sandbox_dir: PathBuf,
    /// The workspace's path, and its second one in the guest.
    alias: Option<(PathBuf, PathBuf)>,
    leftovers: Leftovers,
    events: EventSink,
}

impl Workspace {
    /// Opens the shares, records the writable ones as exposed to a guest, and copies in the held
    /// changes that earlier runs left. The [`Handoff`] is for the jailed process that runs the file
    /// server.
    pub fn prepare(
        spec: &Spec,
        boot: &Boot,
        dir: &OwnedDir,
        events: &EventSink,
    ) -> Result<(Self, Handoff)> {
        let plain_volumes = prepare_plain_volumes(spec, boot)?;
        let volumes = prepare_volumes(spec)?;
        let local_dir = spec.dirs.local_files(&spec.workspace)?;
        let held_dir = dir.path().join(HELD);
        let mut leftovers = Leftovers::new(&local_dir, dir.name(), events);
        // A review starts from the host's files, and a restarted sandbox from its own changes.
        if spec.shares.as_ref().is_some_and(|shares| !shares.review) && !held_dir.exists() {
            leftovers.take_over(spec, &held_dir);
        }
        let (host, handoff) = belljar_share::prepare(belljar_share::Spec {
            workspace: spec.shares.is_some().then(|| spec.workspace.clone()),
            rules: masked::rules(spec),
            review: spec.shares.as_ref().is_some_and(|shares| shares.review),
            volumes,
            plain_volumes,
            held_dir,
            local_dir: spec.dirs.local_root()?,
            journal: match &spec.shares {
                Some(shares) if shares.undo => Some(JournalSpec {
                    is_for_copy: !dir.runs_command(),
                    ..journals::spec_of(dir.path())?
                }),
                _ => None,
            },
        })?;
        unhidden::report(spec, &dir.path().join(HELD), events);
        // A share named `git` is a git directory outside the workspace, at its path on the host.
        for outer_git in host.mounts().iter().filter(|mount| mount.name == "git") {
            spec.dirs.record_shared(&outer_git.target)?;
        }
        let alias = spec
            .shares
            .as_ref()
            .and_then(|it| it.workspace_alias.clone());
        let workspace = Self {
            alias: alias.map(|alias| (spec.workspace.clone(), alias)),
            masked_files: masked::for_proxy(spec, &host)?,
            host,
            sandbox_dir: dir.path().into(),
            leftovers,
            events: events.clone(),
        };
        Ok((workspace, handoff))
    }

    /// Has `reserve` tell the user when the guest has filled the file system of a share.
    pub fn report_shortages_to(&self, reserve: Reserve) {
        self.host
            .on_shortage(move |file_system| reserve.report(file_system));
    }

    /// Returns the files that the guest reads with placeholders.
    pub fn masked_files(&self) -> Arc<MaskedFiles> {
        Arc::clone(&self.masked_files)
    }

    /// Returns what the guest agent has to mount.
    pub fn mounts(&self) -> Vec<Mount> {
        let aliased = self.host.mounts().iter().filter_map(|mount| {
            let (workspace, alias) = self.alias.as_ref()?;
            let inside = mount.target.strip_prefix(workspace).ok()?;
            Some(Mount {
                name: mount.name.clone(),
                target: PathBuf::from_iter(alias.iter().chain(inside)).into(),
                readonly: mount.readonly,
            })
        });
        let mounts = self.host.mounts().iter().map(|mount| Mount {
            name: mount.name.clone(),
            target: match mount.target.strip_prefix(GUEST_HOME) {
                Ok(in_home) => Path::new("~").join(in_home).into(),
                Err(_) => mount.target.clone().into(),
            },
            readonly: mount.readonly,
        });
        aliased.chain(mounts).collect()
    }

    /// Starts telling `guest` about the host's edits, and deletes the earlier runs' copies of the
    /// held changes that this run took over. Call it once the start can no longer fail.
    pub fn attach(&mut self, guest: &Guest, tasks: &mut JoinSet<()>) {
        self.leftovers.confirm();
        databases::forward(&self.host, self.events.clone());
        let events = self.events.clone();
        self.host.on_other_checkout(move |path| {
            let path = path.to_string_lossy().into();
            events.send(RunEvent::OtherCheckoutProtected { path });
        });
        let events = self.events.clone();
        self.host.on_outdated_local(move |found| {
            events.send(RunEvent::LocalFilesOutdated {
                dir: found.shared_dir.to_string_lossy().into(),
                path: found.path.to_string_lossy().into(),
                is_private: found.is_private,
            });
        });
        let events = self.events.clone();
        self.masked_files
            .on_masked(move |files| events.send(files.into()));
        tasks.spawn(edits::forward(&self.host, guest.clone()).in_current_span());
    }

    /// Summarises the run's changes, and marks any held ones for the next run to take over. Call it
    /// once the VM has exited.
    ///
    /// A failure is only reported as an event, so that it cannot replace the command's exit code.
    pub fn finish(&mut self) -> Summary {
        let summary = read_summary(&self.sandbox_dir).unwrap_or_else(|error| {
            warn!(code = error.code(), "cannot list the changes");
            self.events.send(RunEvent::ChangesUnlisted(error.report()));
            Summary::default()
        });
        if let Some(error) = &summary.unlisted {
            let report = Error::report(error);
            warn!(code = report.code, "cannot list the held changes");
            self.events.send(RunEvent::HeldChangesUnlisted(report));
        }
        if !summary.pending.is_empty() {
            self.leftovers.mark_for_next_run();
        }
        journals::expire_if_due(&self.sandbox_dir);
        summary
    }
}

/// Returns what the sandbox in `sandbox_dir` has done to its shares since it last started.
pub(crate) fn read_summary(sandbox_dir: &Path) -> Result<Summary> {
    match open_held(sandbox_dir)? {
        Some(mut held) => Ok(held.summary()?),
        None => Ok(Summary::default()),
    }
}

/// Returns the volumes that have no rules: the kernel's modules, and belljar's own volumes, which
/// are created if they are missing.
fn prepare_plain_volumes(spec: &Spec, boot: &Boot) -> Result<Vec<belljar_share::Volume>> {
    let mut volumes = Vec::new();
    if let Some(modules) = &boot.modules {
        volumes.push(belljar_share::Volume {
            source: modules.dir.clone(),
            target: Path::new("/lib/modules").join(&modules.release),
            readonly: true,
        });
    }
    for volume in spec.shares.iter().flat_map(|shares| &shares.state_volumes) {
        volumes.push(belljar_share::Volume {
            source: spec.dirs.private_dir(&volume.source)?,
            target: volume.target.clone(),
            readonly: volume.readonly,
        });
    }
    Ok(volumes)
}

/// Returns the user's volumes, and records the writable ones as exposed to a guest. Fails if one
/// must not be shared.
fn prepare_volumes(spec: &Spec) -> Result<Vec<belljar_share::Volume>> {
    let mut volumes = Vec::new();
    for volume in spec.shares.iter().flat_map(|shares| &shares.volumes) {
        // The plan has checked this too, but fetching an image may have taken minutes since.
        let real_source = spec.dirs.check_shareable(&volume.source)?;
        if !volume.readonly {
            spec.dirs.record_shared(&real_source)?;
        }
        volumes.push(belljar_share::Volume {
            source: volume.source.clone(),
            target: volume.target.clone(),
            readonly: volume.readonly,
        });
    }
    Ok(volumes)
}

/// Opens the held changes in a sandbox's directory. `None` if it never shared anything.
pub(crate) fn open_held(sandbox_dir: &Path) -> Result<Option<Held>> {
    let journal = journals::spec_of(sandbox_dir)?;
    Ok(Held::open(&sandbox_dir.join(HELD))?.map(|held| held.with_journal(journal)))
}

/// Gives the held changes and the journal of the sandbox in `sandbox_dir` the `new_path` of each
/// shared directory. Returns the new paths that differ.
pub(crate) fn relocate_held(
    sandbox_dir: &Path,
    new_path: impl Fn(&Path) -> PathBuf,
) -> Result<Vec<PathBuf>> {
    let journal = journals::spec_of(sandbox_dir)?;
    Ok(Held::relocate(&sandbox_dir.join(HELD), &journal, new_path)?)
}

/// Leaves the shared directories in order before the sandbox in `sandbox_dir` is removed.
pub(crate) fn abandon_held(sandbox_dir: &Path) -> Result<()> {
    match open_held(sandbox_dir) {
        Ok(Some(mut held)) => held.abandon()?,
        Ok(None) => {}
        // A sandbox that is damaged, or whose workspace is gone, must still be removable.
        Err(error) => warn!(code = error.code(), "cannot open the held changes"),
    }
    Ok(())
}

/// Returns whether the sandbox in `sandbox_dir` can be removed without losing a held change.
pub(crate) fn holds_nothing(sandbox_dir: &Path) -> bool {
    let is_empty = || match open_held(sandbox_dir)? {
        Some(mut held) => Ok(held.pending()?.is_empty()),
        None => Result::<_>::Ok(true),
    };
    // Changes that cannot be read, as when the workspace has moved, may still be there.
    is_empty().unwrap_or_else(|error| {
        warn!(code = error.code(), "cannot read the held changes");
        false
    })
}
