//! Gives the guest the user's git configuration, less credentials and the host's programs.
//!
//! | module | job |
//! |---|---|
//! | `import` | reads config files with their includes, and writes the guest's copies |
//! | `keys` | decides what happens to each setting |
//! | `repositories` | finds the repositories whose own settings need the user's files or a fix |
//! | `filters` | makes a filter that cannot run an error |
//! | `signer` | chooses the program and the key with which the host signs |
//!
//! Conditional includes stay conditional, so the guest's git decides them for each repository and
//! branch. Only `signer` runs git on the host.

mod filters;
#[cfg(test)]
mod git_test;
mod import;
mod keys;
mod repositories;
mod signer;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_protocol::GuestFile;
use belljar_protocol::git::{
    DIR, GLOBAL_ATTRIBUTES, GLOBAL_CONFIG, GLOBAL_IGNORE, SIGNERS, SYSTEM_CONFIG,
};
use belljar_share::GitSetting;
use belljar_supervisor::egress::SshHost;
use belljar_supervisor::spec::Volume;
use belljar_supervisor::text::OsText;

use self::import::Importer;
pub(crate) use self::signer::{CannotSign, find_signer};
use crate::event::Event;
use crate::host_info::HostInfo;

/// The variables that take the place of `user.name` and `user.email`.
const IDENTITY_VARIABLES: [&str; 5] = [
    "EMAIL",
    "GIT_AUTHOR_EMAIL",
    "GIT_AUTHOR_NAME",
    "GIT_COMMITTER_EMAIL",
    "GIT_COMMITTER_NAME",
];

/// The guest's file with the settings that override the repository's.
const OVERRIDES: &str = "overrides";

/// What the guest can see and reach.
pub(crate) struct Surroundings<'a> {
    pub workspace: &'a Path,
    /// The path by which the user reached the workspace, which may have symlinks.
    pub logical_workspace: &'a Path,
    /// The user's volumes, with absolute sources.
    pub volumes: &'a [Volume],
    pub ssh_hosts: &'a [SshHost],
}

/// The guest's files and variables for git.
#[derive(Default)]
pub(crate) struct GuestGit {
    pub files: Vec<GuestFile>,
    pub env: Vec<(OsText, OsText)>,
    /// Whether the guest's git asks the host when it wants a signature.
    pub asks_host_to_sign: bool,
    /// What the user should know of the files and settings that were left out.
    pub events: Vec<Event>,
}

/// Returns the guest's version of the user's configuration. With `signs`, the guest's git asks the
/// host for signatures even if nothing in the configuration is about signing.
pub(crate) fn for_guest(around: &Surroundings, signs: bool, host: &HostInfo) -> GuestGit {
    let mut importer = Importer::new(around, host);
    let [system_paths, global_paths] = config_paths(host);
    let mut system = importer.import_files(&system_paths);
    let mut global = importer.import_files(&global_paths);
    let mut overrides = importer.import_settings(&variable_settings(host), Path::new("/"));

    for name in [GLOBAL_IGNORE, GLOBAL_ATTRIBUTES] {
        importer.copy_as(name, &config_home(host).join(name));
    }

    for git_dir in importer.git_dirs() {
        let repository = importer.read_repository(&git_dir);
        let included = importer.import_settings(&repository.outside_includes, Path::new("/"));
        global.extend(importer.only_in(&git_dir, included));

        let mut fixes = filters::requirements(&repository.settings, importer.seen());
        if repository.settings.iter().any(keys::is_signing_program) {
            fixes.extend(signing_programs());
        }
        overrides.extend(importer.only_in(&git_dir, fixes));
    }

    let asks_host_to_sign = signs || importer.seen().iter().any(keys::is_about_signing);
    if asks_host_to_sign {
        system.extend(signing_programs());
    }
    let mut env = identity_variables(host);
    if !overrides.is_empty() {
        importer.add_config(OVERRIDES, overrides);
        // This is how `git -c` passes settings on, and a later `-c` adds to it.
        let include = format!("'include.path={DIR}/{OVERRIDES}'");
        env.push((
            OsText::from(&"GIT_CONFIG_PARAMETERS"),
            OsText::from(&include),
        ));
    }
    importer.add_config(SYSTEM_CONFIG, system);
    importer.add_config(GLOBAL_CONFIG, global);

    let (files, events) = importer.finish();
    GuestGit {
        files,
        env,
        asks_host_to_sign,
        events,
    }
}

/// Returns the user's `~/.config/git`.
fn config_home(host: &HostInfo) -> PathBuf {
    let named = host.var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty());
    let config = named.map_or_else(|| host.dirs.home.join(".config"), PathBuf::from);
    config.join("git")
}

/// Returns the system's config files and the user's, each in the order in which git reads them.
fn config_paths(host: &HostInfo) -> [Vec<PathBuf>; 2] {
    let variable = |name| host.var_os(name).map(PathBuf::from);
    let skips_system = host
        .var_os("GIT_CONFIG_NOSYSTEM")
        .is_some_and(|value| GitSetting::new(b"", value.as_bytes()).boolean() != Some(false));
    let mut system = Vec::new();
    if !skips_system {
        system.push(variable("GIT_CONFIG_SYSTEM").unwrap_or_else(|| "/etc/gitconfig".into()));
    }
    let global = match variable("GIT_CONFIG_GLOBAL") {
        Some(path) => vec![path],
        None => vec![
            config_home(host).join("config"),
            host.dirs.home.join(".gitconfig"),
        ],
    };
    [system, global]
}

/// Returns the settings in `GIT_CONFIG_KEY_n` and `GIT_CONFIG_VALUE_n`.
fn variable_settings(host: &HostInfo) -> Vec<GitSetting> {
    let count = host.var("GIT_CONFIG_COUNT").and_then(|it| it.parse().ok());
    let setting = |index: usize| {
        let key = host.var_os(format!("GIT_CONFIG_KEY_{index}"))?;
        let value = host.var_os(format!("GIT_CONFIG_VALUE_{index}"))?;
        Some(GitSetting::new(key.as_bytes(), value.as_bytes()))
    };
    (0..count.unwrap_or(0)).map_while(setting).collect()
}

fn identity_variables(host: &HostInfo) -> Vec<(OsText, OsText)> {
    let variable = |name: &&str| Some((OsText::from(name), OsText::from(&host.var_os(name)?)));
    IDENTITY_VARIABLES.iter().filter_map(variable).collect()
}

/// Returns the settings that make git ask the host for each kind of signature.
fn signing_programs() -> [GitSetting; 3] {
    SIGNERS.map(|(format, program)| {
        let key = format!("gpg.{format}.program");
        GitSetting::new(key.as_bytes(), format!("{DIR}/{program}"))
    })
}
