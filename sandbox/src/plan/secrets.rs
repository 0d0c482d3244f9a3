//! Checks that a guest cannot reach the files and commands that secrets come from. The guest must
//! get only a placeholder, a fake value that the proxy replaces with the secret.
//!
//! A secret's file in a shared directory would give the value away. Worse, the guest could turn the
//! file into a link to any other file of the user's, or rewrite a command that the host then runs.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{Policy, SecretKind, SecretSource};
use belljar_proxy::secret_file;
use belljar_supervisor::spec::{NetworkOptions, ProxyEnv, Volume};
use belljar_supervisor::text::OsText;
use belljar_supervisor::{Error, Result};

use crate::host_info::HostInfo;

const AWS_VARIABLES: [&str; 3] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];

/// Removes the variables that hold a secret from the guest's `env`.
///
/// A placeholder would replace them in the guest anyway, but by then they would have been stored
/// with the sandbox and sent to the guest agent.
pub(super) fn remove_secret_env(env: &mut Vec<(OsText, OsText)>, policy: &Policy, host: &HostInfo) {
    for (secret, spec) in &policy.secrets {
        let mut names = vec![secret.as_str()];
        if let SecretSource::Variable(variable) = &spec.source {
            names.push(variable);
        }
        if spec.kind == SecretKind::Aws {
            names.extend(AWS_VARIABLES);
        }
        env.retain(|(name, value)| {
            let name = OsString::from(name.clone());
            let value = OsString::from(value.clone());
            // The user may give an optional secret a dummy value, which the host does not have.
            let is_dummy = spec.optional && host.var_os(&name) != Some(&value);
            is_dummy || !names.iter().any(|known| name == **known)
        });
    }
}

/// Fails if the guest can reach a secret's file, a path in its command, or one of `login_files`.
pub(super) fn check_sources<'a>(
    policy: &Policy,
    login_files: impl IntoIterator<Item = (&'a str, &'a Path)>,
    reach: &GuestReach,
    host: &HostInfo,
) -> Result<()> {
    let check = |name: &str, path: &Path| {
        if reach.includes(path) {
            return Err(Error::SecretShared {
                name: name.into(),
                path: path.into(),
            });
        }
        Ok(())
    };
    for (name, path) in login_files {
        check(name, path)?;
    }
    if policy.secrets.is_empty() {
        return Ok(());
    }

    let env = utf8_env(host);
    for (name, secret) in &policy.secrets {
        if let Some(path) = secret_file(secret, &env) {
            check(name, &path)?;
        }
        if let SecretSource::Command(words) = &secret.source {
            for path in paths_in_command(words) {
                check(name, &path)?;
            }
        }
    }
    Ok(())
}

/// Returns every path that a secret's command may name. The command runs in `/`.
fn paths_in_command(words: &[String]) -> Vec<PathBuf> {
    let whole_words = words.iter().map(String::as_str);
    // A path can also be part of a script or of an option.
    let parts = whole_words
        .clone()
        .flat_map(|word| word.split(|c: char| c.is_whitespace() || "=:'\"<;()".contains(c)))
        .filter(|part| part.starts_with('/'));
    let paths = whole_words.filter(|word| word.contains('/')).chain(parts);
    paths.map(|text| Path::new("/").join(text)).collect()
}

/// Returns the host's variables for the proxy, which runs the secrets' commands with them.
///
/// A virtual environment or direnv puts the workspace on `PATH`, `PYTHONPATH` and the like. Such
/// entries are removed, since a guest could plant a program there. That is done only if there are
/// secrets, SSH hosts or signing, and never to the `SSL_CERT_*` variables.
pub(super) fn proxy_env(
    policy: &Policy,
    network: &NetworkOptions,
    reach: &GuestReach,
    host: &HostInfo,
) -> ProxyEnv {
    let mut env = utf8_env(host);
    if policy.secrets.is_empty() && network.ssh_hosts.is_empty() && !policy.sign_commits {
        return ProxyEnv(env);
    }
    let is_safe = |entry: &&str| !(entry.starts_with('/') && reach.includes(Path::new(entry)));
    env.retain(|name, value| {
        if name.starts_with("SSL_CERT_") || value.split(':').all(|entry| is_safe(&entry)) {
            return true;
        }
        let safe: Vec<&str> = value.split(':').filter(is_safe).collect();
        *value = safe.join(":");
        !value.is_empty()
    });
    ProxyEnv(env)
}

/// Returns the host's variables whose name and value are UTF-8.
fn utf8_env(host: &HostInfo) -> HashMap<String, String> {
    let variables = host.env.iter();
    variables
        .filter_map(|(name, value)| Some((name.to_str()?.into(), value.to_str()?.into())))
        .collect()
}

/// The host's paths that a guest can read or redirect.
pub(super) struct GuestReach<'a> {
    workspace: &'a Path,
    policy: &'a Policy,
    /// The real sources of the volumes.
    volumes: Vec<PathBuf>,
    /// The policy's file rules, compiled on first use. Invalid patterns hide nothing.
    rules: OnceCell<Option<PathRules>>,
}

impl<'a> GuestReach<'a> {
    pub fn new(workspace: &'a Path, policy: &'a Policy, volumes: &[Volume]) -> Self {
        // A volume that does not exist stops the start anyway.
        let volumes = volumes.iter().flat_map(|it| it.source.canonicalize());
        Self {
            workspace,
            policy,
            volumes: volumes.collect(),
            rules: OnceCell::new(),
        }
    }

    /// Whether `path` is the workspace, or the guest can see or redirect it.
    fn includes(&self, path: &Path) -> bool {
        self.is_exposed(path) || path.canonicalize().is_ok_and(|real| real == self.workspace)
    }

    /// Whether the guest can read `path`, or replace it or one of its parent directories.
    fn is_exposed(&self, path: &Path) -> bool {
        let Ok(path) = std::path::absolute(path) else {
            return true;
        };
        // These are the path and its parents, each with all but its last component resolved, so
        // that a symlink counts at its own location.
        let entries = path.ancestors().filter_map(|entry| {
            Some(
                entry
                    .parent()?
                    .canonicalize()
                    .ok()?
                    .join(entry.file_name()?),
            )
        });
        let real = path.canonicalize().ok();
        let hidden = real.as_ref().filter(|real| self.is_hidden(real));
        // The guest cannot move the directories that lead to a hidden file either.
        let leads_to_hidden = |entry: &Path| hidden.is_some_and(|hidden| hidden.starts_with(entry));
        entries.chain(real.clone()).any(|entry| {
            self.volumes.iter().any(|volume| entry.starts_with(volume))
                || (entry.starts_with(self.workspace)
                    && entry != self.workspace
                    && !leads_to_hidden(&entry))
        })
    }

    /// Whether the policy hides `real`, which has no symlink in it.
    fn is_hidden(&self, real: &Path) -> bool {
        let Ok(relative) = real.strip_prefix(self.workspace) else {
            return false;
        };
        // An invalid pattern stops the start later, with its own error.
        let compile = || PathRules::new(&self.policy.files, false).ok();
        let Some(rules) = self.rules.get_or_init(compile) else {
            return false;
        };
        rules.decide(relative, real.is_dir()).disposition == Disposition::Hide
    }
}
