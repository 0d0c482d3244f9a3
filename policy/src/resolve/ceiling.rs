//! Takes the limits from the machine's file.

use std::collections::HashSet;
use std::hash::Hash;

use super::merge::{Current, Merger};
use crate::error::ErrorKind;
use crate::{At, Error, Forbidden, Layer, Mode, Origin, Policy, Sourced};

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
        let asked = self.policy.origins.get("network.mode");
        forbidden
            .or(narrower)
            .map_or(Ok(()), |limit| Err(forbidden_mode(mode, asked, &limit)))
    }

    /// Runs last for a layer, so that the machine's own rules and presets are all in.
    pub fn add_ceiling(&mut self, current: Current<'_>) -> Result<(), Error> {
        let Current {
            document, layer, ..
        } = current;
        if layer != Layer::Machine {
            return match &document.ceiling {
                Some(at) => Err(document.invalid(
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

impl Policy {
    /// Cuts this policy down to `machine`, the policy that the machine's file gives alone.
    ///
    /// [`Policy::resolve`] has done so already. This is for a policy that was put together by hand,
    /// or stored with a sandbox before the machine's file changed.
    pub fn confine(&mut self, machine: &Self) -> Result<(), Error> {
        fn lower<T: Ord + Copy>(asked: &mut Option<T>, limit: Option<T>) {
            *asked = asked.iter().copied().chain(limit).min();
        }
        fn add<T: Clone + Eq + Hash>(ours: &mut Vec<T>, theirs: &[T]) {
            let known: HashSet<T> = ours.iter().cloned().collect();
            ours.extend(theirs.iter().filter(|item| !known.contains(item)).cloned());
        }
        if let Some(limit) = machine.limit_on(self.network.mode) {
            return Err(forbidden_mode(
                self.network.mode,
                self.origins.get("network.mode"),
                limit,
            ));
        }
        lower(&mut self.resources.cpus, machine.resources.cpus);
        lower(&mut self.resources.memory, machine.resources.memory);
        lower(&mut self.resources.disk, machine.resources.disk);
        lower(&mut self.resources.timeout, machine.resources.timeout);
        add(&mut self.network.deny, &machine.network.deny);
        self.files
            .retain(|rule| rule.origin.layer != Layer::Machine);
        self.files.splice(..0, machine.files.iter().cloned());
        if machine.ceiling.allow.is_some() {
            self.network.tunnel.clone_from(&machine.network.tunnel);
        }
        self.ceiling.clone_from(&machine.ceiling);
        Ok(())
    }

    /// Where this policy, which is the machine's alone, rules out `mode`.
    fn limit_on(&self, mode: Mode) -> Option<&Origin> {
        let forbidden = self
            .forbids(Forbidden::Permissive)
            .filter(|_| mode == Mode::Permissive);
        forbidden.or(self
            .origins
            .get("network.mode")
            .filter(|_| mode.is_wider_than(self.network.mode)))
    }
}

fn forbidden_mode(mode: Mode, asked: Option<&Origin>, limit: &Origin) -> Error {
    let asked = asked
        .map(|origin| format!(" ({origin})"))
        .unwrap_or_default();
    Error::new(
        ErrorKind::ModeForbidden,
        format!(
            "mode `{mode}`{asked} is forbidden on this machine ({limit}). `--mode learn` also records what a run needs"
        ),
    )
}
