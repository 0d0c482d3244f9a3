//! Finds the host's installations of a tool, on `PATH` and in the version managers' directories.
//!
//! Nothing is run: a version is read from the installation's own files. Nothing is taken from a
//! directory that a guest could ever write.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};

use tracing::debug;

use super::catalog::Tool;
use super::definition::{Layout, Manager, Setting};
use super::paths::matches_in;
use super::setting;
use super::version::{Requirement, find_version, parse_version};
use crate::host_info::HostInfo;
use crate::{files, real_path};

/// One version of a tool on the host.
#[derive(Clone, Debug)]
pub(crate) struct Installation {
    /// The real path of its directory.
    pub prefix: PathBuf,
    /// The other paths of that directory, by which its manager knows it.
    pub aliases: BTreeSet<PathBuf>,
    pub version: Option<String>,
    /// The files to copy. A tool that the host's distribution has spread over `/usr` has none.
    pub layout: Option<Layout>,
}

impl Installation {
    /// Whether the manager's name for this installation is the one that `requirement` gives.
    pub fn is_named_by(&self, requirement: &Requirement) -> bool {
        let paths = self.aliases.iter().chain([&self.prefix]);
        paths
            .filter_map(|path| path.file_name()?.to_str())
            .any(|name| requirement.names(name))
    }

    /// Whether this installation has a version that meets `requirement`.
    pub fn meets(&self, requirement: &Requirement) -> bool {
        (self.version.as_ref()).is_some_and(|version| requirement.matches(version))
    }
}

/// Returns the position of the installation that `requirement` names, or else of the first that
/// meets it.
pub(super) fn best_match(among: &[Installation], requirement: &Requirement) -> Option<usize> {
    let named = among.iter().position(|it| it.is_named_by(requirement));
    named.or_else(|| among.iter().position(|it| it.meets(requirement)))
}

/// Searches one host.
pub(super) struct Finder<'a> {
    host: &'a HostInfo,
    /// The real paths that this sandbox's guest can write.
    writable: Vec<PathBuf>,
    /// Whether a guest could ever write to each directory that was checked.
    exposed: RefCell<HashMap<PathBuf, bool>>,
}

impl<'a> Finder<'a> {
    pub fn new(host: &'a HostInfo, writable: Vec<PathBuf>) -> Self {
        Self {
            host,
            writable,
            exposed: RefCell::default(),
        }
    }

    /// Returns the installations of `tool`. First come those that `PATH` leads to, directly or
    /// through a manager's shims, then the managers' defaults, and then the rest, newest first.
    pub fn installations(&self, tool: &Tool) -> Vec<Installation> {
        let managers = tool.definition.managers.iter();
        let managers = Vec::from_iter(managers.filter_map(|it| Some((it, self.root(it)?))));
        let managed = Vec::from_iter(managers.iter().map(|(manager, root)| {
            let installed = self.installed_by(tool, manager, root);
            let default = self.default_of(tool, manager, root, &installed);
            (installed, default)
        }));

        let mut found = Vec::new();
        for directory in env::split_paths(self.host.var_os("PATH").unwrap_or_default()) {
            let program = directory.join(tool.main_command());
            if !directory.is_absolute() || !program.is_file() || self.is_exposed(&directory) {
                continue;
            }
            found.extend(self.behind(tool, &program));
            for ((manager, root), (_, default)) in managers.iter().zip(&managed) {
                let mut shims = manager.shims.iter().filter_map(|it| self.expand(it, root));
                if shims.any(|shims| shims == directory) {
                    found.extend(default.clone());
                }
            }
        }
        found.extend(managed.iter().filter_map(|(_, default)| default.clone()));
        let mut rest = Vec::from_iter(managed.into_iter().flat_map(|(installed, _)| installed));
        sort_newest_first(&mut rest);
        found.extend(rest);

        let mut distinct: Vec<Installation> = Vec::new();
        for installation in found {
            match distinct
                .iter_mut()
                .find(|it| it.prefix == installation.prefix)
            {
                Some(earlier) => earlier.aliases.extend(installation.aliases),
                None => distinct.push(installation),
            }
        }
        distinct
    }

    /// Whether `installation` belongs to a manager that switches between versions.
    pub fn is_managed(&self, tool: &Tool, installation: &Installation) -> bool {
        let managers = tool.definition.managers.iter();
        let switching = managers.filter(|it| !it.default.is_empty());
        switching
            .filter_map(|it| self.root(it))
            .any(|root| installation.prefix.starts_with(real_path(&root)))
    }

    /// Returns the installations in a manager's directories, newest first.
    fn installed_by(&self, tool: &Tool, manager: &Manager, root: &Path) -> Vec<Installation> {
        let mut installed = Vec::new();
        let mut others = Vec::new();
        for path in manager.installs.iter().flat_map(|it| matches_in(root, it)) {
            let path: PathBuf = path.components().collect();
            let Ok(prefix) = path.canonicalize() else {
                continue;
            };
            let mut layouts = tool.definition.layouts.iter();
            if self.is_exposed(&path) {
                continue;
            }
            let Some(mut found) = layouts.find_map(|it| self.recognise(it, &prefix)) else {
                others.push((path, prefix));
                continue;
            };
            if path != prefix {
                found.aliases.insert(path);
            }
            installed.push(found);
        }
        // pyenv-virtualenv keeps an environment inside its interpreter's directory, and a link to
        // it among the versions.
        for (path, real) in others {
            if let Some(base) = installed.iter_mut().find(|it| real.starts_with(&it.prefix)) {
                base.aliases.insert(path);
            }
        }
        sort_newest_first(&mut installed);
        installed
    }

    /// Returns the installation that a manager uses outside any project.
    fn default_of(
        &self,
        tool: &Tool,
        manager: &Manager,
        root: &Path,
        installed: &[Installation],
    ) -> Option<Installation> {
        if installed.is_empty() {
            return None;
        }
        let text = manager.default.iter().find_map(|setting| {
            if let Some(name) = &setting.variable {
                // pyenv's variable can list several versions.
                let first = self.host.var(name)?.split(':').next()?;
                return (!first.is_empty()).then(|| first.to_owned());
            }
            read_setting(setting, &self.expand(setting.file.as_ref()?, root)?)
        })?;
        // The manager then leaves it to the rest of `PATH`.
        if text == "system" {
            return None;
        }
        let requirement = Requirement::parse(&text, &tool.definition.aliases)?;
        Some(installed[best_match(installed, &requirement)?].clone())
    }

    /// Returns the installation that a `program` on `PATH` belongs to.
    fn behind(&self, tool: &Tool, program: &Path) -> Option<Installation> {
        let real = program.canonicalize().ok()?;
        for layout in &tool.definition.layouts {
            let main = &layout.programs[0];
            let Some(prefix) = real.ancestors().nth(Path::new(main).iter().count()) else {
                continue;
            };
            let is_same = |path: &PathBuf| path.canonicalize().is_ok_and(|it| it == real);
            if matches_in(prefix, main).iter().any(is_same)
                && let Some(found) = self.recognise(layout, prefix)
            {
                return Some(found);
            }
        }

        let prefix = Path::new("/usr");
        // Debian's `rustup` is a manager, and no version of Rust.
        if real.parent() != Some(&prefix.join("bin")) || real.ends_with("rustup") {
            return None;
        }
        let mut layouts = tool.definition.layouts.iter();
        let version = layouts.find_map(|layout| version_in(layout.version.as_ref()?, prefix));
        Some(Installation {
            prefix: prefix.into(),
            aliases: BTreeSet::new(),
            version: version.or_else(|| find_version(real.file_name()?.to_str()?)),
            layout: None,
        })
    }

    /// Returns the installation in `prefix`, which is a real path, if that has `layout`.
    fn recognise(&self, layout: &Layout, prefix: &Path) -> Option<Installation> {
        let program = matches_in(prefix, &layout.programs[0]).into_iter().next()?;
        let has_all = (layout.requires.iter()).all(|it| !matches_in(prefix, it).is_empty());
        let is_system = prefix == Path::new("/usr") && !layout.in_usr;
        // A virtual environment only links to its interpreter.
        let is_own = program.canonicalize().ok()?.starts_with(prefix);
        if !has_all || is_system || !is_own || self.is_exposed(prefix) {
            return None;
        }
        if self.is_shared_prefix(prefix) && takes_whole_directory(layout, prefix) {
            debug!(?prefix, "a tool's files are mixed with other programs'");
            return None;
        }
        let version = match &layout.version {
            Some(setting) => Some(version_in(setting, prefix)?),
            // A manager's shim is a script, or a link to the manager.
            None if program.is_symlink() || !is_elf(&program) => return None,
            None => None,
        };
        Some(Installation {
            prefix: prefix.into(),
            aliases: BTreeSet::new(),
            version,
            layout: Some(layout.clone()),
        })
    }

    /// Whether programs of any kind are installed into the real path `prefix`.
    fn is_shared_prefix(&self, prefix: &Path) -> bool {
        let home = &self.host.dirs.home;
        let of_user = [home.clone(), home.join(".local")];
        let of_system = ["/", "/opt", "/usr/local"].map(PathBuf::from);
        let mut all = of_user.iter().chain(&of_system);
        all.any(|it| real_path(it) == prefix)
    }

    fn root(&self, manager: &Manager) -> Option<PathBuf> {
        let mut roots = manager.root.iter();
        let home = &self.host.dirs.home;
        roots.find_map(|it| self.expand(it, home).filter(|path| path.is_dir()))
    }

    /// Expands a leading `~` or `$VARIABLE`. Any other relative path starts at `root`.
    fn expand(&self, text: &str, root: &Path) -> Option<PathBuf> {
        let (first, rest) = text.split_once('/').unwrap_or((text, ""));
        let path = match first.strip_prefix('$') {
            Some(name) => Path::new(self.host.var_os(name)?).join(rest),
            None if first == "~" => self.host.dirs.home.join(rest),
            None => root.join(text),
        };
        path.is_absolute().then_some(path)
    }

    /// Whether a guest could have written `path`, or a symlink on the way to it.
    fn is_exposed(&self, path: &Path) -> bool {
        let mut known = self.exposed.borrow_mut();
        let is_exposed = path.ancestors().any(|directory| {
            *known.entry(directory.into()).or_insert_with(|| {
                let real = real_path(directory);
                self.writable.iter().any(|share| real.starts_with(share))
                    || self.host.dirs.was_ever_shared(&real)
            })
        });
        if is_exposed {
            debug!(
                ?path,
                "a guest can write there, so no tool is taken from it"
            );
        }
        is_exposed
    }
}

/// Whether `layout` copies all of a directory at the top of `prefix`, such as `bin`.
fn takes_whole_directory(layout: &Layout, prefix: &Path) -> bool {
    let at_top = layout.files.iter().filter(|it| !it.contains('/'));
    at_top
        .flat_map(|it| matches_in(prefix, it))
        .any(|path| path.is_dir())
}

fn sort_newest_first(installations: &mut [Installation]) {
    installations.sort_by_cached_key(|it| Reverse(it.version.as_deref().and_then(parse_version)));
}

/// Returns the version that an installation's own files state.
fn version_in(setting: &Setting, prefix: &Path) -> Option<String> {
    let files = matches_in(prefix, setting.file.as_ref()?);
    files.iter().find_map(|file| {
        if setting.key.is_none() && setting.pattern.is_none() {
            return find_version(file.file_name()?.to_str()?);
        }
        read_setting(setting, file)
    })
}

/// Returns the value of `setting` in one of the user's own files, if it can be read.
fn read_setting(setting: &Setting, path: &Path) -> Option<String> {
    let value = setting::read(setting, path, files::open_regular(path).ok()?);
    value
        .inspect_err(|cause| debug!(cause, ?path, "cannot read a version"))
        .ok()?
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let read = files::open_regular(path).and_then(|mut file| file.read_exact(&mut magic));
    read.is_ok() && magic == elf::abi::ELFMAGIC
}
