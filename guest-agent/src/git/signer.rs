//! Stands in for `gpg`, `gpgsm` and `ssh-keygen` when git signs, and asks the host for the
//! signature. Anything else that git asks of them, such as to verify, goes to the real program.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use belljar_protocol::git::{DIR, SIGNED, SKIPPED, SOCKET};

/// Acts as the signing program whose path this binary was invoked by, and returns the exit code.
/// Returns `None` if it was invoked by any other path.
pub fn run_if_invoked() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let invoked_as = PathBuf::from(arguments.next()?);
    let name = invoked_as.strip_prefix(DIR).ok()?;
    let arguments: Vec<OsString> = arguments.collect();

    let result = match arguments.as_slice() {
        [_, option, _key] if option == "-bsau" && !has_own_gpg_keys() => sign_like_gpg(),
        [_, verb, _, _, _, key, .., file] if verb == "sign" && !is_private_key(key.as_ref()) => {
            sign_like_ssh_keygen(file.as_ref())
        }
        _ => Err(Command::new(name).args(&arguments).exec())
            .with_context(|| format!("cannot run {}", name.display())),
    };
    if let Err(error) = result {
        eprintln!("belljar: {error:#}");
        return Some(ExitCode::FAILURE);
    }
    Some(ExitCode::SUCCESS)
}

/// Returns whether the guest has made or imported a secret key, as a project's tests may.
fn has_own_gpg_keys() -> bool {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let home = variable("GNUPGHOME").or_else(|| Some(variable("HOME")?.join(".gnupg")));
    let keys = home.and_then(|home| fs::read_dir(home.join("private-keys-v1.d")).ok());
    keys.is_some_and(|mut keys| keys.next().is_some())
}

/// Returns whether the guest has the private key at `path`, or beside that public one.
fn is_private_key(path: &Path) -> bool {
    let is_private = |path: &Path| fs::read(path).is_ok_and(|key| key.starts_with(b"-----BEGIN"));
    is_private(path) || is_private(&path.with_extension(""))
}

/// Signs stdin to stdout, and prints the status line that git looks for.
fn sign_like_gpg() -> Result<()> {
    let mut object = Vec::new();
    io::stdin().read_to_end(&mut object)?;
    io::stdout().write_all(&ask_host(&object)?)?;
    // Older versions of git want a line before it.
    eprintln!("[GNUPG:] BEGIN_SIGNING\n[GNUPG:] SIG_CREATED ");
    Ok(io::stdout().flush()?)
}

/// Signs `file` to `file.sig`.
fn sign_like_ssh_keygen(file: &Path) -> Result<()> {
    let signature = ask_host(&fs::read(file)?)?;
    Ok(fs::write(file.with_added_extension("sig"), signature)?)
}

/// Returns the host's signature of `object`. It is empty if the host does not sign, and git then
/// stores the object without one.
fn ask_host(object: &[u8]) -> Result<Vec<u8>> {
    let mut host = UnixStream::connect(SOCKET).context("cannot ask the host to sign")?;
    host.write_all(object)?;
    host.shutdown(Shutdown::Write)?;
    let mut reply = Vec::new();
    host.read_to_end(&mut reply)?;
    match reply.strip_prefix(SIGNED.as_bytes()) {
        Some(signature) => Ok(signature.to_vec()),
        None if reply == SKIPPED.as_bytes() => Ok(Vec::new()),
        None if reply.is_empty() => bail!("the host did not answer"),
        None => bail!("{}", String::from_utf8_lossy(&reply)),
    }
}
