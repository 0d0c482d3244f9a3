//! The `credentials` block of Claude Code and sandbox-runtime. A masked credential becomes a secret.

use std::collections::BTreeSet;
use std::path::Path;

use super::access::Access;
use super::reader::Fate::{Grant, Holds, Read, Unrelated};
use super::reader::{Fate, Field, Reader, Table};
use super::srt;
use crate::document::Secret;
use crate::names::is_variable_name;
use crate::{Error, GuestFile, HostPattern, Hosts};

const CREDENTIALS: &[(&str, Fate)] = &[
    ("files", Read),
    ("envVars", Read),
    (
        "allowPlaintextInject",
        Grant("a secret is sent only over TLS"),
    ),
    (
        "awsPairs",
        Grant("bind AWS keys in a belljar policy, with kind = \"aws\""),
    ),
    (
        "sigv4",
        Unrelated("a request that cannot be signed again is refused"),
    ),
];

const ENTRY: &[(&str, Fate)] = &[
    ("path", Read),
    ("name", Read),
    ("mode", Read),
    ("injectHosts", Read),
    ("extract", Read),
    ("decode", Holds("a placeholder has its value's shape")),
    (
        "maskClaims",
        Holds("a placeholder holds nothing of the real value"),
    ),
    (
        "maskDuplicates",
        Holds("the real value never enters the guest"),
    ),
    (
        "onExtractNoMatch",
        Holds("the real value never enters the guest"),
    ),
];

/// Each masked credential can be bound to each allowed host, so the product needs a limit.
const MAX_MASKED: usize = 100;

pub(super) fn import(
    reader: &mut Reader<'_>,
    block: Option<&Field<'_>>,
    read: &mut Access,
    base: &Path,
    may_bind: bool,
) -> Result<(), Error> {
    let block = reader.table(block, CREDENTIALS)?;
    let mut masked = Vec::new();
    let mut denied = BTreeSet::new();
    for entry in reader.items(block.get("envVars"))? {
        let (keys, is_masked) = open(reader, &entry)?;
        let name: String = reader.read(
            keys.get("name")
                .ok_or_else(|| reader.error(&entry, "`name` is missing"))?,
        )?;
        if !is_variable_name(&name) {
            return Err(reader.error(&entry, "`name` is not the name of a variable"));
        } else if is_masked {
            masked.push((entry, keys, name, Secret::default()));
        } else {
            reader.holds(&entry, "no host variable enters the VM unless it is named");
            denied.insert(name);
        }
    }
    let mut denied_files = Vec::new();
    for entry in reader.items(block.get("files"))? {
        let (keys, is_masked) = open(reader, &entry)?;
        let path = srt::path(
            reader,
            keys.get("path")
                .ok_or_else(|| reader.error(&entry, "`path` is missing"))?,
            base,
        )?;
        // Masked or denied, the real file is not for the guest.
        read.close(reader, &entry, &path)?;
        match path.as_literal().and_then(|path| file_secret(reader, path)) {
            _ if !is_masked => denied_files.push(path.literal),
            Some((name, secret)) => masked.push((entry, keys, name, secret)),
            None => reader.dropped(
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
            reader.dropped(
                &entry,
                "Claude Code ignores `mask` in a repository's settings",
            );
        } else if denied.contains(&name) || secret.file.as_ref().is_some_and(is_denied_file) {
            reader.dropped(&entry, "another entry denies it");
        } else if keys.get("extract").is_some() {
            reader.dropped(&entry, "belljar masks whole values, and `extract` takes a part: bind that part as a secret of its own");
        } else {
            bind(reader, &entry, &keys, name, secret)?;
        }
    }
    Ok(())
}

/// An entry's keys, and whether its mode is `mask`.
fn open<'n>(reader: &mut Reader<'_>, entry: &Field<'n>) -> Result<(Table<'n>, bool), Error> {
    let keys = reader.table(Some(entry), ENTRY)?;
    let mode = keys
        .get("mode")
        .ok_or_else(|| reader.error(entry, "`mode` is missing"))?;
    let is_masked = reader.word(mode, &["deny", "mask"])? == "mask";
    Ok((keys, is_masked))
}

/// A secret that appears at the same place in the guest's home as in the host's.
fn file_secret(reader: &Reader<'_>, path: &Path) -> Option<(String, Secret)> {
    let in_home = path
        .strip_prefix(reader.context.home)
        .ok()
        .filter(|_| !path.starts_with(reader.context.workspace))?
        .to_str()?;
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

fn bind(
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
    // Here a binding also allows its hosts, so it is cut down to what the file allows anyway.
    let mut hosts = BTreeSet::new();
    for allowed in reader
        .document
        .network
        .allow
        .iter()
        .flatten()
        .map(|rule| &rule.value.host)
    {
        for wanted in wanted
            .iter()
            .filter(|wanted| wanted.hosts.overlaps(&allowed.hosts))
        {
            let narrower = if wanted.hosts.covers(&allowed.hosts) {
                allowed
            } else {
                wanted
            };
            if matches!(narrower.hosts, Hosts::Exact(_) | Hosts::Below(_)) {
                hosts.insert(HostPattern {
                    hosts: narrower.hosts.clone(),
                    ports: allowed.ports,
                });
            }
        }
    }
    if hosts.is_empty() {
        reader.dropped(
            entry,
            "this file allows no host, by name, that could get it",
        );
        return Ok(());
    }
    let names: Vec<String> = hosts.iter().map(ToString::to_string).collect();
    reader.carried(entry, format!("secret {name} for {}", names.join(", ")));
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
