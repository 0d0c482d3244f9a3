//! Imports images from files on the host: OCI layouts and archives, `docker save` archives, and
//! plain tars of a root filesystem.
//!
//! A layout is a directory with `index.json` and the image's blobs (its manifest, configuration and
//! layers). An OCI archive is a tar of a layout. A member is one file in such a tar.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor};
use serde::Deserialize;
use tracing::debug;

use super::manifest::{self, Blob, BlobSource, Index};
use super::pending::{Configuration, PendingImage, copy_to_new_file};
use crate::compression::Compression;
use crate::digest::Digest;
use crate::error::IoContext;
use crate::index::FinishedImage;
use crate::limits;
use crate::progress::ProgressStep;
use crate::reference::{LocalReference, RegistryReference};
use crate::rootfs::tar_stream::{EntryKind, TarStream};
use crate::{Error, ImageConfig, Result};

/// The annotation in which containerd and Docker store an image's full name. The standard
/// annotation has only the tag.
const ANNOTATION_FULL_NAME: &str = "io.containerd.image.name";

/// No image archive has more members than this, so a larger tar is taken to be a root filesystem.
const MAX_ARCHIVE_MEMBERS: usize = 10_000;

const MAX_NAMES_IN_ERROR: usize = 32;

const COPYING_LABEL: &str = "Copying layers";

/// The members of an image archive, by normalized path.
type Members = HashMap<Vec<u8>, Member>;

pub(crate) struct ImportedImage {
    pub image: FinishedImage,
    /// The name that the archive or layout gives the image.
    pub name: Option<String>,
}

/// Detects the format of the directory or tar that `local` names, and builds the image from it in
/// `pending`. The caller adds the result to the index. A compressed image archive is first
/// decompressed into the work directory.
pub(crate) fn import(local: &LocalReference, pending: PendingImage) -> Result<ImportedImage> {
    if local.path.is_dir() {
        debug!(path = ?local.path, "importing an OCI layout");
        return import_layout(&ImageFiles::Directory(local.path), local.name, pending);
    }

    let what = local.path.display().to_string();
    let file = open_regular_file(local.path)?;
    let size = file.metadata().context("inspect", local.path)?.len();
    limits::MAX_COMPRESSED_BYTES.check(size)?;
    let compression = Compression::detect_file(&file).context("read", local.path)?;
    let decompressed_limit = limits::max_decompressed_size(size);
    let open_raw = || FileRange {
        file: &file,
        offset: 0,
        end: size,
    };
    let open_decompressed = || {
        compression
            .decode(open_raw())
            .map_err(|error| Error::from_read(&what, error))
    };

    let step = ProgressStep::begin(pending.progress, "Reading the archive", None);
    let content = scan_tar(
        decompressed_limit
            .budget()
            .limit_reader(open_decompressed()?),
    )
    .map_err(|error| Error::from_read(&what, error))?;
    let TarContent::ImageArchive(members) = content else {
        drop(step);
        debug!(path = ?local.path, ?compression, "importing a tar of a root filesystem");
        return import_root_tar(open_raw(), size, &what, pending);
    };

    // The members are read out of order, which needs an uncompressed file.
    let file = if compression == Compression::None {
        file
    } else {
        let path = pending.work.path("archive.tar");
        let mut budget = decompressed_limit.budget();
        copy_to_new_file(&mut budget.limit_reader(open_decompressed()?), &path, &what)?;
        open_regular_file(&path)?
    };
    drop(step);

    let is_oci = members.contains_key(b"oci-layout".as_slice());
    debug!(path = ?local.path, ?compression, is_oci, "importing an image archive");
    let files = ImageFiles::Archive(file, members);
    if is_oci {
        import_layout(&files, local.name, pending)
    } else {
        import_docker_archive(&files, local.name, pending)
    }
}

/// Imports a tar of a root filesystem as an image with one layer and no settings.
fn import_root_tar(
    tar: impl Read,
    size: u64,
    what: &str,
    pending: PendingImage,
) -> Result<ImportedImage> {
    let step = ProgressStep::begin(pending.progress, COPYING_LABEL, Some(size));
    let layer = pending.add_blob(step.track(tar), limits::MAX_COMPRESSED_BYTES, what)?;
    drop(step);
    Ok(ImportedImage {
        image: pending.finish_from_root_tar(layer, &ImageConfig::default())?,
        name: None,
    })
}

/// Imports the image called `wanted`, or the only image, from an OCI layout or archive.
fn import_layout(
    files: &ImageFiles,
    wanted: Option<&str>,
    pending: PendingImage,
) -> Result<ImportedImage> {
    let index: Index = manifest::parse(&files.read_document("index.json")?, "index.json")?;
    let mut entries = index.manifests.unwrap_or_default();

    // Entries with the same names are one image for several platforms, with its attestations. The
    // user does not have to choose between those.
    let is_multi_platform = entries.iter().all(|entry| {
        entry.platform().is_some() && annotated_names(entry) == annotated_names(&entries[0])
    });
    if wanted.is_none() && is_multi_platform {
        entries = vec![manifest::select_for_host(&entries)?.clone()];
    }
    let entries = select_by_name(entries, wanted, annotated_names, |entry| {
        entry.digest().to_string()
    })?;
    let entry = manifest::select_for_host(&entries)?;

    let digest = Blob::from_descriptor(entry)?.digest;
    let document = manifest::read_verified(files.open_blob(&digest)?, &digest, "the manifest")?;
    let (config, layers) = manifest::resolve(files, document)?;
    let config = Configuration::parse(config, layers.len())?;

    // A name with neither character is only a tag.
    let name = annotated_names(entry)
        .into_iter()
        .find(|name| name.contains([':', '/']));
    Ok(ImportedImage {
        image: pending.fetch_and_finish(files, config, &layers, COPYING_LABEL)?,
        name,
    })
}

/// Returns the image names in an index entry's annotations, with the full name first.
fn annotated_names(entry: &Descriptor) -> Vec<String> {
    let Some(annotations) = entry.annotations() else {
        return Vec::new();
    };
    [ANNOTATION_FULL_NAME, ANNOTATION_REF_NAME]
        .iter()
        .filter_map(|&key| annotations.get(key).cloned())
        .collect()
}

/// An entry in the `manifest.json` of a `docker save` archive. `config` and `layers` are member
/// names.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// Imports the image called `wanted`, or the only image, from a `docker save` archive.
fn import_docker_archive(
    files: &ImageFiles,
    wanted: Option<&str>,
    pending: PendingImage,
) -> Result<ImportedImage> {
    let images: Vec<DockerImage> =
        manifest::parse(&files.read_document("manifest.json")?, "manifest.json")?;
    let names = |image: &DockerImage| image.repo_tags.clone().unwrap_or_default();
    let images = select_by_name(images, wanted, names, |image| image.config.clone())?;
    let image = images
        .first()
        .ok_or_else(|| Error::damaged("manifest.json", "it lists no image"))?;

    // This format records the configuration's digest only in its file name, and not always. The
    // layers are then verified against the configuration.
    let config = files.read_document(&image.config)?;
    let file_name = image.config.rsplit(['/', ':']).next().unwrap_or_default();
    let hex = file_name.trim_end_matches(".json");
    if let Ok(digest) = Digest::parse(&format!("sha256:{hex}")) {
        Digest::of(&config).verify(&digest, "the configuration")?;
    }
    let config = Configuration::parse(config, image.layers.len())?;

    let step = ProgressStep::begin(pending.progress, COPYING_LABEL, None);
    let mut total_bytes = limits::MAX_COMPRESSED_BYTES.budget();
    let mut layers = Vec::new();
    for name in &image.layers {
        let reader = total_bytes.limit_reader(step.track(files.open(name)?));
        layers.push(pending.add_blob(reader, limits::MAX_COMPRESSED_BYTES, "a layer")?);
    }
    drop(step);

    Ok(ImportedImage {
        image: pending.finish(config, &layers)?,
        name: names(image).into_iter().next(),
    })
}

/// Returns the entries that have the name `wanted`, and fails if there is none. `names` gives an
/// entry's names, which are compared in their canonical spelling.
///
/// Without `wanted`, returns all the entries, and fails unless they have the same `image_id`.
fn select_by_name<T>(
    mut entries: Vec<T>,
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
    image_id: impl Fn(&T) -> String,
) -> Result<Vec<T>> {
    let available = entries
        .iter()
        .flat_map(&names)
        .take(MAX_NAMES_IN_ERROR)
        .collect();
    let not_selected = |problem| Error::ImageNotSelected {
        problem,
        names: available,
    };

    let Some(wanted) = wanted else {
        if entries
            .iter()
            .any(|entry| image_id(entry) != image_id(&entries[0]))
        {
            return Err(not_selected("it holds several images".into()));
        }
        return Ok(entries);
    };

    let target = canonical_name(wanted);
    entries.retain(|entry| {
        names(entry)
            .iter()
            .any(|name| canonical_name(name) == target)
    });
    if entries.is_empty() {
        return Err(not_selected(format!("it holds no image {wanted:?}")));
    }
    Ok(entries)
}

/// Returns the canonical spelling of a registry reference. Any other name is returned unchanged.
fn canonical_name(name: &str) -> String {
    match RegistryReference::parse(name) {
        Ok(reference) => reference.name,
        Err(_) => name.into(),
    }
}

/// A file in an image archive.
enum Member {
    /// A regular file, whose content is at this offset in the uncompressed tar.
    File { offset: u64, size: u64 },
    /// A link to the member with this name. `docker save` writes one for a repeated layer.
    Link(Vec<u8>),
}

/// What a tar holds.
enum TarContent {
    /// An OCI archive or a `docker save` archive.
    ImageArchive(Members),
    RootFilesystem,
}

/// Reads a tar's entries to decide whether it is an image archive or a root filesystem. For an
/// archive, also records where each member is. Stops early at a sign of a root filesystem, such as
/// a top-level `etc`. Fails if the tar is empty, or has layers but no manifest.
fn scan_tar(tar: impl Read) -> io::Result<TarContent> {
    let is_too_long = |path: &[u8]| limits::MAX_PATH_BYTES.check(path.len()).is_err();
    let mut tar = TarStream::new(tar);
    let mut members = Members::new();
    let mut entry_count = 0;
    while let Some(entry) = tar.next()? {
        entry_count += 1;
        let name = normalize_path(&entry.path);
        let top_dir = name.split(|&byte| byte == b'/').next().unwrap_or_default();
        if matches!(top_dir, b"bin" | b"etc" | b"usr")
            || entry_count > MAX_ARCHIVE_MEMBERS
            || is_too_long(&name)
        {
            return Ok(TarContent::RootFilesystem);
        }

        let member = match entry.kind {
            EntryKind::File { size, .. } => Member::File {
                offset: tar.position(),
                size,
            },
            EntryKind::HardLink(target) => Member::Link(normalize_path(&target)),
            // A symlink's target is relative to the directory that holds the link.
            EntryKind::Symlink(target) => Member::Link(normalize_path(
                &[&name, b"/../".as_slice(), &target].concat(),
            )),
            _ => continue,
        };
        if let Member::Link(target) = &member
            && is_too_long(target)
        {
            continue;
        }
        members.insert(name, member);
    }

    if entry_count == 0 {
        return Err(io::Error::other("it is empty"));
    }
    if members.contains_key(b"oci-layout".as_slice())
        || members.contains_key(b"manifest.json".as_slice())
    {
        return Ok(TarContent::ImageArchive(members));
    }
    let is_layer =
        |name: &Vec<u8>| name.starts_with(b"blobs/sha256/") || name.ends_with(b"/layer.tar");
    if members.keys().any(is_layer) {
        return Err(io::Error::other(
            "it has an image's layers, but no manifest at its top level",
        ));
    }
    Ok(TarContent::RootFilesystem)
}

/// Returns `path` without empty and `.` components, and with each `..` applied.
fn normalize_path(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => {
                names.pop();
            }
            _ => names.push(name),
        }
    }
    names.join(&b'/')
}

/// The files of a local image.
enum ImageFiles<'a> {
    /// An OCI layout. Only fixed names and validated digests are opened in it, so no path can
    /// escape.
    Directory(&'a Path),
    /// An uncompressed tar.
    Archive(File, Members),
}

impl ImageFiles<'_> {
    /// Opens the file `name`. In an archive, follows links between members.
    fn open(&self, name: &str) -> Result<Box<dyn Read + '_>> {
        let (file, members) = match self {
            Self::Directory(dir) => return Ok(Box::new(open_regular_file(&dir.join(name))?)),
            Self::Archive(file, members) => (file, members),
        };
        let mut member = members.get(&normalize_path(name.as_bytes()));
        for _ in 0..limits::MAX_SYMLINKS.max {
            match member {
                Some(&Member::File { offset, size }) => {
                    return Ok(Box::new(FileRange {
                        file,
                        offset,
                        end: offset.saturating_add(size),
                    }));
                }
                Some(Member::Link(target)) => member = members.get(target),
                None => break,
            }
        }
        Err(Error::damaged(
            "the archive",
            format_args!("it lacks {name}"),
        ))
    }

    /// Reads a small JSON file, up to the size limit.
    fn read_document(&self, name: &str) -> Result<Vec<u8>> {
        manifest::read_document(self.open(name)?, "the archive")
    }
}

impl BlobSource for ImageFiles<'_> {
    fn open_blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.open(&format!("blobs/sha256/{}", digest.hex()))
    }
}

/// Opens `path` if it is a regular file. A pipe could block forever, and cannot be read twice.
fn open_regular_file(path: &Path) -> Result<File> {
    if !path.metadata().context("open", path)?.is_file() {
        return Err(io::Error::other("it is not a regular file")).context("read", path);
    }
    File::open(path).context("open", path)
}

/// Reads part of a file without using the file's position, so that threads can share the file.
struct FileRange<'a> {
    file: &'a File,
    offset: u64,
    end: u64,
}

impl Read for FileRange<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let remaining = usize::try_from(self.end - self.offset).unwrap_or(usize::MAX);
        let length = remaining.min(buffer.len());
        let count = self.file.read_at(&mut buffer[..length], self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
