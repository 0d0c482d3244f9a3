//! The sentences for the events of jobs and runners.

use belljar_jobs::JobEvent;

/// Returns the line that tells the user of `event`.
pub fn job_event(event: &JobEvent) -> String {
    match event {
        JobEvent::Text(text) => text.clone(),
    }
}
