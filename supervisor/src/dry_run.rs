//! Finds out whether the proxy and the file server would accept a spec, with their own code.

use belljar_policy::SecretSource;
use belljar_proxy::Proxy;

use crate::egress::proxy_config;
use crate::error::Result;
use crate::spec::Spec;

/// Fails as [`start`](crate::start) would for a share, a secret, an SSH host or a host port that
/// cannot be used.
///
/// This starts no VM, stores nothing and binds no port. It reads secrets from variables and files,
/// but does not run a secret's command, which may prompt the user.
pub async fn dry_run(spec: &Spec) -> Result<()> {
    let mut config = proxy_config(spec, "NAME", "/dev/null".into());
    for secret in config.policy.secrets.values_mut() {
        if matches!(secret.source, SecretSource::Command(_)) {
            // The proxy skips an optional secret that is missing, and still applies its rules.
            secret.source = SecretSource::File("/nonexistent".into());
            secret.optional = true;
        }
    }

    if let Some(shares) = &spec.shares {
        let volumes = shares.volumes.iter().map(|volume| belljar_share::Volume {
            source: volume.source.clone(),
            target: volume.target.clone(),
            readonly: volume.readonly,
        });
        let volumes: Vec<_> = volumes.collect();
        config.masked = Some(belljar_share::check_shares(
            &spec.workspace,
            &spec.policy.files,
            shares.review,
            &volumes,
            &spec.dirs.local_root_path(),
        )?);
    }
    Proxy::new(config).await?;
    Ok(())
}
