//! Imports Codex's permission profiles: `[permissions.NAME]`, and the profiles that it extends.
//!
//! A permission profile is a named set of file and network rules. A root is a directory that the
//! profile treats as a workspace.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::network::NetworkSettings;
use super::{Base, FileAccess, import_base};
use crate::Error;
use crate::import::host_path::HostPath;
use crate::import::reader::KeyAction::{Parse, Unrelated};
use crate::import::reader::{Field, KeyAction, Reader, Table};
use crate::syntax::spelling_hint;

const PROFILE: &[(&str, KeyAction)] = &[
    ("extends", Parse),
    ("workspace_roots", Parse),
    ("filesystem", Parse),
    ("network", Parse),
    ("description", Unrelated("it is only a description")),
];

const MAX_PROFILE_CHAIN: usize = 32;
const MAX_ROOTS: usize = 32;

/// Removes from `profiles` the one that `default` names and those that it extends, and returns them
/// with the furthest ancestor first. Also returns the built-in permissions that the chain starts
/// from, and enables `network` if those are full access.
///
/// Fails if a profile is unknown, or if the chain is circular or too long.
fn take_profile_chain<'n>(
    reader: &mut Reader<'_>,
    default: &Field<'n>,
    profiles: &mut BTreeMap<&str, Field<'n>>,
    network: &mut NetworkSettings<'n>,
) -> Result<(Base, Vec<Table<'n>>), Error> {
    let mut chain = Vec::new();
    let mut next = Some(default.clone());
    while let Some(field) = next {
        let name: String = reader.read(&field)?;
        let base = match name.as_str() {
            ":read-only" => Base::ReadOnly,
            ":workspace" => Base::Workspace,
            ":danger-full-access" if chain.is_empty() => Base::FullAccess,
            _ => Base::NoAccess,
        };
        import_base(reader, &field, base, network);
        if base != Base::NoAccess {
            return Ok((base, chain));
        }

        // Each profile is removed from the map when it is used, so a cycle ends in an error.
        let profile = profiles.remove(name.as_str());
        let Some(profile) = profile.filter(|_| chain.len() < MAX_PROFILE_CHAIN) else {
            let known: Vec<&str> = [":read-only", ":workspace"]
                .into_iter()
                .chain(profiles.keys().copied())
                .collect();
            return Err(reader.error(
                &field,
                format_args!(
                    "`{name}` is unknown, extends itself or is nested too deeply: {}",
                    spelling_hint(&name, &known)
                ),
            ));
        };
        let profile = reader.table(Some(&profile), PROFILE)?;
        next = profile.get("extends").cloned();
        chain.insert(0, profile);
    }
    Ok((Base::NoAccess, chain))
}

/// Returns the file access of the profile that `default` names, merged with the profiles that it
/// extends. Adds their network settings to `network`, and removes them from `profiles`.
pub(super) fn import_profile<'n>(
    reader: &mut Reader<'_>,
    default: &Field<'n>,
    profiles: &mut BTreeMap<&str, Field<'n>>,
    network: &mut NetworkSettings<'n>,
) -> Result<FileAccess, Error> {
    let (base, chain) = take_profile_chain(reader, default, profiles, network)?;

    // A child's key replaces its parent's.
    let mut roots = BTreeMap::new();
    // The `filesystem` entries, by key and subpath. The subpath `.` is the key's own path.
    let mut entries = BTreeMap::new();
    for profile in &chain {
        let mut replaced = Vec::new();
        for (path, field) in reader.entries(profile.get("workspace_roots"))? {
            replaced.extend(roots.insert(path, field));
        }
        for (key, field) in reader.entries(profile.get("filesystem"))? {
            if key == "glob_scan_max_depth" {
                reader.report_already_true(&field, "patterns match at any depth");
            } else if field.node.as_str().is_some() {
                replaced.extend(entries.insert((key, "."), field));
            } else {
                for (subpath, field) in reader.entries(Some(&field))? {
                    replaced.extend(entries.insert((key, subpath), field));
                }
            }
        }
        for field in &replaced {
            reader.report_unrelated(field, "a profile that extends this one overrides it");
        }
        if let Some(table) = profile.get("network") {
            network.read_profile(reader, table)?;
        }
    }

    let roots = workspace_roots(reader, roots)?;
    let mut files = FileAccess::new(base, default);
    let mut writable = Vec::new();
    let has_entry_for_roots = entries
        .keys()
        .any(|&(key, subpath)| is_workspace_key(key) && subpath == ".");
    if base == Base::Workspace && !has_entry_for_roots {
        for root in &roots {
            files.write.set(root, default.at(true));
            writable.push((root.clone(), default));
        }
    }
    for ((key, subpath), field) in &entries {
        let paths = import_filesystem_entry(reader, field, (key, subpath), &roots, &mut files)?;
        writable.extend(paths.into_iter().map(|path| (path, field)));
    }

    let listed: BTreeMap<_, _> = writable.into_iter().collect();
    for (root, field) in &listed {
        files.protect_metadata(root, field, |path| listed.contains_key(path));
    }
    Ok(files)
}

/// Returns whether a `filesystem` key is one of the special names that stand for every root.
fn is_workspace_key(key: &str) -> bool {
    [":workspace_roots", ":project_roots"].contains(&key)
}

/// Returns the workspace, and each enabled root in `listed` that is inside or above the workspace.
/// Reports on each listed root, and fails if there are more than [`MAX_ROOTS`].
fn workspace_roots(
    reader: &mut Reader<'_>,
    listed: BTreeMap<&str, Field<'_>>,
) -> Result<Vec<PathBuf>, Error> {
    let context = reader.context;
    let mut roots = vec![context.workspace.to_owned()];
    for (path, field) in listed {
        let root = HostPath::parse(path, context.workspace, context.home).literal;
        if !reader.read::<bool>(&field)? {
            reader.report_already_true(&field, "it is off here too");
        } else if !root.starts_with(context.workspace) && !context.workspace.starts_with(&root) {
            reader.report_dropped(&field, "this path is outside the VM: share it with -v");
        } else if roots.len() == MAX_ROOTS {
            return Err(reader.error(
                &field,
                format_args!("at most {MAX_ROOTS} roots can overlap the workspace"),
            ));
        } else {
            reader.report_carried_over(&field, "the rules for `:workspace_roots` apply there too");
            roots.push(root);
        }
    }
    Ok(roots)
}

/// Adds the rules for one `filesystem` entry to `files`, and returns the paths that the entry makes
/// writable. `read` also denies writes, and `deny` and `none` deny both.
///
/// `key` is a path, or a special name that starts with `:`. An unknown special name is dropped if
/// the entry grants `write`, and is otherwise an error.
fn import_filesystem_entry(
    reader: &mut Reader<'_>,
    field: &Field<'_>,
    (key, subpath): (&str, &str),
    roots: &[PathBuf],
    files: &mut FileAccess,
) -> Result<Vec<PathBuf>, Error> {
    let access = reader.read_keyword(field, &["read", "write", "deny", "none"])?;
    let context = reader.context;
    let parse = |text: &str, base: &Path| HostPath::parse(text, base, context.home);
    if subpath.starts_with('/') || subpath.split('/').any(|name| name == "..") {
        return Err(reader.error(field, "a subpath must stay beneath its key"));
    }

    let paths = match key {
        _ if is_workspace_key(key) => roots
            .iter()
            .map(|root| parse(&format!("./{subpath}"), root))
            .collect(),
        ":root" => vec![parse(&format!("/{subpath}"), context.workspace)],
        ":minimal" | ":tmpdir" | ":slash_tmp" => {
            reader.report_already_true(field, "the guest has its own");
            return Ok(Vec::new());
        }
        _ if !key.starts_with(':') => vec![parse(&format!("{key}/{subpath}"), context.workspace)],
        _ if access == "write" => {
            reader.report_dropped(field, "belljar does not know this special path");
            return Ok(Vec::new());
        }
        _ => return Err(reader.unenforceable_error(field, "it does not know this special path")),
    };

    let mut writable = Vec::new();
    for path in &paths {
        match (access, path.as_literal()) {
            ("write", literal) => {
                files.write.allow(reader, field, path);
                if let Some(literal) = literal {
                    files.read.set(literal, field.at(true));
                    writable.push(literal.to_owned());
                }
            }
            ("read", Some(literal)) => {
                files.read.allow(reader, field, path);
                files.write.set(literal, field.at(false));
                files
                    .write
                    .set(&(context.resolve_links)(literal), field.at(false));
            }
            ("read", None) => files.write.deny(reader, field, path)?,
            (_, literal) => {
                files.read.deny(reader, field, path)?;
                // Deny writes too, because another entry may allow only reads beneath this path.
                if let Some(literal) = literal {
                    files.write.set(literal, field.at(false));
                }
            }
        }
    }
    Ok(writable)
}
