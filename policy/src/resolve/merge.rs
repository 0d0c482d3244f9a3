//! Merges one layer after another into a policy.
//!
//! A layer is one policy file, or the flags. To widen a policy is to make it allow more. An
//! untrusted layer (a project's file that the user has not trusted) may not do that: such a setting
//! is skipped, and a notice tells the user. The system policy, called `machine` in the code, sets
//! upper limits (the ceiling) on the later layers.

use std::collections::HashSet;
use std::fmt::Display;

use super::{Layers, Notice, NoticeKind};
use crate::error::ErrorKind;
use crate::paths::{Disposition, FileRule};
use crate::syntax::spelling_hint;
use crate::{At, Document, Error, Layer, Origin, Policy, Resources, Sourced, presets};

/// The policy and the notices from the layers that have been merged so far.
pub(super) struct Merger<'a> {
    pub layers: &'a Layers,
    pub policy: Policy,
    notices: Vec<Notice>,
}

/// The layer that is being merged.
#[derive(Clone, Copy)]
pub(super) struct CurrentLayer<'a> {
    pub layer: Layer,
    pub document: &'a Document,
    trusted: bool,
}

impl CurrentLayer<'_> {
    /// Returns the origin of a value in this layer.
    pub fn origin<T>(self, at: &At<T>) -> Origin {
        self.document.origin(self.layer, at)
    }

    /// Returns a copy of a value in this layer, with its origin.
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

    /// Merges the settings of `document` into the policy, apart from those that would widen the
    /// policy when the layer is untrusted. Fails on an unusable preset, a change to a secret of the
    /// system policy, or a `[ceiling]` outside the system policy.
    pub fn add_layer(&mut self, layer: Layer, document: &Document) -> Result<(), Error> {
        let current = CurrentLayer {
            layer,
            document,
            trusted: self.layers.trusts(layer),
        };
        self.add_image_and_setup(current);
        self.add_docker(current);
        self.add_sign_commits(current);
        self.add_options(current);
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

    /// Removes duplicate rules and returns the result. Fails if the system policy forbids the mode.
    pub fn finish(mut self) -> Result<(Policy, Vec<Notice>), Error> {
        self.check_mode()?;
        // The same rule in two layers, or in two presets, is kept where it first appears.
        let network = &mut self.policy.network;
        for rules in [&mut network.allow, &mut network.deny] {
            let mut seen = HashSet::with_capacity(rules.len());
            let is_first: Vec<bool> = rules.iter().map(|rule| seen.insert(&rule.value)).collect();
            let mut is_first = is_first.into_iter();
            rules.retain(|_| is_first.next() == Some(true));
        }
        Ok((self.policy, self.notices))
    }

    /// Returns whether the layer is trusted to make the policy more permissive. If it is not, adds
    /// a notice that the setting was ignored, with the text from `setting`. Every setting that
    /// widens the policy must pass this check.
    pub fn may_widen<T>(
        &mut self,
        current: CurrentLayer<'_>,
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

    /// Adds a notice that the system policy limits the setting `at`.
    pub fn add_ceiling_notice<T>(&mut self, current: CurrentLayer<'_>, at: &At<T>, text: &str) {
        let notice = Notice::new(NoticeKind::Ceiling, &current.origin(at), text);
        self.notices.push(notice);
    }

    /// Stores the origin of `at` under `key` in [`Policy::origins`].
    pub fn record_origin<T>(
        &mut self,
        key: impl Into<String>,
        current: CurrentLayer<'_>,
        at: &At<T>,
    ) {
        self.policy.origins.insert(key.into(), current.origin(at));
    }

    /// Replaces the image, and appends the setup commands that no earlier layer has. Both need a
    /// trusted layer.
    fn add_image_and_setup(&mut self, current: CurrentLayer<'_>) {
        if let Some(image) = &current.document.image
            && self.policy.image.as_ref() != Some(&image.value)
            && self.may_widen(current, image, || format!("image {}", image.value))
        {
            self.policy.image = Some(image.value.clone());
            self.record_origin("image", current, image);
        }
        let earlier: HashSet<String> = self.policy.setup.iter().cloned().collect();
        for command in &current.document.setup {
            if !earlier.contains(&command.value)
                && self.may_widen(current, command, || format!("setup {:?}", command.value))
            {
                self.record_origin(
                    format!("setup.{}", self.policy.setup.len()),
                    current,
                    command,
                );
                self.policy.setup.push(command.value.clone());
            }
        }
    }

    /// Merges `docker`. Any layer may turn it off, and only a trusted one may turn it on.
    fn add_docker(&mut self, current: CurrentLayer<'_>) {
        if let Some(docker) = &current.document.docker
            && docker.value != self.policy.docker
            && (!docker.value || self.may_widen(current, docker, || "docker".into()))
        {
            self.policy.docker = docker.value;
            self.record_origin("docker", current, docker);
        }
    }

    /// Merges `sign_commits`. Any layer may turn it off, and only a trusted one may turn it on.
    fn add_sign_commits(&mut self, current: CurrentLayer<'_>) {
        let describe = || "sign the guest's commits and tags with your key".into();
        if let Some(sign) = &current.document.sign_commits
            && sign.value != self.policy.sign_commits
            && (!sign.value || self.may_widen(current, sign, describe))
        {
            self.policy.sign_commits = sign.value;
            self.record_origin("sign_commits", current, sign);
        }
    }

    /// Merges `cpus`, `memory`, `disk` and `timeout`, each with [`Self::add_resource`].
    fn add_resources(&mut self, current: CurrentLayer<'_>) {
        self.add_resource(
            current,
            "cpus",
            |layer| &layer.resources.cpus,
            |resources| &mut resources.cpus,
        );
        self.add_resource(
            current,
            "memory",
            |layer| &layer.resources.memory,
            |resources| &mut resources.memory,
        );
        self.add_resource(
            current,
            "disk",
            |layer| &layer.resources.disk,
            |resources| &mut resources.disk,
        );
        self.add_resource(
            current,
            "timeout",
            |layer| &layer.resources.timeout,
            |resources| &mut resources.timeout,
        );
    }

    /// Merges one resource, such as `cpus`. An untrusted layer may only lower the value. A value
    /// above the system policy's is reduced to that, with a notice. `document_field` and
    /// `policy_field` select the resource's field in a document and in the policy.
    fn add_resource<T: Copy + Ord + Display>(
        &mut self,
        current: CurrentLayer<'_>,
        key: &str,
        document_field: fn(&Document) -> &Option<At<T>>,
        policy_field: fn(&mut Resources) -> &mut Option<T>,
    ) {
        let Some(requested) = document_field(current.document) else {
            return;
        };
        let mut defaults = self.layers.defaults;
        let previous = policy_field(&mut self.policy.resources).or(*policy_field(&mut defaults));
        let is_stricter = match previous {
            Some(previous) => requested.value <= previous,
            // No timeout means no limit, so any timeout is stricter.
            None => key == "timeout",
        };
        if !is_stricter
            && !self.may_widen(current, requested, || format!("{key} {}", requested.value))
        {
            return;
        }

        let mut value = requested.value;
        let mut origin = current.origin(requested);
        if let Some(system) = &self.layers.machine
            && let Some(limit) = document_field(system)
            && value > limit.value
        {
            let text = format!(
                "{key} {value} is reduced to {}, the maximum in the system policy",
                limit.value
            );
            self.notices
                .push(Notice::new(NoticeKind::Ceiling, &origin, text));
            value = limit.value;
            origin = system.origin(Layer::Machine, limit);
        }

        *policy_field(&mut self.policy.resources) = Some(value);
        self.policy
            .origins
            .insert(format!("resources.{key}"), origin);
    }

    /// Merges the file rules. The strictest rule wins and a `!pattern` negates only its own layer's
    /// patterns, so only `share` and `unmask` can widen the policy.
    fn add_files(&mut self, current: CurrentLayer<'_>) {
        for (disposition, patterns) in current.document.files.lists() {
            for at in patterns {
                if !matches!(disposition, Disposition::Share | Disposition::Unmask)
                    || self.may_widen(current, at, || format!("{disposition} {}", at.value))
                {
                    self.policy.files.push(FileRule {
                        pattern: at.value.clone(),
                        disposition,
                        origin: current.origin(at),
                    });
                }
            }
        }
    }

    /// Replaces the network mode. Only a trusted layer may choose a more permissive one.
    fn add_mode(&mut self, current: CurrentLayer<'_>) {
        if let Some(mode) = &current.document.network.mode
            && (!mode.value.is_more_permissive_than(self.policy.network.mode)
                || self.may_widen(current, mode, || format!("mode {}", mode.value)))
        {
            self.policy.network.mode = mode.value;
            self.record_origin("network.mode", current, mode);
        }
    }

    /// Merges the rules of the preset (a named set of network rules) that `at` names, unless it is
    /// already merged or the layer is untrusted. `packages` also sets the guest's mirror
    /// configuration. Fails if there is no such preset, or if the system policy names one whose
    /// content users control.
    fn add_preset(&mut self, current: CurrentLayer<'_>, at: &At<String>) -> Result<(), Error> {
        let name = &at.value;
        if self.policy.network.presets.contains(name)
            || !self.may_widen(current, at, || format!("preset {name}"))
        {
            return Ok(());
        }

        let mut built_in = presets::built_in(name).transpose()?;
        if built_in.is_none() && current.layer == Layer::Machine {
            let message = format!(
                "the system policy can use only presets with a fixed list of hosts, but users control the content of `{name}`"
            );
            return Err(current.document.invalid(at, message));
        }
        let layers = self.layers;
        if name == presets::PACKAGES {
            self.policy.mirrors = layers.mirrors.clone();
            self.policy.mirrors.rules.clear();
            built_in = Some(presets::from_mirrors(&layers.mirrors));
        }

        let Some(document) = built_in.as_ref().or(layers.presets.get(name)) else {
            let mut known = presets::BUILT_IN.map(|(name, _)| name).to_vec();
            known.push(presets::PACKAGES);
            known.extend(layers.presets.keys().map(String::as_str));
            let message = format!(
                "there is no preset `{name}`: {}",
                spelling_hint(name, &known)
            );
            return Err(current
                .document
                .error(ErrorKind::PresetNotFound, at, message));
        };
        self.policy.network.presets.push(name.clone());
        self.add_rules(CurrentLayer {
            document,
            ..current
        });
        Ok(())
    }

    /// Merges the `allow`, `deny` and `tunnel` lists. An untrusted layer adds only denies. Once the
    /// ceiling limits traffic, each further `tunnel` entry is skipped with a notice.
    fn add_rules(&mut self, current: CurrentLayer<'_>) {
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
            // Inside a tunnel, a client could ask a shared server for a host that the ceiling
            // denies.
            if self.policy.ceiling.allow.is_none() {
                self.policy.network.tunnel.push(current.sourced(host));
            } else {
                let text = format!(
                    "tunnel {} is ignored: the system policy limits hosts, so only it can add a tunnel",
                    host.value
                );
                self.add_ceiling_notice(current, host, &text);
            }
        }
    }

    /// Appends the new paths for decoys (fake credentials), if the layer is trusted.
    fn add_decoys(&mut self, current: CurrentLayer<'_>) {
        let mut seen: HashSet<String> = self.policy.decoys.iter().cloned().collect();
        for path in &current.document.decoys.files {
            // A decoy is a file written into the guest, at a path that the layer chooses.
            if seen.insert(path.value.to_string())
                && self.may_widen(current, path, || format!("decoy {}", path.value))
            {
                self.record_origin(
                    format!("decoys.files.{}", self.policy.decoys.len()),
                    current,
                    path,
                );
                self.policy.decoys.push(path.value.to_string());
            }
        }
    }
}
