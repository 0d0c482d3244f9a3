//! Applies one layer's secrets.

use std::fmt::Display;

use super::merge::{Current, Merger};
use crate::document::Secret;
use crate::error::ErrorKind;
use crate::{Error, Layer, Origin, SecretSource, SecretSpec};

impl Merger<'_> {
    pub fn add_secrets(&mut self, current: Current<'_>) -> Result<(), Error> {
        for (name, at) in &current.document.secrets {
            let secret = secret_spec(name, &at.value, current.origin(at));
            if !self.may_widen(current, at, || describe_secret(name, &secret)) {
                continue;
            }
            match self.policy.secrets.get(name) {
                Some(earlier) if earlier.origin.layer == Layer::Machine => {
                    if *earlier
                        != (SecretSpec {
                            origin: earlier.origin.clone(),
                            ..secret
                        })
                    {
                        let message = format!(
                            "secret `{name}` is bound by this machine ({}), and cannot be changed",
                            earlier.origin
                        );
                        return Err(current.document.error(ErrorKind::SecretLocked, at, message));
                    }
                }
                _ => drop(self.policy.secrets.insert(name.clone(), secret)),
            }
        }
        Ok(())
    }
}

fn secret_spec(name: &str, written: &Secret, origin: Origin) -> SecretSpec {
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
    } = written.clone();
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

/// Says all that trusting a secret would let happen, above all what would run on the host.
fn describe_secret(name: &str, secret: &SecretSpec) -> String {
    fn list(items: &[impl Display]) -> String {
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
    let mut text = format!("secret {name} for {}, from {source}", list(&secret.hosts));
    if !secret.other_credentials.is_empty() {
        text += &format!(
            ", with other credentials on {}",
            list(&secret.other_credentials)
        );
    }
    if let Some(file) = &secret.guest_file {
        text += &format!(", writing {} in the guest", file.path);
    }
    text
}
