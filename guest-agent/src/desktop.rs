//! Replacements for `xdg-open` and the clipboard programs, which let a program in the guest open a
//! URL or copy text on the user's desktop.
//!
//! Each replacement is a symlink to this binary. It sends a request to the host, where the user
//! approves or refuses the request.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use belljar_protocol::desktop::{ACCEPTED, COPY, OPEN, SOCKET};
use tracing::{debug, warn};

use crate::mounts;

/// A bind mount of this binary, at a path where every user can run it.
pub const PUBLIC_BINARY: &str = "/run/belljar/agent";
const LINK_DIRECTORY: &str = "/usr/local/bin";
const URL_OPENERS: [&str; 3] = ["xdg-open", "sensible-browser", "x-www-browser"];
const CLIPBOARD_PROGRAMS: [&str; 4] = ["pbcopy", "wl-copy", "xclip", "xsel"];

/// Bind-mounts this binary at [`PUBLIC_BINARY`], and links each program's name in
/// [`LINK_DIRECTORY`] to it. An existing file is left alone, and a link that cannot be made is only
/// logged.
///
/// Makes no links if that directory is in a share (a directory of the host), where they would be
/// written to the host.
pub fn install() -> Result<()> {
    let binary = Path::new(PUBLIC_BINARY);
    fs::create_dir_all(binary.with_file_name(""))?;
    File::create(binary)?;
    mounts::bind(Path::new("/proc/self/exe"), binary).context("mount the guest agent's binary")?;

    let directory = Path::new(LINK_DIRECTORY);
    let existing_ancestor = directory.ancestors().find(|path| path.exists());
    if !existing_ancestor.is_some_and(mounts::is_outside_shares) {
        debug!("no desktop programs are installed, because {LINK_DIRECTORY} is in a share");
        return Ok(());
    }
    // The sandbox can run without these programs, for example when its disk is full.
    if let Err(error) = fs::create_dir_all(directory) {
        warn!(%error, "cannot create {LINK_DIRECTORY}");
        return Ok(());
    }
    for name in URL_OPENERS.iter().chain(&CLIPBOARD_PROGRAMS) {
        // The link exists already if the sandbox's disk was kept from an earlier start.
        if let Err(error) = symlink(binary, directory.join(name))
            && error.kind() != ErrorKind::AlreadyExists
        {
            warn!(%error, name, "cannot link a desktop program");
        }
    }
    Ok(())
}

/// Acts as the desktop program whose name this binary was invoked by, and returns the exit code.
/// Success means that the host will ask the user, not that the user agreed. Returns `None` if the
/// binary was invoked by any other name.
///
/// If the guest has a display of its own, this executes the image's real program instead.
pub fn run_if_invoked() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let invoked_as = PathBuf::from(arguments.next()?);
    let name = *URL_OPENERS
        .iter()
        .chain(&CLIPBOARD_PROGRAMS)
        .find(|name| invoked_as.ends_with(name))?;
    let arguments: Vec<OsString> = arguments.collect();

    let result = match real_program_for_display(name) {
        Some(real) => Err(Command::new(real).args(arguments).exec().into()),
        None if URL_OPENERS.contains(&name) => open_url(&arguments),
        None => copy_to_clipboard(name, &arguments),
    };
    if let Err(error) = result {
        eprintln!("{name}: {error:#}");
        return Some(ExitCode::FAILURE);
    }
    Some(ExitCode::SUCCESS)
}

/// Returns the image's own program called `name`, if it exists and the guest has a display of its
/// own, such as Xvfb.
fn real_program_for_display(name: &str) -> Option<PathBuf> {
    let is_set = |variable| std::env::var_os(variable).is_some();
    let has_display = is_set("DISPLAY") || is_set("WAYLAND_DISPLAY");
    let real = Path::new("/usr/bin").join(name);
    (has_display && real.exists()).then_some(real)
}

/// Asks the host to open the URL that is the only argument. The host checks the URL.
fn open_url(arguments: &[OsString]) -> Result<()> {
    match arguments {
        [url] => send_request(OPEN, url.as_encoded_bytes()),
        _ => bail!("give one http or https URL"),
    }
}

/// Asks the host to copy the text that `program` would copy: a file, its arguments, or stdin. Fails
/// if the arguments ask to paste.
fn copy_to_clipboard(program: &str, arguments: &[OsString]) -> Result<()> {
    let arguments: Vec<String> = arguments
        .iter()
        .map(|argument| argument.to_string_lossy().into_owned())
        .collect();
    if arguments.iter().any(|word| is_paste_option(program, word)) {
        bail!("a belljar sandbox cannot read the user's clipboard. Ask the user to paste");
    }

    if program == "xclip"
        && let Some(path) = arguments.last()
        && Path::new(path).is_file()
    {
        return send_request(COPY, File::open(path)?);
    }
    // `wl-copy` copies its arguments. They are used only if none is an option, because an option's
    // value could not be told from the text.
    let has_options = arguments.iter().any(|word| word.starts_with('-'));
    if program == "wl-copy" && !arguments.is_empty() && !has_options {
        return send_request(COPY, arguments.join(" ").as_bytes());
    }
    send_request(COPY, io::stdin())
}

/// Returns whether `argument` tells `program` to print the clipboard.
fn is_paste_option(program: &str, argument: &str) -> bool {
    match (program, argument.strip_prefix('-')) {
        ("xclip", Some(option)) => matches!(option, "o" | "out"),
        ("xsel", Some(option)) => {
            option == "-output" || (!option.starts_with('-') && option.contains('o'))
        }
        _ => false,
    }
}

/// Sends `verb` and all of `payload` to the host, and prints a confirmation to stderr. Does not
/// wait for the user's decision. Fails with the host's reason if the host refuses the request.
fn send_request(verb: &str, mut payload: impl Read) -> Result<()> {
    // Read the payload before connecting, because a pipe may be slow and the host's timeout is
    // short.
    let mut request = verb.as_bytes().to_vec();
    payload.read_to_end(&mut request)?;

    let mut host = UnixStream::connect(SOCKET).context("connect to the host")?;
    // The write fails if the request is too long, and the host's reply then explains that.
    _ = host
        .write_all(&request)
        .and_then(|()| host.shutdown(Shutdown::Write));

    let mut reply = String::new();
    let read_result = host.read_to_string(&mut reply);
    match reply.as_str() {
        ACCEPTED => {
            eprintln!("belljar: {ACCEPTED}");
            Ok(())
        }
        "" => {
            read_result?;
            bail!("the host did not answer")
        }
        refusal => bail!("{refusal}"),
    }
}
