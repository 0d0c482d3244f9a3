//! Builds the ceiling from the system policy, and enforces the system policy's limits.
//!
//! The system policy is `/etc/belljar/policy.toml`, and the code calls its layer `Machine`. The
//! ceiling is its list of forbidden features, and its upper limit on the traffic that any other
//! policy file or flag may allow.

use std::collections::HashSet;
use std::hash::Hash;

use super::merge::{CurrentLayer, Merger};
use crate::error::ErrorKind;
use crate::{At, Error, Forbidden, Layer, Mode, Origin, Policy, Rule, Sourced};

impl Merger<'_> {
    /// Fails if the system policy forbids the merged network mode, or sets a stricter one.
    pub fn check_mode(&self) -> Result<(), Error> {
        let mode = self.policy.network.mode;
        let requested_by = self.policy.origins.get("network.mode");
        if mode == Mode::Permissive
            && let Some(limit) = self.policy.forbids(Forbidden::Permissive)
        {
            return Err(forbidden_mode_error(mode, requested_by, limit));
        }
        if let Some(system) = &self.layers.machine
            && let Some(limit) = &system.network.mode
            && mode.is_more_permissive_than(limit.value)
        {
            let limit = system.origin(Layer::Machine, limit);
            return Err(forbidden_mode_error(mode, requested_by, &limit));
        }
        Ok(())
    }

    /// Sets the ceiling if `current` is the system policy. Without `ceiling.allow`, the limit on
    /// traffic is what that policy's own `allow` and `presets` allow, if it has either key. Fails
    /// if another layer has `[ceiling]`.
    ///
    /// Call this last for a layer, after the layer's own rules, presets and secrets are merged.
    pub fn add_ceiling(&mut self, current: CurrentLayer<'_>) -> Result<(), Error> {
        let document = current.document;
        if current.layer != Layer::Machine {
            if let Some(table) = &document.ceiling {
                let message = "[ceiling] belongs in the system policy, /etc/belljar/policy.toml";
                return Err(document.invalid(table, message));
            }
            return Ok(());
        }

        if let Some(table) = &document.ceiling {
            let forbid = table.value.forbid.iter();
            self.policy.ceiling.forbid = forbid.map(|at| current.sourced(at)).collect();
            if let Some(allow) = &table.value.allow {
                let rules = allow.value.iter().map(|rule| current.sourced(rule));
                self.policy.ceiling.allow = Some(Sourced {
                    value: rules.collect(),
                    origin: current.origin(allow),
                });
                return Ok(());
            }
        }

        // Without `ceiling.allow`, whatever the system policy itself allows is the ceiling.
        if document.network.allow.is_some() || !document.network.presets.is_empty() {
            self.policy.ceiling.allow = Some(Sourced {
                value: self.allowed_so_far(),
                // The origin is the whole file, without a line.
                origin: current.origin(&At::from(())),
            });
        }
        Ok(())
    }

    /// Returns the allow rules merged so far, and a rule for each host of a secret. A secret's host
    /// is left out if a narrowed rule (one limited to some requests) overlaps it, because a rule
    /// for the whole host would undo that limit.
    fn allowed_so_far(&self) -> Vec<Sourced<Rule>> {
        let allow = &self.policy.network.allow;
        let narrowed: Vec<_> = allow
            .iter()
            .filter(|rule| rule.value.is_narrowed())
            .map(|rule| &rule.value.host.hosts)
            .collect();

        let mut rules = allow.clone();
        for secret in self.policy.secrets.values() {
            for host in &secret.hosts {
                if !narrowed.iter().any(|hosts| hosts.overlaps(&host.hosts)) {
                    rules.push(Sourced {
                        value: host.clone().into(),
                        origin: secret.origin.clone(),
                    });
                }
            }
        }
        rules
    }
}

impl Policy {
    /// Applies the limits of `system`, which is the system policy resolved on its own. Caps the
    /// resources, adds the system's deny rules, and replaces the ceiling and the system's file
    /// rules. If the ceiling limits traffic, also replaces the `tunnel` list with the system's.
    /// Fails, with nothing changed, if the system policy forbids this policy's mode.
    ///
    /// [`Policy::resolve`] already applies these limits. This function is for a policy that was
    /// built by hand, or that was stored with a sandbox before the system policy changed.
    pub fn apply_system_policy(&mut self, system: &Self) -> Result<(), Error> {
        fn cap<T: Ord + Copy>(requested: &mut Option<T>, limit: Option<T>) {
            *requested = requested.iter().copied().chain(limit).min();
        }
        fn append_missing<T: Clone + Eq + Hash>(list: &mut Vec<T>, additions: &[T]) {
            let known: HashSet<T> = list.iter().cloned().collect();
            list.extend(
                additions
                    .iter()
                    .filter(|item| !known.contains(item))
                    .cloned(),
            );
        }

        if let Some(limit) = system.origin_forbidding_mode(self.network.mode) {
            return Err(forbidden_mode_error(
                self.network.mode,
                self.origins.get("network.mode"),
                limit,
            ));
        }

        cap(&mut self.resources.cpus, system.resources.cpus);
        cap(&mut self.resources.memory, system.resources.memory);
        cap(&mut self.resources.disk, system.resources.disk);
        cap(&mut self.resources.timeout, system.resources.timeout);

        append_missing(&mut self.network.deny, &system.network.deny);
        self.files
            .retain(|rule| rule.origin.layer != Layer::Machine);
        self.files.splice(..0, system.files.iter().cloned());
        if system.ceiling.allow.is_some() {
            self.network.tunnel.clone_from(&system.network.tunnel);
        }
        self.ceiling.clone_from(&system.ceiling);
        Ok(())
    }

    /// Returns the origin of the setting that forbids `mode`, if any. `self` is the system policy.
    fn origin_forbidding_mode(&self, mode: Mode) -> Option<&Origin> {
        if mode == Mode::Permissive
            && let Some(origin) = self.forbids(Forbidden::Permissive)
        {
            return Some(origin);
        }
        if mode.is_more_permissive_than(self.network.mode) {
            return self.origins.get("network.mode");
        }
        None
    }
}

fn forbidden_mode_error(mode: Mode, requested_by: Option<&Origin>, limit: &Origin) -> Error {
    let requested_by = match requested_by {
        Some(origin) => format!(" ({origin})"),
        None => String::new(),
    };
    Error::new(
        ErrorKind::ModeForbidden,
        format!("mode `{mode}`{requested_by} is forbidden by the system policy ({limit})"),
    )
}
