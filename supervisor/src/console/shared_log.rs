//! The output log as several writers share it: a detached sandbox's main command, the commands that
//! run in the background, and the children that outlive any other command.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{Instrument, debug, info, warn};

use super::CHUNK_BYTES;
use super::log::{Chunk, Source, Writer};
use crate::error::{Error, Result};
use crate::guest::Stream;
use crate::process::{Command, Spawner};

/// The limit on the streams of one listener that are recorded at once. The guest opens them.
const MAX_LATE_STREAMS: usize = 256;

/// A sandbox's output log. Its file is created when it is first needed.
#[derive(Clone)]
pub(crate) struct SharedLog {
    dir: PathBuf,
    writer: Arc<Mutex<Option<Writer>>>,
}

impl SharedLog {
    /// Returns the log of the sandbox whose directory is `dir`.
    pub fn new(dir: &Path) -> Self {
        Self {
            dir: dir.into(),
            writer: Arc::default(),
        }
    }

    /// Creates the file, so that a reader finds it before there is any output.
    pub fn create(&self) -> Result<()> {
        self.with_writer(|_| Ok(()))
            .map_err(Error::file("open the log in", &self.dir))
    }

    fn with_writer(&self, write: impl FnOnce(&mut Writer) -> io::Result<()>) -> io::Result<()> {
        match &mut *self.writer.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(writer) => write(writer),
            none => write(none.insert(Writer::open(&self.dir)?)),
        }
    }

    pub(super) fn append(&self, chunk: &Chunk) {
        // A full disk loses some of the log, but must not stop the command.
        if let Err(error) = self.with_writer(|writer| writer.append(chunk)) {
            warn!(%error, "cannot write to the output log");
        }
    }

    /// Starts `command` with no input and with its output going here, and leaves a task that ends it
    /// after `time_limit`.
    pub async fn spawn_detached(
        self,
        spawner: &Spawner,
        command: Command,
        time_limit: Option<Duration>,
    ) -> Result<()> {
        self.create()?;
        let mut process = spawner.spawn(command.terminal(None)).await?;
        let task = async move {
            // This fails only if the process has closed its input or has ended already.
            let _ = process.stdin.shutdown().await;
            tokio::join!(
                self.clone().record(Source::Stdout, Some(process.stdout)),
                self.record(Source::Stderr, process.stderr),
                async {
                    let time_limit = time_limit.unwrap_or(Duration::MAX);
                    if timeout(time_limit, process.handle.wait()).await.is_err() {
                        info!("a background process has reached its time limit");
                        process.handle.terminate().await;
                    }
                },
            );
        };
        tokio::spawn(task.in_current_span());
        Ok(())
    }

    /// Appends everything that `stream` carries.
    async fn record(self, source: Source, stream: Option<Stream>) {
        for_each_chunk(source, stream, |chunk| self.append(&chunk)).await;
    }

    /// Records each of `streams`, until this future is dropped.
    pub async fn record_all(self, source: Source, mut streams: mpsc::Receiver<Stream>) {
        let mut tasks = JoinSet::new();
        while let Some(stream) = streams.recv().await {
            while tasks.try_join_next().is_some() {}
            if tasks.len() < MAX_LATE_STREAMS {
                tasks.spawn(self.clone().record(source, Some(stream)).in_current_span());
            } else {
                debug!("too many background processes have output, so one is not logged");
            }
        }
    }
}

/// Passes everything that `stream` carries to `add`.
pub(super) async fn for_each_chunk(source: Source, stream: Option<Stream>, add: impl Fn(Chunk)) {
    let Some(mut stream) = stream else { return };
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        match stream.read(&mut buffer).await {
            Ok(0) => return,
            Ok(length) => add(Chunk {
                source,
                bytes: buffer[..length].to_vec(),
            }),
            Err(error) => return debug!(%error, ?source, "cannot read a command's output"),
        }
    }
}
