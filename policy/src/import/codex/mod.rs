//! Imports Codex's `config.toml`, which sets permissions with the older `sandbox_mode` or with
//! permission profiles.
//!
//! Codex has two things called a profile. A permission profile, `[permissions.NAME]`, holds file
//! and network rules. A config profile, `[profiles.NAME]`, overrides top-level keys.

mod network;
mod profile;

use std::collections::BTreeMap;
use std::path::Path;

use self::network::NetworkSettings;
use self::profile::import_profile;
use crate::Error;
use crate::import::access::{AccessRules, Overlap};
use crate::import::host_path::HostPath;
use crate::import::reader::KeyAction::{AlreadyTrue, DroppedGrant, Parse};
use crate::import::reader::{Field, KeyAction, Reader, Table};

/// A TOML file with any of these keys, and with none of belljar's, is taken to be Codex's.
pub(super) const IDENTIFYING_KEYS: &[&str] = &[
    "sandbox_mode",
    "sandbox_workspace_write",
    "default_permissions",
    "permissions",
    "network_proxy",
    "features",
    "shell_environment_policy",
    "approval_policy",
    "model",
    "profiles",
    "projects",
    "mcp_servers",
];

const CONFIG: &[(&str, KeyAction)] = &[
    ("sandbox_mode", Parse),
    ("sandbox_workspace_write", Parse),
    ("default_permissions", Parse),
    ("permissions", Parse),
    ("features", Parse),
    ("network_proxy", Parse),
    ("shell_environment_policy", Parse),
    ("profile", Parse),
    ("profiles", Parse),
];

const WORKSPACE_WRITE: &[(&str, KeyAction)] = &[
    ("writable_roots", Parse),
    ("network_access", Parse),
    (
        "exclude_tmpdir_env_var",
        AlreadyTrue("the host's temporary directory is outside the VM anyway"),
    ),
    (
        "exclude_slash_tmp",
        AlreadyTrue("the host's /tmp is outside the VM anyway"),
    ),
];

const NO_VARIABLES: KeyAction =
    AlreadyTrue("no host variable enters the VM unless it is named with -e");

const ENVIRONMENT: &[(&str, KeyAction)] = &[
    ("inherit", NO_VARIABLES),
    ("exclude", NO_VARIABLES),
    ("include_only", NO_VARIABLES),
    ("ignore_default_excludes", NO_VARIABLES),
    ("set", DroppedGrant("set variables with -e or --env-file")),
];

/// The directories that Codex keeps read-only at the top of a writable root.
const PROTECTED: [&str; 4] = [".git", ".agents", ".codex", ".aws"];

/// The built-in permissions that a mode or a profile starts from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Base {
    NoAccess,
    ReadOnly,
    Workspace,
    FullAccess,
}

/// The read and write rules of the imported file.
struct FileAccess {
    pub read: AccessRules,
    pub write: AccessRules,
}

impl FileAccess {
    /// Creates the rules with the access that `base` gives to a path that no rule matches. The
    /// caller makes the workspace writable for [`Base::Workspace`]. `at` is the key that selected
    /// `base`.
    pub fn new(base: Base, at: &Field<'_>) -> Self {
        Self {
            read: AccessRules::for_reads(at.at(base != Base::NoAccess), Overlap::NarrowerWins),
            write: AccessRules::for_writes(at.at(base == Base::FullAccess), Overlap::NarrowerWins),
        }
    }

    /// Makes the [`PROTECTED`] directories in `root` read-only. Skips a directory for which
    /// `is_listed` returns true, which means that the imported file lists it as writable.
    pub fn protect_metadata(
        &mut self,
        root: &Path,
        at: &Field<'_>,
        is_listed: impl Fn(&Path) -> bool,
    ) {
        for name in PROTECTED {
            let path = root.join(name);
            if !is_listed(&path) {
                self.write.set(&path, at.at(false));
            }
        }
    }
}

/// Converts the settings in `root` to rules in the reader's document, and reports on each key. File
/// access comes from `sandbox_mode` if that is set, or else from the permission profile that
/// `default_permissions` names. With neither key, the workspace is read-only.
pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    let config = reader.mixed_table(Some(root), CONFIG)?;
    let selected = selected_config_profile(reader, &config)?;
    // Returns the config profile's value for a key, or else the top-level value.
    let mut setting = |key| match (selected.get(key), config.get(key)) {
        (Some(field), Some(top_level)) => {
            reader.report_unrelated(top_level, format!("{} overrides it", field.name));
            Some(field.clone())
        }
        (field, top_level) => field.or(top_level).cloned(),
    };
    let mode = setting("sandbox_mode");
    let options = setting("sandbox_workspace_write");
    let default = setting("default_permissions");
    let environment = setting("shell_environment_policy");
    reader.table(environment.as_ref(), ENVIRONMENT)?;

    let mut network = NetworkSettings::default();
    let mut profiles: BTreeMap<_, _> = reader
        .entries(config.get("permissions"))?
        .into_iter()
        .collect();
    let default_name = default
        .as_ref()
        .map(|field| reader.read::<String>(field))
        .transpose()?;
    // Before Codex had profiles, `[permissions.network]` held the proxy's settings.
    let legacy_proxy = if default_name.as_deref() == Some("network") {
        None
    } else {
        profiles.remove("network")
    };
    for table in legacy_proxy.iter().chain(config.get("network_proxy")) {
        network.read_proxy(reader, table)?;
    }
    for features in config
        .get("features")
        .into_iter()
        .chain(selected.get("features"))
    {
        if let Some(feature) = reader
            .mixed_table(Some(features), &[("network_proxy", Parse)])?
            .get("network_proxy")
        {
            network.read_proxy(reader, feature)?;
        }
    }

    let files = match (&mode, &default) {
        (None, Some(default)) => {
            if let Some(options) = &options {
                reader.report_unrelated(options, "`default_permissions` overrides it");
            }
            import_profile(reader, default, &mut profiles, &mut network)?
        }
        _ => {
            if let Some(default) = &default {
                reader.report_unrelated(default, "`sandbox_mode` overrides it");
            }
            import_sandbox_mode(reader, root, mode.as_ref(), options.as_ref(), &mut network)?
        }
    };
    for unused in profiles.values() {
        reader.report_unrelated(unused, "this profile is not selected");
    }
    files.read.finish(reader, root);
    files.write.finish(reader, root);
    network.finish(reader)
}

/// Returns the `[profiles.NAME]` table that `profile` selects, whose keys override the top-level
/// keys. The table is empty if `profile` is not set. Reports the other tables as unused, and fails
/// if the selected one does not exist.
fn selected_config_profile<'n>(
    reader: &mut Reader<'_>,
    config: &Table<'n>,
) -> Result<Table<'n>, Error> {
    let name = config
        .get("profile")
        .map(|field| reader.read::<String>(field))
        .transpose()?;
    let mut selected = None;
    for (key, field) in reader.entries(config.get("profiles"))? {
        if Some(key) == name.as_deref() {
            selected = Some(field);
        } else {
            reader.report_unrelated(&field, "`profile` does not select it");
        }
    }
    match (config.get("profile"), &selected) {
        (Some(field), None) => return Err(reader.error(field, "this file has no such profile")),
        (Some(field), Some(table)) => {
            reader.report_carried_over(field, format!("the keys of {} apply", table.name))
        }
        (None, _) => {}
    }
    let keys = [
        "sandbox_mode",
        "sandbox_workspace_write",
        "default_permissions",
        "shell_environment_policy",
        "features",
    ];
    reader.mixed_table(selected.as_ref(), &keys.map(|key| (key, Parse)))
}

/// Returns the file access for `sandbox_mode`, which defaults to `read-only`. Also turns `network`
/// on or off if the mode or `options` says so. `options` is `[sandbox_workspace_write]`.
fn import_sandbox_mode<'n>(
    reader: &mut Reader<'_>,
    root: &Field<'n>,
    mode: Option<&Field<'n>>,
    options: Option<&Field<'n>>,
    network: &mut NetworkSettings<'n>,
) -> Result<FileAccess, Error> {
    let mut base = Base::ReadOnly;
    if let Some(mode) = mode {
        let modes = ["read-only", "workspace-write", "danger-full-access"];
        base = match reader.read_keyword(mode, &modes)? {
            "workspace-write" => Base::Workspace,
            "danger-full-access" => Base::FullAccess,
            _ => Base::ReadOnly,
        };
        import_base(reader, mode, base, network);
    }

    let at = mode.unwrap_or(root);
    let mut files = FileAccess::new(base, at);
    if base != Base::Workspace {
        if let Some(options) = options {
            let reason = "it applies only with sandbox_mode = \"workspace-write\"";
            reader.report_unrelated(options, reason);
        }
        return Ok(files);
    }

    let context = reader.context;
    files.write.set(context.workspace, at.at(true));
    files.protect_metadata(context.workspace, at, |_| false);
    let options = reader.table(options, WORKSPACE_WRITE)?;
    for entry in reader.items(options.get("writable_roots"))? {
        let path = HostPath::parse(
            &reader.read::<String>(&entry)?,
            context.directory,
            context.home,
        );
        files.write.allow(reader, &entry, &path);
        files.protect_metadata(&path.literal, &entry, |_| false);
    }
    if let Some(field) = options.get("network_access") {
        network.set_enabled(reader, field, reader.read(field)?);
    }
    Ok(files)
}

/// Adds the effect of `base`, which `field` selected, to the report. For full access, also enables
/// `network`. This function changes no file rule.
fn import_base<'n>(
    reader: &mut Reader<'_>,
    field: &Field<'n>,
    base: Base,
    network: &mut NetworkSettings<'n>,
) {
    match base {
        Base::NoAccess => reader.report_carried_over(field, "that profile's rules apply"),
        Base::ReadOnly => reader.report_carried_over(
            field,
            "the workspace is read-only unless another rule matches",
        ),
        Base::Workspace => reader.report_carried_over(
            field,
            format!(
                "the workspace is writable, apart from {}",
                PROTECTED.join(", ")
            ),
        ),
        Base::FullAccess => {
            reader.report_dropped(field, "the guest sees no host files outside the workspace");
            network.set_enabled(reader, field, true);
        }
    }
}
