//! Hands what finished unnamed runs left held to the next run in the same directory.
//!
//! Without that, a checkout that changed a held file would look undone in the next run. A run that
//! ends with held changes leaves its name in the workspace's own state, so no start has to look
//! through all sandboxes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use belljar_share::Passed;

use super::warn;
use crate::start::Context;
use crate::{Error, Name, Reporter, Result, StoredSandbox};

pub(super) struct Leftovers {
    dir: PathBuf,
    own_name: Name,
    taken: Vec<(Name, Passed)>,
}

impl Leftovers {
    pub fn new(local_dir: &Path, own_name: &Name) -> Self {
        Self {
            dir: local_dir.join("holding"),
            own_name: own_name.clone(),
            taken: Vec::new(),
        }
    }

    /// Offers this run's held changes to the next. Failing that, they simply stay with this one.
    pub fn leave(&self) {
        let note = self.dir.join(self.own_name.as_str());
        let _ = fs::create_dir_all(&self.dir).and_then(|()| File::create(note));
    }

    /// Copies earlier runs' changes into `held_dir`. Where two overlap, the later run's count.
    pub fn take_over(&mut self, context: &Context<'_>, held_dir: &Path) {
        let notes = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let notes = notes.filter_map(|note| {
            let name: Name = note.file_name().to_str()?.parse().ok()?;
            Some((note.metadata().ok()?.modified().ok()?, name))
        });
        let mut notes: Vec<_> = notes.collect();
        notes.sort();
        for (_, name) in notes.into_iter().rev() {
            match self.pass(context, &name, held_dir) {
                Ok(passed) => self.taken.extend(passed.map(|passed| (name, passed))),
                Err(error) => {
                    let what = format!("the changes that {name} holds stay with it");
                    warn(&**context.reporter, &what, &error);
                }
            }
        }
    }

    fn pass(&self, context: &Context<'_>, name: &Name, held_dir: &Path) -> Result<Option<Passed>> {
        let held = match StoredSandbox::open(context.dirs, name) {
            Err(Error::NoSuchSandbox { .. }) => None,
            opened => {
                // The name may have gone to another sandbox since.
                let (record, sandbox) =
                    opened.and_then(|sandbox| Ok((sandbox.record()?, sandbox)))?;
                if record.workspace != context.options.workspace || record.kept {
                    None
                } else if record.ended.is_none() {
                    return Ok(None);
                } else {
                    sandbox.held()?
                }
            }
        };
        if let Some(mut held) = held.filter(|held| !held.is_review())
            && !held.pending()?.is_empty()
        {
            return Ok(held.pass_to(held_dir)?);
        }
        self.forget(name);
        Ok(None)
    }

    /// Lets the earlier runs drop what this one has taken, now that it has started.
    pub fn confirm(&mut self, reporter: &dyn Reporter) {
        for (name, passed) in std::mem::take(&mut self.taken) {
            let count = passed.count;
            match passed.confirm() {
                Ok(()) => {
                    let changes = if count == 1 { "change" } else { "changes" };
                    reporter.notice(&format!("took over {count} held {changes} from {name}"));
                    self.forget(&name);
                }
                Err(error) => warn(
                    reporter,
                    &format!("{name} keeps a copy of its changes"),
                    &error,
                ),
            }
        }
    }

    fn forget(&self, name: &Name) {
        // A note that stays is looked at again by the next run, and no more.
        let _ = fs::remove_file(self.dir.join(name.as_str()));
    }
}
