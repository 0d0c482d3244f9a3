//! The caller's terminal: whether to use it, its size, and raw mode.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use belljar::{Terminal, WindowSize};
use rustix::termios::{self, LocalModes, OptionalActions, QueueSelector, Termios};
use tracing::debug;

/// Whether a [`RawMode`] exists.
static IN_RAW_MODE: AtomicBool = AtomicBool::new(false);

/// Returns the terminal settings for a guest process, if belljar runs in the foreground and its
/// standard input and output are terminals.
pub fn detect() -> Option<Terminal> {
    let interactive = io::stdin().is_terminal() && io::stdout().is_terminal() && !in_background();
    interactive.then(|| Terminal {
        size: size(),
        shows_errors: io::stderr().is_terminal(),
    })
}

/// Returns whether this process is a shell's background job. The kernel stops such a process if it
/// reads the terminal.
pub fn in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// Returns the size of the caller's window, or 80 by 24 if that is unknown.
pub fn size() -> WindowSize {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => WindowSize {
            rows: size.ws_row,
            columns: size.ws_col,
        },
        _ => WindowSize {
            rows: 24,
            columns: 80,
        },
    }
}

/// Returns whether standard error is a terminal in raw mode.
pub fn stderr_is_raw() -> bool {
    IN_RAW_MODE.load(Ordering::Relaxed) && io::stderr().is_terminal()
}

/// Discards input that the terminal has received and nobody has read yet.
pub fn discard_pending_input() {
    if let Err(error) = termios::tcflush(io::stdin(), QueueSelector::IFlush) {
        debug!(%error, "cannot discard pending terminal input");
    }
}

/// Resets the modes that a full-screen program sets, when the user disconnects before the program
/// can reset them itself.
pub fn reset_modes() {
    // Saving the cursor first keeps it in place if the alternate screen is not in use.
    const USE_MAIN_SCREEN: &str = "\x1b7\x1b[r\x1b[?1049l\x1b8";
    // Turns off application keys, mouse and focus reports, bracketed paste and keyboard protocols.
    const RESET_INPUT_MODES: &str = "\x1b[?1;1000;1002;1003;1004;1006;2004l\x1b>\x1b[<99u\x1b[>4m";
    // Resets the colours, shows the cursor, and starts a new line.
    const RESET_OUTPUT_MODES: &str = "\x1b[m\x1b[?25h\r\n";
    // Fails only for a terminal that has been closed.
    _ = io::stdout().write_all(
        [USE_MAIN_SCREEN, RESET_INPUT_MODES, RESET_OUTPUT_MODES]
            .concat()
            .as_bytes(),
    );
}

/// Keeps the terminal in raw mode, where every key goes to the guest, including Ctrl-C and Ctrl-Z.
/// Holds the original settings, and restores them when dropped.
pub struct RawMode(Termios);

impl RawMode {
    /// Puts the terminal on standard input into raw mode, until the result is dropped.
    pub fn enter() -> io::Result<Self> {
        let original = termios::tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        IN_RAW_MODE.store(true, Ordering::Relaxed);
        Ok(Self(original))
    }

    /// Restores line editing for belljar's own prompts, until the result is dropped. Ctrl-C sends
    /// no signal meanwhile. Also starts a new line.
    pub fn suspend(&self) -> io::Result<Suspended> {
        let raw = termios::tcgetattr(io::stdin())?;
        let mut line_mode = self.0.clone();
        // Ctrl-C at a question must not stop the command.
        line_mode.local_modes.remove(LocalModes::ISIG);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &line_mode)?;
        // The guest may have enabled a keyboard mode that sends keys as escape sequences. Push the
        // plain mode on the terminal's stack of keyboard modes. `Suspended` pops it.
        io::stderr().write_all(b"\x1b[>0u\n")?;
        Ok(Suspended(raw))
    }
}

/// A pause in [`RawMode`]. Holds the raw settings, and restores them when dropped.
pub struct Suspended(Termios);

impl Drop for Suspended {
    fn drop(&mut self) {
        // These fail only for a terminal that has been closed.
        _ = io::stderr().write_all(b"\x1b[<u");
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Fails only for a terminal that has been closed.
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        IN_RAW_MODE.store(false, Ordering::Relaxed);
    }
}
