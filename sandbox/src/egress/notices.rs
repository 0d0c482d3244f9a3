//! Shows the user each refusal once, and no more of them than can be read.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use belljar_proxy::Proxy;
use belljar_proxy::audit::Record;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};

use crate::Reporter;

/// How many different notices the user is shown. The audit log has the rest.
const MOST_NOTICES: usize = 20;

pub(super) struct Notices {
    proxy: Proxy,
    state: Arc<Mutex<State>>,
}

struct State {
    records: Receiver<Record>,
    shown: HashSet<String>,
    reporter: Arc<dyn Reporter>,
}

impl Notices {
    pub fn new(proxy: &Proxy, reporter: Arc<dyn Reporter>) -> Self {
        let state = State {
            records: proxy.subscribe(),
            shown: HashSet::new(),
            reporter,
        };
        Self {
            proxy: proxy.clone(),
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// Shows notices as their records are written.
    pub fn follow(&self) -> impl Future<Output = ()> + use<> {
        let (mut written, state) = (self.proxy.subscribe(), Arc::clone(&self.state));
        async move {
            while written.recv().await != Err(RecvError::Closed) {
                state.lock().unwrap_or_else(PoisonError::into_inner).flush();
            }
        }
    }

    /// Shows what [`follow`](Self::follow) has not come to yet.
    pub fn flush(&self) {
        self.state
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .flush();
    }

    pub fn say(&self, text: &str) {
        self.state
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .reporter
            .notice(text);
    }
}

impl State {
    fn flush(&mut self) {
        while self.shown.len() < MOST_NOTICES {
            match self.records.try_recv().map(|record| record.notice()) {
                Ok(Some(notice)) if self.shown.insert(notice.clone()) => {
                    self.reporter.notice(&notice);
                    if self.shown.len() == MOST_NOTICES {
                        self.reporter
                            .notice("further refusals are only in the audit log");
                    }
                }
                Ok(_) | Err(TryRecvError::Lagged(_)) => {}
                Err(TryRecvError::Empty | TryRecvError::Closed) => return,
            }
        }
    }
}
