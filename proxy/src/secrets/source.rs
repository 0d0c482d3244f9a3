//! Reads a secret on the host, from a variable, a file or a command. Files and commands are read
//! again, so a secret can rotate while the sandbox runs.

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
use tracing::debug;

use crate::error::SecretError;

pub(super) type Env = Arc<HashMap<String, String>>;

const MAX_SOURCE_BYTES: u64 = 1 << 20;
/// A command's output is cached for this many times as long as the command took. So a cheap
/// command's output is always fresh, and a command that calls a server or prompts the user seldom
/// runs.
const CACHE_TIME_FACTOR: u32 = 50;
/// A command that returns a new value this many times in a row is taken to create one on every run.
/// The proxy has to remember every value, to remove it from responses, so such output is cached for
/// the maximum time.
const MAX_CHANGES_IN_A_ROW: u32 = 8;
const MAX_CACHE_TIME: Duration = Duration::from_mins(5);

/// Secret text. It has no `Debug` or `Display`, so it cannot end up in a message by accident.
#[derive(Clone, PartialEq, Eq, serde::Deserialize)]
pub(super) struct Sensitive(String);

impl Sensitive {
    /// Trims the byte order mark and white space that editors and `echo` leave around a value.
    pub fn new(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim().to_owned())
    }

    /// Returns the secret text, which must not reach a log or a message.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

/// The place that one secret is read from.
pub(super) struct Source {
    pub from: SecretSource,
    pub env: Env,
    /// A JSON pointer to the value, if the source is JSON.
    field: Option<String>,
    time_limit: Duration,
    output: Mutex<Option<CachedOutput>>,
    /// Whether the cached output must not be used again.
    stale: AtomicBool,
}

/// The cached output of a command's last run.
struct CachedOutput {
    text: Sensitive,
    expires: Instant,
    changes_in_a_row: u32,
}

/// Returns the file that `spec` is read from, if its source is a file. `env` is the host's
/// environment.
///
/// A relative path is resolved from the directory of the policy file. A Google account's variable
/// may name a file, as `GOOGLE_APPLICATION_CREDENTIALS` does.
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
            // Only an existing file counts. A damaged key must not be taken for a path, because
            // errors quote paths.
            env.get(name)
                .map(PathBuf::from)
                .filter(|path| path.is_file())
        }
        _ => None,
    }
}

impl Source {
    /// Returns the source for `spec`, without reading it. `time_limit` applies to each read of a
    /// file and each run of a command.
    pub fn new(spec: &SecretSpec, env: Env, time_limit: Duration) -> Self {
        let file = secret_file(spec, &env);
        Self {
            from: file.map_or_else(|| spec.source.clone(), SecretSource::File),
            env,
            field: spec.field.clone(),
            time_limit,
            output: Mutex::default(),
            stale: false.into(),
        }
    }

    /// Returns the secret's current value, or the string at `field` if the source is JSON. A file
    /// is read each time, and a command runs unless its output is cached. Fails on a timeout or an
    /// empty value.
    pub async fn read(&self) -> Result<Sensitive, SecretError> {
        let mut text = match &self.from {
            SecretSource::Variable(name) => self.variable(name)?,
            SecretSource::File(path) => read_file(path, self.time_limit).await?,
            SecretSource::Command(command) => {
                match timeout(self.time_limit, self.cached_output(command)).await {
                    Ok(output) => output?,
                    Err(_) => return Err(SecretError::TimedOut(self.time_limit)),
                }
            }
            _ => return Err(SecretError::Malformed("the proxy does not know its source")),
        };

        if let Some(pointer) = &self.field {
            // The parse error is dropped, since it could quote the secret.
            let json: Option<serde_json::Value> = serde_json::from_str(text.expose()).ok();
            let value = json
                .as_ref()
                .and_then(|json| json.pointer(pointer)?.as_str());
            text = Sensitive::new(value.ok_or_else(|| SecretError::NoField(pointer.clone()))?);
        }
        if text.expose().is_empty() {
            Err(SecretError::Empty)
        } else {
            Ok(text)
        }
    }

    /// Returns one of the host's variables. An empty variable counts as unset.
    pub fn variable(&self, name: &str) -> Result<Sensitive, SecretError> {
        let value = self.env.get(name).filter(|value| !value.is_empty());
        value
            .map(|value| Sensitive::new(value))
            .ok_or_else(|| SecretError::Unset(name.to_owned()))
    }

    /// Makes the next read run the command again. Call this after a server has rejected the value.
    pub fn invalidate(&self) {
        self.stale.store(true, Relaxed);
    }

    /// Returns the command's cached output. If that has expired, runs the command and caches the
    /// new output. Waits if another request is running the command.
    async fn cached_output(&self, command: &[String]) -> Result<Sensitive, SecretError> {
        // The lock is held while the command runs, so that a burst of requests starts it once.
        let mut last = self.output.lock().await;
        if self.stale.swap(false, Relaxed)
            && let Some(last) = &mut *last
        {
            last.expires = Instant::now();
        }
        if let Some(last) = &*last
            && Instant::now() < last.expires
        {
            return Ok(last.text.clone());
        }

        let started = Instant::now();
        let text = self.run(command).await?;
        let changes_in_a_row = match &*last {
            Some(last) if last.text != text => last.changes_in_a_row.saturating_add(1),
            _ => 0,
        };
        let cache_time = if changes_in_a_row >= MAX_CHANGES_IN_A_ROW {
            MAX_CACHE_TIME
        } else {
            (started.elapsed() * CACHE_TIME_FACTOR).min(MAX_CACHE_TIME)
        };
        *last = Some(CachedOutput {
            text: text.clone(),
            expires: Instant::now() + cache_time,
            changes_in_a_row,
        });
        Ok(text)
    }

    /// Runs the command in `/`, with the host's environment and no stdin, and returns its trimmed
    /// stdout. Fails if it does not exit with 0. Dropping the future kills its process group.
    async fn run(&self, command: &[String]) -> Result<Sensitive, SecretError> {
        let (program, arguments) = command.split_first().ok_or(SecretError::Empty)?;
        let failed = |error| SecretError::Spawn(program.clone(), error);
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
        let mut group = KillGroupOnDrop(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));

        let (stdout, stderr) = child
            .stdout
            .take()
            .zip(child.stderr.take())
            .ok_or(SecretError::Empty)?;
        let (stdout, stderr) =
            tokio::try_join!(read_all(stdout), read_all(stderr)).map_err(failed)?;
        let status = child.wait().await.map_err(failed)?;
        group.0 = None;

        if !status.success() {
            debug!(%status, "a secret's command failed");
            let stderr = String::from_utf8_lossy(&stderr);
            let last_line = stderr.trim().lines().last().map(crate::audit::printable);
            return Err(SecretError::Failed(status, last_line.map(Into::into)));
        }
        decode_text(&stdout)
    }
}

/// Kills a command's process group on drop, unless the id has been cleared.
struct KillGroupOnDrop(Option<Pid>);

impl Drop for KillGroupOnDrop {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            // This fails only if all the processes have already ended.
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Returns a file's trimmed text. Fails if it is too large, is not UTF-8, or takes longer than
/// `time_limit` to read.
async fn read_file(path: &Path, time_limit: Duration) -> Result<Sensitive, SecretError> {
    let read = timeout(time_limit, async {
        read_all(tokio::fs::File::open(path).await?).await
    });
    let bytes = read.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    decode_text(&bytes.map_err(|error| SecretError::File(path.to_owned(), error))?)
}

/// Reads `from` to its end. Fails after more than [`MAX_SOURCE_BYTES`].
async fn read_all(from: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut limited = from.take(MAX_SOURCE_BYTES + 1);
    limited.read_to_end(&mut bytes).await?;
    if bytes.len() as u64 > MAX_SOURCE_BYTES {
        return Err(io::Error::other("it gives more than 1 MiB"));
    }
    Ok(bytes)
}

/// Returns `bytes` as trimmed text. Fails unless they are UTF-8.
fn decode_text(bytes: &[u8]) -> Result<Sensitive, SecretError> {
    str::from_utf8(bytes)
        .map(Sensitive::new)
        .map_err(|_| SecretError::Malformed("it is not UTF-8 text"))
}
