//! Takes the limits from the machine's file.

use super::merge::{Current, Merger};
use crate::{At, Error, Forbidden, Layer, Mode, Sourced};

impl Merger<'_> {
    pub fn check_mode(&self) -> Result<(), Error> {
        let mode = self.policy.network.mode;
        let forbidden = self
            .policy
            .forbids(Forbidden::Permissive)
            .filter(|_| mode == Mode::Permissive)
            .cloned();
        let narrower = self.layers.machine.as_ref().and_then(|machine| {
            let limit = machine.network.mode.as_ref()?;
            mode.is_wider_than(limit.value)
                .then(|| machine.origin(Layer::Machine, limit))
        });
        match (
            forbidden.or(narrower),
            self.policy.origins.get("network.mode"),
        ) {
            (Some(limit), Some(asked)) => Err(Error::new(format!(
                "mode `{mode}` ({asked}) is forbidden on this machine ({limit}). `--mode learn` also records what a run needs"
            ))),
            _ => Ok(()),
        }
    }

    /// Runs last for a layer, so that the machine's own rules and presets are all in.
    pub fn add_ceiling(&mut self, current: Current<'_>) -> Result<(), Error> {
        let Current {
            document, layer, ..
        } = current;
        if layer != Layer::Machine {
            return match &document.ceiling {
                Some(at) => Err(document.error(
                    at,
                    "[ceiling] belongs in the machine's file, /etc/belljar/policy.toml",
                )),
                None => Ok(()),
            };
        }
        let table = document.ceiling.as_ref().map(|at| &at.value);
        let ceiling = &mut self.policy.ceiling;
        ceiling.forbid = table
            .iter()
            .flat_map(|table| &table.forbid)
            .map(|at| current.sourced(at))
            .collect();
        if let Some(allow) = table.and_then(|table| table.allow.as_ref()) {
            let value = allow
                .value
                .iter()
                .map(|rule| current.sourced(rule))
                .collect();
            ceiling.allow = Some(Sourced {
                value,
                origin: current.origin(allow),
            });
        } else if document.network.allow.is_some() || !document.network.presets.is_empty() {
            let mut value = self.policy.network.allow.clone();
            let narrowed: Vec<_> = value
                .iter()
                .filter(|rule| rule.value.is_narrowed())
                .map(|rule| rule.value.host.hosts.clone())
                .collect();
            for secret in self.policy.secrets.values() {
                let free = secret
                    .hosts
                    .iter()
                    .filter(|host| !narrowed.iter().any(|rule| rule.overlaps(&host.hosts)));
                value.extend(free.map(|host| Sourced {
                    value: host.clone().into(),
                    origin: secret.origin.clone(),
                }));
            }
            ceiling.allow = Some(Sourced {
                value,
                origin: current.origin(&At::from(())),
            });
        }
        Ok(())
    }
}
