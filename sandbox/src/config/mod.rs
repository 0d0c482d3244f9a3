//! Finds and reads the files that make up a policy. [`belljar_policy`] interprets them.
//!
//! A policy is merged from layers, each of which is one file or the command line's flags. The
//! system policy is the layer in `/etc`, which limits all others. A preset is a named set of
//! network rules.

pub mod embedded;
mod enclosing;
mod file;
mod guard;
mod packages;
mod store;
mod trust;

use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::import::{Import, Outcome};
use belljar_policy::{Document, Layer, Layers, Notice, NoticeKind, Origin, Policy, presets};
use belljar_supervisor::real_path;

pub use self::enclosing::find_workspace;
pub(crate) use self::enclosing::{add_enclosing_restrictions, find_checkout};
pub(crate) use self::file::read_if_present;
pub use self::file::{env_file, import};
pub use self::guard::{hold_file, in_workspace};
pub use self::packages::ImageSources;
pub(crate) use self::packages::{
    default_guest_files, guest_files, refresh_mirrors, remember_tool_image, step_policy,
};
pub(crate) use self::store::{recipe_files, recipes_dir};
pub use self::store::{remove_saved_allow, save_allow, save_preset};
pub use self::trust::{ExistingFile, Project};
use crate::{Details, Diagnostic, Dirs};

/// The project's file, in the workspace.
pub const PROJECT_FILE: &str = "belljar.toml";
const USER_FILE: &str = "policy.toml";
const SYSTEM_FILE: &str = "/etc/belljar/policy.toml";
/// Names the system policy if there is none in `/etc`. It can never replace one that is there.
const SYSTEM_FILE_VARIABLE: &str = "BELLJAR_MACHINE_POLICY";

/// Why a policy cannot be loaded or saved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read as text.
    #[error("cannot read {0:?}")]
    Read(PathBuf, #[source] io::Error),
    /// A preset or a record of trust cannot be stored.
    #[error("cannot write {0:?}")]
    Write(PathBuf, #[source] io::Error),
    /// A file has a mistake.
    #[error(transparent)]
    Policy(#[from] belljar_policy::Error),
    /// The project's file is a symlink to an invalid file outside the workspace, whose text must
    /// not be quoted.
    #[error("{0:?} is a link out of the workspace, to something that is not a valid policy")]
    LinkedOut(PathBuf),
    /// A preset's name is malformed.
    #[error(transparent)]
    Value(#[from] belljar_policy::ValueError),
    /// The name belongs to a built-in preset.
    #[error("`{0}` is a built-in preset. Choose another name")]
    ReservedPreset(String),
    /// Saving would overwrite a preset.
    #[error("there is a preset `{0}` already")]
    PresetExists(String),
    /// The state directory is unusable.
    #[error(transparent)]
    State(Box<crate::Error>),
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Read(..) => "config_read_failed",
            Self::Write(..) => "config_write_failed",
            Self::Policy(error) => error.code(),
            Self::LinkedOut(_) => "project_file_links_out",
            Self::Value(error) => error.code(),
            Self::ReservedPreset(_) => "preset_name_reserved",
            Self::PresetExists(_) => "preset_exists",
            Self::State(error) => error.code(),
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::PresetExists(name) => Details::default().with("preset", name),
            _ => Details::default(),
        }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Returns the policy for a sandbox in `workspace`, and the notices for the user.
///
/// The layers are the system policy, the user's file, the project's, each of `files`, and `flags`.
/// The result also has rules that keep a guest from changing the policy files or reading the
/// secrets' files. With the preset `packages`, this runs the host's package managers.
pub fn load(
    dirs: &Dirs,
    workspace: &Path,
    files: &[PathBuf],
    flags: Document,
) -> Result<(Policy, Vec<Notice>), Error> {
    let workspace = &real_path(workspace);
    let mut layers = implicit_layers(dirs, workspace, Project::read(dirs, workspace)?.as_ref())?;
    layers.flags = flags;
    let (mut policy, notices) = resolve(dirs, workspace, layers, files)?;
    guard::protect_referenced_files(&mut policy, workspace);

    // A guest must not change the files that the next run's policy is read from.
    let user_files = store::preset_files(dirs)
        .chain(recipe_files(dirs))
        .chain([dirs.config.join(USER_FILE)])
        .map(|path| (path, Layer::User));
    let named = files.iter().map(|path| (path.clone(), Layer::File));
    for (path, layer) in user_files
        .chain(named)
        .chain([(system_file(), Layer::Default)])
    {
        hold_file(&mut policy, workspace, &path, layer);
    }
    Ok((policy, notices))
}

/// Returns the policy of `files` and `flags`, without the system's, the user's and the project's
/// files.
pub fn load_alone(
    dirs: &Dirs,
    workspace: &Path,
    files: &[PathBuf],
    flags: Document,
) -> Result<(Policy, Vec<Notice>), Error> {
    resolve(
        dirs,
        &real_path(workspace),
        Layers {
            flags,
            ..Layers::default()
        },
        files,
    )
}

/// Reads the system policy afresh, and limits `policy` by it. Every start does this, because a
/// stored policy may be older than the system policy.
pub(crate) fn apply_system_policy(policy: &mut Policy, dirs: &Dirs) -> Result<(), Error> {
    if let Some(system) = read_system_policy(dirs)? {
        let layers = Layers {
            machine: Some(system),
            ..Layers::default()
        };
        policy.apply_system_policy(&Policy::resolve(&layers)?.0)?;
    }
    Ok(())
}

/// Returns the path of the system policy.
fn system_file() -> PathBuf {
    match std::env::var_os(SYSTEM_FILE_VARIABLE) {
        Some(named) if !named.is_empty() && file::is_absent(Path::new(SYSTEM_FILE)) => named.into(),
        _ => SYSTEM_FILE.into(),
    }
}

/// Reads the system policy, if there is one. A file that the variable names must exist.
fn read_system_policy(dirs: &Dirs) -> Result<Option<Document>, Error> {
    let path = system_file();
    match file::read_layer(&path, &dirs.home)? {
        None if path != Path::new(SYSTEM_FILE) => {
            Err(Error::Read(path, io::ErrorKind::NotFound.into()))
        }
        found => Ok(found),
    }
}

/// Returns the layers that apply without being named: the defaults, the system policy, the user's
/// file, the allow rules that were saved for `workspace`, and `project`.
fn implicit_layers(
    dirs: &Dirs,
    workspace: &Path,
    project: Option<&Project>,
) -> Result<Layers, Error> {
    Ok(Layers {
        defaults: crate::defaults::guaranteed_resources(),
        machine: read_system_policy(dirs)?,
        user: file::read_layer(&dirs.config.join(USER_FILE), &dirs.home)?,
        saved: store::saved_allows(dirs, workspace)?,
        project: project.map(|project| project.document.clone()),
        project_trusted: project.is_some_and(|project| project.is_trusted),
        ..Layers::default()
    })
}

/// Adds `files`, the user's presets and the host's package mirrors to `layers`, and merges them.
/// Finding the mirrors runs the host's package managers, and is done only if a layer names the
/// preset `packages`.
fn resolve(
    dirs: &Dirs,
    workspace: &Path,
    mut layers: Layers,
    files: &[PathBuf],
) -> Result<(Policy, Vec<Notice>), Error> {
    let mut notices = Vec::new();
    for path in files {
        let import = import(dirs, workspace, path)?;
        notices.extend(import_notices(path, &import));
        layers.files.push(import.document);
    }

    let named: Vec<String> = layers
        .preset_names()
        .into_iter()
        .map(str::to_owned)
        .collect();
    layers.presets = store::read_presets(dirs, &named)?;
    if named.iter().any(|name| name == presets::PACKAGES) {
        // The indexes depend on the image and the tools, which any layer may choose.
        let (policy, _) = Policy::resolve(&layers)?;
        layers.mirrors = packages::find_mirrors(dirs, workspace, &policy, &mut notices)?;
    }

    let (policy, policy_notices) = Policy::resolve(&layers)?;
    notices.extend(policy_notices);
    Ok((policy, notices))
}

/// Returns a notice for each finding in an imported file, except for keys that do not concern a
/// sandbox.
fn import_notices(path: &Path, import: &Import) -> Vec<Notice> {
    let relevant = import
        .report
        .iter()
        .filter(|finding| finding.warning || finding.outcome != Outcome::Dropped);
    let notices = relevant.map(|finding| {
        let file = Some(path.to_string_lossy().into_owned());
        let origin = Origin {
            layer: Layer::File,
            file,
            line: Some(finding.line),
        };
        let kind = if finding.warning {
            NoticeKind::Warning
        } else {
            NoticeKind::Import
        };
        Notice::new(
            kind,
            &origin,
            format!("{}: {}: {}", finding.key, finding.outcome, finding.reason),
        )
    });
    notices.collect()
}
