//! Codex's `config.toml`: the older `sandbox_mode`, and permission profiles.

mod network;
mod profile;

use std::collections::BTreeMap;
use std::path::Path;

use self::network::Network;
use self::profile::with_profile;
use crate::Error;
use crate::import::access::{Access, Overlap};
use crate::import::host_path::HostPath;
use crate::import::reader::Fate::{Grant, Holds, Read};
use crate::import::reader::{Fate, Field, Reader, Table};

pub(super) const MARKS: &[&str] = &[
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

const CONFIG: &[(&str, Fate)] = &[
    ("sandbox_mode", Read),
    ("sandbox_workspace_write", Read),
    ("default_permissions", Read),
    ("permissions", Read),
    ("features", Read),
    ("network_proxy", Read),
    ("shell_environment_policy", Read),
    ("profile", Read),
    ("profiles", Read),
];

const WORKSPACE_WRITE: &[(&str, Fate)] = &[
    ("writable_roots", Read),
    ("network_access", Read),
    (
        "exclude_tmpdir_env_var",
        Holds("the host's temporary directory is outside the VM anyway"),
    ),
    (
        "exclude_slash_tmp",
        Holds("the host's /tmp is outside the VM anyway"),
    ),
];

const NO_VARIABLES: Fate = Holds("no host variable enters the VM unless it is named with -e");

const ENVIRONMENT: &[(&str, Fate)] = &[
    ("inherit", NO_VARIABLES),
    ("exclude", NO_VARIABLES),
    ("include_only", NO_VARIABLES),
    ("ignore_default_excludes", NO_VARIABLES),
    ("set", Grant("set variables with -e or --env-file")),
];

/// What Codex keeps read-only at the top of a writable root.
const PROTECTED: [&str; 4] = [".git", ".agents", ".codex", ".aws"];

/// Where a choice of permissions starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    Nothing,
    ReadOnly,
    Workspace,
    FullAccess,
}

pub(super) struct Files {
    pub read: Access,
    pub write: Access,
}

impl Files {
    pub fn new(base: Base, at: &Field<'_>) -> Self {
        Self {
            read: Access::reading(at.at(base != Base::Nothing), Overlap::NarrowerWins),
            write: Access::writing(at.at(base == Base::FullAccess), Overlap::NarrowerWins),
        }
    }

    pub fn protect(&mut self, root: &Path, at: &Field<'_>, is_listed: impl Fn(&Path) -> bool) {
        for path in PROTECTED
            .map(|name| root.join(name))
            .iter()
            .filter(|path| !is_listed(path))
        {
            self.write.set(path, at.at(false));
        }
    }
}

pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    let config = reader.settings(Some(root), CONFIG)?;
    let selected = selected_settings(reader, &config)?;
    let mut setting = |key| match (selected.get(key), config.get(key)) {
        (Some(field), Some(general)) => {
            reader.unrelated(general, format!("{} overrides it", field.name));
            Some(field.clone())
        }
        (field, general) => field.or(general).cloned(),
    };
    let [mode, options, default, environment] = [
        "sandbox_mode",
        "sandbox_workspace_write",
        "default_permissions",
        "shell_environment_policy",
    ]
    .map(&mut setting);
    reader.table(environment.as_ref(), ENVIRONMENT)?;

    let mut network = Network::default();
    let mut profiles: BTreeMap<_, _> = reader
        .entries(config.get("permissions"))?
        .into_iter()
        .collect();
    let default_name = default
        .as_ref()
        .map(|field| reader.read::<String>(field))
        .transpose()?;
    // Before there were profiles, the proxy's settings had this name.
    let early = if default_name.as_deref() == Some("network") {
        None
    } else {
        profiles.remove("network")
    };
    for table in early.iter().chain(config.get("network_proxy")) {
        network.read_proxy(reader, table)?;
    }
    for features in config
        .get("features")
        .into_iter()
        .chain(selected.get("features"))
    {
        if let Some(feature) = reader
            .settings(Some(features), &[("network_proxy", Read)])?
            .get("network_proxy")
        {
            network.read_proxy(reader, feature)?;
        }
    }
    let files = match (&mode, &default) {
        (None, Some(default)) => {
            options
                .iter()
                .for_each(|field| reader.unrelated(field, "`default_permissions` is in force"));
            with_profile(reader, default, &mut profiles, &mut network)?
        }
        _ => {
            default
                .iter()
                .for_each(|field| reader.unrelated(field, "`sandbox_mode` wins over it"));
            with_mode(
                reader,
                mode.as_ref().unwrap_or(root),
                mode.is_some(),
                options.as_ref(),
                &mut network,
            )?
        }
    };
    for unused in profiles.values() {
        reader.unrelated(unused, "this profile is not in force");
    }
    files.read.finish(reader, root);
    files.write.finish(reader, root);
    network.finish(reader)
}

/// The `[profiles.NAME]` that `profile` selects, whose keys override the file's.
fn selected_settings<'n>(reader: &mut Reader<'_>, config: &Table<'n>) -> Result<Table<'n>, Error> {
    let name = config
        .get("profile")
        .map(|field| reader.read::<String>(field))
        .transpose()?;
    let mut selected = None;
    for (key, field) in reader.entries(config.get("profiles"))? {
        if Some(key) == name.as_deref() {
            selected = Some(field);
        } else {
            reader.unrelated(&field, "`profile` does not select it");
        }
    }
    match (config.get("profile"), &selected) {
        (Some(field), None) => return Err(reader.error(field, "this file has no such profile")),
        (Some(field), Some(table)) => {
            reader.carried(field, format!("the keys of {} count", table.name))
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
    reader.settings(selected.as_ref(), &keys.map(|key| (key, Read)))
}

fn with_mode<'n>(
    reader: &mut Reader<'_>,
    at: &Field<'n>,
    is_stated: bool,
    options: Option<&Field<'n>>,
    network: &mut Network<'n>,
) -> Result<Files, Error> {
    let modes = ["read-only", "workspace-write", "danger-full-access"];
    let base = match if is_stated {
        reader.word(at, &modes)?
    } else {
        "read-only"
    } {
        "workspace-write" => Base::Workspace,
        "danger-full-access" => Base::FullAccess,
        _ => Base::ReadOnly,
    };
    if is_stated {
        report_base(reader, at, base, network);
    }
    let mut files = Files::new(base, at);
    if base != Base::Workspace {
        options.iter().for_each(|field| {
            reader.unrelated(
                field,
                "it counts only with sandbox_mode = \"workspace-write\"",
            )
        });
        return Ok(files);
    }
    let context = reader.context;
    files.write.set(context.workspace, at.at(true));
    files.protect(context.workspace, at, |_| false);
    let options = reader.table(options, WORKSPACE_WRITE)?;
    for entry in reader.items(options.get("writable_roots"))? {
        let path = HostPath::parse(
            &reader.read::<String>(&entry)?,
            context.directory,
            context.home,
        );
        files.write.open(reader, &entry, &path);
        files.protect(&path.literal, &entry, |_| false);
    }
    if let Some(field) = options.get("network_access") {
        network.switch(reader, field, reader.read(field)?);
    }
    Ok(files)
}

pub(super) fn report_base<'n>(
    reader: &mut Reader<'_>,
    field: &Field<'n>,
    base: Base,
    network: &mut Network<'n>,
) {
    match base {
        Base::Nothing => reader.carried(field, "that profile's rules apply"),
        Base::ReadOnly => reader.carried(
            field,
            "the workspace is read-only where nothing else speaks",
        ),
        Base::Workspace => reader.carried(
            field,
            format!(
                "the workspace is writable, apart from {}",
                PROTECTED.join(", ")
            ),
        ),
        Base::FullAccess => {
            reader.dropped(
                field,
                "of the host's files the guest sees only the workspace",
            );
            network.switch(reader, field, true);
        }
    }
}
