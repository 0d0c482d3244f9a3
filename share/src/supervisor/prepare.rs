//! Checks what is to be shared and opens it, without looking through any tree.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Followed, Kind, PathRules};

use crate::common::config::{Config, Role, ShareConfig, ViewConfig};
use crate::common::disk::{Root, Store, kind_of};
use crate::common::view::View;
use crate::error::Context;
use crate::supervisor::git;
use crate::supervisor::held::Folder;
use crate::supervisor::host::Host;
use crate::{Error, Handoff, Mount, Result, Spec, Volume};

/// The layout of the `local` files. They can be made again, so a new layout just starts afresh.
const LOCAL_FORMAT: &str = "v1";

/// Opens what `spec` shares. The [`Host`] stays in this process, and must outlive the server that
/// is made from the [`Handoff`].
pub fn prepare(spec: Spec) -> Result<(Host, Handoff)> {
    let mut plan = Plan::default();
    if let Some(workspace) = &spec.workspace {
        plan.add_workspace(workspace, &spec)?;
    }
    for (number, volume) in spec.volumes.iter().enumerate() {
        plan.add_volume(format!("volume{number}"), volume)?;
    }
    plan.check_apart(&spec.held_dir)?;
    if spec.workspace.is_some() {
        plan.check_apart(&spec.local_dir)?;
    }

    let folder = Folder::create(&spec.held_dir, &plan.config.views)?;
    let views = plan.config.views.iter();
    let views = views.map(|config| open_view(config, &folder, &spec.local_dir));
    let views = views.collect::<Result<Vec<_>>>()?;

    let hand_over = || -> std::io::Result<_> {
        let mut fds = vec![folder.start_log()?.into(), folder.lock_file()?.into()];
        for view in &views {
            let stores = view.held.iter().chain(&view.local).map(|store| &store.dir);
            for dir in [&view.host].into_iter().chain(stores) {
                fds.push(dir.as_fd().try_clone_to_owned()?);
            }
        }
        Ok((serde_json::to_vec(&plan.config)?, fds))
    };
    let (config, opened) = hand_over().context("open", &spec.held_dir)?;
    let (host, lines) = Host::start(views, plan.writable_files, plan.config.shares, plan.mounts)
        .context("start serving", &spec.held_dir)?;
    let fds = lines.into_iter().chain(opened).chain(plan.files).collect();
    Ok((host, Handoff { config, fds }))
}

fn open_view(config: &ViewConfig, folder: &Folder, local_dir: &Path) -> Result<View> {
    let host = Root::new(&config.path).context("open", &config.path)?;
    let held = folder.store(config.role)?;
    if let Some(held) = &held {
        held.sweep().context("tidy", folder.path())?;
    }
    let open_local = || {
        let dir = local_dir.join(LOCAL_FORMAT);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        Store::open(Root::new(&dir)?)
    };
    let local = (config.role == Role::Workspace).then(open_local);
    let local = local.transpose().context("make", local_dir)?;
    View::new(config.clone(), host, held, local)
}

#[derive(Default)]
struct Plan {
    config: Config,
    /// One for each of the config's shares.
    mounts: Vec<Mount>,
    files: Vec<OwnedFd>,
    writable_files: Vec<File>,
    rules: PathRules,
}

fn refuse<T>(path: &Path, problem: impl Into<String>) -> Result<T> {
    Err(Error::Unshareable {
        path: path.into(),
        problem: problem.into(),
    })
}

impl Plan {
    fn add_workspace(&mut self, given: &Path, spec: &Spec) -> Result<()> {
        let path = fs::canonicalize(given).context("open the workspace", given)?;
        let (around, followed) = git::survey(&path).context("look for git round", &path)?;
        if spec.review && git::uses_reftable(&around) {
            let problem = "--review cannot bring commits back to a repository that uses reftable. \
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
                git: around.clone(),
            }
        };
        let mut workspace = view(Role::Workspace, &path, spec.review);
        workspace.rules.clone_from(&spec.rules);
        self.rules = workspace.rules()?;
        self.check_rules(&workspace)?;
        self.add_view("workspace".into(), workspace, given, false)?;

        // Rules for `.git` are meant for the repository, wherever that is.
        let git_dir = self.rules.decide(Path::new(".git"), true).disposition;
        if let Some(outer) = around
            .outer
            .as_ref()
            .filter(|_| git_dir != Disposition::Hide)
        {
            let mut config = view(Role::Git, &outer.path, git_dir != Disposition::Share);
            config.followed.push((Default::default(), Followed::GitDir));
            let readonly = git_dir == Disposition::Readonly;
            self.add_view("git".into(), config, &outer.path, readonly)?;
        }
        Ok(())
    }

    fn check_rules(&self, workspace: &ViewConfig) -> Result<()> {
        for rule in &workspace.rules {
            // Such a pattern is valid, but it matches nothing and so guards nothing.
            if let Ok(rest) = Path::new(&rule.pattern).strip_prefix(&workspace.path)
                && workspace.path.iter().count() > 2
            {
                let (pattern, rest) = (&rule.pattern, Path::new("/").join(rest));
                let problem = format!("the pattern {pattern:?} must start from it, as {rest:?}");
                return refuse(&workspace.path, problem);
            }
        }
        let hides = |disposition| disposition == Disposition::Hide;
        if !workspace.rules.iter().any(|rule| hides(rule.disposition))
            || hides(self.rules.decide(Path::new(".git"), true).disposition)
        {
            return Ok(());
        }
        let mut hidden = None;
        let read = git::tracked_paths(&workspace.git, |path| {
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
            // An earlier guest may have made that symlink.
            if given
                .ancestors()
                .any(|step| step.is_symlink() && step.parent().is_some_and(inside))
            {
                let problem = format!(
                    "a symlink in the workspace leads it to {source:?}. If you mean that, name it"
                );
                return refuse(given, problem);
            }
            let hides = view
                .rules
                .iter()
                .any(|r| r.disposition == Disposition::Hide);
            if view.path.starts_with(&source) && (hides || !volume.readonly) {
                let problem = format!(
                    "it contains {:?}, whose rules it would get round. Share only what is needed",
                    view.path
                );
                return refuse(given, problem);
            }
        }
        if meta.is_file() {
            let mut options = File::options();
            options.read(true).write(!volume.readonly);
            let file = options.custom_flags(libc::O_NONBLOCK).open(&source);
            let file = file.context("open the volume", given)?;
            if !volume.readonly {
                let copy = file.try_clone().context("open the volume", given)?;
                self.writable_files.push(copy);
            }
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

    fn add_view(
        &mut self,
        name: String,
        view: ViewConfig,
        to: &Path,
        readonly: bool,
    ) -> Result<()> {
        let index = self.config.views.len();
        self.config.views.push(view);
        self.add_share(name, Some(index), PathBuf::new(), to, readonly)
    }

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
                "its place in the guest must be an absolute path, and not /",
            );
        }
        if self.mounts.iter().any(|mount| mount.target == target) {
            return refuse(target, "two shares would have that place in the guest");
        }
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

    /// A guest that could reach its own state could forge it.
    fn check_apart(&self, state: &Path) -> Result<()> {
        let real = state.ancestors().find_map(|existing| {
            let rest = state.strip_prefix(existing).ok()?;
            Some(fs::canonicalize(existing).ok()?.join(rest))
        });
        let real = real.unwrap_or_else(|| state.into());
        let overlaps =
            |view: &&ViewConfig| real.starts_with(&view.path) || view.path.starts_with(&real);
        match self.config.views.iter().find(overlaps) {
            Some(view) => refuse(
                &view.path,
                format!(
                    "belljar keeps its state in {state:?}. Set XDG_STATE_HOME to a place outside"
                ),
            ),
            None => Ok(()),
        }
    }
}
