//! Folds the layers into one policy.
//!
//! Lists add up, and a later layer's single value replaces an earlier one's, with two exceptions.
//! What the machine's file says is also a limit. A project that is not trusted can only tighten.

mod ceiling;
mod merge;
mod notice;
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
    /// What belljar uses where no layer speaks. An untrusted project may ask for no more.
    pub defaults: Resources,
    /// `/etc/belljar/policy.toml`
    pub machine: Option<Document>,
    /// The user's `belljar/policy.toml`.
    pub user: Option<Document>,
    /// The rules that the user has saved for this workspace, which count as the user's.
    pub saved: Option<Document>,
    /// The project's `belljar.toml`.
    pub project: Option<Document>,
    /// Whether the user has trusted exactly this text of the project's file.
    pub project_trusted: bool,
    /// Each `--policy FILE`.
    pub files: Vec<Document>,
    /// The command line, or the library's builder.
    pub flags: Document,
    /// The user's own presets.
    pub presets: BTreeMap<String, Document>,
    /// What the preset `packages` stands for.
    pub mirrors: Mirrors,
}

impl Layers {
    /// The presets that will be used, so that the caller can fill in `presets` and `mirrors`.
    pub fn presets_named(&self) -> BTreeSet<&str> {
        self.in_order()
            .filter(|&(layer, _)| self.trusts(layer))
            .flat_map(|(_, document)| &document.network.presets)
            .map(|name| name.value.as_str())
            .collect()
    }

    fn in_order(&self) -> impl Iterator<Item = (Layer, &Document)> {
        let single = [
            (Layer::Machine, &self.machine),
            (Layer::User, &self.user),
            (Layer::User, &self.saved),
            (Layer::Project, &self.project),
        ];
        single
            .into_iter()
            .filter_map(|(layer, document)| Some((layer, document.as_ref()?)))
            .chain(self.files.iter().map(|document| (Layer::File, document)))
            .chain([(Layer::Flags, &self.flags)])
    }

    fn trusts(&self, layer: Layer) -> bool {
        layer != Layer::Project || self.project_trusted
    }
}

impl Policy {
    /// The policy that `layers` give, and what the user should be told about it.
    pub fn resolve(layers: &Layers) -> Result<(Self, Vec<Notice>), Error> {
        let mut merger = Merger::new(layers);
        for (layer, document) in layers.in_order() {
            document.check()?;
            merger.add(layer, document)?;
        }
        let (policy, mut notices) = merger.finish()?;
        notices.extend(warnings::about(&policy));
        Ok((policy, notices))
    }
}
