//! The recorder: one writer's handle on a journal. It chooses the log that each change goes to, and
//! makes checkpoints.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use rustix::fs::{AtFlags, statat};
use rustix::io::Errno;
use tracing::{debug, warn};

use super::change::{ChangeRecorder, InPlaceChange, Overwritten, Unfinished};
use super::record::{CheckpointKind, CheckpointRecord, Record, Slot};
use super::schedule::Schedule;
use super::segment::{Segment, number_name};
use crate::common::disk::{NameChange, Observer, Reserve, RootDir, TreeId, TreePath};
use crate::common::messages::now_nanos;

/// The supervisor is asked to thin the journal each time that this much more has been written to
/// it.
const THINNING_STEP_BYTES: u64 = 256 << 20;

/// Records the changes to the trees that it [observes](Self::observe_tree). Only one recorder may
/// write to a journal at a time; the lock on the held changes ensures that.
#[derive(Debug)]
pub(crate) struct Recorder(Mutex<State>);

#[derive(Debug)]
enum Writer {
    Server {
        reserve: Arc<Reserve>,
        schedule: Schedule,
    },
    Command {
        /// The journal's `commands/`.
        logs: RootDir,
        /// The checkpoint that the command's first change makes.
        checkpoint: CheckpointRecord,
    },
}

#[derive(Debug)]
struct State {
    writer: Writer,
    /// The journal's `guest/`.
    guest_logs: RootDir,
    /// The latest checkpoint that this recorder knows of. `None` in a new journal.
    latest: Option<u32>,
    /// `None` until the first change after that checkpoint.
    segment: Option<Segment>,
    /// Handles on the trees that no observer sees.
    trees: HashMap<TreeId, RootDir>,
    unfinished: Vec<Unfinished>,
    /// What this recorder has written in earlier segments.
    earlier_bytes: u64,
    /// What it had written when the journal was last thinned.
    thinned_at_bytes: u64,
    /// Why no change can be recorded in the current request.
    refusal: Option<Errno>,
}

impl Recorder {
    fn new(writer: Writer, guest_logs: RootDir, latest: Option<u32>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            writer,
            guest_logs,
            latest,
            segment: None,
            trees: HashMap::new(),
            unfinished: Vec::new(),
            earlier_bytes: 0,
            thinned_at_bytes: 0,
            refusal: None,
        })))
    }

    /// Returns the file server's recorder. `checkpoint` is the one that the start made.
    pub(crate) fn for_server(
        guest_logs: RootDir,
        checkpoint: u32,
        reserve: Arc<Reserve>,
    ) -> Arc<Self> {
        let schedule = Schedule::new(Instant::now());
        Self::new(
            Writer::Server { reserve, schedule },
            guest_logs,
            Some(checkpoint),
        )
    }

    /// Returns a recorder that makes a checkpoint of this `kind` before its first change. It does
    /// not work in the jail.
    pub(crate) fn for_command(
        [guest_logs, logs]: [RootDir; 2],
        latest: Option<u32>,
        kind: CheckpointKind,
        label: Option<String>,
    ) -> Arc<Self> {
        let time = now_nanos();
        let checkpoint = CheckpointRecord { kind, label, time };
        Self::new(Writer::Command { logs, checkpoint }, guest_logs, latest)
    }

    fn lock(&self) -> io::Result<MutexGuard<'_, State>> {
        Ok(self.0.lock().map_err(|_| Errno::IO)?)
    }

    /// Records every later change to the names beneath `root`, as changes to `tree`.
    pub(crate) fn observe_tree(
        self: &Arc<Self>,
        root: &mut RootDir,
        tree: TreeId,
    ) -> io::Result<()> {
        self.lock()?.trees.insert(tree, root.for_journal()?);
        root.observe(Arc::clone(self) as Arc<dyn Observer>, tree);
        Ok(())
    }

    /// Makes a command's checkpoint now, unless it has been made, and returns its number.
    pub(crate) fn make_checkpoint(&self) -> io::Result<u32> {
        let mut state = self.lock()?;
        state.open_segment()?;
        Ok(state.latest.ok_or(Errno::IO)?)
    }

    /// Prepares for a request that may write. Moves on to any checkpoint that a command has made,
    /// or makes one if that is due. All changes of one request go into one log.
    ///
    /// `thin` is called each time that the journal has grown enough. If it or anything else fails
    /// here, so do the request's changes.
    pub(crate) fn begin_request(&self, thin: impl FnOnce() -> io::Result<()>) {
        if let Ok(mut state) = self.lock() {
            let error = state.begin_request(thin).err();
            state.refusal = error.map(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO));
        }
    }

    /// Makes a checkpoint if the guest's deletion of the file at `at` may begin a burst.
    pub(crate) fn before_deletion(&self, at: &TreePath) -> io::Result<()> {
        let mut state = self.lock()?;
        let now = Instant::now();
        let created = state
            .segment
            .as_mut()
            .and_then(|it| it.known(at).1?.created);
        if state
            .schedule()
            .is_some_and(|it| it.is_due_before_deletion(now, created))
        {
            state.try_automatic_checkpoint(CheckpointKind::BeforeDeletion, now);
        }
        Ok(())
    }

    /// Records a change that is about to be made. Its tree need not be observed if the change has
    /// the open file, as for a single-file volume.
    pub(crate) fn before_write(&self, change: &InPlaceChange<'_>) -> io::Result<()> {
        let mut state = self.lock()?;
        state.note_work(change.names.first());
        let result = state.change().and_then(|mut it| it.before_write(change));
        result.map_err(|error| state.explain(error))
    }

    /// Records the checksum of a file that its last writer has closed. Without it `undo` sees a
    /// conflict at worst, so a failure is only logged.
    pub(crate) fn after_close(&self, names: &[TreePath], file: &File) {
        if let Ok(mut state) = self.lock() {
            state.finish();
            if let Some(mut change) = state.change_in_open_segment()
                && let Err(error) = change.after_close(names, file)
            {
                debug!(%error, "cannot record a file's checksum");
            }
        }
    }

    /// Records what the changes so far have left. Call it at the end of a request or a command.
    pub(crate) fn finish(&self) {
        if let Ok(mut state) = self.lock() {
            state.finish();
        }
    }

    /// Flushes the saved copies to disk. Call it before flushing the files that replace them.
    pub(crate) fn sync(&self) -> io::Result<()> {
        self.lock()?.segment.as_mut().map_or(Ok(()), Segment::sync)
    }
}

impl Observer for Recorder {
    fn before_mode_change(&self, at: TreePath, meta: &Metadata) -> io::Result<()> {
        self.before_write(&InPlaceChange {
            names: &[at],
            before: meta.into(),
            overwritten: Overwritten::Mode,
            file: None,
        })
    }

    fn observe(
        &self,
        change: NameChange,
        make_change: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut state = self.lock()?;
        state.note_work(match &change {
            NameChange::Create(at) | NameChange::Link(at) | NameChange::Exchange(at, _) => Some(at),
            NameChange::Rename { to, .. } => to.as_ref(),
            NameChange::Remove(_) => None,
        });
        let mut is_recorded = false;
        let result = state.change().and_then(|mut recorder| {
            recorder.change_names(change, &mut || {
                is_recorded = true;
                make_change()
            })
        });
        result.map_err(|error| {
            if is_recorded {
                error
            } else {
                state.explain(error)
            }
        })
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.finish();
    }
}

impl State {
    fn begin_request(&mut self, thin: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let now = Instant::now();
        loop {
            match statat(
                &self.guest_logs,
                number_name(self.next_number()),
                AtFlags::empty(),
            ) {
                Ok(_) => self.move_to_next(None, now),
                Err(Errno::NOENT) => break,
                Err(error) => return Err(error.into()),
            }
        }
        let written = self.written_bytes();
        if written.saturating_sub(self.thinned_at_bytes) >= THINNING_STEP_BYTES {
            thin()?;
            self.thinned_at_bytes = written;
        }
        if self.segment.as_ref().is_some_and(Segment::is_full) {
            return self.make_automatic_checkpoint(CheckpointKind::Timed, now);
        }
        if self
            .schedule()
            .is_some_and(|it| it.is_due_before_change(now))
        {
            self.try_automatic_checkpoint(CheckpointKind::Timed, now);
        }
        Ok(())
    }

    /// Tells a command's user that a lack of space is the journal's, and not the changed file's. The
    /// file server needs the plain errno.
    fn explain(&self, error: io::Error) -> io::Error {
        match (&self.writer, error.kind()) {
            (
                Writer::Command { .. },
                kind @ (io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded),
            ) => io::Error::new(
                kind,
                format!("the journal in the state directory has no room: {error}"),
            ),
            _ => error,
        }
    }

    fn written_bytes(&self) -> u64 {
        let current = self.segment.as_ref().map_or(0, Segment::bytes);
        self.earlier_bytes.saturating_add(current)
    }

    fn next_number(&self) -> u32 {
        self.latest.map_or(0, |latest| latest.saturating_add(1))
    }

    fn schedule(&mut self) -> Option<&mut Schedule> {
        match &mut self.writer {
            Writer::Server { schedule, .. } => Some(schedule),
            Writer::Command { .. } => None,
        }
    }

    /// Notes that the guest has written `at`. Git takes a lock file even to delete.
    fn note_work(&mut self, at: Option<&TreePath>) {
        if let Some(schedule) = self.schedule()
            && at.is_some_and(|at| at.path.extension().is_none_or(|end| end != "lock"))
        {
            schedule.has_work = true;
        }
    }

    fn move_to_next(&mut self, segment: Option<Segment>, now: Instant) {
        self.latest = Some(self.next_number());
        self.earlier_bytes = self.written_bytes();
        self.segment = segment;
        if let Some(schedule) = self.schedule() {
            schedule.note_checkpoint(now);
        }
    }

    /// Creates the next checkpoint, and goes on in its log.
    fn start_checkpoint(&mut self, checkpoint: CheckpointRecord, now: Instant) -> io::Result<()> {
        let name = number_name(self.next_number());
        self.guest_logs.make_dir(&name, 0o700)?;
        let logs = match &self.writer {
            Writer::Server { .. } => &self.guest_logs,
            Writer::Command { logs, .. } => logs,
        };
        let start = || {
            logs.ensure_dir(&name)?;
            let mut segment = Segment::create(logs.open_subdir(&name)?)?;
            segment
                .log
                .push(&Record::Checkpoint(checkpoint), Slot::default());
            segment.flush().map(|()| segment)
        };
        match start() {
            Ok(segment) => self.move_to_next(Some(segment), now),
            Err(error) => {
                logs.remove_all(&name)?;
                self.guest_logs.remove_all(&name)?;
                return Err(error);
            }
        }
        Ok(())
    }

    fn make_automatic_checkpoint(&mut self, kind: CheckpointKind, now: Instant) -> io::Result<()> {
        debug!(?kind, number = self.next_number(), "making a checkpoint");
        let checkpoint = CheckpointRecord {
            kind,
            label: None,
            time: now_nanos(),
        };
        self.start_checkpoint(checkpoint, now)
    }

    /// Without the checkpoint, the change is still recorded, in the current log.
    fn try_automatic_checkpoint(&mut self, kind: CheckpointKind, now: Instant) {
        if let Err(error) = self.make_automatic_checkpoint(kind, now) {
            warn!(%error, ?kind, "cannot make a checkpoint");
        }
    }

    fn open_segment(&mut self) -> io::Result<()> {
        if self.segment.is_some() {
            return Ok(());
        }
        match &self.writer {
            Writer::Command { checkpoint, .. } => {
                self.start_checkpoint(checkpoint.clone(), Instant::now())
            }
            Writer::Server { .. } => {
                let dir = self
                    .guest_logs
                    .open_subdir(&number_name(self.latest.ok_or(Errno::IO)?))?;
                self.segment = Some(Segment::create(dir)?);
                Ok(())
            }
        }
    }

    /// Returns the means to record one more change.
    fn change(&mut self) -> io::Result<ChangeRecorder<'_>> {
        self.refusal.map_or(Ok(()), Err)?;
        self.open_segment()?;
        // A command is one long request, so it finishes each change when it begins the next.
        if matches!(self.writer, Writer::Command { .. }) {
            self.finish();
        }
        Ok(self.change_in_open_segment().ok_or(Errno::IO)?)
    }

    fn change_in_open_segment(&mut self) -> Option<ChangeRecorder<'_>> {
        Some(ChangeRecorder {
            trees: &self.trees,
            segment: self.segment.as_mut()?,
            unfinished: &mut self.unfinished,
            reserve: match &self.writer {
                Writer::Server { reserve, .. } => Some(reserve),
                Writer::Command { .. } => None,
            },
            predicted: Vec::new(),
            linked: None,
        })
    }

    fn finish(&mut self) {
        if let Some(mut change) = self.change_in_open_segment() {
            change.finish();
        }
    }
}
