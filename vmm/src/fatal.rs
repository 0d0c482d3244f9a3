//! Fatal errors in a child process: a failure on any thread prints a message and exits the process.

use std::error::Error;
use std::io::{self, Write};
use std::thread::{self, JoinHandle};

/// Prints `context`, `error` and its causes as one line on stderr, and exits with `status`. The
/// parent process (the supervisor) logs the line and uses it as the error message.
pub fn fail(context: Option<&str>, error: &dyn Error, status: i32) -> ! {
    let mut parts = Vec::from_iter(context.map(String::from));
    let mut cause = Some(error);
    while let Some(error) = cause {
        parts.push(error.to_string());
        cause = error.source();
    }
    // This fails only if the supervisor is gone, and then there is nobody to tell.
    let _ = writeln!(io::stderr(), "{}", parts.join(": "));
    std::process::exit(status)
}

/// Makes a panic on any thread exit the process, so that no guest keeps running with a dead device.
pub fn exit_on_panic() {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::exit(1)
    }));
}

/// Starts a named thread. If `work` fails, the process exits.
pub fn spawn<T: Send + 'static, E: Error>(
    name: &str,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(|| work().unwrap_or_else(|error| fail(thread::current().name(), &error, 1)))
}
