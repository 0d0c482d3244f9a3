//! What is installed on top of a sandbox's image before it starts.

use belljar_policy::{Policy, presets};
use serde::{Deserialize, Serialize};

use crate::Builder;

/// Commands that run once, in a sandbox of their own, and whose changes are then cached.
///
/// They start in their user's home and see no workspace. They run again when the commands, the
/// user, the policy's secrets or anything beneath the layer changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Layer {
    /// What the user is told is being installed.
    pub name: String,
    /// Each is run by `sh -c`, in order. The first that fails ends the start.
    pub commands: Vec<String>,
    /// `USER[:GROUP]`. The default is the image's.
    pub user: Option<String>,
    /// What the commands may reach, and the size of their guest.
    ///
    /// One that names the preset `packages` and has no rules stands for that preset. The host's
    /// package managers are then asked only if the commands have to run.
    pub policy: Policy,
}

impl Layer {
    /// A layer that root installs from the user's package mirrors, with no other host allowed.
    pub fn from_packages(name: impl Into<String>, commands: Vec<String>) -> Self {
        let mut policy = Policy::default();
        policy.network.presets.push(presets::PACKAGES.into());
        Self {
            name: name.into(),
            commands,
            user: Some("root".into()),
            policy,
        }
    }
}

impl Builder {
    /// Adds a layer. Layers go on top of the image and Docker, and beneath the policy's `setup`.
    pub fn layer(mut self, layer: Layer) -> Self {
        self.launch.options.layers.push(layer);
        self
    }
}
