//! Collects a sandbox's views and shares, and refuses any that would let the guest bypass a rule.
//! `prepare` defines the terms, and opens what is collected here.

use std::ffi::OsString;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_policy::paths::{Disposition, FileRule, Followed, Kind, PathRules};
use tracing::debug;

use crate::common::config::{Config, Role, ShareConfig, ViewConfig};
use crate::common::disk::kind_of;
use crate::common::mask::MaskedName;
use crate::common::sqlite::Header;
use crate::error::Context;
use crate::supervisor::git;
use crate::supervisor::host::FileVolume;
use crate::supervisor::mask::{MaskedFiles, linked_files};
use crate::supervisor::shared_dir::{ignores_case, paths_beneath};
use crate::{Error, Mount, Result, Volume};

/// Collects the views and shares of one sandbox, and checks each as it is added.
#[derive(Default)]
pub(super) struct ShareBuilder {
    pub(super) config: Config,
    /// One for each of `config.shares`, in the same order.
    pub(super) mounts: Vec<Mount>,
    /// The volumes that are single files, for the server.
    pub(super) files: Vec<OwnedFd>,
    /// The same volumes, for the [`Host`], which opens them again and changes their modes and times.
    pub(super) file_volumes: Vec<FileVolume>,
    /// The share and the real path of each of those that is writable, for the journal.
    pub(super) writable_files: Vec<(usize, PathBuf)>,
    /// The workspace's compiled rules.
    pub(super) rules: PathRules,
    /// The absolute paths that the git configs of any view refer to.
    followed: Vec<(PathBuf, Followed)>,
}

/// Fails with [`Error::Unshareable`].
fn refuse<T>(path: &Path, problem: impl Into<String>) -> Result<T> {
    Err(Error::Unshareable {
        path: path.into(),
        problem: problem.into(),
    })
}

/// Fails if the volume that is the single file `source` would bypass `rules` or the defaults. It has
/// no store, so it cannot hold a write.
fn check_file_volume(source: &Path, readonly: bool, rules: &[FileRule]) -> Result<()> {
    let rules = PathRules::new(rules, false)?;
    let name = Path::new(source.file_name().unwrap_or_default());
    if rules.decide(name, false).disposition == Disposition::Hide {
        let problem = "a `hide` rule covers it. Remove the rule or the volume";
        return refuse(source, problem);
    }
    let from_root: PathBuf = source.iter().skip(1).collect();
    let decision = rules.decide(&from_root, false);
    match decision.reason {
        Some(reason) if decision.disposition == Disposition::Hold && !readonly => refuse(
            source,
            format!(
                "{reason}, and a write to a single file cannot be held. Make the volume read-only, or add a `share` rule for it"
            ),
        ),
        _ => Ok(()),
    }
}

/// Fails if a `hide` rule matches a file that git tracks, because the guest would commit the file's
/// deletion. Checks nothing if `.git` is hidden too. `rules` are the view's.
fn check_no_tracked_file_hidden(view: &ViewConfig, rules: &PathRules) -> Result<()> {
    let hides = |disposition| disposition == Disposition::Hide;
    if !view.rules.iter().any(|rule| hides(rule.disposition))
        || hides(rules.decide(Path::new(".git"), true).disposition)
    {
        return Ok(());
    }

    let mut hidden = None;
    let read = git::for_each_tracked_path(&view.git, |path| {
        let rule = rules.decide(path, false).rule;
        if let Some(rule) = rule.filter(|rule| hides(rule.disposition)) {
            hidden.get_or_insert_with(|| Error::HidesTrackedFile {
                pattern: rule.pattern.clone(),
                path: match view.role {
                    Role::Workspace => path.into(),
                    _ => view.path.join(path),
                },
            });
        }
    });
    read.context("read git's index in", &view.path)?;
    hidden.map_or(Ok(()), Err)
}

impl ShareBuilder {
    /// Returns the masked files of the shares, whose search has begun. `records` is the directory of
    /// their records, which is written only if `stores` is true.
    pub(super) fn masked_files(&self, records: PathBuf, stores: bool) -> Result<Arc<MaskedFiles>> {
        let shares = self.config.shares.iter();
        let file_volumes = shares.filter_map(|share| share.mask.clone()).collect();
        let masks = MaskedFiles::new(&self.config.views, file_volumes, records.clone(), stores);
        let masks = Arc::new(masks?);
        masks
            .start_search()
            .context("start a thread for", &records)?;
        Ok(masks)
    }

    /// Adds belljar's own volumes and the user's. `rules` are the workspace's.
    pub(super) fn add_volumes(
        &mut self,
        plain: &[Volume],
        users: &[Volume],
        rules: &[FileRule],
    ) -> Result<()> {
        let rules: Vec<_> = rules
            .iter()
            .filter(|rule| rule.applies_to_volumes())
            .cloned()
            .collect();
        let mut sorted = Vec::new();
        for (number, volume) in plain.iter().chain(users).enumerate() {
            let given = &volume.source;
            let source = fs::canonicalize(given).context("open the volume", given)?;
            sorted.push((source, number, volume));
        }
        // A volume comes after those that contain it, so that it can reuse their views.
        sorted.sort_by_key(|(source, _, volume)| (source.iter().count(), volume.readonly));
        for (source, number, volume) in &sorted {
            let rules = (*number >= plain.len()).then_some(&*rules);
            self.add_volume(format!("volume{number}"), source, volume, rules)?;
        }
        for (source, _, volume) in &sorted {
            self.check_not_redirected(&volume.source, source)?;
        }

        // One repository's config can name a hook directory in another view.
        let mounted_in_place = self.mounted_in_place();
        for view in &mut self.config.views {
            view.git.mounted_in_place = mounted_in_place.clone();
            view.followed = paths_beneath(&view.path, &self.followed);
        }
        Ok(())
    }

    /// Returns the writable shares that the guest has at the same path as the host.
    fn mounted_in_place(&self) -> Vec<OsString> {
        let shares = self.config.shares.iter().zip(&self.mounts);
        let in_place = shares.filter_map(|(share, mount)| {
            let source = self.config.views.get(share.view?)?.path.join(&share.prefix);
            (!share.readonly && source == mount.target).then(|| source.into())
        });
        in_place.collect()
    }

    /// Adds the workspace, and its git directory if that is outside the workspace and not hidden.
    /// Reads the git configs, to find the other paths that the host's git would run. Fails if a
    /// rule is invalid or hides a tracked file, or if `review` is set for a repository that uses
    /// reftable.
    pub(super) fn add_workspace(
        &mut self,
        given: &Path,
        rules: &[FileRule],
        review: bool,
    ) -> Result<()> {
        let path = fs::canonicalize(given).context("open the workspace", given)?;
        let (git_env, followed) =
            git::inspect_environment(&path).context("read the git configuration of", &path)?;
        if review && git::uses_reftable(&git_env) {
            let problem = "a review cannot import commits into a repository that uses reftable. \
                           Convert it with `git refs migrate --ref-format=files`";
            return refuse(&path, problem);
        }

        let view = |role, path: &Path, review: bool| ViewConfig {
            role,
            path: path.into(),
            writable: !review,
            rules: Vec::new(),
            review,
            followed: paths_beneath(path, &followed),
            git: git_env.clone(),
            ignores_case: ignores_case(path),
        };
        let mut workspace = view(Role::Workspace, &path, review);
        workspace.rules = rules.to_vec();
        self.rules = workspace.rules()?;
        for (target, what) in linked_files(&path, &self.rules) {
            if let Ok(inside) = target.strip_prefix(&path) {
                self.rules.follow(inside, what);
            }
            self.followed.push((target, what));
        }
        check_no_tracked_file_hidden(&workspace, &self.rules)?;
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
            if self
                .rules
                .scope(Path::new(".git/config"), Kind::File)
                .mask()
                .is_none()
            {
                config.rules.push(FileRule {
                    pattern: "/config".into(),
                    disposition: Disposition::Unmask,
                    origin: belljar_policy::Layer::Default.into(),
                });
            }
            self.followed.push((outer.path.clone(), Followed::GitDir));
            let readonly = git_disposition == Disposition::Readonly;
            self.add_view("git".into(), config, &outer.path, readonly)?;
        }
        self.followed.extend(followed);
        Ok(())
    }

    /// Adds the volume whose real path is `source`. One that is inside another view reuses that
    /// view. `rules` are the user's, or `None` for one of belljar's own directories. Fails if the
    /// volume would let the guest bypass the rules.
    fn add_volume(
        &mut self,
        name: String,
        source: &Path,
        volume: &Volume,
        rules: Option<&[FileRule]>,
    ) -> Result<()> {
        let given = &volume.source;
        let meta = fs::metadata(source).context("open the volume", given)?;
        if !meta.is_dir() && !meta.is_file() {
            return refuse(given, "a volume must be a directory or a regular file");
        }
        let is_database = || fs::File::open(source).is_ok_and(|f| Header::read(&f).is_database());
        if meta.is_file() && !volume.readonly && is_database() {
            let problem = "it is an SQLite database, whose journal would stay in the guest and \
                           could be lost. Share the directory that it is in";
            return refuse(given, problem);
        }

        // A writable view comes first, because only it shows the guest's own copies.
        let views = || self.config.views.iter().enumerate();
        let with_stores = views().filter(|(_, view)| view.role.has_held_store());
        let readonly = views().filter(|(_, v)| v.role == Role::ReadonlyVolume && volume.readonly);
        let mut reusable = with_stores.chain(readonly);
        if let Some((index, view)) = reusable.find(|(_, view)| source.starts_with(&view.path)) {
            let prefix: PathBuf = source.iter().skip(view.path.iter().count()).collect();
            let rules = view.rules()?;
            let decision = rules.decision(rules.scope(&prefix, kind_of(&meta)));
            if decision.disposition == Disposition::Hide {
                let problem = "a `hide` rule covers it. Remove the rule or the volume";
                return refuse(given, problem);
            }
            return self.add_share(name, Some(index), prefix, &volume.target, volume.readonly);
        }
        for (_, view) in views().filter(|(_, view)| view.role.has_held_store()) {
            let hides = view.rules.iter().any(|r| {
                r.disposition == Disposition::Hide
                    || (r.disposition == Disposition::Mask && !r.applies_to_volumes())
            });
            if view.path.starts_with(source) && (hides || !volume.readonly) {
                let problem = format!(
                    "it contains {:?}, whose rules it would bypass. Share only what is needed",
                    view.path
                );
                return refuse(given, problem);
            }
        }

        if meta.is_file() {
            // Such a volume has no store in which an edit could be held.
            let mask = Self::mask_of_file_volume(source, volume, rules)?;
            let readonly = volume.readonly || mask.is_some();
            if let Some(rules) = rules {
                check_file_volume(source, readonly, rules)?;
            }
            let handle = FileVolume::new(self.config.shares.len(), source, readonly);
            let handle = handle.context("open the volume", given)?;
            let file = handle.open(!readonly);
            let file = file.context("open the volume", given)?;
            self.file_volumes.push(handle);
            if !readonly {
                self.writable_files
                    .push((self.config.shares.len(), source.into()));
            }
            self.files.push(file.into());
            self.add_share(name, None, PathBuf::new(), &volume.target, readonly)?;
            if let Some(share) = self.config.shares.last_mut() {
                share.mask = mask;
            }
            return Ok(());
        }
        let mut view = ViewConfig {
            role: Role::Plain,
            path: source.into(),
            writable: !volume.readonly,
            rules: Vec::new(),
            review: false,
            followed: Vec::new(),
            git: Default::default(),
            ignores_case: rules.is_some() && ignores_case(source),
        };
        if let Some(rules) = rules {
            self.give_volume_rules(&mut view, rules)?;
        }
        self.add_view(name, view, &volume.target, volume.readonly)
    }

    /// Returns the masked name of the single-file volume whose real path is `source`, if that path
    /// or the one that the user gave is masked.
    fn mask_of_file_volume(
        source: &Path,
        volume: &Volume,
        rules: Option<&[FileRule]>,
    ) -> Result<Option<MaskedName>> {
        let Some(rules) = rules else {
            return Ok(None);
        };
        let mut rules = PathRules::new(rules, false)?;
        let format = [source, &volume.source].into_iter().find_map(|path| {
            rules.set_top(path.parent()?);
            rules.scope(Path::new(path.file_name()?), Kind::File).mask()
        });
        let path = source.into();
        Ok(format.map(|format| MaskedName { path, format }))
    }

    /// Turns a plain view into that of a user's volume, with `rules` on top of the defaults. Reads
    /// the git configs, as for the workspace.
    fn give_volume_rules(&mut self, view: &mut ViewConfig, rules: &[FileRule]) -> Result<()> {
        let path = &view.path;
        let (git_env, followed) =
            git::inspect_environment(path).context("read the git configuration of", path)?;
        view.git = git_env;
        view.rules = rules.to_vec();
        view.role = Role::ReadonlyVolume;
        self.followed.extend(linked_files(path, &view.rules()?));
        if !view.writable {
            return Ok(());
        }
        view.role = Role::volume(path);
        self.followed.extend(followed);

        // The rules see only the names beneath the volume's top, which may itself be a directory
        // such as `.git/hooks`.
        let from_root: PathBuf = path.iter().skip(1).collect();
        let defaults = PathRules::new(&[], false)?;
        let any_file = defaults.scope(&from_root.join("file"), Kind::File);
        if any_file.guard().is_some() {
            self.followed.push((path.clone(), Followed::Target));
        }
        check_no_tracked_file_hidden(view, &view.rules()?)
    }

    /// Fails if a symlink in a writable view leads the volume at `given` out of that view, to
    /// `source`. An earlier guest may have created the symlink.
    fn check_not_redirected(&self, given: &Path, source: &Path) -> Result<()> {
        let views = self.config.views.iter();
        for view in views.filter(|v| v.role.has_held_store() && !source.starts_with(&v.path)) {
            let inside =
                |dir: &Path| fs::canonicalize(dir).is_ok_and(|d| d.starts_with(&view.path));
            if given
                .ancestors()
                .any(|ancestor| ancestor.is_symlink() && ancestor.parent().is_some_and(inside))
            {
                let place = match view.role {
                    Role::Volume(_) => "another volume",
                    _ => "the workspace",
                };
                let problem = format!(
                    "a symlink in {place} redirects it to {source:?}. To share that, give its own \
                     path"
                );
                return refuse(given, problem);
            }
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
            mask: None,
        });
        Ok(())
    }

    /// Fails if the state directory `state` overlaps a shared directory, because the guest could
    /// then forge its sandbox's records.
    pub(super) fn check_not_shared(&self, state: &Path) -> Result<()> {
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
