//! Imports the `credentials` block of Claude Code and sandbox-runtime.
//!
//! Each entry is a variable or a file, and its mode is `deny` or `mask`. A masked credential
//! becomes a secret: the guest gets a fake value (the placeholder), and the proxy puts in the real
//! value on requests to the secret's hosts.

use std::collections::BTreeSet;
use std::path::Path;

use super::access::AccessRules;
use super::reader::KeyAction::{AlreadyTrue, DroppedGrant, Parse, Unrelated};
use super::reader::{Field, KeyAction, Reader, Table};
use super::srt;
use crate::document::Secret;
use crate::names::is_variable_name;
use crate::{Error, GuestFile, HostPattern, Hosts};

const CREDENTIALS: &[(&str, KeyAction)] = &[
    ("files", Parse),
    ("envVars", Parse),
    (
        "allowPlaintextInject",
        DroppedGrant("a secret is sent only over TLS"),
    ),
    (
        "awsPairs",
        DroppedGrant("bind AWS keys in a belljar policy, with kind = \"aws\""),
    ),
    (
        "sigv4",
        Unrelated("a request that cannot be signed again is refused"),
    ),
];

const ENTRY: &[(&str, KeyAction)] = &[
    ("path", Parse),
    ("name", Parse),
    ("mode", Parse),
    ("injectHosts", Parse),
    ("extract", Parse),
    ("decode", AlreadyTrue("a placeholder has its value's shape")),
    (
        "maskClaims",
        AlreadyTrue("a placeholder holds nothing of the real value"),
    ),
    (
        "maskDuplicates",
        AlreadyTrue("the real value never enters the guest"),
    ),
    (
        "onExtractNoMatch",
        AlreadyTrue("the real value never enters the guest"),
    ),
];

/// The maximum number of masked credentials, and of `injectHosts` in each. Every credential can be
/// bound to every allowed host, so the product of the two needs a limit.
const MAX_MASKED: usize = 100;

/// Adds a secret to the reader's document for each masked credential, and denies reading every
/// listed file in `read_access`. Relative paths start at `base`. Unless `may_bind` is set, masked
/// credentials are dropped instead of becoming secrets.
///
/// Import the network rules first, because a secret gets only hosts that are already allowed.
pub(super) fn import(
    reader: &mut Reader<'_>,
    block: Option<&Field<'_>>,
    read_access: &mut AccessRules,
    base: &Path,
    may_bind: bool,
) -> Result<(), Error> {
    let block = reader.table(block, CREDENTIALS)?;
    let mut masked = Vec::new();
    let mut denied = BTreeSet::new();
    for entry in reader.items(block.get("envVars"))? {
        let (keys, is_masked) = read_entry(reader, &entry)?;
        let name: String = reader.read(
            keys.get("name")
                .ok_or_else(|| reader.error(&entry, "`name` is missing"))?,
        )?;
        if !is_variable_name(&name) {
            return Err(reader.error(&entry, "`name` is not the name of a variable"));
        } else if is_masked {
            masked.push((entry, keys, name, Secret::default()));
        } else {
            reader.report_already_true(&entry, "no host variable enters the VM unless it is named");
            denied.insert(name);
        }
    }

    let mut denied_files = Vec::new();
    for entry in reader.items(block.get("files"))? {
        let (keys, is_masked) = read_entry(reader, &entry)?;
        let path = srt::read_path(
            reader,
            keys.get("path")
                .ok_or_else(|| reader.error(&entry, "`path` is missing"))?,
            base,
        )?;
        // The guest must not read the real file, whether it is masked or denied.
        read_access.deny(reader, &entry, &path)?;
        if !is_masked {
            denied_files.push(path.literal);
            continue;
        }
        match path.as_literal().and_then(|path| file_secret(reader, path)) {
            Some((name, secret)) => masked.push((entry, keys, name, secret)),
            None => reader.report_dropped(
                &entry,
                "only a file in the home directory, outside the workspace, gets a placeholder",
            ),
        }
    }

    if let Some((entry, ..)) = masked.get(MAX_MASKED) {
        return Err(reader.error(
            entry,
            format_args!("a file can mask at most {MAX_MASKED} credentials"),
        ));
    }
    for (entry, keys, name, secret) in masked {
        let is_denied_file =
            |file: &std::path::PathBuf| denied_files.iter().any(|denied| file.starts_with(denied));
        if !may_bind {
            reader.report_dropped(
                &entry,
                "Claude Code ignores `mask` in a repository's settings",
            );
        } else if denied.contains(&name) || secret.file.as_ref().is_some_and(is_denied_file) {
            reader.report_dropped(&entry, "another entry denies it");
        } else if keys.get("extract").is_some() {
            reader.report_dropped(&entry, "belljar masks whole values, and `extract` takes a part: bind that part as a secret of its own");
        } else {
            add_secret(reader, &entry, &keys, name, secret)?;
        }
    }
    Ok(())
}

/// Returns an entry's fields, and whether its mode is `mask`.
fn read_entry<'n>(reader: &mut Reader<'_>, entry: &Field<'n>) -> Result<(Table<'n>, bool), Error> {
    let keys = reader.table(Some(entry), ENTRY)?;
    let mode = keys
        .get("mode")
        .ok_or_else(|| reader.error(entry, "`mode` is missing"))?;
    let is_masked = reader.read_keyword(mode, &["deny", "mask"])? == "mask";
    Ok((keys, is_masked))
}

/// Returns a name and a secret for the file at `path`. The placeholder goes to the same path in the
/// guest's home directory. Returns `None` unless the file is in the host's home directory and
/// outside the workspace.
fn file_secret(reader: &Reader<'_>, path: &Path) -> Option<(String, Secret)> {
    if path.starts_with(reader.context.workspace) {
        return None;
    }
    let in_home = path.strip_prefix(reader.context.home).ok()?.to_str()?;
    let guest_file = Some(GuestFile {
        path: format!("~/{in_home}").parse().ok()?,
        template: "{}".into(),
    });
    let name = in_home
        .trim_start_matches('.')
        .replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let secret = Secret {
        file: Some(path.to_owned()),
        guest_file,
        ..Secret::default()
    };
    Some((format!("FILE_{}", name.to_ascii_uppercase()), secret))
}

/// Adds `secret` to the document as optional, for the named hosts that are both in the entry's
/// `injectHosts` (by default, every host) and allowed by the imported file. Drops the secret if
/// there is no such host. Fails if the document already has a secret called `name`.
fn add_secret(
    reader: &mut Reader<'_>,
    entry: &Field<'_>,
    keys: &Table<'_>,
    name: String,
    secret: Secret,
) -> Result<(), Error> {
    let wanted: Vec<HostPattern> = match keys.get("injectHosts") {
        Some(list) => reader.read(list)?,
        None => vec![Hosts::Any.into()],
    };
    if wanted.len() > MAX_MASKED {
        return Err(reader.error(
            entry,
            format_args!("`injectHosts` can list at most {MAX_MASKED} hosts"),
        ));
    }

    // In belljar a secret also allows its hosts, so keep only the hosts that the file allows
    // anyway.
    let mut hosts = BTreeSet::new();
    for rule in reader.document.network.allow.iter().flatten() {
        let allowed = &rule.value.host;
        for wanted in &wanted {
            if !wanted.hosts.overlaps(&allowed.hosts) {
                continue;
            }
            let narrower = if wanted.hosts.covers(&allowed.hosts) {
                allowed
            } else {
                wanted
            };
            if matches!(narrower.hosts, Hosts::Exact(_) | Hosts::Subdomains(_)) {
                hosts.insert(HostPattern {
                    hosts: narrower.hosts.clone(),
                    ports: allowed.ports,
                });
            }
        }
    }
    if hosts.is_empty() {
        reader.report_dropped(
            entry,
            "this file allows no named host that could receive it",
        );
        return Ok(());
    }

    let names: Vec<String> = hosts.iter().map(ToString::to_string).collect();
    reader.report_carried_over(entry, format!("secret {name} for {}", names.join(", ")));
    let secret = Secret {
        hosts: hosts.into_iter().collect(),
        optional: true,
        ..secret
    };
    match reader.document.secrets.insert(name, entry.at(secret)) {
        Some(_) => Err(reader.error(entry, "it is masked twice: merge the entries")),
        None => Ok(()),
    }
}
