//! Merges the layers into one policy. A layer is one policy file, or the flags.
//!
//! Lists are concatenated, and a single value in a later layer replaces the earlier one. There are
//! two exceptions. The system policy's settings are also upper limits for later layers. An
//! untrusted project can only make the policy stricter.

mod ceiling;
mod merge;
mod notice;
mod options;
#[cfg(test)]
mod resolve_test;
mod secrets;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};

pub use notice::{Notice, NoticeKind};

use crate::packages::Mirrors;
use crate::{Document, Error, Layer, Policy, Resources};
use merge::Merger;

/// The documents that make up a policy, in the order in which they apply.
#[derive(Clone, Debug, Default)]
pub struct Layers {
    /// The resources that belljar uses if no layer sets them. An untrusted project cannot ask for
    /// more.
    pub defaults: Resources,
    /// The system policy, `/etc/belljar/policy.toml`.
    pub machine: Option<Document>,
    /// The user's `belljar/policy.toml`.
    pub user: Option<Document>,
    /// The rules that the user has saved for this workspace. They belong to the user's layer.
    pub saved: Option<Document>,
    /// The project's `belljar.toml`.
    pub project: Option<Document>,
    /// Whether the user has trusted exactly this text of the project's file.
    pub project_trusted: bool,
    /// Each `--policy FILE`.
    pub files: Vec<Document>,
    /// The command line, or the library's builder.
    pub flags: Document,
    /// The user's own presets (named sets of network rules), by name.
    pub presets: BTreeMap<String, Document>,
    /// The content of the `packages` preset.
    pub mirrors: Mirrors,
}

impl Layers {
    /// Returns the names of the presets that the trusted layers use, so that the caller can fill in
    /// `presets` and `mirrors`.
    pub fn preset_names(&self) -> BTreeSet<&str> {
        self.in_order()
            .filter(|&(layer, _)| self.trusts(layer))
            .flat_map(|(_, document)| &document.network.presets)
            .map(|name| name.value.as_str())
            .collect()
    }

    /// Returns each document with its layer, in merge order.
    fn in_order(&self) -> impl Iterator<Item = (Layer, &Document)> {
        let optional_layers = [
            (Layer::Machine, &self.machine),
            (Layer::User, &self.user),
            (Layer::User, &self.saved),
            (Layer::Project, &self.project),
        ];
        optional_layers
            .into_iter()
            .filter_map(|(layer, document)| Some((layer, document.as_ref()?)))
            .chain(self.files.iter().map(|document| (Layer::File, document)))
            .chain([(Layer::Flags, &self.flags)])
    }

    /// Returns whether `layer` may make the policy more permissive. Only the project's file needs
    /// the user's explicit trust.
    fn trusts(&self, layer: Layer) -> bool {
        layer != Layer::Project || self.project_trusted
    }
}

impl Policy {
    /// Validates `layers` and merges them into a policy. Also returns the notices to show to the
    /// user, about settings that were ignored, limited or look like mistakes.
    ///
    /// Fails on an invalid setting, an unknown preset, or a mode or a secret that conflicts with
    /// the system policy.
    pub fn resolve(layers: &Layers) -> Result<(Self, Vec<Notice>), Error> {
        let mut merger = Merger::new(layers);
        for (layer, document) in layers.in_order() {
            document.validate()?;
            merger.add_layer(layer, document)?;
        }
        let (policy, mut notices) = merger.finish()?;
        notices.extend(warnings::collect(&policy));
        Ok((policy, notices))
    }
}
