//! Merges one layer's tools, variables, volumes, ports and `files.review`. A layer is one policy
//! file, or the flags.

use std::collections::HashSet;
use std::hash::Hash;

use super::merge::{CurrentLayer, Merger};
use crate::{EnvValue, Layer, Sourced};

impl Merger<'_> {
    /// Merges the settings. Without trust, a layer can only turn `files.review` on.
    pub fn add_options(&mut self, current: CurrentLayer<'_>) {
        self.add_tools(current);
        self.add_env(current);
        self.add_volumes(current);
        self.add_ports(current);
        self.add_review(current);
    }

    /// A tool replaces an earlier one of the same name, whatever their versions.
    fn add_tools(&mut self, current: CurrentLayer<'_>) {
        let earlier = std::mem::take(&mut self.policy.tools);
        let mut tools = Vec::new();
        for (index, value) in earlier.iter().cloned().enumerate() {
            let origin = self.policy.origins.remove(&format!("tools.{index}"));
            tools.extend(origin.map(|origin| Sourced { value, origin }));
        }
        let earlier: HashSet<&String> = earlier.iter().collect();
        for tool in &current.document.tools {
            // The guest gets a copy of the user's own toolchain.
            if !earlier.contains(&tool.value)
                && self.may_widen(current, tool, || format!("tool {}", tool.value))
            {
                tools.push(current.sourced(tool));
            }
        }
        keep_last(&mut tools, |tool| tool.split('@').next().map(str::to_owned));
        for (index, Sourced { value, origin }) in tools.into_iter().enumerate() {
            self.policy.origins.insert(format!("tools.{index}"), origin);
            self.policy.tools.push(value);
        }
    }

    /// Plain text needs trust too. A variable such as `LD_PRELOAD` or `NODE_OPTIONS` would run the
    /// project's code in every process, with the use of the sandbox's secrets.
    fn add_env(&mut self, current: CurrentLayer<'_>) {
        for (name, at) in &current.document.env {
            let describe = || match &at.value {
                EnvValue::Text(text) => format!("env {name}={text:?}"),
                EnvValue::Host { variable } => {
                    format!("env {name}, from your variable {variable}, which the guest can read")
                }
            };
            if self.may_widen(current, at, describe) {
                self.policy.env.insert(name.clone(), current.sourced(at));
            }
        }
    }

    /// A volume replaces an earlier one at the same path in the guest.
    fn add_volumes(&mut self, current: CurrentLayer<'_>) {
        for at in &current.document.volumes {
            let describe = || {
                let mount = &at.value;
                let access = if mount.readonly {
                    "read-only"
                } else {
                    "writable"
                };
                format!("volume {}, {access}, at {}", mount.source, mount.target)
            };
            if self.may_widen(current, at, describe) {
                self.policy.volumes.push(current.sourced(at));
            }
        }
        keep_last(&mut self.policy.volumes, |mount| {
            mount.target.trim_end_matches('/').to_owned()
        });
    }

    /// A published port replaces an earlier one with the same port in the guest.
    fn add_ports(&mut self, current: CurrentLayer<'_>) {
        let network = &current.document.network;
        for at in &network.publish {
            if self.may_widen(current, at, || format!("publish port {}", at.value)) {
                self.policy.network.publish.push(current.sourced(at));
            }
        }
        for at in &network.host_ports {
            let describe = || format!("reach port {} of your own localhost", at.value.0);
            if self.may_widen(current, at, describe) {
                self.policy.network.host_ports.push(current.sourced(at));
            }
        }
        keep_last(&mut self.policy.network.publish, |ports| ports.guest);
        keep_last(&mut self.policy.network.host_ports, |port| port.0);
    }

    /// Any layer may turn `review` on. A trusted one may turn it off, unless the system policy has
    /// turned it on.
    fn add_review(&mut self, current: CurrentLayer<'_>) {
        const KEY: &str = "files.review";
        let Some(review) = &current.document.files.review else {
            return;
        };
        if review.value == self.policy.review {
            return;
        }
        if !review.value {
            if !self.may_widen(current, review, || "review off".into()) {
                return;
            }
            if (self.policy.origins.get(KEY)).is_some_and(|it| it.layer == Layer::Machine) {
                let text = "review = false is ignored: the system policy requires a review";
                return self.add_ceiling_notice(current, review, text);
            }
        }
        self.policy.review = review.value;
        self.record_origin(KEY, current, review);
    }
}

/// Removes each item that a later one with the same key replaces.
fn keep_last<T, K: Eq + Hash>(items: &mut Vec<Sourced<T>>, key: impl Fn(&T) -> K) {
    let mut seen = HashSet::new();
    items.reverse();
    items.retain(|item| seen.insert(key(&item.value)));
    items.reverse();
}
