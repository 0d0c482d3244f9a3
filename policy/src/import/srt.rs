//! Imports the settings of sandbox-runtime (`srt`), a sandbox tool. Claude Code's `sandbox` block
//! has the same keys, so its importer uses this module too.

use std::path::Path;

use ipnet::IpNet;

use super::access::{AccessRules, Overlap};
use super::host_path::HostPath;
use super::reader::KeyAction::{AlreadyTrue, DroppedGrant, Parse, Unenforceable, Unrelated};
use super::reader::{Field, KeyAction, Reader};
use super::{Format, credentials};
use crate::paths::Disposition;
use crate::{Error, HostPattern, Hosts, Ports};

/// A JSON file with any of these keys is taken to be sandbox-runtime's, unless it is Claude Code's.
pub(super) const IDENTIFYING_KEYS: &[&str] = &[
    "network.allowedDomains",
    "network.deniedDomains",
    "filesystem.denyRead",
    "filesystem.allowRead",
    "filesystem.allowWrite",
    "filesystem.denyWrite",
    "credentials",
];

const OTHER_SANDBOX: KeyAction =
    Unrelated("it tunes the other tool's own sandbox, which a VM replaces");
const HOST_SERVICES: KeyAction = DroppedGrant("the guest cannot reach the host's services");
const CUSTOM_PROXY: KeyAction = Unenforceable(
    "your own proxy may refuse more than this file does. Remove the key, and name the proxy in HTTPS_PROXY",
);

const SANDBOX: &[(&str, KeyAction)] = &[
    ("network", Parse),
    ("filesystem", Parse),
    ("credentials", Parse),
    ("enabled", AlreadyTrue("the VM is always on")),
    (
        "failIfUnavailable",
        AlreadyTrue("belljar never falls back to running on the host"),
    ),
    (
        "allowUnsandboxedCommands",
        DroppedGrant("no command runs outside the VM"),
    ),
    (
        "excludedCommands",
        DroppedGrant("no command runs outside the VM"),
    ),
    (
        "autoAllowBashIfSandboxed",
        Unrelated("it is about the coding agent's prompts"),
    ),
    ("ignoreViolations", Unrelated("it only affects reporting")),
    ("allowAppleEvents", HOST_SERVICES),
    ("enableWeakerNetworkIsolation", HOST_SERVICES),
    ("enableWeakerNestedSandbox", OTHER_SANDBOX),
    ("allowPty", AlreadyTrue("the guest has its own terminals")),
    (
        "mandatoryDenySearchDepth",
        AlreadyTrue("guarded names are held at any depth"),
    ),
    (
        "git",
        AlreadyTrue("the workspace looks owned by the guest's user"),
    ),
    ("ripgrep", OTHER_SANDBOX),
    ("seccomp", OTHER_SANDBOX),
    ("bwrapPath", OTHER_SANDBOX),
    ("socatPath", OTHER_SANDBOX),
    ("javaAgentJarPath", OTHER_SANDBOX),
    ("windows", OTHER_SANDBOX),
    ("$schema", Unrelated("it is for editors")),
];

const NETWORK: &[(&str, KeyAction)] = &[
    ("allowedDomains", Parse),
    ("deniedDomains", Parse),
    ("deniedResolvedAddresses", Parse),
    ("tlsTerminate", Parse),
    (
        "strictAllowlist",
        AlreadyTrue("a host that no rule allows is refused"),
    ),
    (
        "allowManagedDomainsOnly",
        AlreadyTrue(
            "none of Claude Code's other files is read. To limit belljar's other layers, put the hosts in the system policy",
        ),
    ),
    ("deniedDomainReasons", Unrelated("a refusal names its rule")),
    (
        "allowLocalBinding",
        AlreadyTrue("the guest has its own loopback; publish a port with -p"),
    ),
    ("allowUnixSockets", HOST_SERVICES),
    ("allowAllUnixSockets", HOST_SERVICES),
    ("allowMachLookup", HOST_SERVICES),
    ("httpProxyPort", CUSTOM_PROXY),
    ("socksProxyPort", CUSTOM_PROXY),
    ("mitmProxy", CUSTOM_PROXY),
    ("parentProxy", CUSTOM_PROXY),
    (
        "filterRequest",
        Unenforceable("write its checks as rules with `methods` and `paths`"),
    ),
];

const TLS: &[(&str, KeyAction)] = &[
    ("excludeDomains", Parse),
    ("caCertPath", Unrelated("each sandbox has a CA of its own")),
    ("caKeyPath", Unrelated("each sandbox has a CA of its own")),
    (
        "extraCaCertPaths",
        DroppedGrant("name further CAs in the host's SSL_CERT_FILE"),
    ),
];

const FILESYSTEM: &[(&str, KeyAction)] = &[
    ("allowRead", Parse),
    ("denyRead", Parse),
    ("allowWrite", Parse),
    ("denyWrite", Parse),
    (
        "allowManagedReadPathsOnly",
        AlreadyTrue("none of Claude Code's other files is read"),
    ),
    (
        "allowGitConfig",
        DroppedGrant("changes to git config are held; to allow them, use --share .git/config"),
    ),
    (
        "disabled",
        DroppedGrant(
            "the guest sees only the workspace, and the lists beside this key still apply",
        ),
    ),
];

/// The read and write rules of the imported file.
pub(super) struct FileAccess {
    pub read: AccessRules,
    pub write: AccessRules,
}

impl FileAccess {
    /// Creates the tools' default access: every path is readable, and none is writable.
    pub fn new(root: &Field<'_>) -> Self {
        Self {
            read: AccessRules::for_reads(root.at(true), Overlap::NarrowerWins),
            write: AccessRules::for_writes(root.at(false), Overlap::DenyWins),
        }
    }

    /// Adds the file patterns to the reader's document. Also adds `hold` rules for `.gitmodules`
    /// and `.ripgreprc`, so that writes to those files wait for `belljar apply`.
    pub fn finish(self, reader: &mut Reader<'_>, root: &Field<'_>) {
        self.read.finish(reader, root);
        self.write.finish(reader, root);
        // Both tools always protect these files. belljar's defaults hold the rest of their list.
        for name in [".gitmodules", ".ripgreprc"] {
            reader
                .document
                .files
                .add(Disposition::Hold, root.at(name.to_owned()));
        }
    }
}

/// Converts the settings in `root` to rules in the reader's document, and reports on each key.
pub(super) fn import(reader: &mut Reader<'_>, root: &Field<'_>) -> Result<(), Error> {
    let mut files = FileAccess::new(root);
    import_sandbox(
        reader,
        Some(root),
        &mut files,
        reader.context.workspace,
        true,
    )?;
    files.finish(reader, root);
    Ok(())
}

/// Imports the keys that sandbox-runtime and Claude Code both have. Network rules and secrets go to
/// the reader's document, and path rules to `files`. Relative paths start at `base`.
///
/// Without `may_bind_secrets`, masked credentials and `tlsTerminate.excludeDomains` are dropped.
pub(super) fn import_sandbox(
    reader: &mut Reader<'_>,
    block: Option<&Field<'_>>,
    files: &mut FileAccess,
    base: &Path,
    may_bind_secrets: bool,
) -> Result<(), Error> {
    let block = reader.table(block, SANDBOX)?;
    import_network(reader, block.get("network"), may_bind_secrets)?;
    let filesystem = reader.table(block.get("filesystem"), FILESYSTEM)?;
    for (allow, deny, access) in [
        ("allowRead", "denyRead", &mut files.read),
        ("allowWrite", "denyWrite", &mut files.write),
    ] {
        for entry in reader.items(filesystem.get(allow))? {
            let path = read_path(reader, &entry, base)?;
            access.allow(reader, &entry, &path);
        }
        for entry in reader.items(filesystem.get(deny))? {
            let path = read_path(reader, &entry, base)?;
            access.deny(reader, &entry, &path)?;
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

/// Reads a path or a glob, which is relative to `base` unless it starts with `/` or `~`.
pub(super) fn read_path(
    reader: &Reader<'_>,
    field: &Field<'_>,
    base: &Path,
) -> Result<HostPath, Error> {
    match reader.read::<String>(field)?.as_str() {
        "" => Err(reader.error(field, "a path cannot be empty")),
        text => Ok(HostPath::parse(text, base, reader.context.home)),
    }
}

/// Adds the `network` table's allowed hosts, denied hosts and addresses, and hosts that skip TLS
/// inspection to the reader's document. That last list is dropped unless `is_trusted`, which is
/// false for a repository's own settings. Fails if a deny entry cannot be converted.
fn import_network(
    reader: &mut Reader<'_>,
    table: Option<&Field<'_>>,
    is_trusted: bool,
) -> Result<(), Error> {
    let network = reader.table(table, NETWORK)?;
    for entry in reader.items(network.get("allowedDomains"))? {
        if let Some(host) = read_allowed_host(reader, &entry)? {
            reader.allow(&entry, host.into());
        }
    }

    // A deny entry is parsed leniently, so that it matches at least what it did in the other tool.
    for entry in reader.items(network.get("deniedDomains"))? {
        let text: String = reader.read(&entry)?;
        let host: HostPattern = text
            .parse()
            .map_err(|error| reader.unenforceable_error(&entry, error))?;
        // Claude Code reads `::1:443` both as an address and as one with a port.
        if let Some((address, port)) = text.rsplit_once(':')
            && let Ok(other) = format!("[{address}]:{port}").parse::<HostPattern>()
        {
            reader.deny(&entry, other.into());
        }
        reader.deny(&entry, host.into());
    }
    for entry in reader.items(network.get("deniedResolvedAddresses"))? {
        let range = parse_address_range(&reader.read::<String>(&entry)?)
            .ok_or_else(|| reader.error(&entry, "expected an address or a range"))?;
        reader.deny(&entry, HostPattern::from(Hosts::from(range)).into());
    }

    if let Some(field) = network.get("tlsTerminate") {
        reader.report_already_true(field, "TLS is inspected");
    }
    let tls = reader.table(network.get("tlsTerminate"), TLS)?;
    for entry in reader.items(tls.get("excludeDomains"))? {
        if !is_trusted {
            reader.report_dropped(
                &entry,
                "Claude Code ignores this key in a repository's settings",
            );
        } else if let Some(host) = read_allowed_host(reader, &entry)? {
            reader.report_carried_over(&entry, format!("tunnel {host}"));
            reader.document.network.tunnel.push(entry.at(host));
        }
    }
    Ok(())
}

/// Parses a CIDR range, or a single address as a range of one.
pub(super) fn parse_address_range(text: &str) -> Option<IpNet> {
    text.parse()
        .or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from))
        .ok()
}

/// Reads a host in an allow list. A host without a port gets every port. If the entry has no effect
/// in the tool that the file was written for, reports it as dropped and returns `None`.
///
/// That tool compares each entry, as written, with canonical host names. So an entry that is not
/// canonical has never allowed anything.
pub(super) fn read_allowed_host(
    reader: &mut Reader<'_>,
    entry: &Field<'_>,
) -> Result<Option<HostPattern>, Error> {
    let text = reader.read::<String>(entry)?.to_ascii_lowercase();
    let format = reader.format;
    let host = match text.parse::<HostPattern>() {
        Ok(host) => host,
        Err(error) => {
            reader.report_dropped(entry, error.to_string());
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
            Hosts::Subdomains(name) => name.as_str().contains('.'),
            Hosts::Range(_) | Hosts::Any => false,
        };
    // The other tool normalises only IPv6 addresses.
    let is_canonical = match text.strip_prefix('[') {
        Some(_) => text.trim_end() == text && !text.contains('/') && !text.contains("]:0"),
        None => text == host.to_string(),
    };
    if !is_valid {
        reader.report_dropped(entry, format!("{format} does not accept this form here"));
        return Ok(None);
    }
    if !is_canonical {
        reader.report_dropped(
            entry,
            format!("{format} never matches it as it is written: write `{host}`"),
        );
        return Ok(None);
    }

    let ports = if host.ports == Ports::Unstated {
        Ports::Any
    } else {
        host.ports
    };
    Ok(Some(HostPattern { ports, ..host }))
}
