//! Logging to the serial console, which is the stderr of PID 1.
//!
//! The host copies the console to the sandbox's log. Each byte costs at least one VM exit, so keep
//! the lines few and short. Never log environment values, arguments or file contents.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use belljar_logging::LevelFilter;
use belljar_protocol::LogLevel;
use tracing::error;

use crate::threads;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts logging warnings and errors. The host chooses the final level in its set-up request.
pub fn init_logging() {
    belljar_logging::init_child(LevelFilter::WARN);
}

/// Sets the most verbose level that is logged.
pub fn set_log_level(level: LogLevel) {
    belljar_logging::set_child_level(level_filter(level));
}

fn level_filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    }
}

/// Waits, for up to [`FLUSH_TIMEOUT`], until the kernel has sent all buffered output to the host.
///
/// Call this before an answer that makes the host stop the VM, or the last lines may be lost.
pub fn flush() {
    let (sender, drained) = mpsc::channel();
    // `tcdrain` has no timeout, so it runs on another thread. Any failure here only loses log
    // lines, and so cannot be logged.
    _ = threads::spawn(move || _ = sender.send(rustix::termios::tcdrain(io::stderr())));
    _ = drained.recv_timeout(FLUSH_TIMEOUT);
}

/// Logs `error` and prints it to stderr. The caller then exits the process.
pub fn report_fatal_error(error: &anyhow::Error) {
    error!(error = %format_args!("{error:#}"), "the guest agent cannot continue");
    // When a guest dies, the host shows the user the last console lines that are not log lines.
    // This line is also the only output when the binary runs as `modprobe` or `runc`, which do not
    // log.
    eprintln!("guest agent: {error:#}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_level_round_trip() {
        for filter in [
            LevelFilter::OFF,
            LevelFilter::ERROR,
            LevelFilter::WARN,
            LevelFilter::INFO,
            LevelFilter::DEBUG,
            LevelFilter::TRACE,
        ] {
            assert_eq!(level_filter(LogLevel::from_name(filter)), filter);
        }
    }
}
