//! Decides which events go to stderr and which go to log files.

use std::env;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Filter};

use crate::forward::FORWARDED_TARGET;
use crate::text::{is_belljar_target, printable};

/// What to log, beyond the `debug` events that log files always get.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Writes events at `debug` and above to stderr.
    pub verbose: bool,
    /// Selects events for both stderr and log files, as in `debug` or `belljar_proxy=trace,info`.
    pub filter: Option<String>,
}

impl Options {
    /// Returns options whose filter is `BELLJAR_LOG`. An empty variable counts as unset.
    pub fn from_env() -> Self {
        let value = env::var_os("BELLJAR_LOG").filter(|value| !value.is_empty());
        Self {
            verbose: false,
            filter: value.map(|value| value.to_string_lossy().into_owned()),
        }
    }
}

/// Why logging could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The filter cannot be parsed.
    #[error(
        "the log filter `{}` is not valid: {reason}. Set BELLJAR_LOG to a level such as `debug`, \
         or to a list such as `belljar_proxy=trace,info`",
        printable(filter)
    )]
    InvalidFilter {
        /// The filter as it was given.
        filter: String,
        /// What is wrong with the filter.
        reason: String,
    },
    /// The process already has a global subscriber.
    #[error("a tracing subscriber is already installed. Add belljar's log layer to it instead")]
    AlreadyInstalled,
}

impl Error {
    /// Returns a stable code that names the problem.
    pub fn code(&self) -> &'static str {
        match self {
            Self::InvalidFilter { .. } => "invalid_log_filter",
            Self::AlreadyInstalled => "logging_already_installed",
        }
    }
}

/// The parsed form of [`Options`].
#[derive(Clone, Debug)]
pub(super) struct EventFilter {
    verbose: bool,
    targets: Targets,
    /// The most verbose level that stderr or a log file gets.
    max_level: LevelFilter,
}

impl EventFilter {
    /// Parses `options`. Fails if the filter is not valid.
    pub(super) fn new(options: Options) -> Result<Self, Error> {
        let filter = options.filter.unwrap_or_default();
        let targets =
            parse_targets(&filter).map_err(|reason| Error::InvalidFilter { filter, reason })?;

        let mut max_level = LevelFilter::DEBUG;
        if let Some(level) = targets.default_level() {
            max_level = max_level.max(level);
        }
        for (target, level) in &targets {
            if is_belljar_target(target) {
                max_level = max_level.max(level);
            }
        }
        Ok(Self {
            verbose: options.verbose,
            targets,
            max_level,
        })
    }

    /// Returns whether an event goes to stderr: if `verbose` or the user's filter selects it.
    pub(super) fn selects_for_stderr(&self, target: &str, level: Level) -> bool {
        (self.verbose && level <= Level::DEBUG) || self.targets.would_enable(target, &level)
    }

    /// Returns whether an event goes to a log file: always at `debug` and above, and at `trace` if
    /// the user's filter selects it.
    pub(super) fn selects_for_file(&self, target: &str, level: Level) -> bool {
        level <= Level::DEBUG || self.targets.would_enable(target, &level)
    }

    /// Returns whether anything from the call site `site` can be recorded.
    fn enables_call_site(&self, site: &Metadata<'_>) -> bool {
        if !is_belljar_target(site.target()) {
            return false;
        }
        // A span links events to their log file. A forwarded event is filtered later, by the target
        // that the child gave it.
        if site.is_span() || site.target() == FORWARDED_TARGET {
            return *site.level() <= self.max_level;
        }
        self.selects_for_file(site.target(), *site.level())
    }
}

impl<S> Filter<S> for EventFilter {
    fn enabled(&self, site: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        self.enables_call_site(site)
    }

    fn callsite_enabled(&self, site: &'static Metadata<'static>) -> Interest {
        if self.enables_call_site(site) {
            Interest::always()
        } else {
            Interest::never()
        }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.max_level)
    }
}

/// Parses a comma-separated filter, or returns what is wrong with it.
fn parse_targets(filter: &str) -> Result<Targets, String> {
    let mut directives = Vec::new();
    for directive in filter.split(',').map(str::trim) {
        // `Targets` would read an empty directive as the level `error`.
        if directive.is_empty() {
            continue;
        }
        // `Targets` would read a misspelt level as a module's name, and select nothing.
        let is_level = directive.parse::<LevelFilter>().is_ok();
        if !is_level && !directive.contains('=') && !is_belljar_target(directive) {
            return Err(format!(
                "`{}` is neither a level nor a module of belljar",
                printable(directive)
            ));
        }
        directives.push(directive);
    }

    if directives.is_empty() {
        return Ok(Targets::new());
    }
    let targets = directives.join(",").parse::<Targets>();
    targets.map_err(|error| error.to_string())
}
