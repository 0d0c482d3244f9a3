//! Imports a file for Microsoft's MXC sandbox: a one-shot request, or the SDK's `SandboxPolicy`.
//!
//! A one-shot request is a JSON file that describes one command together with its sandbox.

mod network;

use std::num::NonZeroU32;
use std::time::Duration;

use crate::import::access::{AccessRules, Overlap};
use crate::import::host_path::HostPath;
use crate::import::reader::KeyAction::{
    AlreadyTrue, DroppedGrant, Parse, Unenforceable, Unrelated,
};
use crate::import::reader::{Field, KeyAction, Reader};
use crate::{Error, Mode, Size};

/// A JSON file with any of these keys is taken to be MXC's, unless it matches another format.
pub(super) const IDENTIFYING_KEYS: &[&str] = &[
    "process",
    "containment",
    "phase",
    "version",
    "network.egress",
    "network.defaultPolicy",
    "network.allowOutbound",
    "network.allowedHosts",
    "network.blockedHosts",
    "filesystem.readwritePaths",
    "filesystem.readonlyPaths",
    "filesystem.deniedPaths",
];

const BACK_END: KeyAction = Unrelated("it tunes one of MXC's back ends, which a VM replaces");
const LABEL: KeyAction = Unrelated("it only describes the request");
const NO_DESKTOP: KeyAction = DroppedGrant("the guest cannot reach the host's desktop");

const REQUEST: &[(&str, KeyAction)] = &[
    ("process", Parse),
    ("filesystem", Parse),
    ("network", Parse),
    ("runtimeConfig", Parse),
    ("ui", Parse),
    ("wslc", Parse),
    ("seatbelt", Parse),
    ("processContainer", Parse),
    ("timeoutMs", Parse),
    ("phase", Parse),
    ("containment", AlreadyTrue("the command runs in a VM")),
    (
        "lifecycle",
        AlreadyTrue("an unnamed sandbox is removed when its command ends; keep one with --name"),
    ),
    (
        "lxc",
        DroppedGrant("choose the guest's system with --image"),
    ),
    ("version", LABEL),
    ("$schema", LABEL),
    ("_comment", LABEL),
    ("containerId", LABEL),
    ("platform", LABEL),
    ("telemetry", Unrelated("belljar sends none")),
    ("fallback", BACK_END),
    ("appContainer", BACK_END),
    (
        "experimental",
        Unenforceable("it cannot tell what these settings restrict. Remove them"),
    ),
];

const PROCESS: &[(&str, KeyAction)] = &[
    ("timeout", Parse),
    ("commandLine", Unrelated("give the command after `--`")),
    ("cwd", DroppedGrant("choose the directory with -w")),
    ("env", DroppedGrant("set variables with -e or --env-file")),
    (
        "inheritDefaultEnv",
        AlreadyTrue("no host variable enters the VM unless it is named"),
    ),
];

const FILESYSTEM: &[(&str, KeyAction)] = &[
    ("readwritePaths", Parse),
    ("readonlyPaths", Parse),
    ("deniedPaths", Parse),
    ("tempDir", AlreadyTrue("the guest has its own")),
    (
        "clearPolicyOnExit",
        AlreadyTrue("belljar changes no permission on the host"),
    ),
];

const UI: &[(&str, KeyAction)] = &[
    ("disable", AlreadyTrue("the guest has no display")),
    ("clipboard", NO_DESKTOP),
    ("injection", NO_DESKTOP),
    ("allowWindows", NO_DESKTOP),
    ("allowInputInjection", NO_DESKTOP),
];

const WSLC: &[(&str, KeyAction)] = &[
    ("image", Parse),
    ("cpuCount", Parse),
    ("memoryMb", Parse),
    (
        "imageTarPath",
        DroppedGrant("name the archive with --image"),
    ),
    ("gpu", DroppedGrant("the guest has no GPU")),
    ("portMappings", DroppedGrant("publish a port with -p")),
    ("storagePath", BACK_END),
    ("targetOs", BACK_END),
];

/// Converts the request in `root` to settings and rules in the reader's document, and reports on
/// each key. Fails on a lifecycle request, which has the key `phase` and is not a policy.
pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    if root.node.get("phase").is_some() {
        let request = reader.mixed_table(Some(root), &[("phase", Parse)])?;
        return Err(reader.error(
            request.get("phase").unwrap_or(root),
            "this is a lifecycle request, and not a policy: import a one-shot request",
        ));
    }

    let request = reader.table(Some(root), REQUEST)?;
    let process = reader.table(request.get("process"), PROCESS)?;
    for field in request
        .get("timeoutMs")
        .into_iter()
        .chain(process.get("timeout"))
    {
        import_timeout(reader, field)?;
    }
    import_filesystem(reader, root, request.get("filesystem"))?;
    network::import(reader, request.get("network"))?;
    reader.table(
        request.get("runtimeConfig"),
        &[("networkProxy", network::CUSTOM_PROXY)],
    )?;
    reader.table(request.get("ui"), UI)?;
    let profile = Unenforceable(
        "it reads no Seatbelt profile. Remove the key, and write its rules as paths and hosts",
    );
    reader.mixed_table(request.get("seatbelt"), &[("profileOverride", profile)])?;
    import_wslc(reader, request.get("wslc"))?;
    import_learning_mode(reader, request.get("processContainer"))
}

/// Imports a timeout in milliseconds, where 0 means no limit.
fn import_timeout(reader: &mut Reader<'_>, field: &Field<'_>) -> Result<(), Error> {
    match reader.read(field)? {
        0 => reader.report_already_true(field, "there is no time limit by default"),
        milliseconds => {
            let span = Duration::from_millis(milliseconds).into();
            reader.report_carried_over(field, format!("timeout {span}"));
            reader.document.resources.timeout = Some(field.at(span));
        }
    }
    Ok(())
}

/// Converts the three lists of paths in `table` to file patterns in the reader's document. MXC
/// grants no access by default, so any part of the workspace that no list covers is hidden.
fn import_filesystem(
    reader: &mut Reader<'_>,
    root: &Field<'_>,
    table: Option<&Field<'_>>,
) -> Result<(), Error> {
    let lists = reader.table(table, FILESYSTEM)?;
    // MXC's back ends differ on whether a grant overrides a denied parent, so here the deny wins.
    let mut read = AccessRules::for_reads(root.at(false), Overlap::DenyWins);
    let mut write = AccessRules::for_writes(root.at(false), Overlap::NarrowerWins);
    for key in ["readwritePaths", "readonlyPaths", "deniedPaths"] {
        for entry in reader.items(lists.get(key))? {
            let path = read_path(reader, &entry)?;
            match key {
                "readwritePaths" => {
                    write.allow(reader, &entry, &path);
                    read.set(&path.literal, entry.at(true));
                }
                "readonlyPaths" => {
                    read.allow(reader, &entry, &path);
                    write.set(&path.literal, entry.at(false));
                    write.set(
                        &(reader.context.resolve_links)(&path.literal),
                        entry.at(false),
                    );
                }
                _ => read.deny(reader, &entry, &path)?,
            }
        }
    }
    read.finish(reader, root);
    write.finish(reader, root);
    Ok(())
}

/// Reads a path without wildcards, which may start with `~` or be relative to the workspace. A
/// Windows path is placed under `/`, so that it is not taken for a path in the workspace. Fails if
/// the path is empty.
fn read_path(reader: &Reader<'_>, entry: &Field<'_>) -> Result<HostPath, Error> {
    let text: String = reader.read(entry)?;
    let is_windows = text.starts_with('\\') || text.as_bytes().get(1) == Some(&b':');
    let (base, rest) = match text.strip_prefix('~') {
        _ if text.is_empty() => return Err(reader.error(entry, "a path cannot be empty")),
        _ if is_windows => ("/".as_ref(), text.as_str()),
        Some(rest) if rest.is_empty() || rest.starts_with('/') => {
            (reader.context.home, rest.trim_start_matches('/'))
        }
        _ => (reader.context.workspace, text.as_str()),
    };
    Ok(HostPath::literal(base.join(rest)))
}

/// Imports the image, CPUs and memory from the settings of MXC's WSL container back end.
fn import_wslc(reader: &mut Reader<'_>, table: Option<&Field<'_>>) -> Result<(), Error> {
    let wslc = reader.table(table, WSLC)?;
    if let Some(field) = wslc.get("image") {
        let image: String = reader.read(field)?;
        reader.report_carried_over(field, format!("image {image}"));
        reader.document.image = Some(field.at(image));
    }
    if let Some(field) = wslc.get("cpuCount") {
        let cpus = reader.read::<NonZeroU32>(field)?.get();
        reader.report_carried_over(field, format!("cpus {cpus}"));
        reader.document.resources.cpus = Some(field.at(cpus));
    }
    if let Some(field) = wslc.get("memoryMb") {
        let megabytes = reader.read::<NonZeroU32>(field)?;
        let memory: Size = format!("{megabytes}M")
            .parse()
            .map_err(|error| reader.error(field, error))?;
        reader.report_carried_over(field, format!("memory {memory}"));
        reader.document.resources.memory = Some(field.at(memory));
    }
    Ok(())
}

/// Sets belljar's `learn` mode if `processContainer` has `captureDenials`, or has `learningMode`
/// set to true. That mode refuses a connection without a rule, and records it. If the file asks to
/// let such traffic through, that part is reported as dropped.
fn import_learning_mode(reader: &mut Reader<'_>, table: Option<&Field<'_>>) -> Result<(), Error> {
    let capabilities =
        DroppedGrant("Windows capabilities mean nothing in the guest: allow hosts by name");
    let container = reader.mixed_table(
        table,
        &[
            ("learningMode", Parse),
            ("captureDenials", Parse),
            ("capabilities", capabilities),
        ],
    )?;
    let capture = reader.mixed_table(container.get("captureDenials"), &[("mode", Parse)])?;
    let allows_denied_traffic = capture
        .get("mode")
        .map(|mode| reader.read_keyword(mode, &["block", "allow"]))
        .transpose()?
        == Some("allow");

    let mut enabled_by = container
        .get("captureDenials")
        .map(|field| capture.get("mode").unwrap_or(field));
    match (
        container.get("learningMode"),
        reader.read_bool(container.get("learningMode"))?,
    ) {
        (Some(field), Some(true)) if enabled_by.is_none() => enabled_by = Some(field),
        (Some(field), _) => {
            reader.report_already_true(field, "refusals are always in the audit log")
        }
        (None, _) => {}
    }
    if let Some(field) = enabled_by {
        reader.document.network.mode = Some(field.at(Mode::Learn));
        if allows_denied_traffic {
            reader.report_dropped(field, "MXC lets denials through only on Windows. They are recorded here; to let them through, use --mode permissive");
        } else {
            reader.report_carried_over(field, "mode learn");
        }
    }
    Ok(())
}
