//! Adds the shared libraries that a toolchain needs and an image lacks, and finds out whether the
//! image's own libraries are new enough.
//!
//! An image's library is never replaced, and the host's C library is never mixed into an image.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use belljar_images::Files;
use tracing::debug;

use super::contents::{Contents, Entry};
use super::linkage::Linkage;
use super::used::Obstacle;
use crate::{files, real_path};

/// Where the loaders of Debian, Fedora and Arch look by themselves.
const SYSTEM_DIRS: [&str; 6] = [
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/lib64",
    "/usr/lib",
    "/lib",
];
/// The host's loader also knows these, from its cache.
const LOCAL_DIRS: [&str; 2] = ["/usr/local/lib", "/usr/local/lib64"];
const GLIBC: &str = "libc.so.6";
/// The most that is read of a library in an image.
const MAX_LIBRARY_BYTES: u64 = 256 << 20;

/// Adds to `contents` the host's libraries that its programs load and `image` does not have.
pub(crate) fn add_missing(contents: &mut Contents, image: &dyn Files) -> Result<(), Obstacle> {
    let files = contents.values().filter_map(|entry| match entry {
        Entry::File(source) => Some(source.clone()),
        _ => None,
    });
    let mut linker = Linker {
        image,
        pending: files.collect(),
        names: contents
            .keys()
            .filter_map(|it| Some(it.file_name()?.into()))
            .collect(),
        contents,
        image_versions: HashMap::new(),
    };
    while let Some(path) = linker.pending.pop() {
        // A file that cannot be opened is reported when it is copied.
        if let Some(linkage) = files::open_regular(&path).ok().and_then(Linkage::read) {
            linker.satisfy(&path, &linkage)?;
        }
    }
    Ok(())
}

struct Linker<'a> {
    image: &'a dyn Files,
    contents: &'a mut Contents,
    /// The file names in the toolchain itself. It finds some libraries in ways of its own, as Java
    /// does `libjvm.so`.
    names: HashSet<OsString>,
    /// The host's files whose needs are still to be read.
    pending: Vec<PathBuf>,
    /// The symbol versions of each library of the image that was read.
    image_versions: HashMap<PathBuf, HashSet<String>>,
}

impl Linker<'_> {
    /// Provides what the host's file at `path` needs.
    fn satisfy(&mut self, path: &Path, linkage: &Linkage) -> Result<(), Obstacle> {
        if let Some(loader) = linkage.interpreter.as_deref().map(Path::new)
            && loader.is_file()
            && self.in_image(loader).is_none()
        {
            // Nix and Homebrew have loaders of their own.
            if SYSTEM_DIRS
                .iter()
                .any(|it| loader.parent() == Some(Path::new(it)))
            {
                return Err(Obstacle::OtherLibc);
            }
            self.add(loader, loader);
        }

        let origin = path.parent().unwrap_or(path).to_string_lossy();
        let search = linkage.search.iter().map(|directory| {
            PathBuf::from(
                directory
                    .replace("${ORIGIN}", &origin)
                    .replace("$ORIGIN", &origin),
            )
        });
        let is_system = |path: &Path| {
            SYSTEM_DIRS
                .iter()
                .any(|it| Path::new(it) == real_path(path))
        };
        let search = Vec::from_iter(search.filter(|it| it.is_absolute() && !is_system(it)));

        for name in linkage.needed.iter().filter(|name| !name.contains('/')) {
            if let Some(own) = find_on_host(&search, name) {
                self.add(&real_path(&own.with_file_name("")).join(name), &own);
            } else if self.names.contains(&OsString::from(name)) {
                continue;
            } else if let Some(library) = self.find_in_image(name) {
                self.check_versions(name, library, linkage)?;
            } else if let Some(source) =
                find_on_host(&[&SYSTEM_DIRS[..], &LOCAL_DIRS].concat(), name)
            {
                // The image's loader searches the directory of its own C library.
                let libc = SYSTEM_DIRS.iter().map(|it| Path::new(it).join(GLIBC));
                let libc = libc.into_iter().find(|it| self.in_image(it).is_some());
                self.add(
                    &libc.ok_or(Obstacle::OtherLibc)?.with_file_name(name),
                    &source,
                );
            } else {
                debug!(?path, name, "the host lacks this library too");
            }
        }
        Ok(())
    }

    /// Adds a copy of the host's `source` at `path`, if it is a library.
    fn add(&mut self, path: &Path, source: &Path) {
        let source = real_path(source).components().collect::<PathBuf>();
        if !self.contents.contains_key(path) && is_loadable(&source) {
            self.contents
                .insert(path.into(), Entry::File(source.clone()));
            self.pending.push(source);
        }
    }

    /// Fails if the image's library `name`, at `library`, lacks a version that `linkage` needs.
    fn check_versions(
        &mut self,
        name: &str,
        library: PathBuf,
        linkage: &Linkage,
    ) -> Result<(), Obstacle> {
        let image = self.image;
        let versions = self
            .image_versions
            .entry(library)
            .or_insert_with_key(|path| {
                let mut bytes = Vec::new();
                let reader = image.open(path).map(|it| it.take(MAX_LIBRARY_BYTES));
                if let Err(error) = reader.and_then(|mut it| it.read_to_end(&mut bytes)) {
                    debug!(%error, name, "cannot read the image's library, so it has no versions");
                }
                Linkage::read(Cursor::new(bytes))
                    .unwrap_or_default()
                    .versions
            });
        let mut needs = linkage.needed_versions.iter();
        match needs.find(|(library, version)| library == name && !versions.contains(version)) {
            Some((library, version)) => Err(Obstacle::OlderLibrary {
                library: library.clone(),
                version: version.clone(),
            }),
            None => Ok(()),
        }
    }

    fn find_in_image(&self, name: &str) -> Option<PathBuf> {
        (SYSTEM_DIRS.iter()).find_map(|it| self.in_image(&Path::new(it).join(name)))
    }

    /// Returns the image's real path for `path`, if it has a file there.
    fn in_image(&self, path: &Path) -> Option<PathBuf> {
        let real = self.image.resolve(path).ok()?;
        self.image.info(&real).ok()?.map(|_| real)
    }
}

/// Returns the first library `name` in `directories` that the guest's CPU can load.
fn find_on_host(directories: &[impl AsRef<Path>], name: &str) -> Option<PathBuf> {
    let mut paths = directories.iter().map(|it| it.as_ref().join(name));
    paths.find(|path| is_loadable(path))
}

fn is_loadable(path: &Path) -> bool {
    files::open_regular(path)
        .ok()
        .and_then(Linkage::read)
        .is_some()
}
