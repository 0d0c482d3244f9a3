//! What belljar keeps for the user, outside every workspace: trust, saved allows and presets.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_policy::{Document, Layers, Notice, NoticeKind, Policy, Rule, presets};
use sha2::{Digest, Sha256};

use super::{Error, PROJECT_FILE, file};
use crate::Dirs;
use crate::dirs::real;

/// A project's `belljar.toml`, as it was at one reading.
pub struct Project {
    /// Where it is.
    pub path: PathBuf,
    /// Whether the user has trusted this very text, in this directory.
    pub is_trusted: bool,
    pub(super) document: Document,
    workspace: PathBuf,
    digest: String,
}

impl Project {
    /// Reads the file in `workspace`, if there is one.
    pub fn read(dirs: &Dirs, workspace: &Path) -> Result<Option<Self>, Error> {
        let workspace = real(workspace);
        let path = workspace.join(PROJECT_FILE);
        let Some(text) = file::read_if_present(&path)? else {
            return Ok(None);
        };
        let digest = format!("{:x}", Sha256::digest(&text));
        let pinned = file::read_if_present(&per_workspace(dirs, "trust", &workspace)?)?;
        // A repository could link it to a file of credentials, to have a line of that printed in a log.
        let document = file::parse(&path, &text, &dirs.home).map_err(|error| {
            if real(&path).starts_with(&workspace) {
                error
            } else {
                Error::LinkedOut(path.clone())
            }
        })?;
        Ok(Some(Self {
            is_trusted: pinned.as_ref() == Some(&digest),
            path,
            document,
            workspace,
            digest,
        }))
    }

    /// The settings that count only with trust, then any warnings that they would bring.
    pub fn widenings(&self, dirs: &Dirs) -> Result<Vec<Notice>, Error> {
        let layers = super::standing_layers(dirs, &self.workspace, Some(self))?;
        let notices = |project_trusted| {
            super::resolve(
                dirs,
                &self.workspace,
                Layers {
                    project_trusted,
                    ..layers.clone()
                },
                &[],
            )
        };
        let (without, mut with) = (notices(false)?.1, notices(true)?.1);
        let (mut ignored, standing): (Vec<_>, Vec<_>) = without
            .into_iter()
            .partition(|notice| notice.kind == NoticeKind::Untrusted);
        with.retain(|notice| !standing.contains(notice));
        ignored.extend(with);
        Ok(ignored)
    }

    /// Trusts the text that was read, whatever the file holds by now.
    pub fn trust(&self, dirs: &Dirs) -> Result<(), Error> {
        replace(
            &per_workspace(dirs, "trust", &self.workspace)?,
            &self.digest,
        )
    }

    /// Ends any trust in the file of `workspace`.
    pub fn distrust(dirs: &Dirs, workspace: &Path) -> Result<(), Error> {
        let path = per_workspace(dirs, "trust", &real(workspace))?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::Write(path, error)),
            _ => Ok(()),
        }
    }
}

fn per_workspace(dirs: &Dirs, kind: &str, workspace: &Path) -> Result<PathBuf, Error> {
    let directory = dirs
        .private(kind)
        .map_err(|error| Error::State(error.into()))?;
    Ok(directory.join(crate::workspace::key(workspace)))
}

fn allows_file(dirs: &Dirs, workspace: &Path) -> Result<PathBuf, Error> {
    Ok(per_workspace(dirs, "allowed", workspace)?.with_extension("toml"))
}

pub(super) fn saved_allows(dirs: &Dirs, workspace: &Path) -> Result<Option<Document>, Error> {
    // Looking is no reason to make the state directory.
    if !dirs.state.join("allowed").exists() {
        return Ok(None);
    }
    file::layer(&allows_file(dirs, workspace)?, &dirs.home)
}

/// Allows `rule` in later sandboxes in `workspace`, and says in which file it is kept.
pub fn save_allow(dirs: &Dirs, workspace: &Path, rule: &Rule) -> Result<PathBuf, Error> {
    let path = allows_file(dirs, &real(workspace))?;
    // Two answers may be saved at once, and neither may be lost.
    let lock = || {
        File::open(path.parent().unwrap_or(&path))
            .and_then(|directory| directory.lock().map(|()| directory))
    };
    let _lock = lock().map_err(|error| Error::Write(path.clone(), error))?;
    let mut flags = file::layer(&path, &dirs.home)?.unwrap_or_default();
    flags.allow(rule.clone());
    let (policy, _) = Policy::resolve(&Layers {
        flags,
        ..Layers::default()
    })?;
    replace(
        &path,
        &format!("# Saved for {workspace:?}.\n{}", policy.to_preset()),
    )?;
    Ok(path)
}

fn preset_file(dirs: &Dirs, name: &str) -> Result<PathBuf, Error> {
    presets::check_name(name)?;
    Ok(dirs.config.join("presets").join(format!("{name}.toml")))
}

pub(super) fn preset_files(dirs: &Dirs) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dirs.config.join("presets"))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == "toml"))
}

/// Those of `names` that are the user's own. If one is unknown, the names of the others come too,
/// so that the error can suggest the nearest.
pub(super) fn presets(dirs: &Dirs, names: &[String]) -> Result<BTreeMap<String, Document>, Error> {
    let mut found = BTreeMap::new();
    for name in names.iter().filter(|name| !presets::is_reserved(name)) {
        let path = preset_file(dirs, name)?;
        let Some(text) = file::read_if_present(&path)? else {
            let others =
                preset_files(dirs).filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned()));
            return Ok(others
                .filter(|other| other != name)
                .map(|other| (other, Document::default()))
                .collect());
        };
        found.insert(
            name.clone(),
            presets::parse(&path.to_string_lossy(), &text)?,
        );
    }
    Ok(found)
}

/// Keeps the network rules of `policy` as the user's preset `name`, and says in which file.
pub fn save_preset(
    dirs: &Dirs,
    name: &str,
    policy: &Policy,
    force: bool,
) -> Result<PathBuf, Error> {
    let path = preset_file(dirs, name)?;
    if presets::is_reserved(name) {
        return Err(Error::ReservedPreset(name.into()));
    }
    if path.exists()
        && !force
        && !policy
            .network
            .presets
            .iter()
            .any(|included| included == name)
    {
        return Err(Error::PresetExists(name.into()));
    }
    replace(&path, &policy.to_preset())?;
    Ok(path)
}

fn replace(path: &Path, text: &str) -> Result<(), Error> {
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| crate::files::replace(path, text.as_bytes()))
        .map_err(|error| Error::Write(path.into(), error))
}
