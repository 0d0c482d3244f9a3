//! Keeps what secrets are read from out of the guest's reach.
//!
//! A file in a share would give the value away. Worse, the guest could turn it into a link to any
//! other file of the user's, or rewrite a command that the host then runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{SecretKind, SecretSource};
use belljar_proxy::{Config, secret_file};

use crate::builder::Options;
use crate::{Error, Result, recipe};

struct Shares {
    workspace: PathBuf,
    rules: Option<PathRules>,
    volumes: Vec<PathBuf>,
}

/// Drops the variables that were passed to the guest although they are a secret's. It has to come
/// before the options are stored or sent: that a placeholder would win in the end is not enough.
pub(crate) fn withhold(options: &mut Options) {
    const AWS: [&str; 3] = [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    ];
    for (secret, spec) in &options.policy.secrets {
        let mut names = vec![secret.as_str()];
        if let SecretSource::Variable(variable) = &spec.source {
            names.push(variable);
        }
        names.extend(AWS.iter().filter(|_| spec.kind == SecretKind::Aws));
        options.env.retain(|(name, value)| {
            let (name, value) = (OsString::from(name.clone()), OsString::from(value.clone()));
            // The user may stand in for an optional secret with a value that the host does not have.
            let stands_in = spec.optional && std::env::var_os(&name) != Some(value);
            stands_in || !names.iter().any(|known| name == **known)
        });
    }
}

pub(super) fn keep_from_guest(options: &Options, config: &mut Config) -> Result<()> {
    if config.policy.secrets.is_empty() && config.ssh_hosts.is_empty() {
        return Ok(());
    }
    let volumes = options
        .files
        .volume_sources()
        .map(|source| options.workspace.join(source));
    let shares = Shares {
        workspace: options.workspace.clone(),
        // Bad patterns stop the start a moment later. Until then they hide nothing.
        rules: PathRules::new(&options.policy.files, false).ok(),
        volumes: volumes
            .filter_map(|source| source.canonicalize().ok())
            .collect(),
    };
    if let Some((name, path)) = recipe::login_files(options).find(|(_, path)| shares.hold(path)) {
        return Err(Error::SecretShared {
            name: name.into(),
            path: path.into(),
        });
    }
    for (name, secret) in &config.policy.secrets {
        let mut paths = Vec::from_iter(secret_file(secret, &config.env));
        if let SecretSource::Command(words) = &secret.source {
            // A path can be a whole word, or part of a script or an option. The command runs in `/`.
            let parts = words.iter().flat_map(|word| {
                word.split(|c: char| c.is_whitespace() || "=:'\"<;()".contains(c))
            });
            let named = words
                .iter()
                .map(String::as_str)
                .chain(parts.filter(|part| part.starts_with('/')));
            paths.extend(
                named
                    .filter(|text| text.contains('/'))
                    .map(|text| Path::new("/").join(text)),
            );
        }
        if let Some(path) = paths.into_iter().find(|path| shares.hold(path)) {
            return Err(Error::SecretShared {
                name: name.clone(),
                path,
            });
        }
    }
    // A virtual environment or direnv puts the workspace on `PATH`, `PYTHONPATH` and the like.
    config.env.retain(|name, value| {
        let is_safe = |item: &&str| !(item.starts_with('/') && shares.hold(Path::new(item)));
        if name.starts_with("SSL_CERT_") || value.split(':').all(|item| is_safe(&item)) {
            return true;
        }
        *value = value
            .split(':')
            .filter(is_safe)
            .collect::<Vec<_>>()
            .join(":");
        !value.is_empty()
    });
    Ok(())
}

impl Shares {
    fn hold(&self, path: &Path) -> bool {
        self.reach(path) || path.canonicalize().is_ok_and(|real| real == self.workspace)
    }

    /// Whether the guest can see `path`, or change any step on the way to it.
    fn reach(&self, path: &Path) -> bool {
        let Ok(path) = std::path::absolute(path) else {
            return true;
        };
        let named = path
            .ancestors()
            .filter_map(|step| Some(step.parent()?.canonicalize().ok()?.join(step.file_name()?)));
        let real = path.canonicalize().ok();
        let hidden = real.as_ref().filter(|real| self.hides(real));
        // The guest cannot move the directories that lead to a hidden file either.
        let leads_to_hidden = |step: &Path| hidden.is_some_and(|hidden| hidden.starts_with(step));
        named.chain(real.clone()).any(|step| {
            self.volumes.iter().any(|volume| step.starts_with(volume))
                || (step.starts_with(&self.workspace)
                    && step != self.workspace
                    && !leads_to_hidden(&step))
        })
    }

    fn hides(&self, real: &Path) -> bool {
        let inside = real
            .strip_prefix(&self.workspace)
            .ok()
            .zip(self.rules.as_ref());
        inside.is_some_and(|(path, rules)| {
            rules.decide(path, real.is_dir()).disposition == Disposition::Hide
        })
    }
}
