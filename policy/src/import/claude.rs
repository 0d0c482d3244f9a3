//! Imports Claude Code's `settings.json`: the `sandbox` block, and the permission rules that also
//! configure the sandbox.

use std::path::Path;

use super::host_path::HostPath;
use super::reader::KeyAction::{Parse, Unrelated};
use super::reader::{Field, KeyAction, Reader};
use super::srt::{self, FileAccess};
use crate::{Error, HostPattern, Hosts, Ports};

/// A JSON file with any of these keys is taken to be Claude Code's.
pub(super) const IDENTIFYING_KEYS: &[&str] = &["sandbox", "permissions"];

/// The reason that the report gives for ignoring a key about permission prompts.
const PROMPTS: &str = "it is about the coding agent's prompts, which Claude Code handles itself";

const SETTINGS: &[(&str, KeyAction)] = &[("sandbox", Parse), ("permissions", Parse)];

const PERMISSIONS: &[(&str, KeyAction)] = &[
    ("allow", Parse),
    ("deny", Parse),
    ("additionalDirectories", Parse),
    ("ask", Unrelated(PROMPTS)),
    ("defaultMode", Unrelated(PROMPTS)),
];

/// Converts the settings in `root` to rules in the reader's document, and reports on each key. The
/// workspace is writable unless a rule denies it. A repository's own settings cannot add secrets,
/// or hosts that skip TLS inspection.
pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    let context = reader.context;
    let is_user_settings = (context.resolve_links)(context.directory)
        == (context.resolve_links)(&context.home.join(".claude"));
    // Set if the file is a repository's `.claude/settings.json`, which Claude Code trusts less.
    let repository = if !is_user_settings && context.directory.ends_with(".claude") {
        context.directory.parent()
    } else {
        None
    };
    // The directory that relative paths in the `sandbox` block, and `/x` in a rule, start from.
    let base = if is_user_settings {
        context.directory
    } else {
        repository.unwrap_or(context.workspace)
    };

    let settings = reader.mixed_table(Some(root), SETTINGS)?;
    let mut files = FileAccess::new(root);
    files.write.set(context.workspace, root.at(true));
    let permissions = reader.mixed_table(settings.get("permissions"), PERMISSIONS)?;
    for entry in reader.items(permissions.get("allow"))? {
        import_allow(reader, &entry, &mut files, base)?;
    }
    for entry in reader.items(permissions.get("deny"))? {
        import_deny(reader, &entry, &mut files, base)?;
    }
    for entry in reader.items(permissions.get("additionalDirectories"))? {
        let path = srt::read_path(reader, &entry, context.workspace)?;
        files.write.allow(reader, &entry, &path);
    }
    srt::import_sandbox(
        reader,
        settings.get("sandbox"),
        &mut files,
        base,
        repository.is_none(),
    )?;
    files.finish(reader, root);
    Ok(())
}

/// A permission rule, such as `Read(.env)`. `Other` rules govern the coding agent's own tools, and
/// not its sandbox.
enum Permission<'a> {
    Domain(&'a str),
    Read(&'a str),
    Edit(&'a str),
    Other,
}

impl<'a> Permission<'a> {
    fn parse(rule: &'a str) -> Self {
        let parts = rule
            .trim()
            .strip_suffix(')')
            .and_then(|rule| rule.split_once('('));
        match parts.map(|(tool, argument)| (tool, argument.trim())) {
            Some(("WebFetch", argument)) => argument
                .strip_prefix("domain:")
                .map_or(Self::Other, Self::Domain),
            Some(("Read", path)) if !path.is_empty() => Self::Read(path),
            Some(("Edit", path)) if !path.is_empty() => Self::Edit(path),
            _ => Self::Other,
        }
    }
}

/// Imports one entry of `permissions.allow`. `WebFetch(domain:HOST)` allows the host on every port,
/// and `Edit(PATH)` makes the path writable. Any other entry is only reported.
fn import_allow(
    reader: &mut Reader<'_>,
    entry: &Field<'_>,
    files: &mut FileAccess,
    base: &Path,
) -> Result<(), Error> {
    match Permission::parse(&reader.read::<String>(entry)?) {
        Permission::Domain(domain) => match domain.parse::<HostPattern>() {
            Ok(HostPattern {
                hosts,
                ports: Ports::Unstated,
            }) if !domain.contains('/') && !matches!(hosts, Hosts::Range(_)) => {
                reader.allow(
                    entry,
                    HostPattern {
                        hosts,
                        ports: Ports::Any,
                    }
                    .into(),
                );
            }
            Ok(_) => reader.report_dropped(entry, "Claude Code accepts only a host name here"),
            Err(error) => reader.report_dropped(entry, error.to_string()),
        },
        Permission::Edit(path) => {
            files
                .write
                .allow(reader, entry, &parse_rule_path(reader, path, base))
        }
        Permission::Read(_) | Permission::Other => reader.report_unrelated(entry, PROMPTS),
    }
    Ok(())
}

/// Imports one entry of `permissions.deny`. `Read(PATH)` hides the path, `Edit(PATH)` makes it
/// read-only, and `WebFetch(domain:HOST)` denies the host. Any other entry is reported as dropped.
/// Fails if the path or the host cannot be converted.
fn import_deny(
    reader: &mut Reader<'_>,
    entry: &Field<'_>,
    files: &mut FileAccess,
    base: &Path,
) -> Result<(), Error> {
    let rule: String = reader.read(entry)?;
    let (access, path) = match Permission::parse(&rule) {
        Permission::Read(path) => (&mut files.read, path),
        Permission::Edit(path) => (&mut files.write, path),
        Permission::Domain(domain) => {
            let host: HostPattern = domain
                .parse()
                .map_err(|error| reader.unenforceable_error(entry, error))?;
            reader.deny(entry, host.into());
            return Ok(());
        }
        Permission::Other => {
            reader.report_dropped(entry, "it limits one of the coding agent's tools and not its sandbox, so only Claude Code itself applies it");
            return Ok(());
        }
    };
    // These are gitignore patterns, in which a name without a directory matches at any depth.
    let is_bare_name = !path
        .trim_end_matches("/**")
        .trim_end_matches('/')
        .contains('/')
        && !path.starts_with(['~', '/'])
        && !path.starts_with("./")
        && ![".", ".."].contains(&path.split('/').next().unwrap_or(path));
    let path = if is_bare_name {
        format!("**/{path}")
    } else {
        path.to_owned()
    };
    access.deny(reader, entry, &parse_rule_path(reader, &path, base))
}

/// Parses the path in a permission rule. Unlike in the `sandbox` block, `/x` is relative to `base`,
/// and only `//x` is absolute.
fn parse_rule_path(reader: &Reader<'_>, path: &str, base: &Path) -> HostPath {
    match path.strip_prefix('/') {
        Some(rest) if !rest.starts_with('/') => {
            HostPath::parse(&format!("./{rest}"), base, reader.context.home)
        }
        _ => HostPath::parse(path, reader.context.workspace, reader.context.home),
    }
}
