//! Progress bars, notices and prompts, on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use belljar::images::{Progress, packages};
use belljar::{ErrorReport, Event, JobEvent, JobReporter, Reporter, RunEvent, Step, messages};
use indicatif::{ProgressBar, ProgressStyle};
use tracing::{debug, warn};

use crate::output;

/// The command line's [`Reporter`].
#[derive(Default)]
pub struct Console {
    quiet: bool,
    assume_yes: bool,
    /// The time that `--timings` counts from, if that flag was given.
    timings_since: Option<Instant>,
    bar: Mutex<Option<ProgressBar>>,
}

impl Console {
    /// Sets whether progress and notices are suppressed.
    pub fn quiet(self, quiet: bool) -> Self {
        Self { quiet, ..self }
    }

    /// Sets whether missing host packages may be installed without asking.
    pub fn assume_yes(self, assume_yes: bool) -> Self {
        Self { assume_yes, ..self }
    }

    /// Sets whether the time at which each step of a run ends is printed, counting from this call.
    pub fn timings(self, timings: bool) -> Self {
        Self {
            timings_since: timings.then(Instant::now),
            ..self
        }
    }

    /// Prints a line for the user, unless the console is quiet. Waits only briefly if standard
    /// error is a full pipe.
    pub fn notice(&self, text: &str) {
        if !self.quiet {
            output::message_with_timeout(text);
        }
    }

    /// Prints the time at which `step` ended, if `--timings` was given.
    fn print_timing(&self, step: Step) {
        if let Some(start) = self.timings_since {
            let milliseconds = start.elapsed().as_secs_f64() * 1000.0;
            output::message(&format!("{milliseconds:7.1} ms  {}", messages::step(step)));
        }
    }

    /// Locks the progress bar that is on the screen, if any.
    fn lock_bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A progress bar for a number of files. It appears only once the work has taken a moment, and is
/// cleared on drop. Without a terminal it is one line.
pub struct CountBar {
    what: &'static str,
    started: Instant,
    bar: Option<ProgressBar>,
}

impl CountBar {
    pub fn new(what: &'static str) -> Self {
        Self {
            what,
            started: Instant::now(),
            bar: None,
        }
    }

    pub fn set(&mut self, done: u64, total: u64) {
        const DELAY: Duration = Duration::from_millis(500);

        if self.bar.is_none() && self.started.elapsed() >= DELAY {
            let bar = ProgressBar::new(total).with_message(self.what);
            match ProgressStyle::with_template("belljar: {msg} [{bar:24}] {pos} of {len}") {
                Ok(style) => bar.set_style(style.progress_chars("=> ")),
                Err(error) => warn!(%error, "cannot style the progress bar"),
            }
            if !io::stderr().is_terminal() {
                output::message(&format!("{} {total} files", self.what));
            }
            self.bar = Some(bar);
        }
        if let Some(bar) = &self.bar {
            bar.set_length(total);
            bar.set_position(done);
        }
    }
}

impl Drop for CountBar {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}

/// Returns whether there is a terminal on which to ask the user a question.
pub fn can_prompt() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks the user `question`, and returns the answer in lower case. Returns `None` if there is no
/// terminal or no answer can be read.
pub fn prompt(question: &str) -> Option<String> {
    if !can_prompt() {
        return None;
    }
    if let Err(error) = write!(io::stderr(), "belljar: {question} ") {
        debug!(%error, "cannot print a prompt");
        return None;
    }
    match io::stdin().lines().next()? {
        Ok(answer) => Some(answer.trim().to_lowercase()),
        Err(error) => {
            debug!(%error, "cannot read the answer to a prompt");
            None
        }
    }
}

/// Asks a yes-or-no question. Anything but a yes, including no terminal, counts as no.
pub fn confirm(question: &str) -> bool {
    let answer = prompt(&format!("{question} [y/N]"));
    matches!(answer.as_deref(), Some("y" | "yes"))
}

impl Progress for Console {
    /// Shows a progress bar, or a spinner if the size is unknown. Without a terminal, prints `what`
    /// as one line instead.
    fn begin(&self, what: &str, total_bytes: Option<u64>) {
        if self.quiet {
            return;
        }
        if !io::stderr().is_terminal() {
            return output::message(what);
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
        match ProgressStyle::with_template(template) {
            Ok(style) => bar.set_style(style.progress_chars("=> ")),
            Err(error) => warn!(%error, "cannot style the progress bar"),
        }
        bar.set_message(what.to_owned());
        bar.enable_steady_tick(Duration::from_millis(200));
        *self.lock_bar() = Some(bar);
    }

    fn advance(&self, bytes: u64) {
        if let Some(bar) = &*self.lock_bar() {
            bar.inc(bytes);
        }
    }

    fn end(&self) {
        if let Some(bar) = self.lock_bar().take() {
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

    /// Asks the user whether to install the `missing` host packages, unless `assume_yes` is set.
    /// Returns false without asking if belljar cannot install packages on this host.
    fn may_install(&self, missing: &[&str]) -> bool {
        if !packages::can_install() {
            return false;
        }
        let command = packages::install_command(missing);
        self.assume_yes || confirm(&format!("the host lacks a package. Run `{command}` now?"))
    }
}

impl JobReporter for Console {
    fn job_event(&self, event: &JobEvent) {
        let line = messages::job_event(event);
        if matches!(event, JobEvent::CopyKept(_)) {
            output::message(&line);
        } else {
            self.notice(&line);
        }
    }

    fn describe_error(&self, report: &ErrorReport) -> String {
        messages::error(report)
    }
}
