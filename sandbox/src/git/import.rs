//! Reads the host's git config files, with the files that they include or name, and collects the
//! guest's copies. It follows no symlink that a guest could have made.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_protocol::GuestFile;
use belljar_protocol::git::DIR;
use belljar_share::GitSetting;
use belljar_supervisor::{printable, real_path};
use tracing::debug;

use super::keys::{self, Verdict};
use super::{Surroundings, filters, repositories};
use crate::event::Event;
use crate::host_info::HostInfo;
use crate::recipe::Home;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// All files are sent to the guest in one message, of at most 16 MiB.
const MAX_TOTAL_BYTES: usize = 4 << 20;
/// This also ends a cycle of includes.
const MAX_FILES: usize = 1000;
/// Git's limit on nested includes.
const MAX_INCLUDE_DEPTH: usize = 10;

/// The configuration of a repository in the workspace, which the guest reads itself.
pub(super) struct Repository {
    pub settings: Vec<GitSetting>,
    /// Its includes of files that the guest does not see, with absolute paths.
    pub outside_includes: Vec<GitSetting>,
}

pub(super) struct Importer<'a> {
    around: &'a Surroundings<'a>,
    user_home: &'a Path,
    home: Home<'a>,
    /// The git directories of the workspace's repositories.
    git_dirs: Vec<PathBuf>,
    /// Every setting that has been read.
    seen: Vec<GitSetting>,
    /// The guest's config files, by name. They are rendered once all filters are known.
    configs: Vec<(String, Vec<GitSetting>)>,
    files: Vec<GuestFile>,
    depth: usize,
    files_read: usize,
    bytes_read: usize,
    secrets: Vec<String>,
    not_copied: Vec<(String, String)>,
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn is_include(setting: &GitSetting) -> bool {
    matches!(&*setting.pattern(), "include.path" | "includeif.*.path")
}

impl<'a> Importer<'a> {
    pub fn new(around: &'a Surroundings<'a>, host: &'a HostInfo) -> Self {
        let home = Home::with_shares(host, around.workspace, around.volumes);
        Self {
            around,
            user_home: &host.dirs.home,
            git_dirs: repositories::git_dirs(&home, around.workspace),
            home,
            seen: Vec::new(),
            configs: Vec::new(),
            files: Vec::new(),
            depth: 0,
            files_read: 0,
            bytes_read: 0,
            secrets: Vec::new(),
            not_copied: Vec::new(),
        }
    }

    pub fn seen(&self) -> &[GitSetting] {
        &self.seen
    }

    pub fn git_dirs(&self) -> Vec<PathBuf> {
        self.git_dirs.clone()
    }

    /// Returns the content of the host's file. Records why, if it exists and cannot be read.
    fn read(&mut self, path: &Path) -> Option<Vec<u8>> {
        if path == Path::new("/dev/null") || !path.is_absolute() {
            return None;
        }
        let cause = match self.home.read_bytes(path, MAX_FILE_BYTES) {
            Ok(text) if self.files_read < MAX_FILES && self.bytes_read < MAX_TOTAL_BYTES => {
                self.files_read += 1;
                self.bytes_read += text.len();
                return Some(text);
            }
            Ok(_) => "git's configuration has too many files, or too large ones".into(),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return None;
            }
            Err(error) => error.to_string(),
        };
        self.skip(path, cause);
        None
    }

    fn skip(&mut self, path: &Path, cause: String) {
        let entry = (printable(path), cause);
        if !self.not_copied.contains(&entry) {
            self.not_copied.push(entry);
        }
    }

    /// Returns the settings in the host's file, or none if it cannot be read or parsed.
    fn parse(&mut self, path: &Path) -> Vec<GitSetting> {
        let text = self.read(path).unwrap_or_default();
        GitSetting::parse(&text).unwrap_or_else(|| {
            let cause = if text.contains(&0) {
                "git cannot read UTF-16. Save it as UTF-8"
            } else {
                "git cannot parse it. `git config --list` names the line"
            };
            self.skip(path, cause.into());
            Vec::new()
        })
    }

    /// Returns the path in `setting`, with the user's home for `~`.
    fn path_in(&self, setting: &GitSetting) -> PathBuf {
        let value = setting.bytes();
        let path = as_path(value.strip_prefix(b":(optional)").unwrap_or(value));
        match path.strip_prefix("~") {
            Ok(rest) => self.user_home.join(rest),
            Err(_) => path.into(),
        }
    }

    /// Returns the guest's settings for the config files at `paths`, one after another.
    pub fn import_files(&mut self, paths: &[PathBuf]) -> Vec<GitSetting> {
        let imported = paths.iter().map(|path| self.import_file(path));
        imported.flatten().collect()
    }

    fn import_file(&mut self, path: &Path) -> Vec<GitSetting> {
        if self.depth > MAX_INCLUDE_DEPTH {
            self.skip(path, "its includes are nested too deeply".into());
            return Vec::new();
        }
        let settings = self.parse(path);
        self.depth += 1;
        let imported = self.import_settings(&settings, path);
        self.depth -= 1;
        imported
    }

    /// Returns the guest's settings for `settings`, which are from the host's `file`.
    pub fn import_settings(&mut self, settings: &[GitSetting], file: &Path) -> Vec<GitSetting> {
        let mut imported = Vec::new();
        for setting in settings {
            if is_include(setting) {
                imported.extend(self.import_include(setting, file));
                continue;
            }
            self.seen.push(setting.clone());
            match keys::judge(setting, self.around.ssh_hosts) {
                Verdict::Keep(kept) => imported.push(kept),
                Verdict::File => imported.push(self.with_guest_file(setting)),
                Verdict::Directory => imported.extend(self.with_shared_path(setting)),
                Verdict::Drop => debug!(key = setting.pattern(), "a git setting stays on the host"),
                Verdict::Secret(instead) => {
                    self.secrets.push(format!("git's {}", setting.pattern()));
                    imported.extend(instead);
                }
            }
        }
        imported
    }

    /// Returns the included settings, or for a conditional include one of the guest's copy.
    fn import_include(&mut self, include: &GitSetting, file: &Path) -> Vec<GitSetting> {
        let path = file.with_file_name(self.path_in(include));
        let Some(condition) = &include.subsection else {
            return self.import_file(&path);
        };
        let Some(condition) = self.guest_condition(condition, file) else {
            return Vec::new();
        };
        let settings = self.import_file(&path);
        self.include_if(&[condition], settings)
    }

    /// Returns `condition` as the guest's git must read it, or `None` if it cannot hold there. So
    /// the guest learns nothing of the user's other projects.
    fn guest_condition(&self, condition: &[u8], file: &Path) -> Option<Vec<u8>> {
        let mut kinds = [&b"gitdir:"[..], b"gitdir/i:"].into_iter();
        let Some((kind, pattern)) = kinds.find_map(|it| Some((it, condition.strip_prefix(it)?)))
        else {
            let has_secret = keys::may_hold_secret(&GitSetting::new(b"", condition));
            return (!has_secret).then(|| condition.into());
        };
        let beneath = |dir: &Path, rest: &[u8]| {
            let dir: PathBuf = dir.components().collect();
            [dir.as_os_str().as_bytes(), b"/", rest].concat()
        };
        let pattern = match pattern {
            [b'~', b'/', rest @ ..] => beneath(&real_path(self.user_home), rest),
            [b'.', b'/', rest @ ..] => beneath(real_path(file).parent()?, rest),
            _ => pattern.into(),
        };

        let literal = pattern.split(|byte| b"*?[\\".contains(byte)).next()?;
        let literal = literal.to_ascii_lowercase();
        let around = self.around;
        let places = [around.workspace, around.logical_workspace].into_iter();
        let mut places = places
            .chain(self.git_dirs.iter().map(PathBuf::as_path))
            .chain(around.volumes.iter().map(|volume| &*volume.target));
        let may_match = !literal.starts_with(b"/")
            || places.any(|place| {
                let place = beneath(place, b"").to_ascii_lowercase();
                place.starts_with(&literal) || literal.starts_with(&place)
            });
        may_match.then(|| [kind, &pattern].concat())
    }

    /// Returns the includes that apply `settings` under any of `conditions`.
    fn include_if(&mut self, conditions: &[Vec<u8>], settings: Vec<GitSetting>) -> Vec<GitSetting> {
        if settings.is_empty() {
            return settings;
        }
        let name = format!("include-{}", self.configs.len());
        self.add_config(&name, settings);
        let include = |condition: &Vec<u8>| {
            let key = [b"includeif.", condition.as_slice(), b".path"].concat();
            GitSetting::new(&key, format!("{DIR}/{name}"))
        };
        conditions.iter().map(include).collect()
    }

    /// Returns the includes that apply `settings` to the repository at `git_dir` and its worktrees.
    pub fn only_in(&mut self, git_dir: &Path, settings: Vec<GitSetting>) -> Vec<GitSetting> {
        let mut exact = b"gitdir:".to_vec();
        for &byte in git_dir.as_os_str().as_bytes() {
            match byte {
                b'*' | b'?' | b'[' | b'\\' => exact.extend([b'\\', byte]),
                // A section header cannot have a line break.
                b'\n' => exact.push(b'?'),
                _ => exact.push(byte),
            }
        }
        let worktrees = [exact.as_slice(), b"/worktrees/*"].concat();
        self.include_if(&[exact, worktrees], settings)
    }

    /// Returns `setting` if the guest has the path in it: a relative one, or one in the workspace.
    fn with_shared_path(&self, setting: &GitSetting) -> Option<GitSetting> {
        let path = self.path_in(setting);
        if path.is_relative() || path == Path::new("/dev/null") {
            return Some(setting.clone());
        }
        let real = self.home.resolve(&path).unwrap_or(path);
        let is_shared = real.starts_with(self.around.workspace);
        is_shared.then(|| setting.with_value(real.as_os_str().as_bytes()))
    }

    /// Returns `setting` with the guest's path of the file that it names, and copies that file if
    /// the guest does not see it.
    fn with_guest_file(&mut self, setting: &GitSetting) -> GitSetting {
        self.with_shared_path(setting).unwrap_or_else(|| {
            let name = format!("{}-{}", setting.name, self.files_read);
            if self.copy_as(&name, &self.path_in(setting)) {
                setting.with_value(format!("{DIR}/{name}"))
            } else {
                setting.clone()
            }
        })
    }

    /// Gives the guest the host's file at `path`, under `name`. Returns whether that could be read.
    pub fn copy_as(&mut self, name: &str, path: &Path) -> bool {
        let Some(mut contents) = self.read(path) else {
            return false;
        };
        // The guest may add lines.
        if contents.last().is_some_and(|&last| last != b'\n') {
            contents.push(b'\n');
        }
        let path = format!("{DIR}/{name}");
        self.files.push(GuestFile { path, contents });
        true
    }

    /// Gives the guest a config file with `settings`, under `name`.
    pub fn add_config(&mut self, name: &str, settings: Vec<GitSetting>) {
        self.configs.push((name.into(), settings));
    }

    /// Reads the configuration of the repository at `git_dir`, with the includes that the guest sees.
    pub fn read_repository(&mut self, git_dir: &Path) -> Repository {
        let mut settings = Vec::new();
        let mut outside_includes = Vec::new();
        // The guest's git reports any problem with these files.
        let reported = self.not_copied.len();
        let mut pending = vec![git_dir.join("config")];
        while let Some(file) = pending.pop() {
            for setting in self.parse(&file) {
                if !is_include(&setting) {
                    settings.push(setting);
                    continue;
                }
                let path = file.with_file_name(self.path_in(&setting));
                let Ok(real) = self.home.resolve(&path) else {
                    continue;
                };
                if real.starts_with(self.around.workspace) || real.starts_with(git_dir) {
                    pending.push(real);
                } else {
                    outside_includes.push(setting.with_value(path.as_os_str().as_bytes()));
                }
            }
        }
        self.not_copied.truncate(reported);
        self.seen.extend(settings.iter().cloned());
        Repository {
            settings,
            outside_includes,
        }
    }

    /// Returns the guest's files, and the events about what was left out.
    pub fn finish(mut self) -> (Vec<GuestFile>, Vec<Event>) {
        for (name, mut settings) in self.configs {
            settings.extend(filters::requirements(&settings, &self.seen));
            self.files.push(GuestFile {
                path: format!("{DIR}/{name}"),
                contents: GitSetting::render(&settings),
            });
        }
        if self.files.iter().all(|file| file.contents.is_empty()) {
            self.files.clear();
        }

        let mut events = Vec::new();
        self.secrets.dedup();
        if !self.secrets.is_empty() {
            events.push(Event::SecretsNotCopied(self.secrets));
        }
        if !self.not_copied.is_empty() {
            events.push(Event::FilesNotCopied(self.not_copied));
        }
        (self.files, events)
    }
}
