//! Reads a secret on the host: from a variable, a file or a command, and again when it changes.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use belljar_policy::{SecretKind, SecretSource, SecretSpec};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::error::SecretFault;

pub(super) type Env = Arc<HashMap<String, String>>;

const MAX_SOURCE_BYTES: u64 = 1 << 20;
/// A command's output is reused for this many times as long as the command took. A cheap command
/// is thus always fresh, and one that calls a server or prompts the user runs seldom.
const REUSE_FACTOR: u32 = 50;
/// A command that has given a new value this many times in a row mints one on each run. Every value
/// has to be remembered, so such a command's output is reused for as long as any.
const MINTING_RUNS: u32 = 8;
const MAX_REUSE: Duration = Duration::from_mins(5);

/// Secret text. It has no `Debug` or `Display`, so it cannot end up in a message by accident.
#[derive(Clone, PartialEq, Eq, serde::Deserialize)]
pub(super) struct Sensitive(String);

impl Sensitive {
    /// Drops the white space that editors and `echo` leave round a value.
    pub fn new(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim().to_owned())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

pub(super) struct Source {
    pub from: SecretSource,
    pub env: Env,
    field: Option<String>,
    deadline: Duration,
    output: Mutex<Option<Output>>,
    stale: AtomicBool,
}

/// What a command gave when it last ran.
struct Output {
    text: Sensitive,
    reused_until: Instant,
    changes_in_a_row: u32,
}

/// The file that `spec` is read from, if it is one, given the host's variables.
///
/// A relative path starts at the policy file that holds it. A Google account's variable may name
/// a file, as `GOOGLE_APPLICATION_CREDENTIALS` does.
pub fn secret_file(spec: &SecretSpec, env: &HashMap<String, String>) -> Option<PathBuf> {
    match &spec.source {
        SecretSource::File(path) => Some(match (path.strip_prefix("~"), env.get("HOME")) {
            (Ok(rest), Some(home)) => Path::new(home).join(rest),
            _ => {
                let policy_dir = spec
                    .origin
                    .file
                    .as_deref()
                    .and_then(|file| Path::new(file).parent());
                policy_dir.unwrap_or(Path::new("")).join(path)
            }
        }),
        SecretSource::Variable(name) if spec.kind == SecretKind::Google => {
            // Whatever could be a damaged key must not be taken for a path, which errors quote.
            env.get(name)
                .map(PathBuf::from)
                .filter(|path| path.is_file())
        }
        _ => None,
    }
}

impl Source {
    pub fn new(spec: &SecretSpec, env: Env, deadline: Duration) -> Self {
        let file = secret_file(spec, &env);
        Self {
            from: file.map_or_else(|| spec.source.clone(), SecretSource::File),
            env,
            field: spec.field.clone(),
            deadline,
            output: Mutex::default(),
            stale: false.into(),
        }
    }

    /// The present value.
    pub async fn read(&self) -> Result<Sensitive, SecretFault> {
        let mut text = match &self.from {
            SecretSource::Variable(name) => self.variable(name)?,
            SecretSource::File(path) => read_file(path, self.deadline).await?,
            SecretSource::Command(words) => {
                let output = timeout(self.deadline, self.output_of(words)).await;
                output.map_err(|_| SecretFault::TimedOut(self.deadline))??
            }
            _ => return Err(SecretFault::Malformed("the proxy does not know its source")),
        };
        if let Some(pointer) = &self.field {
            let json: Option<serde_json::Value> = serde_json::from_str(text.expose()).ok();
            let value = json
                .as_ref()
                .and_then(|json| json.pointer(pointer)?.as_str());
            text = Sensitive::new(value.ok_or_else(|| SecretFault::NoField(pointer.clone()))?);
        }
        if text.expose().is_empty() {
            Err(SecretFault::Empty)
        } else {
            Ok(text)
        }
    }

    pub fn variable(&self, name: &str) -> Result<Sensitive, SecretFault> {
        let value = self.env.get(name).filter(|value| !value.is_empty());
        value
            .map(|value| Sensitive::new(value))
            .ok_or_else(|| SecretFault::Unset(name.to_owned()))
    }

    /// A server has rejected the value, so a command runs again for the next request.
    pub fn expire(&self) {
        self.stale.store(true, Relaxed);
    }

    async fn output_of(&self, words: &[String]) -> Result<Sensitive, SecretFault> {
        // Held over the run, so that a burst of requests starts the command once.
        let mut last = self.output.lock().await;
        if self.stale.swap(false, Relaxed)
            && let Some(last) = &mut *last
        {
            last.reused_until = Instant::now();
        }
        if let Some(last) = last
            .as_ref()
            .filter(|last| Instant::now() < last.reused_until)
        {
            return Ok(last.text.clone());
        }
        let started = Instant::now();
        let text = self.run(words).await?;
        let changed = last.as_ref().filter(|last| last.text != text);
        let changes_in_a_row = changed.map_or(0, |last| last.changes_in_a_row.saturating_add(1));
        let reuse = match changes_in_a_row {
            MINTING_RUNS.. => MAX_REUSE,
            _ => (started.elapsed() * REUSE_FACTOR).min(MAX_REUSE),
        };
        *last = Some(Output {
            text: text.clone(),
            reused_until: Instant::now() + reuse,
            changes_in_a_row,
        });
        Ok(text)
    }

    async fn run(&self, words: &[String]) -> Result<Sensitive, SecretFault> {
        let (program, arguments) = words.split_first().ok_or(SecretFault::Empty)?;
        let failed = |error| SecretFault::Spawn(program.clone(), error);
        let mut child = Command::new(program)
            .args(arguments)
            .env_clear()
            .envs(self.env.iter())
            // Never the workspace: git, npm and others would obey files that the guest wrote there.
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(failed)?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
        let (stdout, stderr) = child
            .stdout
            .take()
            .zip(child.stderr.take())
            .ok_or(SecretFault::Empty)?;
        let (stdout, stderr) =
            tokio::try_join!(read_all(stdout), read_all(stderr)).map_err(failed)?;
        let status = child.wait().await.map_err(failed)?;
        group.0 = None;
        if !status.success() {
            let stderr = String::from_utf8_lossy(&stderr);
            let last_words = stderr.trim().lines().last().map(crate::audit::printable);
            return Err(SecretFault::Failed(status, last_words.map(Into::into)));
        }
        text(&stdout)
    }
}

/// Ends a command that is given up on, with whatever it started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            // It fails only if they have all ended.
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

async fn read_file(path: &Path, deadline: Duration) -> Result<Sensitive, SecretFault> {
    let read = timeout(deadline, async {
        read_all(tokio::fs::File::open(path).await?).await
    });
    let bytes = read.await.unwrap_or_else(|late| Err(late.into()));
    text(&bytes.map_err(|error| SecretFault::File(path.to_owned(), error))?)
}

async fn read_all(from: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if from
        .take(MAX_SOURCE_BYTES + 1)
        .read_to_end(&mut bytes)
        .await? as u64
        > MAX_SOURCE_BYTES
    {
        return Err(io::Error::other("it gives more than 1 MiB"));
    }
    Ok(bytes)
}

fn text(bytes: &[u8]) -> Result<Sensitive, SecretFault> {
    str::from_utf8(bytes)
        .map(Sensitive::new)
        .map_err(|_| SecretFault::Malformed("it is not UTF-8 text"))
}
