//! Keeps `apply` from damaging an SQLite database. `force` does not override these checks.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use belljar_policy::paths::database_of;

use super::scan::{HeldTree, Record};
use crate::common::sqlite::{is_in_use, is_unfinished_journal, open_database, side_file};
use crate::error::Context;
use crate::{Error, Result};

impl HeldTree {
    /// Fails if applying `selected` would replace a file of a database that is in use, or would
    /// leave a database beside the journal or log of another version.
    pub(super) fn check_databases(&self, selected: &[&Record]) -> Result<()> {
        let changed = selected.iter().filter(|r| r.differs && !r.is_dir());
        let changed: HashSet<_> = changed.map(|record| &*record.path).collect();
        let databases: BTreeSet<_> = changed
            .iter()
            .flat_map(|&path| [Some(path), database_of(path)])
            .flatten()
            .collect();
        for database in databases {
            self.check_database(database, &changed)?;
        }
        Ok(())
    }

    /// Checks one path, which may be that of a database. `changed` has the paths to be applied.
    fn check_database(&self, database: &Path, changed: &HashSet<&Path>) -> Result<()> {
        let path = self.display_path(database);
        let host = &self.view.host;
        let store = &self.store().context("read", &path)?.tree;
        let original = open_database(host, database);
        let copy = open_database(store, database);
        if original.is_none() && copy.is_none() {
            return Ok(());
        }
        for file in original.iter().chain(&copy) {
            if is_in_use(file).context("test the locks on", &path)? {
                return Err(Error::DatabaseInUse { path });
            }
        }

        let ends_as_in_guest = |path: &Path| {
            let index = self
                .records
                .binary_search_by(|r| r.path.as_path().cmp(path));
            let record = index.ok().and_then(|index| self.records.get(index));
            changed.contains(path) || record.is_some_and(|record| record.host == record.held)
        };
        for journal in ["-journal", "-wal"].map(|suffix| side_file(database, suffix)) {
            let is_needed = is_unfinished_journal(store, &journal)
                || (copy.is_some() && is_unfinished_journal(host, &journal));
            if is_needed && !(ends_as_in_guest(database) && ends_as_in_guest(&journal)) {
                let journal = self.display_path(&journal);
                return Err(Error::DatabaseMismatch { path, journal });
            }
        }
        Ok(())
    }
}
