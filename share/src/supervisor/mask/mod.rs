//! Renders the copies of *masked* files, in which each secret value is replaced by a *placeholder*.
//! `common/mask.rs` has the design, and the crate `belljar-mask` works on the text.
//!
//! A value is left alone if the guest knows it anyway: a guest wrote it, or the repository's `HEAD`
//! has it under the same path and key. Neither git's index nor an ignore file matters. A guest can
//! commit only what it has seen, so it can confirm a guess that way, but learn nothing else.

mod directory;
#[cfg(test)]
mod mask_test;
mod notices;
mod records;
mod search;
mod values;

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use belljar_mask::{Format, Masked, Unparsable};
use belljar_policy::paths::Kind;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use tracing::{Span, debug, error};

pub use self::directory::Seen;
pub use self::notices::MaskedFile;
use self::notices::Notices;
use self::records::{KnownText, Records};
use self::search::Limits;
pub(crate) use self::search::linked_files;
use self::values::Values;
use crate::common::config::{Role, ViewConfig};
use crate::common::disk::{RootDir, fail, parent, proc_fd_path};
use crate::common::git::path_from_bytes;
use crate::common::mask::{MaskCall, MaskedName};
use crate::common::view::View;
use crate::error::Context;
use crate::supervisor::git;

/// A larger file with a masked name is hidden.
pub(crate) const MAX_FILE_BYTES: u64 = 64 << 20;
/// The limit on the files that the start's search renders.
const MAX_SEARCHED_FILES: usize = 16;
const MAX_CACHED_FILES: usize = 1024;
/// Of a larger file, only the verdict is cached.
const MAX_CACHED_BYTES: usize = 32 << 10;
/// A file that has secrets is compared with its committed version again after this long.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(5);
/// The coarsest timestamp resolution of any file system.
const CLOCK_TICK_SECONDS: i64 = 2;

/// A masked text, or the reason for which its file is hidden.
pub(crate) type Rendered = Result<Arc<Masked>, Unparsable>;

/// The masked files of one sandbox's shares.
pub struct MaskedFiles {
    /// The views, without their stores.
    views: Vec<View>,
    file_volumes: Vec<MaskedName>,
    records: Records,
    cache: Mutex<HashMap<PathBuf, Cached>>,
    values: Mutex<Values>,
    notices: Mutex<Notices>,
    search: Mutex<Option<JoinHandle<()>>>,
}

/// The last result for a file.
#[derive(Clone)]
struct Cached {
    stamp: [i128; 5],
    made: Instant,
    /// Whether the file has secrets, if it can be parsed.
    verdict: Result<bool, Unparsable>,
    text: Option<Arc<Masked>>,
}

fn stamp(meta: &Metadata) -> [i128; 5] {
    let [device, inode, length] = [meta.dev(), meta.ino(), meta.len()].map(i128::from);
    let [seconds, nanos] = [meta.ctime(), meta.ctime_nsec()].map(i128::from);
    [device, inode, length, seconds, nanos]
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reads a regular file from its start, without moving the offset that the server shares. Returns
/// `None` if it is longer than [`MAX_FILE_BYTES`].
pub(crate) fn read_whole(file: &File) -> io::Result<Option<Vec<u8>>> {
    let meta = file.metadata()?;
    if !meta.is_file() {
        return fail(Errno::INVAL);
    }
    let mut text = Vec::new();
    let mut buffer = vec![0; 64 << 10];
    while meta.len().max(text.len() as u64) <= MAX_FILE_BYTES {
        match file.read_at(&mut buffer, text.len() as u64)? {
            0 => return Ok(Some(text)),
            count => text.extend(buffer.get(..count).unwrap_or_default()),
        }
    }
    Ok(None)
}

impl MaskedFiles {
    /// `records` is the directory of the project's records, which is written only if `stores`.
    pub(crate) fn new<'a>(
        views: impl IntoIterator<Item = &'a ViewConfig>,
        file_volumes: Vec<MaskedName>,
        records: PathBuf,
        stores: bool,
    ) -> crate::Result<Self> {
        let open = |config: &ViewConfig| {
            let host = RootDir::new(&config.path).context("open", &config.path)?;
            View::new(config.clone(), host, None, None)
        };
        let views = views.into_iter().filter(|view| view.role != Role::Plain);
        Ok(Self {
            views: views.map(open).collect::<crate::Result<_>>()?,
            file_volumes,
            records: Records::new(records, stores),
            cache: Mutex::default(),
            values: Mutex::default(),
            notices: Mutex::default(),
            search: Mutex::default(),
        })
    }

    /// Starts a thread that renders the masked files near the top of each share. Its cost does not
    /// depend on the size of the shares.
    pub fn start_search(self: &Arc<Self>) -> io::Result<()> {
        let files = Arc::clone(self);
        let span = Span::current();
        let search = move || {
            let _entered = span.enter();
            let started = Instant::now();
            for name in files.names(Limits::NEAR).take(MAX_SEARCHED_FILES) {
                files.visit(&name);
            }
            debug!(elapsed = ?started.elapsed(), "searched for masked files");
        };
        let thread = std::thread::Builder::new().name("mask-search".into());
        *lock(&self.search) = Some(thread.spawn(search)?);
        Ok(())
    }

    fn wait_for_search(&self) {
        let mut search = lock(&self.search);
        if search.take().is_some_and(|thread| thread.join().is_err()) {
            error!("the search for masked files panicked");
        }
    }

    /// Waits for the start's search, and calls `listener` with the files that it found, if any.
    /// Later calls have one file each, as the guest comes to it, and must not wait for the guest.
    pub fn on_masked(&self, listener: impl Fn(Vec<MaskedFile>) + Send + Sync + 'static) {
        self.wait_for_search();
        lock(&self.notices).set_listener(Box::new(listener));
    }

    /// Returns the masked names that a search within `limits` finds.
    fn names(&self, limits: Limits) -> impl Iterator<Item = MaskedName> {
        let in_views = self.views.iter().flat_map(move |view| {
            let mut found = search::masked_paths(&view.host, &view.rules, limits);
            if view.config.role == Role::Git {
                found = vec![("config".into(), Kind::File)];
            }
            found.into_iter().filter_map(move |(path, kind)| {
                let format = view.rules.scope(&path, kind).mask()?;
                if kind != Kind::Symlink {
                    return Some(view.masked_name(&path, format));
                }
                let target = view.follower().links_and_target(&path).pop()?;
                let of_target = view.rules.scope(&target, Kind::File).mask();
                Some(view.masked_name(&target, of_target.unwrap_or(format)))
            })
        });
        self.file_volumes.iter().cloned().chain(in_views)
    }

    /// Returns the innermost view that has the absolute `path`, and the path within it.
    fn locate<'a>(&self, path: &'a Path) -> Option<(&View, &'a Path)> {
        let views = self.views.iter();
        let within =
            views.filter_map(|view| Some((view, path.strip_prefix(&view.config.path).ok()?)));
        within.min_by_key(|(_, relative)| relative.as_os_str().len())
    }

    /// Renders the file that has `name` now, unless it is unchanged.
    fn visit(&self, name: &MaskedName) {
        let path = &name.path;
        let file = match self.locate(path) {
            Some((view, relative)) => view.host.open_regular(relative),
            None => RootDir::new(parent(path))
                .and_then(|dir| dir.open_regular(Path::new(path.file_name().unwrap_or_default()))),
        };
        if let Err(error) = file.and_then(|file| self.verdict(name, &file)) {
            debug!(%error, ?path, "cannot read a masked file");
        }
    }

    /// Returns the format in which the file at the absolute `path` is masked, or was for a guest.
    pub(crate) fn format_of(&self, path: &Path) -> Option<Format> {
        let by_rules = self.locate(path);
        let by_rules = by_rules.and_then(|(view, path)| view.rules.scope(path, Kind::File).mask());
        by_rules.or_else(|| self.records.get(path).masked_as)
    }

    fn cached(&self, name: &MaskedName, meta: &Metadata) -> Option<Cached> {
        let cached = lock(&self.cache).get(&name.path)?.clone();
        let is_fresh = cached.verdict == Ok(false) || cached.made.elapsed() < VERDICT_TIMEOUT;
        (cached.stamp == stamp(meta) && is_fresh).then_some(cached)
    }

    /// Returns whether `file` has a value to mask.
    fn verdict(&self, name: &MaskedName, file: &File) -> io::Result<Result<bool, Unparsable>> {
        match self.cached(name, &file.metadata()?) {
            Some(cached) => Ok(cached.verdict),
            None => Ok(self.render(name, file)?.map(|it| it.has_secrets())),
        }
    }

    /// Masks `file`, and reports it if the guest does not get it as it is.
    pub(crate) fn render(&self, name: &MaskedName, file: &File) -> io::Result<Rendered> {
        let meta = file.metadata()?;
        if let Some(text) = self.cached(name, &meta).and_then(|cached| cached.text) {
            return Ok(Ok(text));
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let is_stable =
            now.as_secs().cast_signed().saturating_sub(meta.ctime()) > CLOCK_TICK_SECONDS;
        let rendered = match read_whole(file)? {
            Some(real) => self.mask(name, real).map(Arc::new),
            None => Err(Unparsable::TooLarge),
        };
        let verdict = rendered
            .as_ref()
            .map(|it| it.has_secrets())
            .map_err(|it| *it);

        if is_stable {
            let text = rendered.clone().ok();
            let cached = Cached {
                stamp: stamp(&meta),
                made: Instant::now(),
                verdict,
                text: text.filter(|it| it.text().len() <= MAX_CACHED_BYTES),
            };
            let mut cache = lock(&self.cache);
            if cache.len() >= MAX_CACHED_FILES {
                cache.clear();
            }
            cache.insert(name.path.clone(), cached);
        }
        if verdict != Ok(false) && name.format != Format::GitLog {
            let workspace = self
                .views
                .iter()
                .find(|it| it.config.role == Role::Workspace);
            let relative = workspace.and_then(|it| name.path.strip_prefix(&it.config.path).ok());
            lock(&self.notices).add(MaskedFile {
                path: relative.unwrap_or(&name.path).into(),
                problem: verdict.err().map(|problem| problem.to_string()),
            });
        }
        Ok(rendered)
    }

    /// Masks the values in `real` that the guest does not know.
    fn mask(&self, name: &MaskedName, real: Vec<u8>) -> Result<Masked, Unparsable> {
        let MaskedName { path, format } = name;
        // So a placeholder is the same in every run, and differs between files.
        let seed = path.as_os_str().as_bytes();
        if *format == Format::GitLog {
            return Masked::new(*format, real, seed, |_, _| false);
        }
        let record = self.records.get(path);
        if record.own.is(&real) {
            return Ok(Masked::left_alone(*format, real));
        }

        let mut masked = Masked::new(*format, real.clone(), seed, |k, v| record.own.has(k, v));
        if masked.as_ref().map_or(true, Masked::has_secrets)
            && let Some((view, relative)) = self.locate(path)
            && !view.rules.scope(relative, Kind::File).in_git_dir()
            && let Some(committed) = git::committed_content(view, relative, MAX_FILE_BYTES)
        {
            if committed == real {
                return Ok(Masked::left_alone(*format, real));
            }
            let committed = KnownText::of(*format, &committed);
            let is_known = |k: &str, v: &[u8]| record.own.has(k, v) || committed.has(k, v);
            masked = Masked::new(*format, real, seed, is_known);
        }
        if let Ok(masked) = &masked {
            lock(&self.values).update(name, masked);
            if masked.has_secrets() {
                self.records.add_masked(path, record, masked);
            }
        }
        masked
    }

    /// Returns whether `text` has a placeholder of any of the project's files.
    pub(crate) fn has_placeholder(&self, format: Format, text: &[u8]) -> bool {
        lock(self.records.placeholders()).is_any_in(format, text)
    }

    /// Returns whether `value` is a placeholder of any of the project's files.
    pub(crate) fn is_placeholder(&self, value: &[u8]) -> bool {
        lock(self.records.placeholders()).contains(value)
    }

    /// Records that a guest wrote `text` for the file `name`, so that its values are left alone.
    pub(crate) fn record_own(&self, name: &MaskedName, text: &[u8]) -> io::Result<()> {
        let mut record = self.records.get(&name.path);
        record.own = KnownText::of(name.format, text);
        lock(&self.cache).remove(&name.path);
        self.records.set(&name.path, &record)
    }

    /// Runs one call from the file server. `passed` is the descriptor that came with it.
    ///
    /// The server can read the shares itself, so a false name gains it nothing.
    pub(crate) fn handle(
        &self,
        call: MaskCall,
        passed: Option<OwnedFd>,
    ) -> io::Result<Option<File>> {
        let file = passed.map(File::from).ok_or(Errno::BADF);
        match call {
            MaskCall::Read(name) => {
                let masked = self.render(&name, &file?)?.map_err(|_| Errno::ACCESS)?;
                let mut copy = File::from(memfd_create("masked", MemfdFlags::CLOEXEC)?);
                copy.write_all(masked.text())?;
                copy.rewind()?;
                return Ok(Some(copy));
            }
            MaskCall::Check(name) => match self.verdict(&name, &file?)? {
                Ok(false) => {}
                Ok(true) => return fail(Errno::PERM),
                Err(_) => return fail(Errno::ACCESS),
            },
            MaskCall::Adopt(name) => {
                let text = read_whole(&file?)?.ok_or(Errno::FBIG)?;
                if self.has_placeholder(name.format, &text) {
                    return fail(Errno::PERM);
                }
                self.record_own(&name, &text)?;
            }
            MaskCall::CheckRenamed => {
                let file = file?;
                let path = fs::read_link(proc_fd_path(&file))?;
                let bytes = path.as_os_str().as_bytes();
                let path = path_from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes));
                if let Some((view, path)) = self.locate(path)
                    && view.rules.scope(path, Kind::File).mask().is_some()
                {
                    return fail(Errno::STALE);
                }
            }
            MaskCall::Moved { from, to } => self.records.rename(&from, &to)?,
        }
        Ok(None)
    }
}

impl std::fmt::Debug for MaskedFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MaskedFiles").finish_non_exhaustive()
    }
}
