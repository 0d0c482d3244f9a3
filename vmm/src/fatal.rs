//! How a child process ends: any failure, on any thread, ends all of it, with last words.

use std::error::Error;
use std::io::{self, Write};
use std::thread::{self, JoinHandle};

/// Prints `error` with its causes on one line, for the supervisor, and exits.
pub fn fail(context: Option<&str>, error: &dyn Error) -> ! {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let parts: Vec<_> = (context.map(String::from).into_iter())
        .chain(causes.map(ToString::to_string))
        .collect();
    // There is nowhere else to report that the supervisor has gone.
    let _ = writeln!(io::stderr(), "{}", parts.join(": "));
    std::process::exit(1)
}

/// Makes a panic on any thread end the process, so that no machine runs on without a device.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1)
    }));
}

/// Starts a named thread whose failure ends the process.
pub fn spawn<T: Send + 'static, E: Error>(
    name: &str,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(|| work().unwrap_or_else(|error| fail(thread::current().name(), &error)))
}
