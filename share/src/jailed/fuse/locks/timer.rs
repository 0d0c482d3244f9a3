//! The lock table, with the thread that does its periodic work.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};

use super::table::Table;

/// A table that a thread calls [`Table::tick`] on. The thread ends when this is dropped.
#[derive(Debug)]
pub(super) struct TimedTable {
    table: Arc<Mutex<Table>>,
    /// `None` at first, because the server is created before its process may start threads.
    thread: Option<Thread>,
}

impl TimedTable {
    pub(super) fn new(table: Table) -> Self {
        Self {
            table: Arc::new(Mutex::new(table)),
            thread: None,
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// Runs `change`, which may park a request. Starts the thread first, and wakes it afterwards if
    /// the table has got its first waiter.
    pub(super) fn change<T>(
        &mut self,
        change: impl FnOnce(&mut Table) -> io::Result<T>,
    ) -> io::Result<T> {
        let thread = match &mut self.thread {
            Some(thread) => thread,
            none => none.insert(spawn(&self.table)?),
        };
        let mut table = lock(&self.table);
        let had_waiters = table.has_waiters();
        let result = change(&mut table);
        if !had_waiters && table.has_waiters() {
            thread.unpark();
        }
        result
    }
}

fn lock(table: &Mutex<Table>) -> MutexGuard<'_, Table> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(table: &Arc<Mutex<Table>>) -> io::Result<Thread> {
    let table = Arc::downgrade(table);
    let tick = move || table.upgrade().map(|table| lock(&table).tick());
    let thread = thread::Builder::new().name("file-locks".into());
    let thread = thread.spawn(move || {
        while let Some(pause) = tick() {
            thread::park_timeout(pause);
        }
    })?;
    Ok(thread.thread().clone())
}
