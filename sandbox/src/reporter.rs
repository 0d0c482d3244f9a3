//! How the library talks to the user of the program that embeds it.

use belljar_images::{Progress, packages};

use crate::Result;

/// Hears what the user should know. It is called from any thread.
pub trait Reporter: Progress {
    /// A line for the user, such as a refused connection. Text from the guest is already escaped.
    fn notice(&self, text: &str);

    /// Whether these packages may be installed on the host. If not, the start fails.
    fn may_install(&self, _packages: &[&str]) -> bool {
        false
    }

    /// A step of the start or of the end is done.
    fn reached(&self, _step: &'static str) {}
}

/// A reporter that says nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quiet;

impl Progress for Quiet {
    fn begin(&self, _what: &str, _total_bytes: Option<u64>) {}
    fn advance(&self, _bytes: u64) {}
    fn end(&self) {}
}

impl Reporter for Quiet {
    fn notice(&self, _text: &str) {}
}

/// Runs `step`. If it lacks host packages and the user agrees, installs them and runs it again.
pub fn with_host_packages<T>(
    reporter: &dyn Reporter,
    step: impl Fn() -> belljar_images::Result<T>,
) -> Result<T> {
    let result = step();
    match result
        .as_ref()
        .err()
        .and_then(belljar_images::Error::missing_packages)
    {
        Some(missing) if reporter.may_install(missing) => {
            packages::install(missing)?;
            Ok(step()?)
        }
        _ => Ok(result?),
    }
}
