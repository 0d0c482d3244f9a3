//! Performs a desktop request, which is a guest's request to open a URL in the host's browser or to
//! copy text to the host's clipboard.

use std::io::{self, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use belljar::Dirs;
use belljar::desktop::Request;
use tracing::debug;

/// Each clipboard program, with its arguments and the variable that names its display.
const CLIPBOARD_PROGRAMS: [(&str, &[&str], &str); 3] = [
    ("wl-copy", &[], "WAYLAND_DISPLAY"),
    ("xclip", &["-selection", "clipboard"], "DISPLAY"),
    ("xsel", &["--clipboard", "--input"], "DISPLAY"),
];

/// Opens the URL or copies the text. The user must have approved `request`.
pub fn perform(dirs: &Dirs, request: &Request) -> Result<()> {
    match request {
        Request::Open { url } => open_url(dirs, url),
        Request::Copy { text } => copy_to_clipboard(dirs, text),
        _ => bail!("this version of belljar does not support that request"),
    }
}

/// Starts `xdg-open` for `url`, and returns without waiting to see whether it succeeds.
fn open_url(dirs: &Dirs, url: &str) -> Result<()> {
    let mut child = host_command(dirs, "xdg-open", &[url])
        .stdin(Stdio::null())
        .spawn()
        .context("cannot run xdg-open. Open the address above yourself")?;
    // xdg-open may run as long as the browser does, so another thread waits for it.
    std::thread::spawn(move || match child.wait() {
        Ok(status) => debug!(%status, "xdg-open exited"),
        Err(error) => debug!(%error, "cannot wait for xdg-open"),
    });
    Ok(())
}

/// Copies `text` with a clipboard program, or through the terminal if none can be started.
fn copy_to_clipboard(dirs: &Dirs, text: &str) -> Result<()> {
    let Some(mut child) = spawn_clipboard_program(dirs) else {
        // OSC 52 asks the terminal to set the clipboard, which also works over SSH.
        write!(io::stderr(), "\x1b]52;c;{}\x07", STANDARD.encode(text))?;
        return Ok(());
    };
    if let Some(mut stdin) = child.stdin.take() {
        stdin
            .write_all(text.as_bytes())
            .context("cannot copy the text to the clipboard")?;
    }
    ensure!(
        child.wait()?.success(),
        "the host's clipboard program failed"
    );
    Ok(())
}

/// Starts the first clipboard program that is installed and has a display.
fn spawn_clipboard_program(dirs: &Dirs) -> Option<Child> {
    for (program, arguments, display_variable) in CLIPBOARD_PROGRAMS {
        if std::env::var_os(display_variable).is_none_or(|value| value.is_empty()) {
            continue;
        }
        let mut command = host_command(dirs, program, arguments);
        match command.stdin(Stdio::piped()).spawn() {
            Ok(child) => return Some(child),
            Err(error) => debug!(%error, program, "cannot start a clipboard program"),
        }
    }
    None
}

/// Returns a command for a host program, whose output is discarded. The guest controls the
/// workspace's files, so the command runs in `/`, and its PATH has no directory that a guest can
/// write.
fn host_command(dirs: &Dirs, program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).current_dir("/");
    // Filter PATH again, because a volume may have been shared since this process started.
    command.env("PATH", dirs.search_path(".".as_ref()));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}
