//! Codex's permission profiles: `[permissions.NAME]`, and what it extends.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::network::Network;
use super::{Base, Files, report_base};
use crate::Error;
use crate::import::host_path::HostPath;
use crate::import::reader::Fate::{Read, Unrelated};
use crate::import::reader::{Fate, Field, Reader, Table};
use crate::syntax::expected_one_of;

const PROFILE: &[(&str, Fate)] = &[
    ("extends", Read),
    ("workspace_roots", Read),
    ("filesystem", Read),
    ("network", Read),
    ("description", Unrelated("it is for people")),
];

const MAX_PROFILE_CHAIN: usize = 32;
const MAX_ROOTS: usize = 32;

/// The profiles that `default` names and extends, the furthest ancestor first.
fn profile_chain<'n>(
    reader: &mut Reader<'_>,
    default: &Field<'n>,
    profiles: &mut BTreeMap<&str, Field<'n>>,
    network: &mut Network<'n>,
) -> Result<(Base, Vec<Table<'n>>), Error> {
    let mut chain = Vec::new();
    let mut link = Some(default.clone());
    while let Some(field) = link {
        let name: String = reader.read(&field)?;
        let base = match name.as_str() {
            ":read-only" => Base::ReadOnly,
            ":workspace" => Base::Workspace,
            ":danger-full-access" if chain.is_empty() => Base::FullAccess,
            _ => Base::Nothing,
        };
        report_base(reader, &field, base, network);
        if base != Base::Nothing {
            return Ok((base, chain));
        }
        // A profile is taken out as it is used, which ends a cycle.
        let Some(profile) = profiles
            .remove(name.as_str())
            .filter(|_| chain.len() < MAX_PROFILE_CHAIN)
        else {
            let known: Vec<&str> = [":read-only", ":workspace"]
                .into_iter()
                .chain(profiles.keys().copied())
                .collect();
            return Err(reader.error(
                &field,
                format_args!(
                    "`{name}` is unknown, extends itself or is nested too deeply: {}",
                    expected_one_of(&name, &known)
                ),
            ));
        };
        let profile = reader.table(Some(&profile), PROFILE)?;
        link = profile.get("extends").cloned();
        chain.insert(0, profile);
    }
    Ok((Base::Nothing, chain))
}

pub(super) fn with_profile<'n>(
    reader: &mut Reader<'_>,
    default: &Field<'n>,
    profiles: &mut BTreeMap<&str, Field<'n>>,
    network: &mut Network<'n>,
) -> Result<Files, Error> {
    let (base, chain) = profile_chain(reader, default, profiles, network)?;
    // A child's key replaces its parent's.
    let (mut roots, mut entries) = (BTreeMap::new(), BTreeMap::new());
    for profile in &chain {
        let mut replaced = Vec::new();
        for (path, field) in reader.entries(profile.get("workspace_roots"))? {
            replaced.extend(roots.insert(path, field));
        }
        for (key, field) in reader.entries(profile.get("filesystem"))? {
            if key == "glob_scan_max_depth" {
                reader.holds(&field, "patterns match at any depth");
            } else if field.node.as_str().is_some() {
                replaced.extend(entries.insert((key, "."), field));
            } else {
                let beneath = reader.entries(Some(&field))?.into_iter();
                replaced.extend(
                    beneath.filter_map(|(subpath, field)| entries.insert((key, subpath), field)),
                );
            }
        }
        replaced.iter().for_each(|field| {
            reader.unrelated(field, "a profile that extends this one overrides it")
        });
        if let Some(table) = profile.get("network") {
            network.read_profile(reader, table)?;
        }
    }
    let roots = workspace_roots(reader, roots)?;
    let mut files = Files::new(base, default);
    let mut writable = Vec::new();
    if base == Base::Workspace
        && !entries
            .keys()
            .any(|&(key, subpath)| is_workspace_key(key) && subpath == ".")
    {
        roots
            .iter()
            .for_each(|root| files.write.set(root, default.at(true)));
        writable.extend(roots.iter().map(|root| (root.clone(), default)));
    }
    for ((key, subpath), field) in &entries {
        let paths = filesystem_entry(reader, field, (key, subpath), &roots, &mut files)?;
        writable.extend(paths.into_iter().map(|path| (path, field)));
    }
    let listed: BTreeMap<_, _> = writable.into_iter().collect();
    for (root, field) in &listed {
        files.protect(root, field, |path| listed.contains_key(path));
    }
    Ok(files)
}

fn is_workspace_key(key: &str) -> bool {
    [":workspace_roots", ":project_roots"].contains(&key)
}

/// The workspace, and each further root that overlaps it.
fn workspace_roots(
    reader: &mut Reader<'_>,
    listed: BTreeMap<&str, Field<'_>>,
) -> Result<Vec<PathBuf>, Error> {
    let context = reader.context;
    let mut roots = vec![context.workspace.to_owned()];
    for (path, field) in listed {
        let root = HostPath::parse(path, context.workspace, context.home).literal;
        if !reader.read::<bool>(&field)? {
            reader.holds(&field, "it is off here too");
        } else if !root.starts_with(context.workspace) && !context.workspace.starts_with(&root) {
            reader.dropped(&field, "this path is outside the VM: share it with -v");
        } else if roots.len() == MAX_ROOTS {
            return Err(reader.error(
                &field,
                format_args!("at most {MAX_ROOTS} roots can overlap the workspace"),
            ));
        } else {
            reader.carried(&field, "the rules for `:workspace_roots` apply there too");
            roots.push(root);
        }
    }
    Ok(roots)
}

/// Applies one path's access, and gives the paths that it makes writable.
fn filesystem_entry(
    reader: &mut Reader<'_>,
    field: &Field<'_>,
    (key, subpath): (&str, &str),
    roots: &[PathBuf],
    files: &mut Files,
) -> Result<Vec<PathBuf>, Error> {
    let access = reader.word(field, &["read", "write", "deny", "none"])?;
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
            reader.holds(field, "the guest has its own");
            return Ok(Vec::new());
        }
        _ if !key.starts_with(':') => vec![parse(&format!("{key}/{subpath}"), context.workspace)],
        _ if access == "write" => {
            reader.dropped(field, "belljar does not know this place");
            return Ok(Vec::new());
        }
        _ => return Err(reader.unenforceable(field, "it does not know this place")),
    };
    let mut writable = Vec::new();
    for path in &paths {
        match (access, path.as_literal()) {
            ("write", literal) => {
                files.write.open(reader, field, path);
                literal
                    .iter()
                    .for_each(|literal| files.read.set(literal, field.at(true)));
                writable.extend(literal.map(Path::to_owned));
            }
            ("read", Some(literal)) => {
                files.read.open(reader, field, path);
                files.write.set(literal, field.at(false));
                files
                    .write
                    .set(&(context.resolve_links)(literal), field.at(false));
            }
            ("read", None) => files.write.close(reader, field, path)?,
            (_, literal) => {
                files.read.close(reader, field, path)?;
                // Something beneath may be reopened for reading alone.
                literal
                    .iter()
                    .for_each(|literal| files.write.set(literal, field.at(false)));
            }
        }
    }
    Ok(writable)
}
