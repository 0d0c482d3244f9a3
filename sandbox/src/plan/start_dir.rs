//! Works out the workspace from the directory that the user is in, which may be a subdirectory of
//! the project, and may have been reached through symlinks.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, FileRule};
use belljar_policy::{Layer, Policy};
use belljar_protocol::Alias;
use belljar_supervisor::text::OsText;
use belljar_supervisor::{Dirs, Result, real_path};

use crate::config;
use crate::event::Event;
use crate::request::{Lifetime, PolicySource, Request};

/// Returns the real path of the directory in which a new sandbox is started, if it has one.
fn real_start(request: &Request) -> Option<PathBuf> {
    let is_new = !matches!(request.lifetime, Lifetime::Existing(_));
    let start = request.start_dir.as_ref().filter(|_| is_new)?;
    Some(real_path(start).components().collect())
}

/// Chooses the workspace, unless the request names one. Returns what the user should know of that.
pub(super) fn choose_workspace(request: &mut Request, dirs: &Dirs) -> Option<Event> {
    let start = real_start(request).filter(|_| request.workspace.as_os_str().is_empty())?;
    let workspace = config::find_workspace(dirs, &start);
    request.workspace.clone_from(&workspace);
    match config::find_checkout(dirs, &workspace) {
        Some(checkout) if checkout != workspace => Some(Event::CheckoutNotShared(checkout)),
        _ => (workspace != start).then_some(Event::ParentShared(workspace)),
    }
}

/// Makes the request's relative paths and patterns start at the user's directory, and adds the
/// restrictions of the other projects' files around it. The workspace must be a real path.
pub(super) fn apply(request: &mut Request, policy: &mut Policy, dirs: &Dirs) -> Result<()> {
    let workspace = &request.workspace;
    let start = real_start(request).unwrap_or_else(|| workspace.clone());
    if start != *workspace {
        for volume in &mut request.volumes {
            volume.source = start.join(&volume.source);
        }
    }
    let inside = start.strip_prefix(workspace).ok();
    let inside = inside.filter(|inside| inside.file_name().is_some());
    if inside.is_some() {
        let mut workdir = start.clone();
        workdir.extend(request.workdir.take().map(OsString::from));
        request.workdir = Some(OsText::from(&workdir));
    }

    if matches!(request.policy, PolicySource::Files(_)) {
        if let Some(inside) = inside {
            let rules = std::mem::take(&mut policy.files).into_iter();
            policy.files = rules.flat_map(|it| from_inside(it, inside)).collect();
        }
        let deepest = if inside.is_some() { &start } else { workspace };
        config::add_enclosing_restrictions(policy, dirs, workspace, deepest)?;
    }
    Ok(())
}

/// Returns the rules for a pattern that was given in the workspace's subdirectory `dir`.
///
/// A flag's path starts at `dir`, as the shell completes it. A restriction also applies from the
/// top, since the user may have meant either.
fn from_inside(rule: FileRule, dir: &Path) -> Vec<FileRule> {
    let restricts = !matches!(rule.disposition, Disposition::Share | Disposition::Unmask);
    match rule.origin.layer {
        Layer::Flags | Layer::File if rule.is_anchored() && restricts => {
            vec![rule.clone(), rule.beneath(dir)]
        }
        Layer::Flags if rule.is_anchored() => vec![rule.beneath(dir)],
        _ => vec![rule],
    }
}

/// Returns the path by which the user reached the start directory, and its parents, as far as they
/// differ from the real paths. The parents come first. Returns none if it leads out of the workspace.
pub(super) fn aliases(request: &Request) -> Vec<Alias> {
    let paths = request.start_dir.iter().flat_map(|dir| dir.ancestors());
    let pairs = paths.map_while(|path| Some((path, path.canonicalize().ok()?)));
    let mut aliases: Vec<Alias> = pairs
        .take_while(|(path, real)| path != real)
        .map(|(path, real)| Alias {
            path: path.into(),
            real: real.into(),
        })
        .collect();
    let is_shared = |it: &Alias| Path::new(&it.real).starts_with(&request.workspace);
    if !aliases.first().is_some_and(is_shared) {
        aliases.clear();
    }
    aliases.reverse();
    aliases
}
