//! Tells the user about the proxy's notable audit records, such as refused connections. Equal
//! records are reported once, and only the first 20 different ones are reported.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use belljar_proxy::Proxy;
use belljar_proxy::audit::Record;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tracing::debug;

use crate::event::{EventSink, RunEvent};

/// How many different records are reported. The audit log has the rest.
const MAX_REPORTED: usize = 20;

/// Turns audit records into [`RunEvent::Network`] events.
#[derive(Clone)]
pub(super) struct Notices {
    proxy: Proxy,
    state: Arc<Mutex<State>>,
}

struct State {
    records: Receiver<Record>,
    /// The summary line of each record that has been reported.
    reported: HashSet<String>,
    events: EventSink,
}

impl Notices {
    pub fn new(proxy: &Proxy, events: EventSink) -> Self {
        let state = State {
            records: proxy.subscribe(),
            reported: HashSet::new(),
            events,
        };
        Self {
            proxy: proxy.clone(),
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// Returns a task that reports records as they are written.
    pub fn follow(&self) -> impl Future<Output = ()> + use<> {
        let mut written = self.proxy.subscribe();
        let notices = self.clone();
        async move {
            while written.recv().await != Err(RecvError::Closed) {
                notices.flush();
            }
        }
    }

    /// Reports the records that have been written since the last call, up to the limit.
    pub fn flush(&self) {
        let mut state = self.lock_state();
        while state.reported.len() < MAX_REPORTED {
            match state.records.try_recv() {
                Ok(record) => state.report(record),
                Err(TryRecvError::Lagged(count)) => {
                    debug!(
                        count,
                        "some audit records were not checked for refusals to report"
                    );
                }
                Err(TryRecvError::Empty | TryRecvError::Closed) => return,
            }
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Sends an event for `record`, unless it needs none or an equal record has been reported. At
    /// the limit, also sends the event that says that no more follow.
    fn report(&mut self, record: Record) {
        let Some(line) = record.notice() else { return };
        if !self.reported.insert(line) {
            return;
        }
        self.events.send(RunEvent::Network(Box::new(record)));
        if self.reported.len() == MAX_REPORTED {
            self.events.send(RunEvent::NetworkEventLimit);
        }
    }
}
