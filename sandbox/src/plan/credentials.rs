//! Refuses a workspace or a volume that has the user's credentials, such as `~/.ssh`.
//!
//! Masking goes by a file's name and format. The places here hold keys under any name, and tokens
//! in databases, so a guest gets them only if the user says so.

use std::path::{Path, PathBuf};

use belljar_policy::Policy;
use belljar_policy::paths::{Disposition, FileRule, Kind, PathRules};
use belljar_supervisor::spec::Volume;
use belljar_supervisor::{Error, Result, real_path};

use crate::host_info::HostInfo;

/// The files and directories that hold credentials. Each starts at the home directory, or at the
/// place that a variable names. A directory that also has other things, such as `~/.claude` with its
/// skills or `~/.cargo` with its registry, is listed by its credentials alone.
const PLACES: &[&str] = &[
    // Keys and password stores
    "~/.ssh",
    "~/.gnupg",
    "$GNUPGHOME",
    "~/.password-store",
    "$PASSWORD_STORE_DIR",
    "~/.pki",
    "$XDG_CONFIG_HOME/op",
    "$XDG_CONFIG_HOME/sops",
    "$XDG_CONFIG_HOME/Bitwarden CLI",
    "$XDG_DATA_HOME/keyrings",
    "$XDG_DATA_HOME/kwalletd",
    "~/.vault-token",
    // Clouds and clusters
    "~/.aws",
    "$AWS_SHARED_CREDENTIALS_FILE",
    "~/.azure",
    "$AZURE_CONFIG_DIR",
    "~/.oci",
    "$XDG_CONFIG_HOME/gcloud",
    "$CLOUDSDK_CONFIG",
    "$GOOGLE_APPLICATION_CREDENTIALS",
    "$XDG_CONFIG_HOME/doctl",
    "$XDG_CONFIG_HOME/rclone",
    "~/.kube/config",
    "~/.docker/config.json",
    "$DOCKER_CONFIG/config.json",
    "$XDG_CONFIG_HOME/containers/auth.json",
    "~/.terraform.d/credentials.tfrc.json",
    "~/.pulumi/credentials.json",
    // Forges, registries and databases
    "~/.git-credentials",
    "$XDG_CONFIG_HOME/git/credentials",
    "$XDG_CONFIG_HOME/gh/hosts.yml",
    "$GH_CONFIG_DIR/hosts.yml",
    "$XDG_CONFIG_HOME/glab-cli/config.yml",
    "~/.netrc",
    "~/.pypirc",
    "~/.pgpass",
    "~/.cargo/credentials.toml",
    "$CARGO_HOME/credentials.toml",
    "~/.gem/credentials",
    "~/.cache/huggingface/token",
    "~/.cache/huggingface/stored_tokens",
    // Coding agents
    "~/.claude.json",
    "~/.claude/.credentials.json",
    "$CLAUDE_CONFIG_DIR/.credentials.json",
    "~/.codex/auth.json",
    "$CODEX_HOME/auth.json",
    "~/.gemini/oauth_creds.json",
    "$GEMINI_CLI_HOME/.gemini/oauth_creds.json",
    "~/.qwen/oauth_creds.json",
    "~/.copilot/config.json",
    "$XDG_CONFIG_HOME/github-copilot",
    "$XDG_DATA_HOME/opencode/auth.json",
    // Browsers and mail
    "~/.mozilla/firefox",
    "~/.thunderbird",
    "$XDG_CONFIG_HOME/mozilla/firefox",
    "$XDG_CONFIG_HOME/chromium",
    "$XDG_CONFIG_HOME/google-chrome",
    "$XDG_CONFIG_HOME/microsoft-edge",
    "$XDG_CONFIG_HOME/BraveSoftware",
];

/// The directories that hold keys wherever they are, as in a backup or another user's home.
const KEY_DIRECTORIES: [&str; 2] = [".gnupg", ".ssh"];

/// Fails if the workspace or a volume is, contains or is inside a place with credentials. A place
/// that the policy hides, masks or unmasks is accepted.
pub(super) fn check(
    workspace: &Path,
    volumes: &[Volume],
    policy: &Policy,
    host: &HostInfo,
) -> Result<()> {
    let places = existing_places(host);
    // A volume that does not exist stops the start anyway.
    let sources = volumes.iter().flat_map(|it| it.source.canonicalize());
    for share in sources.chain([workspace.to_owned()]) {
        if is_public_ssh_file(&share) {
            continue;
        }
        let is_key_directory = |dir: &&Path| KEY_DIRECTORIES.iter().any(|it| dir.ends_with(it));
        let by_name = share.ancestors().filter(is_key_directory);
        for place in places.iter().map(PathBuf::as_path).chain(by_name) {
            let real = real_path(place);
            let overlaps = real.starts_with(&share) || share.starts_with(&real);
            if overlaps && !is_covered(place, &real, &share, workspace, policy)? {
                return Err(Error::HasCredentials {
                    path: share.clone(),
                    credentials: place.into(),
                });
            }
        }
    }
    Ok(())
}

/// Returns those of [`PLACES`] that exist.
fn existing_places(host: &HostInfo) -> Vec<PathBuf> {
    let home = &host.dirs.home;
    let expand = |place: &&str| {
        let (start, rest) = place.split_once('/').unwrap_or((place, ""));
        let value = start.strip_prefix('$').and_then(|name| host.var_os(name));
        let start = match (start, value) {
            (_, Some(value)) => PathBuf::from(value),
            ("~", _) => home.clone(),
            ("$XDG_CONFIG_HOME", _) => home.join(".config"),
            ("$XDG_DATA_HOME", _) => home.join(".local/share"),
            _ => return None,
        };
        let path: PathBuf = start.join(rest).components().collect();
        (path.is_absolute() && path.exists()).then_some(path)
    };
    PLACES.iter().filter_map(expand).collect()
}

/// Returns whether `path` is a file of OpenSSH's that has no secret.
fn is_public_ssh_file(path: &Path) -> bool {
    let is_public_key = path.extension().is_some_and(|it| it == "pub");
    path.is_file()
        && (is_public_key || path.ends_with("known_hosts") || path.ends_with(".ssh/config"))
}

/// Returns whether the policy deals with the credentials at `place`, whose real path is `real`.
fn is_covered(
    place: &Path,
    real: &Path,
    share: &Path,
    workspace: &Path,
    policy: &Policy,
) -> Result<bool> {
    // A volume inside the workspace has the workspace's rules.
    let top = if share.starts_with(workspace) {
        workspace
    } else {
        share
    };
    let applies = |rule: &&FileRule| top == workspace || rule.applies_to_volumes();
    let rules: Vec<_> = policy.files.iter().filter(applies).cloned().collect();
    let rules = PathRules::new(&rules, false).map_err(Error::other)?;
    let kind = if real.is_dir() {
        Kind::Directory
    } else {
        Kind::File
    };

    let name = Path::new(place.file_name().unwrap_or_default());
    if rules.scope(name, kind).is_unmasked() {
        return Ok(true);
    }
    // No rule covers the top of a share.
    let inside = real.strip_prefix(top).ok().filter(|_| real != top);
    Ok(inside.is_some_and(|path| {
        let scope = rules.scope(path, kind);
        // At the top of a share this name is masked as Composer's, which says nothing of another
        // program's file.
        let is_masked = scope.mask().is_some() && path != Path::new("auth.json");
        is_masked || rules.decision(scope).disposition == Disposition::Hide
    }))
}
