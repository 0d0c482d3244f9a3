//! Stands in for `xdg-open` and the clipboard programs. Each asks the host, where the user decides.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use belljar_protocol::desktop::{ACCEPTED, COPY, OPEN, SOCKET};

use crate::mounts;

/// This program, where every user can run it.
const AGENT: &str = "/run/belljar/agent";
const PROGRAMS: &str = "/usr/local/bin";
const OPENERS: [&str; 3] = ["xdg-open", "sensible-browser", "x-www-browser"];
const COPIERS: [&str; 4] = ["pbcopy", "wl-copy", "xclip", "xsel"];

/// Gives this program the others' names, where the image has not taken them.
pub fn install() -> Result<()> {
    fs::create_dir_all(Path::new(AGENT).with_file_name(""))?;
    File::create(AGENT)?;
    rustix::mount::mount_bind("/proc/self/exe", AGENT).context("publish the agent")?;
    let programs = Path::new(PROGRAMS);
    let nearest = programs.ancestors().find(|directory| directory.exists());
    if nearest.is_some_and(mounts::is_guests_own) && fs::create_dir_all(programs).is_ok() {
        for name in OPENERS.iter().chain(&COPIERS) {
            // A kept disk has the link already, and a full one can do without.
            let _ = symlink(AGENT, programs.join(name));
        }
    }
    Ok(())
}

/// Does the work of the program that this one was started as, if that is one of them.
pub fn stand_in() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let called = PathBuf::from(arguments.next()?);
    let name = *OPENERS
        .iter()
        .chain(&COPIERS)
        .find(|name| called.ends_with(name))?;
    let arguments: Vec<OsString> = arguments.collect();
    let result = match for_guests_display(name) {
        Some(real) => Err(Command::new(real).args(arguments).exec().into()),
        None if OPENERS.contains(&name) => open(&arguments),
        None => copy(name, &arguments),
    };
    Some(result.map_or_else(
        |error| {
            eprintln!("{name}: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

/// The real program, in a guest that has a display of its own, such as Xvfb.
fn for_guests_display(name: &str) -> Option<PathBuf> {
    std::env::var_os("DISPLAY").or_else(|| std::env::var_os("WAYLAND_DISPLAY"))?;
    Some(Path::new("/usr/bin").join(name)).filter(|real| real.exists())
}

fn open(arguments: &[OsString]) -> Result<()> {
    match arguments {
        [url] => ask(OPEN, url.as_encoded_bytes()),
        _ => bail!("give one http or https URL"),
    }
}

fn copy(name: &str, arguments: &[OsString]) -> Result<()> {
    let arguments: Vec<_> = arguments.iter().map(|a| a.to_string_lossy()).collect();
    let pastes = |argument: &str| match (name, argument.strip_prefix('-')) {
        ("xclip", Some(option)) => matches!(option, "o" | "out"),
        ("xsel", Some(option)) => {
            option == "-output" || !option.starts_with('-') && option.contains('o')
        }
        _ => false,
    };
    if arguments.iter().any(|argument| pastes(argument)) {
        bail!("a belljar sandbox cannot read the user's clipboard. Ask the user to paste");
    }
    // Options may have values, so only what stands without any is surely the text or its file.
    let plain = !arguments.is_empty() && arguments.iter().all(|word| !word.starts_with('-'));
    let last_file = arguments
        .last()
        .filter(|word| name == "xclip" && Path::new(&***word).is_file());
    match last_file {
        Some(path) => ask(COPY, File::open(&**path)?),
        None if name == "wl-copy" && plain => ask(COPY, arguments.join(" ").as_bytes()),
        None => ask(COPY, io::stdin()),
    }
}

fn ask(verb: &str, mut payload: impl Read) -> Result<()> {
    // The host's patience is short, and a pipe may be slow.
    let mut request = verb.as_bytes().to_vec();
    payload.read_to_end(&mut request)?;
    let mut host = UnixStream::connect(SOCKET).context("reach the host")?;
    // The host stops reading what is too long, and says so.
    let _ = host
        .write_all(&request)
        .and_then(|()| host.shutdown(Shutdown::Write));
    let mut reply = String::new();
    let read = host.read_to_string(&mut reply);
    match reply.as_str() {
        ACCEPTED => {
            eprintln!("belljar: {ACCEPTED}");
            Ok(())
        }
        "" => read
            .map_err(Into::into)
            .and_then(|_| bail!("the host did not answer")),
        refusal => bail!("{refusal}"),
    }
}
