//! Microsoft's MXC: a one-shot request, or the SDK's `SandboxPolicy`.

mod network;

use std::num::NonZeroU32;
use std::time::Duration;

use crate::import::access::{Access, Overlap};
use crate::import::host_path::HostPath;
use crate::import::reader::Fate::{Grant, Holds, Read, Unenforceable, Unrelated};
use crate::import::reader::{Fate, Field, Reader};
use crate::{Error, Mode, Size};

pub(super) const MARKS: &[&str] = &[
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

const BACK_END: Fate = Unrelated("it tunes one of MXC's back ends, which a VM replaces");
const LABEL: Fate = Unrelated("it only describes the request");
const NO_DESKTOP: Fate = Grant("the guest cannot reach the host's desktop");

const REQUEST: &[(&str, Fate)] = &[
    ("process", Read),
    ("filesystem", Read),
    ("network", Read),
    ("runtimeConfig", Read),
    ("ui", Read),
    ("wslc", Read),
    ("seatbelt", Read),
    ("processContainer", Read),
    ("timeoutMs", Read),
    ("phase", Read),
    ("containment", Holds("the command runs in a VM")),
    (
        "lifecycle",
        Holds("an unnamed sandbox goes when its command ends; keep one with --name"),
    ),
    ("lxc", Grant("choose the guest's system with --image")),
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

const PROCESS: &[(&str, Fate)] = &[
    ("timeout", Read),
    ("commandLine", Unrelated("give the command after `--`")),
    ("cwd", Grant("choose the directory with -w")),
    ("env", Grant("set variables with -e or --env-file")),
    (
        "inheritDefaultEnv",
        Holds("no host variable enters the VM unless it is named"),
    ),
];

const FILESYSTEM: &[(&str, Fate)] = &[
    ("readwritePaths", Read),
    ("readonlyPaths", Read),
    ("deniedPaths", Read),
    ("tempDir", Holds("the guest has its own")),
    (
        "clearPolicyOnExit",
        Holds("belljar changes no permission on the host"),
    ),
];

const UI: &[(&str, Fate)] = &[
    ("disable", Holds("the guest has no display")),
    ("clipboard", NO_DESKTOP),
    ("injection", NO_DESKTOP),
    ("allowWindows", NO_DESKTOP),
    ("allowInputInjection", NO_DESKTOP),
];

const WSLC: &[(&str, Fate)] = &[
    ("image", Read),
    ("cpuCount", Read),
    ("memoryMb", Read),
    ("imageTarPath", Grant("name the archive with --image")),
    ("gpu", Grant("the guest has no GPU")),
    ("portMappings", Grant("publish a port with -p")),
    ("storagePath", BACK_END),
    ("targetOs", BACK_END),
];

pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    if root.node.get("phase").is_some() {
        let request = reader.settings(Some(root), &[("phase", Read)])?;
        return Err(reader.error(
            request.get("phase").unwrap_or(root),
            "this is a step in a sandbox's life, and not a policy: import a one-shot request",
        ));
    }
    let request = reader.table(Some(root), REQUEST)?;
    let process = reader.table(request.get("process"), PROCESS)?;
    for field in request
        .get("timeoutMs")
        .into_iter()
        .chain(process.get("timeout"))
    {
        timeout(reader, field)?;
    }
    filesystem(reader, root, request.get("filesystem"))?;
    network::import(reader, request.get("network"))?;
    reader.table(
        request.get("runtimeConfig"),
        &[("networkProxy", network::OWN_PROXY)],
    )?;
    reader.table(request.get("ui"), UI)?;
    let profile = Unenforceable(
        "it reads no Seatbelt profile. Remove the key, and write its rules as paths and hosts",
    );
    reader.settings(request.get("seatbelt"), &[("profileOverride", profile)])?;
    wslc(reader, request.get("wslc"))?;
    learning(reader, request.get("processContainer"))
}

fn timeout(reader: &mut Reader<'_>, field: &Field<'_>) -> Result<(), Error> {
    match reader.read(field)? {
        0 => reader.holds(field, "there is no time limit by default"),
        milliseconds => {
            let span = Duration::from_millis(milliseconds).into();
            reader.carried(field, format!("timeout {span}"));
            reader.document.resources.timeout = Some(field.at(span));
        }
    }
    Ok(())
}

fn filesystem(
    reader: &mut Reader<'_>,
    root: &Field<'_>,
    table: Option<&Field<'_>>,
) -> Result<(), Error> {
    let lists = reader.table(table, FILESYSTEM)?;
    // Back ends differ on whether a grant reopens part of a denied path, so here it does not.
    let mut read = Access::reading(root.at(false), Overlap::DenyWins);
    let mut write = Access::writing(root.at(false), Overlap::NarrowerWins);
    for key in ["readwritePaths", "readonlyPaths", "deniedPaths"] {
        for entry in reader.items(lists.get(key))? {
            let path = path(reader, &entry)?;
            match key {
                "readwritePaths" => {
                    write.open(reader, &entry, &path);
                    read.set(&path.literal, entry.at(true));
                }
                "readonlyPaths" => {
                    read.open(reader, &entry, &path);
                    write.set(&path.literal, entry.at(false));
                    write.set(
                        &(reader.context.resolve_links)(&path.literal),
                        entry.at(false),
                    );
                }
                _ => read.close(reader, &entry, &path)?,
            }
        }
    }
    read.finish(reader, root);
    write.finish(reader, root);
    Ok(())
}

/// MXC's paths have no wildcards.
fn path(reader: &Reader<'_>, entry: &Field<'_>) -> Result<HostPath, Error> {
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

fn wslc(reader: &mut Reader<'_>, table: Option<&Field<'_>>) -> Result<(), Error> {
    let wslc = reader.table(table, WSLC)?;
    if let Some(field) = wslc.get("image") {
        let image: String = reader.read(field)?;
        reader.carried(field, format!("image {image}"));
        reader.document.image = Some(field.at(image));
    }
    if let Some(field) = wslc.get("cpuCount") {
        let cpus = reader.read::<NonZeroU32>(field)?.get();
        reader.carried(field, format!("cpus {cpus}"));
        reader.document.resources.cpus = Some(field.at(cpus));
    }
    if let Some(field) = wslc.get("memoryMb") {
        let megabytes = reader.read::<NonZeroU32>(field)?;
        let memory: Size = format!("{megabytes}M")
            .parse()
            .map_err(|error| reader.error(field, error))?;
        reader.carried(field, format!("memory {memory}"));
        reader.document.resources.memory = Some(field.at(memory));
    }
    Ok(())
}

fn learning(reader: &mut Reader<'_>, table: Option<&Field<'_>>) -> Result<(), Error> {
    let capabilities = Grant("Windows capabilities mean nothing in the guest: allow hosts by name");
    let container = reader.settings(
        table,
        &[
            ("learningMode", Read),
            ("captureDenials", Read),
            ("capabilities", capabilities),
        ],
    )?;
    let capture = reader.settings(container.get("captureDenials"), &[("mode", Read)])?;
    let lets_through = capture
        .get("mode")
        .map(|mode| reader.word(mode, &["block", "allow"]))
        .transpose()?
        == Some("allow");
    let mut asking = container
        .get("captureDenials")
        .map(|field| capture.get("mode").unwrap_or(field));
    match (
        container.get("learningMode"),
        reader.flag(container.get("learningMode"))?,
    ) {
        (Some(field), Some(true)) if asking.is_none() => asking = Some(field),
        (Some(field), _) => reader.holds(field, "refusals are always in the audit log"),
        (None, _) => {}
    }
    if let Some(field) = asking {
        reader.document.network.mode = Some(field.at(Mode::Learn));
        if lets_through {
            reader.dropped(field, "MXC lets denials through only on Windows. They are recorded here; to let them through, use --mode permissive");
        } else {
            reader.carried(field, "mode learn");
        }
    }
    Ok(())
}
