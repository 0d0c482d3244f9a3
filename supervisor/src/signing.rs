//! Signs the guest's commits and tags with the user's key, which stays on the host.
//!
//! The guest sends only the content to sign. The host signs nothing but a commit or a tag object, so
//! the signature is of no use as a login, a push certificate or a release file's signature.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::mem::{Discriminant, discriminant};
use std::process::Stdio;
use std::time::Duration;

use belljar_protocol::ListenAddress;
use belljar_protocol::git::{SIGNED, SKIPPED, SOCKET};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::time::timeout;
use tracing::{debug, info};

use crate::dirs::Dirs;
use crate::error::Result;
use crate::event::{EventSink, RunEvent};
use crate::guest::{Guest, Stream};
use crate::spec::{ProxyEnv, Signer, Signing, SigningKey, Spec};
use crate::state::Staging;

const MAX_OBJECT_BYTES: usize = 4 << 20;
/// Requests are served one at a time. This leaves time to type a PIN or to touch a key.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const NOT_AN_OBJECT: &str = "the host signs only commits and tags, of up to 4 MiB";
const FAILED: &str = "the host could not sign, and has told the user why";

/// Answers one guest's requests.
struct Service {
    /// `None` if signing is skipped.
    signer: Option<Signer>,
    env: ProxyEnv,
    dirs: Dirs,
    events: EventSink,
    /// The kinds of event that have been sent. Each is sent once, so a guest cannot flood the user.
    reported: HashSet<Discriminant<RunEvent>>,
}

/// Listens on the guest's signing socket, and returns the task that serves it. Returns `None` if the
/// guest's git does not ask for signatures.
pub(crate) async fn listen(
    spec: &Spec,
    guest: &Guest,
    events: &EventSink,
) -> Result<Option<impl Future<Output = ()> + use<>>> {
    let signer = match &spec.guest.signing {
        Signing::Off => return Ok(None),
        Signing::Skip => None,
        Signing::Host(signer) => Some(signer.clone()),
    };
    let mut service = Service {
        signer,
        env: spec.proxy_env.clone(),
        dirs: spec.dirs.clone(),
        events: events.clone(),
        reported: HashSet::new(),
    };
    let mut connections = guest.listen(ListenAddress::Socket(SOCKET.into())).await?;
    Ok(Some(async move {
        while let Some(stream) = connections.recv().await {
            match timeout(REQUEST_TIMEOUT, service.serve(stream)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => debug!(%error, "a signing request's connection failed"),
                Err(_) => debug!("a signing request timed out"),
            }
        }
    }))
}

impl Service {
    /// Reads one object from the guest, and replies.
    async fn serve(&mut self, mut stream: Stream) -> io::Result<()> {
        let mut object = Vec::new();
        let limit = MAX_OBJECT_BYTES as u64 + 1;
        (&mut stream).take(limit).read_to_end(&mut object).await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
        let reply = self.reply(&object).await;
        stream.write_all(&reply).await?;
        stream.shutdown().await
    }

    async fn reply(&mut self, object: &[u8]) -> Vec<u8> {
        if object.len() > MAX_OBJECT_BYTES || !is_commit_or_tag(object) {
            debug!("refused to sign something that is no commit or tag");
            return NOT_AN_OBJECT.into();
        }
        let Some(signer) = &self.signer else {
            self.report_once(RunEvent::SigningSkipped);
            return SKIPPED.into();
        };
        match self.sign(signer, object).await {
            Ok(signature) => {
                info!("signed a commit or a tag for the guest");
                self.report_once(RunEvent::SignedOnHost);
                [SIGNED.as_bytes(), &signature].concat()
            }
            Err(error) => {
                let cause = format!("{}: {error}", signer.program.display());
                self.report_once(RunEvent::SigningFailed { cause });
                FAILED.into()
            }
        }
    }

    fn report_once(&mut self, event: RunEvent) {
        if self.reported.insert(discriminant(&event)) {
            self.events.send(event);
        }
    }

    /// Runs the signer in an empty directory, with the arguments that git would give it.
    async fn sign(&self, signer: &Signer, object: &[u8]) -> io::Result<Vec<u8>> {
        let scratch = self.dirs.private_dir("scratch").map_err(io::Error::other)?;
        let dir = Staging::new(&scratch)?;
        let file = dir.path().join("object");
        fs::write(&file, object)?;

        let mut command = Command::new(&signer.program);
        command.current_dir(dir.path()).kill_on_drop(true);
        // The guest has the terminal, so a passphrase must be asked for in a window.
        command.env_clear().envs(&self.env.0).env_remove("GPG_TTY");
        command.env("SSH_ASKPASS_REQUIRE", "force");
        command.stdin(Stdio::null());
        let ssh_options = ["-Y", "sign", "-n", "git", "-f"];
        match &signer.key {
            SigningKey::Gpg(id) => command
                .args(["--status-fd=2", "-bsau", id])
                .stdin(File::open(&file)?),
            SigningKey::SshFile(key) => command.args(ssh_options).arg(key).arg(&file),
            SigningKey::SshPublic(text) => {
                let key = dir.path().join("key");
                fs::write(&key, text)?;
                command.args(ssh_options).arg(key).arg("-U").arg(&file)
            }
        };

        let output = command.output().await?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let last_line = stderr.lines().rfind(|line| !line.starts_with("[GNUPG:]"));
            return Err(io::Error::other(last_line.unwrap_or("it failed")));
        }
        match signer.key {
            SigningKey::Gpg(_) => Ok(output.stdout),
            _ => fs::read(file.with_added_extension("sig")),
        }
    }
}

/// Returns whether `object` starts with the headers of a commit or of a tag (gitformat-signature(5)).
fn is_commit_or_tag(object: &[u8]) -> bool {
    let mut lines = object.split(|&byte| byte == b'\n').peekable();
    let mut header = |name: &str, is_valid: fn(&[u8]) -> bool| {
        let matches = |line: &&[u8]| {
            let value = line.strip_prefix(name.as_bytes());
            value.is_some_and(|it| it.strip_prefix(b" ").is_some_and(is_valid))
        };
        lines.next_if(matches).is_some()
    };
    let has_headers = if header("tree", is_object_id) {
        while header("parent", is_object_id) {}
        header("author", is_identity) && header("committer", is_identity)
    } else {
        header("object", is_object_id)
            && header("type", |kind| {
                matches!(kind, b"commit" | b"tree" | b"blob" | b"tag")
            })
            && header("tag", |name| !name.is_empty())
            && header("tagger", is_identity)
    };
    // Git allows no NUL in these, and a zip archive can follow any prefix.
    has_headers && !object.contains(&0)
}

fn is_object_id(text: &[u8]) -> bool {
    [40, 64].contains(&text.len()) && text.iter().all(u8::is_ascii_hexdigit)
}

/// Returns whether `text` has the form `NAME <ADDRESS> SECONDS ZONE`.
fn is_identity(text: &[u8]) -> bool {
    let is_number = |word: &[u8]| !word.is_empty() && word.iter().all(u8::is_ascii_digit);
    let mut words = text.rsplitn(3, |&byte| byte == b' ');
    matches!(words.next(), Some([b'+' | b'-', zone @ ..]) if is_number(zone))
        && words.next().is_some_and(is_number)
        && words.next().is_some_and(|who| who.ends_with(b">"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_commits_and_tags() {
        let id = "a".repeat(40);
        let who = "A B <a@b.test> 1700000000 +0100";
        let commit = format!("tree {id}\nparent {id}\nauthor {who}\ncommitter {who}\n\nOne\n");
        let tag = format!("object {id}\ntype commit\ntag v1\ntagger {who}\n\nOne\n");
        assert!(is_commit_or_tag(commit.as_bytes()));
        assert!(is_commit_or_tag(tag.as_bytes()));
        for other in [
            String::new(),
            format!("certificate version 0.1\npusher {who}\n"),
            format!("tree {id}\n\n{id}  release.tar\n"),
            format!("\n{commit}"),
            format!("{commit}\0"),
            commit.replace("committer", "x"),
            tag.replace("+0100", "x"),
        ] {
            assert!(!is_commit_or_tag(other.as_bytes()), "{other}");
        }
    }
}
