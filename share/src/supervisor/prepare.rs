//! Checks and opens what a sandbox shares. To keep the start fast, this code does not walk the
//! whole workspace.
//!
//! A *view* is one host directory with its rules, and a *share* is the part of a view, or the
//! single file, that the guest mounts. A *store* keeps the guest's writes that must not reach the
//! host's files: *held* ones until `belljar apply`, and *local* ones for later runs.

use std::fs::{self, DirBuilder};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use belljar_policy::paths::{Disposition, FileRule, Followed, Kind, PathRules};
use tracing::{debug, info};

use crate::common::config::{Config, Role, ShareConfig, ViewConfig};
use crate::common::disk::{RootDir, Store, kind_of};
use crate::common::view::View;
use crate::error::Context;
use crate::supervisor::git;
use crate::supervisor::held::HeldDir;
use crate::supervisor::host::{FileVolume, Host};
use crate::{Error, Handoff, Mount, Result, Spec, Volume};

/// The subdirectory for the current layout of the `local` files. Those files can be recreated, so a
/// new layout starts empty instead of migrating them.
const LOCAL_FORMAT: &str = "v1";

/// Checks and opens what `spec` shares, creates the directories for held and local files, empties
/// the log of changed files, and starts the [`Host`]'s thread. Fails if a share would let the guest
/// bypass the rules or reach those directories. The [`Host`] stays in this process, and must
/// outlive the server that is built from the [`Handoff`].
pub fn prepare(spec: Spec) -> Result<(Host, Handoff)> {
    let started = Instant::now();
    let mut builder = ShareBuilder::default();
    if let Some(workspace) = &spec.workspace {
        builder.add_workspace(workspace, &spec.rules, spec.review)?;
    }
    builder.add_volumes(&spec.volumes)?;
    builder.check_not_shared(&spec.held_dir)?;
    if spec.workspace.is_some() {
        builder.check_not_shared(&spec.local_dir)?;
    }

    let held_dir = HeldDir::open_or_create(&spec.held_dir, &builder.config.views)?;
    let mut views = Vec::new();
    for config in &builder.config.views {
        views.push(open_view(config, &held_dir, &spec.local_dir)?);
    }

    // `Config` documents the order of the descriptors.
    let open_for_server = || -> std::io::Result<_> {
        let mut fds = vec![
            held_dir.reset_change_log()?.into(),
            held_dir.open_lock_file()?.into(),
        ];
        for view in &views {
            let stores = view.held.iter().chain(&view.local).map(|store| &store.dir);
            for dir in [&view.host].into_iter().chain(stores) {
                fds.push(dir.as_fd().try_clone_to_owned()?);
            }
        }
        Ok((serde_json::to_vec(&builder.config)?, fds))
    };
    let (config, opened) = open_for_server().context("open", &spec.held_dir)?;
    let (host, channels) = Host::start(
        views,
        builder.file_volumes,
        builder.config.shares,
        builder.mounts,
    )
    .context("start the broker for", &spec.held_dir)?;
    let fds = channels
        .into_iter()
        .chain(opened)
        .chain(builder.files)
        .collect();

    let elapsed = started.elapsed();
    info!(
        shares = host.mounts().len(),
        review = spec.review,
        ?elapsed,
        "opened the shares"
    );
    Ok((host, Handoff { config, fds }))
}

/// Returns the rules that [`prepare`] would give the server for `workspace`, or fails as it would.
pub fn workspace_rules(workspace: &Path, rules: &[FileRule], review: bool) -> Result<PathRules> {
    let mut builder = ShareBuilder::default();
    builder.add_workspace(workspace, rules, review)?;
    Ok(builder.rules)
}

/// Fails if [`prepare`] would refuse `workspace` or one of `volumes`. Creates nothing.
pub fn check_shares(
    workspace: &Path,
    rules: &[FileRule],
    review: bool,
    volumes: &[Volume],
) -> Result<()> {
    let mut builder = ShareBuilder::default();
    builder.add_workspace(workspace, rules, review)?;
    builder.add_volumes(volumes)
}

/// Opens a view's host directory and its stores, and creates the stores if they are missing. Also
/// deletes the temporary files that an earlier run left in the held store.
fn open_view(config: &ViewConfig, held_dir: &HeldDir, local_dir: &Path) -> Result<View> {
    let host = RootDir::new(&config.path).context("open", &config.path)?;
    let held = held_dir.open_store(config.role)?;
    if let Some(held) = &held {
        held.remove_temp_files()
            .context("remove temporary files in", held_dir.path())?;
    }
    let open_local = || {
        let dir = local_dir.join(LOCAL_FORMAT);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        Store::open(RootDir::new(&dir)?)
    };
    let local = match config.role {
        Role::Workspace => Some(open_local().context("create", local_dir)?),
        Role::Git | Role::Volume => None,
    };
    View::new(config.clone(), host, held, local)
}

/// Collects the views and shares of one sandbox, and checks each as it is added.
#[derive(Default)]
struct ShareBuilder {
    config: Config,
    /// One for each of `config.shares`, in the same order.
    mounts: Vec<Mount>,
    /// The volumes that are single files, for the server.
    files: Vec<OwnedFd>,
    /// The same volumes, for the [`Host`], which opens them again and changes their modes and times.
    file_volumes: Vec<FileVolume>,
    /// The workspace's compiled rules.
    rules: PathRules,
}

/// Fails with [`Error::Unshareable`].
fn refuse<T>(path: &Path, problem: impl Into<String>) -> Result<T> {
    Err(Error::Unshareable {
        path: path.into(),
        problem: problem.into(),
    })
}

impl ShareBuilder {
    fn add_volumes(&mut self, volumes: &[Volume]) -> Result<()> {
        for (number, volume) in volumes.iter().enumerate() {
            self.add_volume(format!("volume{number}"), volume)?;
        }
        Ok(())
    }

    /// Adds the workspace, and its git directory if that is outside the workspace and not hidden.
    /// Reads the git configs, to find the other paths that the host's git would run. Fails if a
    /// rule is invalid or hides a tracked file, or if `review` is set for a repository that uses
    /// reftable.
    fn add_workspace(&mut self, given: &Path, rules: &[FileRule], review: bool) -> Result<()> {
        let path = fs::canonicalize(given).context("open the workspace", given)?;
        let (git_env, followed) =
            git::inspect_environment(&path).context("read the git configuration of", &path)?;
        if review && git::uses_reftable(&git_env) {
            let problem = "a review cannot import commits into a repository that uses reftable. \
                           Convert it with `git refs migrate --ref-format=files`";
            return refuse(&path, problem);
        }

        let view = |role, path: &Path, review: bool| {
            let inside = followed
                .iter()
                .filter_map(|(target, what)| Some((target.strip_prefix(path).ok()?.into(), *what)));
            ViewConfig {
                role,
                path: path.into(),
                writable: !review,
                rules: Vec::new(),
                review,
                followed: inside.collect(),
                git: git_env.clone(),
            }
        };
        let mut workspace = view(Role::Workspace, &path, review);
        workspace.rules = rules.to_vec();
        self.rules = workspace.rules()?;
        self.check_no_tracked_file_hidden(&workspace)?;
        self.add_view("workspace".into(), workspace, given, false)?;

        // A rule for `.git` applies to the repository, even if that is outside the workspace.
        let git_disposition = self.rules.decide(Path::new(".git"), true).disposition;
        if let Some(outer) = &git_env.outer
            && git_disposition != Disposition::Hide
        {
            let mut config = view(
                Role::Git,
                &outer.path,
                git_disposition != Disposition::Share,
            );
            config.followed.push((Default::default(), Followed::GitDir));
            let readonly = git_disposition == Disposition::Readonly;
            self.add_view("git".into(), config, &outer.path, readonly)?;
        }
        Ok(())
    }

    /// Fails if a `hide` rule matches a file that git tracks, because the guest would commit the
    /// file's deletion. Checks nothing if `.git` is hidden too.
    fn check_no_tracked_file_hidden(&self, workspace: &ViewConfig) -> Result<()> {
        let hides = |disposition| disposition == Disposition::Hide;
        if !workspace.rules.iter().any(|rule| hides(rule.disposition))
            || hides(self.rules.decide(Path::new(".git"), true).disposition)
        {
            return Ok(());
        }

        let mut hidden = None;
        let read = git::for_each_tracked_path(&workspace.git, |path| {
            let rule = self.rules.decide(path, false).rule;
            if let Some(rule) = rule.filter(|rule| hides(rule.disposition)) {
                hidden.get_or_insert_with(|| Error::HidesTrackedFile {
                    pattern: rule.pattern.clone(),
                    path: path.into(),
                });
            }
        });
        read.context("read git's index in", &workspace.path)?;
        hidden.map_or(Ok(()), Err)
    }

    /// Adds a volume. One that is inside the workspace or its git directory reuses that view. Fails
    /// if the volume would let the guest bypass the rules.
    fn add_volume(&mut self, name: String, volume: &Volume) -> Result<()> {
        let given = &volume.source;
        let source = fs::canonicalize(given).context("open the volume", given)?;
        let meta = fs::metadata(&source).context("open the volume", given)?;
        if !meta.is_dir() && !meta.is_file() {
            return refuse(given, "a volume must be a directory or a regular file");
        }

        let guarded = self.config.views.iter().enumerate();
        let guarded: Vec<_> = guarded.filter(|(_, v)| v.role != Role::Volume).collect();
        if let Some((index, view)) = guarded.iter().find(|(_, v)| source.starts_with(&v.path)) {
            let prefix: PathBuf = source.iter().skip(view.path.iter().count()).collect();
            self.check_visible(view.role, &prefix, kind_of(&meta), given)?;
            return self.add_share(name, Some(*index), prefix, &volume.target, volume.readonly);
        }
        for (_, view) in guarded {
            let inside =
                |dir: &Path| fs::canonicalize(dir).is_ok_and(|d| d.starts_with(&view.path));
            // An earlier guest may have created the symlink.
            if given
                .ancestors()
                .any(|ancestor| ancestor.is_symlink() && ancestor.parent().is_some_and(inside))
            {
                let problem = format!(
                    "a symlink in the workspace redirects it to {source:?}. To share that, give \
                     its own path"
                );
                return refuse(given, problem);
            }
            let hides = view
                .rules
                .iter()
                .any(|r| r.disposition == Disposition::Hide);
            if view.path.starts_with(&source) && (hides || !volume.readonly) {
                let problem = format!(
                    "it contains {:?}, whose rules it would bypass. Share only what is needed",
                    view.path
                );
                return refuse(given, problem);
            }
        }

        if meta.is_file() {
            let handle = FileVolume::new(self.config.shares.len(), &source, volume.readonly);
            let handle = handle.context("open the volume", given)?;
            let file = handle.open(!volume.readonly);
            let file = file.context("open the volume", given)?;
            self.file_volumes.push(handle);
            self.files.push(file.into());
            return self.add_share(name, None, PathBuf::new(), &volume.target, volume.readonly);
        }
        let view = ViewConfig {
            role: Role::Volume,
            path: source,
            writable: !volume.readonly,
            rules: Vec::new(),
            review: false,
            followed: Vec::new(),
            git: Default::default(),
        };
        self.add_view(name, view, &volume.target, volume.readonly)
    }

    /// Fails if a `hide` rule covers the volume at `path` in the workspace.
    fn check_visible(&self, role: Role, path: &Path, kind: Kind, given: &Path) -> Result<()> {
        let decision = self.rules.decision(self.rules.scope(path, kind));
        if role == Role::Workspace && decision.disposition == Disposition::Hide {
            return refuse(
                given,
                "a `hide` rule covers it. Remove the rule or the volume",
            );
        }
        Ok(())
    }

    /// Adds a view, and a share that shows all of it at `target`.
    fn add_view(
        &mut self,
        name: String,
        view: ViewConfig,
        target: &Path,
        readonly: bool,
    ) -> Result<()> {
        let index = self.config.views.len();
        self.config.views.push(view);
        self.add_share(name, Some(index), PathBuf::new(), target, readonly)
    }

    /// Adds a share and its mount. Fails if `target` is invalid or already used.
    fn add_share(
        &mut self,
        name: String,
        view: Option<usize>,
        prefix: PathBuf,
        target: &Path,
        readonly: bool,
    ) -> Result<()> {
        if !target.is_absolute() || target.file_name().is_none() {
            return refuse(
                target,
                "the mount point in the guest must be an absolute path, and not /",
            );
        }
        if self.mounts.iter().any(|mount| mount.target == target) {
            return refuse(target, "two shares have that mount point in the guest");
        }

        debug!(%name, mount_point = ?target, readonly, "adding a share");
        self.mounts.push(Mount {
            name: name.clone(),
            target: target.into(),
            readonly,
        });
        self.config.shares.push(ShareConfig {
            name,
            view,
            prefix,
            readonly,
        });
        Ok(())
    }

    /// Fails if the state directory `state` overlaps a shared directory, because the guest could
    /// then forge its sandbox's records.
    fn check_not_shared(&self, state: &Path) -> Result<()> {
        // The directory may not exist yet, so canonicalise its nearest existing ancestor.
        let canonical = state.ancestors().find_map(|existing| {
            let rest = state.strip_prefix(existing).ok()?;
            Some(fs::canonicalize(existing).ok()?.join(rest))
        });
        let canonical = canonical.unwrap_or_else(|| state.into());
        let overlaps = |view: &&ViewConfig| {
            canonical.starts_with(&view.path) || view.path.starts_with(&canonical)
        };
        match self.config.views.iter().find(overlaps) {
            Some(view) => refuse(
                &view.path,
                format!(
                    "belljar keeps its state in {state:?}. Set XDG_STATE_HOME to a directory \
                     outside it"
                ),
            ),
            None => Ok(()),
        }
    }
}
