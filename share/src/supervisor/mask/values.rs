//! Gives the proxy the real values behind the placeholders, for the keys that the user binds to a
//! host.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use belljar_mask::{Credential, Masked, MaskedValues};

use super::search::Limits;
use super::{MaskedFiles, lock};
use crate::common::mask::MaskedName;

const MAX_CREDENTIALS: usize = 10_000;

/// The masked values of this run's files.
#[derive(Default)]
pub(super) struct Values {
    by_file: BTreeMap<PathBuf, (MaskedName, Vec<Credential>)>,
    count: usize,
}

impl Values {
    /// Records a file's values. A running program may still have a key's earlier placeholder, so
    /// that stands for the key's new value.
    pub(super) fn update(&mut self, name: &MaskedName, masked: &Masked) {
        let mut values = Vec::from_iter(masked.credentials());
        let (_, earlier) = self.by_file.remove(&name.path).unzip();
        let earlier: Vec<Credential> = earlier.unwrap_or_default();
        self.count -= earlier.len();

        let placeholders = BTreeSet::from_iter(values.iter().map(|it| it.placeholder.clone()));
        let mut only_values = HashMap::new();
        for Credential { name, value, .. } in &values {
            let only = only_values
                .entry(name.clone())
                .or_insert(Some(value.clone()));
            only.take_if(|only| only != value);
        }
        for old in earlier {
            if let Some(Some(value)) = only_values.get(&old.name)
                && !placeholders.contains(&old.placeholder)
            {
                let value = value.clone();
                values.push(Credential { value, ..old });
            }
        }
        values.truncate(MAX_CREDENTIALS - self.count);
        self.count += values.len();
        if !values.is_empty() {
            self.by_file
                .insert(name.path.clone(), (name.clone(), values));
        }
    }

    fn matching(&self, is_wanted: impl Fn(&Credential) -> bool) -> Vec<Credential> {
        let all = self.by_file.values().flat_map(|(_, values)| values);
        all.filter(|it| is_wanted(it)).cloned().collect()
    }

    fn files_with(&self, key: &str) -> Vec<MaskedName> {
        let files = self.by_file.values();
        let files = files.filter(|(_, values)| values.iter().any(|it| it.name == key));
        files.map(|(name, _)| name.clone()).collect()
    }
}

impl MaskedValues for MaskedFiles {
    fn in_text(&self, text: &str) -> Vec<Credential> {
        lock(&self.values).matching(|it| it.is_in(text))
    }

    fn current(&self, key: &str) -> Vec<Credential> {
        let files = lock(&self.values).files_with(key);
        for name in files {
            self.visit(&name);
        }
        lock(&self.values).matching(|it| it.name == key)
    }

    fn search(&self, key: &str) -> Vec<Credential> {
        self.wait_for_search();
        if lock(&self.values).files_with(key).is_empty() {
            for name in self.names(Limits::ALL) {
                self.visit(&name);
            }
        }
        self.current(key)
    }
}
