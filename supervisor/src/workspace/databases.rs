//! Turns the file server's reports about SQLite databases into events.

use belljar_share::{Host, WalConflict};

use crate::event::{EventSink, RunEvent};

/// Sends an event whenever one side is kept out of a database in WAL mode.
pub(super) fn forward(host: &Host, events: EventSink) {
    host.on_wal_conflict(move |conflict| {
        events.send(match conflict {
            WalConflict::OpenElsewhere(path) => RunEvent::DatabaseOpenElsewhere {
                path: path.to_string_lossy().into(),
            },
            WalConflict::OpenInGuest(path) => RunEvent::DatabaseOpenInGuest {
                path: path.to_string_lossy().into(),
            },
        });
    });
}
