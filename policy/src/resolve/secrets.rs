//! Merges the secrets of one layer, which is one policy file or the flags.

use std::fmt::Display;

use super::merge::{CurrentLayer, Merger};
use crate::document::Secret;
use crate::error::ErrorKind;
use crate::{Error, Layer, Origin, SecretSource, SecretSpec};

impl Merger<'_> {
    /// Merges the layer's secrets, which replace earlier secrets of the same name. Fails if that
    /// would change a secret that the system policy defines. An untrusted layer's secrets are
    /// skipped, each with a notice.
    pub fn add_secrets(&mut self, current: CurrentLayer<'_>) -> Result<(), Error> {
        for (name, at) in &current.document.secrets {
            let secret = secret_spec(name, &at.value, current.origin(at));
            if !self.may_widen(current, at, || describe_secret(name, &secret)) {
                continue;
            }

            if let Some(earlier) = self.policy.secrets.get(name)
                && earlier.origin.layer == Layer::Machine
            {
                let repeated = SecretSpec {
                    origin: earlier.origin.clone(),
                    ..secret
                };
                if repeated != *earlier {
                    let message = format!(
                        "secret `{name}` is defined by the system policy ({}), and cannot be changed",
                        earlier.origin
                    );
                    return Err(current.document.error(ErrorKind::SecretLocked, at, message));
                }
            } else {
                self.policy.secrets.insert(name.clone(), secret);
            }
        }
        Ok(())
    }
}

/// Converts a `[secrets.NAME]` table to a [`SecretSpec`]. If the table names no source, the value
/// comes from the host's variable `name`.
fn secret_spec(name: &str, table: &Secret, origin: Origin) -> SecretSpec {
    let Secret {
        variable,
        file,
        command,
        field,
        optional,
        hosts,
        other_credentials,
        kind,
        guest_file,
    } = table.clone();
    let source = match (file, command) {
        (Some(file), _) => SecretSource::File(file),
        (_, Some(command)) => SecretSource::Command(command),
        _ => SecretSource::Variable(variable.unwrap_or_else(|| name.to_owned())),
    };
    SecretSpec {
        source,
        field,
        optional,
        hosts,
        other_credentials,
        kind,
        guest_file,
        origin,
    }
}

/// Describes everything that trusting a secret would permit, above all any command that would run
/// on the host.
fn describe_secret(name: &str, secret: &SecretSpec) -> String {
    fn comma_separated(items: &[impl Display]) -> String {
        items
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(", ")
    }
    let source = match &secret.source {
        SecretSource::Variable(variable) => format!("your variable {variable}"),
        SecretSource::File(path) => format!("your file {}", path.display()),
        SecretSource::Command(words) => format!("the output of {words:?}, run outside the sandbox"),
    };
    let mut text = format!(
        "secret {name} for {}, from {source}",
        comma_separated(&secret.hosts)
    );
    if !secret.other_credentials.is_empty() {
        text += &format!(
            ", with other credentials on {}",
            comma_separated(&secret.other_credentials)
        );
    }
    if let Some(file) = &secret.guest_file {
        text += &format!(", writing {} in the guest", file.path);
    }
    text
}
