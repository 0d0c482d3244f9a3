//! Chooses the program and the key with which the host signs the guest's commits and tags.
//!
//! The key may be the repository's choice. The program never is: only the system's and the user's
//! own config files name it.

use std::path::{Path, PathBuf};

use belljar_protocol::git::SIGNERS;
use belljar_supervisor::spec::{Signer, SigningKey};
use belljar_supervisor::{Diagnostic, printable};

use super::Surroundings;
use crate::host_info::HostInfo;
use crate::host_tools::HostTools;
use crate::recipe::Home;

/// Why the host cannot sign for the guest.
#[derive(Debug, thiserror::Error)]
#[error("the host cannot sign the guest's commits: {0}")]
pub(crate) struct CannotSign(String);

impl CannotSign {
    pub const CODE: &str = "signing_unavailable";
}

impl Diagnostic for CannotSign {
    fn code(&self) -> &str {
        Self::CODE
    }
}

/// One line of `git config --list`.
struct Entry {
    /// Whether it is from the system's or the user's files.
    is_users: bool,
    key: String,
    value: String,
}

/// Returns the signer that the host's git would use in the workspace. Fails if there is none, or if
/// a guest could replace its program or its key.
pub(crate) fn find_signer(around: &Surroundings, host: &HostInfo) -> Result<Signer, CannotSign> {
    choose(around, host).map_err(CannotSign)
}

fn choose(around: &Surroundings, host: &HostInfo) -> Result<Signer, String> {
    let tools = HostTools::new(&host.dirs, around.workspace).map_err(|it| it.to_string())?;
    let entries = list_config(&tools, around.logical_workspace)?;
    let last = |keys: &[&str], must_be_users: bool| {
        let is_wanted = |it: &&Entry| keys.contains(&&*it.key) && (it.is_users || !must_be_users);
        entries.iter().rfind(is_wanted).map(|it| it.value.as_str())
    };
    let private_path = |text: &str| private_path(text, around, host);

    let format = last(&["gpg.format"], false).unwrap_or("openpgp");
    let Some((_, default_program)) = SIGNERS.iter().find(|(name, _)| *name == format) else {
        return Err(format!("gpg.format is {}", printable(format)));
    };
    let own_key = format!("gpg.{format}.program");
    let old_key = if format == "openpgp" {
        "gpg.program"
    } else {
        ""
    };
    let program = match last(&[&own_key, old_key], true).unwrap_or(default_program) {
        path if path.contains('/') => private_path(path)?.into(),
        name => name.into(),
    };

    let key = last(&["user.signingkey"], false).filter(|key| !key.is_empty());
    let key = match (format, key) {
        ("ssh", Some(key)) => match public_ssh_key(key) {
            Some(key) => key,
            None => SigningKey::SshFile(private_path(key)?.into()),
        },
        ("ssh", None) => {
            let command = last(&["gpg.ssh.defaultkeycommand"], true);
            default_ssh_key(&tools, command.ok_or("git has no user.signingKey")?)?
        }
        (_, Some(key)) => SigningKey::Gpg(key.into()),
        (_, None) => {
            let part = |name: &str| {
                let variable = host.var(format!("GIT_COMMITTER_{}", name.to_uppercase()));
                variable
                    .or_else(|| last(&[&format!("committer.{name}")], false))
                    .or_else(|| last(&[&format!("user.{name}")], false))
                    .ok_or_else(|| format!("git has neither user.signingKey nor user.{name}"))
            };
            SigningKey::Gpg(format!("{} <{}>", part("name")?, part("email")?))
        }
    };
    Ok(Signer { program, key })
}

/// Returns the settings that apply in `workspace`. Git runs in an empty directory, and `git config`
/// runs no program that a setting names.
fn list_config(tools: &HostTools, workspace: &Path) -> Result<Vec<Entry>, String> {
    let mut command = tools.command(&["git", "config", "--list", "--null", "--show-scope"]);
    // An `includeIf` can choose the key by the repository.
    command.env("GIT_DIR", workspace.join(".git"));
    let output = tools.run(command)?;
    if !output.succeeded {
        return Err("`git config --list` fails on the host".into());
    }
    let mut fields = output.stdout.split('\0');
    let mut entries = Vec::new();
    while let (Some(scope), Some(setting)) = (fields.next(), fields.next()) {
        let (key, value) = setting.split_once('\n').unwrap_or((setting, ""));
        entries.push(Entry {
            is_users: matches!(scope, "system" | "global"),
            key: key.into(),
            value: value.into(),
        });
    }
    Ok(entries)
}

/// Returns the key, if `text` is a public key and not a path.
fn public_ssh_key(text: &str) -> Option<SigningKey> {
    let bare = text.starts_with("ssh-").then_some(text);
    let key = text.strip_prefix("key::").or(bare)?;
    Some(SigningKey::SshPublic(key.into()))
}

/// Runs the user's `gpg.ssh.defaultKeyCommand`, and returns the first key that it prints.
fn default_ssh_key(tools: &HostTools, command: &str) -> Result<SigningKey, String> {
    let words = shlex::split(command).filter(|words| !words.is_empty());
    let words = words.ok_or("gpg.ssh.defaultKeyCommand is malformed")?;
    let output = tools.stdout(&Vec::from_iter(words.iter().map(String::as_str)))?;
    let key = output.lines().next().and_then(public_ssh_key);
    Ok(key.ok_or("gpg.ssh.defaultKeyCommand prints no key")?)
}

/// Returns the absolute path for `text`. Fails if that is in a share, or leads through a symlink that
/// a guest could have made.
fn private_path(text: &str, around: &Surroundings, host: &HostInfo) -> Result<PathBuf, String> {
    let path = match text.strip_prefix("~/") {
        Some(rest) => host.dirs.home.join(rest),
        None => around.workspace.join(text),
    };
    let home = Home::with_shares(host, around.workspace, around.volumes);
    let real = home.resolve(&path);
    let real = real.map_err(|error| format!("cannot use {path:?}: {error}"))?;
    if home.new_shares.iter().any(|dir| real.starts_with(dir)) {
        return Err(format!(
            "the guest could replace {path:?}. Move it out of the shared directories"
        ));
    }
    // A program may act on the name that it is run by.
    Ok(path)
}
