//! Applies one layer after another.

use std::collections::HashSet;
use std::fmt::Display;

use super::{Layers, Notice, NoticeKind};
use crate::error::ErrorKind;
use crate::paths::{Disposition, FileRule};
use crate::syntax::expected_one_of;
use crate::{At, Document, Error, Layer, Origin, Policy, Resources, Sourced, presets};

pub(super) struct Merger<'a> {
    pub layers: &'a Layers,
    pub policy: Policy,
    notices: Vec<Notice>,
}

/// The layer that is being applied.
#[derive(Clone, Copy)]
pub(super) struct Current<'a> {
    pub layer: Layer,
    pub document: &'a Document,
    trusted: bool,
}

impl Current<'_> {
    pub fn origin<T>(self, at: &At<T>) -> Origin {
        self.document.origin(self.layer, at)
    }

    pub fn sourced<T: Clone>(self, at: &At<T>) -> Sourced<T> {
        Sourced {
            value: at.value.clone(),
            origin: self.origin(at),
        }
    }
}

impl<'a> Merger<'a> {
    pub fn new(layers: &'a Layers) -> Self {
        Self {
            layers,
            policy: Policy::default(),
            notices: Vec::new(),
        }
    }

    pub fn add(&mut self, layer: Layer, document: &Document) -> Result<(), Error> {
        let current = Current {
            layer,
            document,
            trusted: self.layers.trusts(layer),
        };
        self.add_image_and_setup(current);
        self.add_docker(current);
        self.add_resources(current);
        self.add_files(current);
        self.add_mode(current);
        for name in &document.network.presets {
            self.add_preset(current, name)?;
        }
        self.add_rules(current);
        self.add_secrets(current)?;
        self.add_decoys(current);
        self.add_ceiling(current)
    }

    pub fn finish(mut self) -> Result<(Policy, Vec<Notice>), Error> {
        self.check_mode()?;
        // The same rule in two layers, or in two presets, is kept where it first appears.
        let network = &mut self.policy.network;
        for rules in [&mut network.allow, &mut network.deny] {
            let mut seen = HashSet::with_capacity(rules.len());
            let first: Vec<bool> = rules.iter().map(|rule| seen.insert(&rule.value)).collect();
            let mut first = first.into_iter();
            rules.retain(|_| first.next() == Some(true));
        }
        Ok((self.policy, self.notices))
    }

    /// The gate for everything that widens: says whether the layer may, and if not, tells the user.
    pub fn may_widen<T>(
        &mut self,
        current: Current<'_>,
        at: &At<T>,
        setting: impl FnOnce() -> String,
    ) -> bool {
        if !current.trusted {
            self.notices.push(Notice::new(
                NoticeKind::Untrusted,
                &current.origin(at),
                setting(),
            ));
        }
        current.trusted
    }

    fn record<T>(&mut self, key: impl Into<String>, current: Current<'_>, at: &At<T>) {
        self.policy.origins.insert(key.into(), current.origin(at));
    }

    fn add_image_and_setup(&mut self, current: Current<'_>) {
        if let Some(image) = &current.document.image
            && self.policy.image.as_ref() != Some(&image.value)
            && self.may_widen(current, image, || format!("image {}", image.value))
        {
            self.policy.image = Some(image.value.clone());
            self.record("image", current, image);
        }
        let earlier: HashSet<String> = self.policy.setup.iter().cloned().collect();
        for command in &current.document.setup {
            if !earlier.contains(&command.value)
                && self.may_widen(current, command, || format!("setup {:?}", command.value))
            {
                self.record(
                    format!("setup.{}", self.policy.setup.len()),
                    current,
                    command,
                );
                self.policy.setup.push(command.value.clone());
            }
        }
    }

    fn add_docker(&mut self, current: Current<'_>) {
        if let Some(docker) = &current.document.docker
            && docker.value != self.policy.docker
            && (!docker.value || self.may_widen(current, docker, || "docker".into()))
        {
            self.policy.docker = docker.value;
            self.record("docker", current, docker);
        }
    }

    fn add_resources(&mut self, current: Current<'_>) {
        self.add_resource(
            current,
            "cpus",
            |layer| &layer.resources.cpus,
            |all| &mut all.cpus,
        );
        self.add_resource(
            current,
            "memory",
            |layer| &layer.resources.memory,
            |all| &mut all.memory,
        );
        self.add_resource(
            current,
            "disk",
            |layer| &layer.resources.disk,
            |all| &mut all.disk,
        );
        self.add_resource(
            current,
            "timeout",
            |layer| &layer.resources.timeout,
            |all| &mut all.timeout,
        );
    }

    fn add_resource<T: Copy + Ord + Display>(
        &mut self,
        current: Current<'_>,
        key: &str,
        written: fn(&Document) -> &Option<At<T>>,
        slot: fn(&mut Resources) -> &mut Option<T>,
    ) {
        let Some(asked) = written(current.document) else {
            return;
        };
        let so_far = slot(&mut self.policy.resources).or(*slot(&mut { self.layers.defaults }));
        // Without a timeout there is no limit, so any is tighter.
        let tightens = so_far.map_or(key == "timeout", |so_far| asked.value <= so_far);
        if !tightens && !self.may_widen(current, asked, || format!("{key} {}", asked.value)) {
            return;
        }
        let machine = self.layers.machine.as_ref();
        let limit = machine.and_then(|machine| Some((machine, written(machine).as_ref()?)));
        let (value, origin) = match limit {
            Some((machine, limit)) if asked.value > limit.value => {
                let text = format!(
                    "{key} {} is cut to {}, the most that this machine allows",
                    asked.value, limit.value
                );
                self.notices.push(Notice::new(
                    NoticeKind::Ceiling,
                    &current.origin(asked),
                    text,
                ));
                (limit.value, machine.origin(Layer::Machine, limit))
            }
            _ => (asked.value, current.origin(asked)),
        };
        *slot(&mut self.policy.resources) = Some(value);
        self.policy
            .origins
            .insert(format!("resources.{key}"), origin);
    }

    /// The strictest rule wins and a `!pattern` takes back only its own layer's, so of the five
    /// lists only `share` can widen.
    fn add_files(&mut self, current: Current<'_>) {
        for (disposition, patterns) in current.document.files.lists() {
            for at in patterns {
                if disposition != Disposition::Share
                    || self.may_widen(current, at, || format!("share {}", at.value))
                {
                    let (pattern, origin) = (at.value.clone(), current.origin(at));
                    self.policy.files.push(FileRule {
                        pattern,
                        disposition,
                        origin,
                    });
                }
            }
        }
    }

    fn add_mode(&mut self, current: Current<'_>) {
        if let Some(mode) = &current.document.network.mode
            && (!mode.value.is_wider_than(self.policy.network.mode)
                || self.may_widen(current, mode, || format!("mode {}", mode.value)))
        {
            self.policy.network.mode = mode.value;
            self.record("network.mode", current, mode);
        }
    }

    fn add_preset(&mut self, current: Current<'_>, at: &At<String>) -> Result<(), Error> {
        let name = &at.value;
        if self.policy.network.presets.contains(name)
            || !self.may_widen(current, at, || format!("preset {name}"))
        {
            return Ok(());
        }
        let built_in = presets::built_in(name).transpose()?;
        if built_in.is_none() && current.layer == Layer::Machine {
            let message = format!(
                "the machine's file can name only presets with a fixed list, and users decide what `{name}` holds"
            );
            return Err(current.document.invalid(at, message));
        }
        let layers = self.layers;
        let built_in = built_in.or_else(|| {
            (name == presets::PACKAGES).then(|| {
                self.policy.mirrors = layers.mirrors.clone();
                self.policy.mirrors.rules.clear();
                presets::from_mirrors(&layers.mirrors)
            })
        });
        let Some(document) = built_in.as_ref().or(layers.presets.get(name)) else {
            let mut known = presets::BUILT_IN.map(|(name, _)| name).to_vec();
            known.push(presets::PACKAGES);
            known.extend(layers.presets.keys().map(String::as_str));
            let message = format!(
                "there is no preset `{name}`: {}",
                expected_one_of(name, &known)
            );
            return Err(current
                .document
                .error(ErrorKind::PresetNotFound, at, message));
        };
        self.policy.network.presets.push(name.clone());
        self.add_rules(Current {
            document,
            ..current
        });
        Ok(())
    }

    fn add_rules(&mut self, current: Current<'_>) {
        let network = &current.document.network;
        for rule in network.allow.iter().flatten() {
            if self.may_widen(current, rule, || format!("allow {}", rule.value)) {
                self.policy.network.allow.push(current.sourced(rule));
            }
        }
        self.policy
            .network
            .deny
            .extend(network.deny.iter().map(|rule| current.sourced(rule)));
        for host in &network.tunnel {
            if !self.may_widen(current, host, || format!("tunnel {}", host.value)) {
                continue;
            }
            // Inside a tunnel a client can ask a shared server for a host that is over the ceiling.
            if self.policy.ceiling.allow.is_none() {
                self.policy.network.tunnel.push(current.sourced(host));
            } else {
                let text = format!(
                    "tunnel {} is ignored: where the machine limits hosts, only its file can exempt one",
                    host.value
                );
                self.notices.push(Notice::new(
                    NoticeKind::Ceiling,
                    &current.origin(host),
                    text,
                ));
            }
        }
    }

    fn add_decoys(&mut self, current: Current<'_>) {
        let mut planted: HashSet<String> = self.policy.decoys.iter().cloned().collect();
        for path in &current.document.decoys.files {
            // A decoy is a file written into the guest, at a path that the layer chooses.
            if planted.insert(path.value.to_string())
                && self.may_widen(current, path, || format!("decoy {}", path.value))
            {
                self.record(
                    format!("decoys.files.{}", self.policy.decoys.len()),
                    current,
                    path,
                );
                self.policy.decoys.push(path.value.to_string());
            }
        }
    }
}
