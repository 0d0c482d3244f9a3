//! Progress bars, notices and questions, on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use belljar::images::{Progress, packages};
use belljar::{ErrorReport, Event, JobEvent, JobReporter, Reporter, RunEvent, Step, messages};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::{say, say_briefly};

/// The command line's [`Reporter`].
#[derive(Default)]
pub struct Console {
    quiet: bool,
    install_unasked: bool,
    timings_since: Option<Instant>,
    bar: Mutex<Option<ProgressBar>>,
}

impl Console {
    /// Leaves out progress and notices.
    pub fn quiet(self, quiet: bool) -> Self {
        Self { quiet, ..self }
    }

    /// Installs host packages without asking.
    pub fn install_unasked(self, install_unasked: bool) -> Self {
        Self {
            install_unasked,
            ..self
        }
    }

    /// Says when each step is done, counting from now.
    pub fn timings(self, timings: bool) -> Self {
        Self {
            timings_since: timings.then(Instant::now),
            ..self
        }
    }

    /// Prints a line for the user, unless the console is quiet.
    pub fn notice(&self, text: &str) {
        if !self.quiet {
            say_briefly(text);
        }
    }

    fn print_timing(&self, step: Step) {
        if let Some(start) = self.timings_since {
            let milliseconds = start.elapsed().as_secs_f64() * 1000.0;
            say(&format!("{milliseconds:7.1} ms  {}", messages::step(step)));
        }
    }

    fn bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Asks the user, and returns the answer in lower case. Without a terminal there is none.
pub fn ask(question: &str) -> Option<String> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return None;
    }
    write!(io::stderr(), "belljar: {question} ").ok()?;
    Some(io::stdin().lines().next()?.ok()?.trim().to_lowercase())
}

impl Progress for Console {
    fn begin(&self, what: &str, total_bytes: Option<u64>) {
        if self.quiet {
            return;
        }
        if !io::stderr().is_terminal() {
            return say(what);
        }
        let (bar, template) = match total_bytes {
            Some(total) => (
                ProgressBar::new(total),
                "belljar: {msg} [{bar:24}] {bytes} of {total_bytes}",
            ),
            None => (
                ProgressBar::new_spinner(),
                "belljar: {msg} {spinner} {elapsed}",
            ),
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style.progress_chars("=> "));
        }
        bar.set_message(what.to_owned());
        bar.enable_steady_tick(Duration::from_millis(200));
        *self.bar() = Some(bar);
    }

    fn advance(&self, bytes: u64) {
        if let Some(bar) = &*self.bar() {
            bar.inc(bytes);
        }
    }

    fn end(&self) {
        if let Some(bar) = self.bar().take() {
            bar.finish_and_clear();
        }
    }
}

impl Reporter for Console {
    fn event(&self, event: &Event) {
        if let Event::Run(RunEvent::Reached(step)) = event {
            self.print_timing(*step);
        }
        for line in messages::event(event) {
            self.notice(&line);
        }
    }

    fn may_install(&self, missing: &[&str]) -> bool {
        let question = || {
            format!(
                "the host lacks a package. Run `{}` now? [y/N]",
                packages::install_command(missing)
            )
        };
        packages::can_install()
            && (self.install_unasked || matches!(ask(&question()).as_deref(), Some("y" | "yes")))
    }
}

impl JobReporter for Console {
    fn job_event(&self, event: &JobEvent) {
        self.notice(&messages::job_event(event));
    }

    fn describe_error(&self, report: &ErrorReport) -> String {
        messages::error(report)
    }
}
