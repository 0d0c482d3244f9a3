//! Checks and opens what a sandbox shares. To keep the start fast, this code does not walk the
//! whole workspace.
//!
//! A *view* is one host directory with its rules, and a *share* is the part of a view, or the
//! single file, that the guest mounts. A *store* keeps the guest's writes that must not reach the
//! host's files: *held* ones until `belljar apply`, and *local* ones for later runs.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use belljar_policy::paths::{FileRule, PathRules};
use tracing::info;

use crate::common::config::{Role, ViewConfig};
use crate::common::disk::RootDir;
use crate::common::other_checkouts::write_lock_reason;
use crate::common::view::View;
use crate::error::Context;
use crate::supervisor::held::HeldDir;
use crate::supervisor::host::Host;
use crate::supervisor::journal::RunningJournal;
use crate::supervisor::local::LocalFiles;
use crate::supervisor::local::mask_records;
use crate::supervisor::mask::MaskedFiles;
use crate::supervisor::share_builder::ShareBuilder;
use crate::{Handoff, Result, Spec, Volume};

/// Checks and opens what `spec` shares, creates the directories for held and local files, makes
/// the journal's checkpoint, and starts the [`Host`]'s thread. Fails if a share would let the guest
/// bypass the rules or reach those directories. The [`Host`] stays in this process, and must
/// outlive the server that is built from the [`Handoff`].
pub fn prepare(spec: Spec) -> Result<(Host, Handoff)> {
    let started = Instant::now();
    let mut builder = ShareBuilder::default();
    if let Some(workspace) = &spec.workspace {
        builder.add_workspace(workspace, &spec.rules, spec.review)?;
    }
    builder.add_volumes(&spec.plain_volumes, &spec.volumes, &spec.rules)?;
    builder.check_not_shared(&spec.held_dir)?;
    if spec.workspace.is_some() {
        builder.check_not_shared(&spec.local_dir)?;
    }

    let held_dir = HeldDir::open_or_create(&spec.held_dir, &builder.config.views)?;
    let mut views = Vec::new();
    for config in &builder.config.views {
        views.push(open_view(config, &held_dir, &spec)?);
    }

    let lock_file = held_dir.open_lock_file();
    let mut fds = vec![lock_file.context("open", &spec.held_dir)?.into()];
    let mut journal = None;
    if let Some(journal_spec) = &spec.journal {
        let (running, config, logs) = RunningJournal::start(
            journal_spec,
            &spec.held_dir,
            &views,
            &builder.writable_files,
        )?;
        journal = Some(running);
        builder.config.journal = Some(config);
        fds.push(logs);
    }
    if let Some(workspace) = builder
        .config
        .views
        .iter()
        .find(|it| it.role == Role::Workspace)
    {
        held_dir.set_mask_records(&mask_records(&spec.local_dir, &workspace.path))?;
    }
    let masks = builder.masked_files(held_dir.mask_records()?, true)?;

    // `Config` documents the order of the descriptors.
    let open_for_server = || -> std::io::Result<_> {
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
        journal,
        masks,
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

/// Fails if [`prepare`] would refuse `workspace` or one of `volumes`. Returns the files that it would
/// mask. `local_dir` is as in [`Spec`]. Leaves nothing behind.
pub fn check_shares(
    workspace: &Path,
    rules: &[FileRule],
    review: bool,
    volumes: &[Volume],
    local_dir: &Path,
) -> Result<Arc<MaskedFiles>> {
    let mut builder = ShareBuilder::default();
    builder.add_workspace(workspace, rules, review)?;
    builder.add_volumes(&[], volumes, rules)?;
    let real = fs::canonicalize(workspace).context("open the workspace", workspace)?;
    builder.masked_files(mask_records(local_dir, &real), false)
}

/// Opens a view's host directory and its stores, and creates the stores if they are missing. Also
/// deletes the temporary files that an earlier run left in the held store.
fn open_view(config: &ViewConfig, held_dir: &HeldDir, spec: &Spec) -> Result<View> {
    let host = RootDir::new(&config.path).context("open", &config.path)?;
    let held = held_dir.open_store(config.role)?;
    if let Some(held) = &held {
        held.remove_temp_files()
            .context("remove temporary files in", held_dir.path())?;
        write_lock_reason(held).context("write in", held_dir.path())?;
    }
    let mut local = None;
    if config.role.is_work_tree() {
        let files = LocalFiles::of(&spec.local_dir, &config.path);
        local = Some(if spec.review {
            files.create()?;
            held_dir.open_local_store(config.role)?
        } else {
            files.open_store(&config.path)?
        });
    }
    View::new(config.clone(), host, held, local)
}
