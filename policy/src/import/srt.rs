//! sandbox-runtime's settings. Claude Code's `sandbox` block has the same vocabulary.

use std::path::Path;

use ipnet::IpNet;

use super::access::{Access, Overlap};
use super::host_path::HostPath;
use super::reader::Fate::{Grant, Holds, Read, Unenforceable, Unrelated};
use super::reader::{Fate, Field, Reader};
use super::{Format, credentials};
use crate::paths::Disposition;
use crate::{Error, HostPattern, Hosts, Ports};

pub(super) const MARKS: &[&str] = &[
    "network.allowedDomains",
    "network.deniedDomains",
    "filesystem.denyRead",
    "filesystem.allowRead",
    "filesystem.allowWrite",
    "filesystem.denyWrite",
    "credentials",
];

const HOST_TOOL: Fate = Unrelated("it tunes the other tool's own sandbox, which a VM replaces");
const OTHER_SYSTEM: Fate = Grant("the guest cannot reach the host's services");
const OWN_PROXY: Fate = Unenforceable(
    "your own proxy may refuse more than this file does. Remove the key, and name the proxy in HTTPS_PROXY",
);

const SANDBOX: &[(&str, Fate)] = &[
    ("network", Read),
    ("filesystem", Read),
    ("credentials", Read),
    ("enabled", Holds("the VM is always on")),
    (
        "failIfUnavailable",
        Holds("belljar never falls back to running on the host"),
    ),
    (
        "allowUnsandboxedCommands",
        Grant("no command runs outside the VM"),
    ),
    ("excludedCommands", Grant("no command runs outside the VM")),
    (
        "autoAllowBashIfSandboxed",
        Unrelated("it is about the agent's prompts"),
    ),
    ("ignoreViolations", Unrelated("it only affects reporting")),
    ("allowAppleEvents", OTHER_SYSTEM),
    ("enableWeakerNetworkIsolation", OTHER_SYSTEM),
    ("enableWeakerNestedSandbox", HOST_TOOL),
    ("allowPty", Holds("the guest has its own terminals")),
    (
        "mandatoryDenySearchDepth",
        Holds("guarded names are held at any depth"),
    ),
    (
        "git",
        Holds("the workspace looks owned by the guest's user"),
    ),
    ("ripgrep", HOST_TOOL),
    ("seccomp", HOST_TOOL),
    ("bwrapPath", HOST_TOOL),
    ("socatPath", HOST_TOOL),
    ("javaAgentJarPath", HOST_TOOL),
    ("windows", HOST_TOOL),
    ("$schema", Unrelated("it is for editors")),
];

const NETWORK: &[(&str, Fate)] = &[
    ("allowedDomains", Read),
    ("deniedDomains", Read),
    ("deniedResolvedAddresses", Read),
    ("tlsTerminate", Read),
    (
        "strictAllowlist",
        Holds("a host that no rule allows is refused"),
    ),
    (
        "allowManagedDomainsOnly",
        Holds(
            "none of Claude Code's other files is read. To bind belljar's other layers, put the hosts in the machine's file",
        ),
    ),
    ("deniedDomainReasons", Unrelated("a refusal names its rule")),
    (
        "allowLocalBinding",
        Holds("the guest has its own loopback; publish a port with -p"),
    ),
    ("allowUnixSockets", OTHER_SYSTEM),
    ("allowAllUnixSockets", OTHER_SYSTEM),
    ("allowMachLookup", OTHER_SYSTEM),
    ("httpProxyPort", OWN_PROXY),
    ("socksProxyPort", OWN_PROXY),
    ("mitmProxy", OWN_PROXY),
    ("parentProxy", OWN_PROXY),
    (
        "filterRequest",
        Unenforceable("write its checks as rules with `methods` and `paths`"),
    ),
];

const TLS: &[(&str, Fate)] = &[
    ("excludeDomains", Read),
    ("caCertPath", Unrelated("each sandbox has a CA of its own")),
    ("caKeyPath", Unrelated("each sandbox has a CA of its own")),
    (
        "extraCaCertPaths",
        Grant("name further CAs in the host's SSL_CERT_FILE"),
    ),
];

const FILESYSTEM: &[(&str, Fate)] = &[
    ("allowRead", Read),
    ("denyRead", Read),
    ("allowWrite", Read),
    ("denyWrite", Read),
    (
        "allowManagedReadPathsOnly",
        Holds("none of Claude Code's other files is read"),
    ),
    (
        "allowGitConfig",
        Grant("changes to git config are held; lift that with --share .git/config"),
    ),
    (
        "disabled",
        Grant("the guest sees only the workspace, and the lists beside this key still apply"),
    ),
];

/// What the file lets be read and written.
pub(super) struct Files {
    pub read: Access,
    pub write: Access,
}

impl Files {
    pub fn new(root: &Field<'_>) -> Self {
        Self {
            read: Access::reading(root.at(true), Overlap::NarrowerWins),
            write: Access::writing(root.at(false), Overlap::DenyWins),
        }
    }

    pub fn finish(self, reader: &mut Reader<'_>, root: &Field<'_>) {
        self.read.finish(reader, root);
        self.write.finish(reader, root);
        // Both tools always protect these. The rest of their list is held by default.
        for name in [".gitmodules", ".ripgreprc"] {
            reader
                .document
                .files
                .add(Disposition::Hold, root.at(name.to_owned()));
        }
    }
}

pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    let mut files = Files::new(root);
    sandbox(
        reader,
        Some(root),
        &mut files,
        reader.context.workspace,
        true,
    )?;
    files.finish(reader, root);
    Ok(())
}

/// Reads the keys that both tools have. Relative paths start at `base`.
pub(super) fn sandbox(
    reader: &mut Reader<'_>,
    block: Option<&Field<'_>>,
    files: &mut Files,
    base: &Path,
    may_bind_secrets: bool,
) -> Result<(), Error> {
    let block = reader.table(block, SANDBOX)?;
    network(reader, block.get("network"), may_bind_secrets)?;
    let filesystem = reader.table(block.get("filesystem"), FILESYSTEM)?;
    for (allow, deny, access) in [
        ("allowRead", "denyRead", &mut files.read),
        ("allowWrite", "denyWrite", &mut files.write),
    ] {
        for entry in reader.items(filesystem.get(allow))? {
            let path = path(reader, &entry, base)?;
            access.open(reader, &entry, &path);
        }
        for entry in reader.items(filesystem.get(deny))? {
            let path = path(reader, &entry, base)?;
            access.close(reader, &entry, &path)?;
        }
    }
    credentials::import(
        reader,
        block.get("credentials"),
        &mut files.read,
        base,
        may_bind_secrets,
    )
}

pub(super) fn path(reader: &Reader<'_>, field: &Field<'_>, base: &Path) -> Result<HostPath, Error> {
    match reader.read::<String>(field)?.as_str() {
        "" => Err(reader.error(field, "a path cannot be empty")),
        text => Ok(HostPath::parse(text, base, reader.context.home)),
    }
}

fn network(
    reader: &mut Reader<'_>,
    table: Option<&Field<'_>>,
    is_trusted: bool,
) -> Result<(), Error> {
    let network = reader.table(table, NETWORK)?;
    for entry in reader.items(network.get("allowedDomains"))? {
        if let Some(host) = granted_host(reader, &entry)? {
            reader.allow(&entry, host.into());
        }
    }
    // A deny is read generously, so it covers at least what the source's did.
    for entry in reader.items(network.get("deniedDomains"))? {
        let text: String = reader.read(&entry)?;
        let host: HostPattern = text
            .parse()
            .map_err(|error| reader.unenforceable(&entry, error))?;
        // Claude Code reads `::1:443` both as an address and as one with a port.
        if let Some((address, port)) = text.rsplit_once(':')
            && let Ok(other) = format!("[{address}]:{port}").parse::<HostPattern>()
        {
            reader.deny(&entry, other.into());
        }
        reader.deny(&entry, host.into());
    }
    for entry in reader.items(network.get("deniedResolvedAddresses"))? {
        let range = address_range(&reader.read::<String>(&entry)?)
            .ok_or_else(|| reader.error(&entry, "expected an address or a range"))?;
        reader.deny(&entry, HostPattern::from(Hosts::from(range)).into());
    }
    if let Some(field) = network.get("tlsTerminate") {
        reader.holds(field, "TLS is inspected");
    }
    let tls = reader.table(network.get("tlsTerminate"), TLS)?;
    for entry in reader.items(tls.get("excludeDomains"))? {
        if !is_trusted {
            reader.dropped(
                &entry,
                "Claude Code ignores this key in a repository's settings",
            );
        } else if let Some(host) = granted_host(reader, &entry)? {
            reader.carried(&entry, format!("tunnel {host}"));
            reader.document.network.tunnel.push(entry.at(host));
        }
    }
    Ok(())
}

pub(super) fn address_range(text: &str) -> Option<IpNet> {
    text.parse()
        .or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from))
        .ok()
}

/// Reads a host in a grant. The source compares such an entry with canonical names as it stands,
/// so one that belljar would first have to tidy has never allowed anything, and is dropped.
pub(super) fn granted_host(
    reader: &mut Reader<'_>,
    entry: &Field<'_>,
) -> Result<Option<HostPattern>, Error> {
    let text = reader.read::<String>(entry)?.to_ascii_lowercase();
    let format = reader.format;
    let host = match text.parse::<HostPattern>() {
        Ok(host) => host,
        Err(error) => {
            reader.dropped(entry, error.to_string());
            return Ok(None);
        }
    };
    let is_valid = matches!(host.ports, Ports::Unstated | Ports::One(_))
        && match &host.hosts {
            Hosts::Exact(name) => {
                format == Format::ClaudeCode
                    || name.as_str().contains(['.', ':'])
                    || name.as_str() == "localhost"
            }
            Hosts::Below(name) => name.as_str().contains('.'),
            Hosts::Range(_) | Hosts::Any => false,
        };
    // Only IPv6 addresses are made canonical there.
    let is_tidy = match text.strip_prefix('[') {
        Some(_) => text.trim_end() == text && !text.contains('/') && !text.contains("]:0"),
        None => text == host.to_string(),
    };
    if !is_valid {
        reader.dropped(entry, format!("{format} does not take this form here"));
    } else if !is_tidy {
        reader.dropped(
            entry,
            format!("{format} never matches it as it is written: write `{host}`"),
        );
    }
    let ports = if host.ports == Ports::Unstated {
        Ports::Any
    } else {
        host.ports
    };
    Ok((is_valid && is_tidy).then_some(HostPattern { ports, ..host }))
}
