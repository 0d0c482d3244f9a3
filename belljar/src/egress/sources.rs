//! Keeps what secrets are read from out of the guest's reach.
//!
//! A file in a share would give the value away. Worse, the guest could turn it into a link to any
//! other file of the user's, or rewrite a command that the host then runs.

use std::path::{Path, PathBuf};

use belljar_policy::SecretSource;
use belljar_policy::paths::{Disposition, PathRules};
use belljar_proxy::{Config, secret_file};

use crate::builder::Options;
use crate::{Error, Result};

struct Shares {
    workspace: PathBuf,
    rules: Option<PathRules>,
    volumes: Vec<PathBuf>,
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
    for (name, secret) in &config.policy.secrets {
        let mut paths = Vec::from_iter(secret_file(secret, &config.env));
        if let SecretSource::Command(words) = &secret.source {
            // The command runs in `/`.
            paths.extend(
                words
                    .iter()
                    .filter(|word| word.contains('/'))
                    .map(|word| Path::new("/").join(word)),
            );
        }
        if let Some(path) = paths.into_iter().find(|path| shares.reach(path)) {
            return Err(Error::SecretShared {
                name: name.clone(),
                path,
            });
        }
    }
    // An activated virtual environment, or `node_modules/.bin`, puts the workspace on the path.
    if let Some(path) = config.env.get_mut("PATH") {
        let is_safe = |dir: &&str| dir.starts_with('/') && !shares.reach(Path::new(dir));
        *path = path
            .split(':')
            .filter(is_safe)
            .collect::<Vec<_>>()
            .join(":");
    }
    Ok(())
}

impl Shares {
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
