//! Claude Code's `settings.json`: the `sandbox` block, and the permission rules that feed it.

use std::path::Path;

use super::host_path::HostPath;
use super::reader::Fate::{Read, Unrelated};
use super::reader::{Fate, Field, Reader};
use super::srt::{self, Files};
use crate::{Error, HostPattern, Hosts, Ports};

pub(super) const MARKS: &[&str] = &["sandbox", "permissions"];

const PROMPTS: &str = "it is about the agent's prompts, which Claude Code handles itself";

const SETTINGS: &[(&str, Fate)] = &[("sandbox", Read), ("permissions", Read)];

const PERMISSIONS: &[(&str, Fate)] = &[
    ("allow", Read),
    ("deny", Read),
    ("additionalDirectories", Read),
    ("ask", Unrelated(PROMPTS)),
    ("defaultMode", Unrelated(PROMPTS)),
];

pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    let context = reader.context;
    let is_users = (context.resolve_links)(context.directory)
        == (context.resolve_links)(&context.home.join(".claude"));
    let repository = context
        .directory
        .parent()
        .filter(|_| !is_users && context.directory.ends_with(".claude"));
    let base = if is_users {
        context.directory
    } else {
        repository.unwrap_or(context.workspace)
    };

    let settings = reader.settings(Some(root), SETTINGS)?;
    let mut files = Files::new(root);
    files.write.set(context.workspace, root.at(true));
    let permissions = reader.settings(settings.get("permissions"), PERMISSIONS)?;
    for entry in reader.items(permissions.get("allow"))? {
        allow(reader, &entry, &mut files, base)?;
    }
    for entry in reader.items(permissions.get("deny"))? {
        deny(reader, &entry, &mut files, base)?;
    }
    for entry in reader.items(permissions.get("additionalDirectories"))? {
        let path = srt::path(reader, &entry, context.workspace)?;
        files.write.open(reader, &entry, &path);
    }
    srt::sandbox(
        reader,
        settings.get("sandbox"),
        &mut files,
        base,
        repository.is_none(),
    )?;
    files.finish(reader, root);
    Ok(())
}

/// The rules that feed the sandbox. The rest govern the agent's own tools.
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

fn allow(
    reader: &mut Reader<'_>,
    entry: &Field<'_>,
    files: &mut Files,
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
            Ok(_) => reader.dropped(entry, "Claude Code takes only a host's name here"),
            Err(error) => reader.dropped(entry, error.to_string()),
        },
        Permission::Edit(path) => files
            .write
            .open(reader, entry, &rule_path(reader, path, base)),
        Permission::Read(_) | Permission::Other => reader.unrelated(entry, PROMPTS),
    }
    Ok(())
}

fn deny(
    reader: &mut Reader<'_>,
    entry: &Field<'_>,
    files: &mut Files,
    base: &Path,
) -> Result<(), Error> {
    let rule: String = reader.read(entry)?;
    let (access, path) = match Permission::parse(&rule) {
        Permission::Read(path) => (&mut files.read, path),
        Permission::Edit(path) => (&mut files.write, path),
        Permission::Domain(domain) => {
            let host: HostPattern = domain
                .parse()
                .map_err(|error| reader.unenforceable(entry, error))?;
            reader.deny(entry, host.into());
            return Ok(());
        }
        Permission::Other => {
            reader.dropped(entry, "it limits one of the agent's tools and not its sandbox, so only Claude Code itself applies it");
            return Ok(());
        }
    };
    // These are gitignore patterns, in which a lone name matches at any depth.
    let is_lone_name = !path
        .trim_end_matches("/**")
        .trim_end_matches('/')
        .contains('/')
        && !path.starts_with(['~', '/'])
        && !path.starts_with("./")
        && ![".", ".."].contains(&path.split('/').next().unwrap_or(path));
    let path = if is_lone_name {
        format!("**/{path}")
    } else {
        path.to_owned()
    };
    access.close(reader, entry, &rule_path(reader, &path, base))
}

/// Unlike in the `sandbox` block, `/x` is relative to the settings and only `//x` is absolute.
fn rule_path(reader: &Reader<'_>, path: &str, base: &Path) -> HostPath {
    match path.strip_prefix('/') {
        Some(rest) if !rest.starts_with('/') => {
            HostPath::parse(&format!("./{rest}"), base, reader.context.home)
        }
        _ => HostPath::parse(path, reader.context.workspace, reader.context.home),
    }
}
