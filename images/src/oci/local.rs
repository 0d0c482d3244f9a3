//! Images on this host: OCI layouts and archives, `docker save` archives and plain root tars.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor};
use serde::Deserialize;

use super::manifest::{self, Blob, Index, Source};
use super::pending::{Configuration, PendingImage, save};
use crate::compression::Compression;
use crate::digest::Digest;
use crate::error::At;
use crate::index::Finished;
use crate::limits::{self, Limit};
use crate::progress::Step;
use crate::reference::{Local, Named};
use crate::rootfs::tar_stream::{EntryKind, TarStream};
use crate::{Error, ImageConfig, Result};

/// Where containerd and Docker put an image's whole name. The standard annotation has only its tag.
const ANNOTATION_FULL_NAME: &str = "io.containerd.image.name";

/// A tar with more members than any archive of images has is a root filesystem.
const MOST_MEMBERS: usize = 10_000;

const COPYING: &str = "Copying layers";

pub(crate) struct Found {
    pub image: Finished,
    /// The name that the archive gives it.
    pub name: Option<String>,
}

pub(crate) fn read_local(local: &Local, draft: PendingImage) -> Result<Found> {
    if local.path.is_dir() {
        return read_layout(&Files::Directory(local.path), local.name, draft);
    }
    let what = local.path.display().to_string();
    let file = open_regular(local.path)?;
    let size = file.metadata().at("inspect", local.path)?.len();
    limits::PACKED.check(size)?;
    let compression = Compression::of_file(&file).at("read", local.path)?;
    let whole = || Section {
        file: &file,
        offset: 0,
        end: size,
    };
    let decoded = || {
        compression
            .decode(whole())
            .map_err(|error| Error::reading(&what, error))
    };

    let step = Step::begin(draft.progress, "Reading the archive", None);
    let members = list_members(limits::expansion(size).budget().guard(decoded()?));
    let Some(members) = members.map_err(|error| Error::reading(&what, error))? else {
        drop(step);
        let step = Step::begin(draft.progress, COPYING, Some(size));
        let layer = draft.add_blob(step.track(whole()), limits::PACKED, &what)?;
        drop(step);
        return Ok(Found {
            image: draft.finish_plain(layer, &ImageConfig::default())?,
            name: None,
        });
    };
    // Members are wanted in another order than they are stored in.
    let file = if compression == Compression::None {
        file
    } else {
        let path = draft.work.path("archive.tar");
        save(
            &mut limits::expansion(size).budget().guard(decoded()?),
            &path,
            &what,
        )?;
        open_regular(&path)?
    };
    drop(step);
    let is_layout = members.contains_key(b"oci-layout".as_slice());
    let files = Files::Archive(file, members);
    if is_layout {
        read_layout(&files, local.name, draft)
    } else {
        read_docker_archive(&files, local.name, draft)
    }
}

fn read_layout(files: &Files, wanted: Option<&str>, draft: PendingImage) -> Result<Found> {
    let index: Index = manifest::parse(&files.document("index.json")?, "index.json")?;
    let annotation = |entry: &Descriptor, key| entry.annotations().as_ref()?.get(key).cloned();
    let names = |entry: &Descriptor| -> Vec<String> {
        [ANNOTATION_FULL_NAME, ANNOTATION_REF_NAME]
            .iter()
            .filter_map(|&key| annotation(entry, key))
            .collect()
    };
    // Entries for other platforms, and attestations, are no rivals.
    let mut entries = index.manifests.unwrap_or_default();
    if wanted.is_none()
        && entries
            .iter()
            .all(|entry| entry.platform().is_some() && names(entry) == names(&entries[0]))
    {
        entries = vec![manifest::for_this_host(&entries)?.clone()];
    }
    let entries = choose(entries, wanted, names, |entry| entry.digest().to_string())?;
    let entry = manifest::for_this_host(&entries)?;

    let digest = Blob::described(entry)?.digest;
    let document = manifest::read_verified(files.blob(&digest)?, &digest, "the manifest")?;
    let (config, layers) = manifest::resolve(files, document)?;
    let config = Configuration::parse(config, layers.len())?;
    let name = names(entry)
        .into_iter()
        .find(|name| name.contains([':', '/']));
    Ok(Found {
        image: draft.fetch(files, config, &layers, COPYING)?,
        name,
    })
}

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

fn read_docker_archive(files: &Files, wanted: Option<&str>, draft: PendingImage) -> Result<Found> {
    let images: Vec<DockerImage> =
        manifest::parse(&files.document("manifest.json")?, "manifest.json")?;
    let names = |image: &DockerImage| image.repo_tags.clone().unwrap_or_default();
    let images = choose(images, wanted, names, |image| image.config.clone())?;
    let image = images
        .first()
        .ok_or_else(|| Error::damaged("manifest.json", "it lists no image"))?;

    let config = files.document(&image.config)?;
    // Only its file name vouches for the configuration, which vouches for the layers.
    let stem = image
        .config
        .rsplit(['/', ':'])
        .next()
        .unwrap_or_default()
        .trim_end_matches(".json");
    if let Ok(digest) = Digest::parse(&format!("sha256:{stem}")) {
        Digest::of(&config).verify(&digest, "the configuration")?;
    }
    let config = Configuration::parse(config, image.layers.len())?;

    let step = Step::begin(draft.progress, COPYING, None);
    let mut packed = limits::PACKED.budget();
    let copy = |name: &String| {
        draft.add_blob(
            packed.guard(step.track(files.open(name)?)),
            limits::PACKED,
            "a layer",
        )
    };
    let layers = image.layers.iter().map(copy).collect::<Result<Vec<_>>>()?;
    drop(step);
    Ok(Found {
        image: draft.finish(config, &layers)?,
        name: names(image).into_iter().next(),
    })
}

/// The entries with the wanted name. With none wanted, they must all be the same image.
fn choose<T>(
    mut entries: Vec<T>,
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
    identity: impl Fn(&T) -> String,
) -> Result<Vec<T>> {
    let offered: Vec<String> = entries.iter().flat_map(&names).take(32).collect();
    let problem = match wanted {
        None if entries
            .iter()
            .all(|entry| identity(entry) == identity(&entries[0])) =>
        {
            return Ok(entries);
        }
        None => "it holds several images".into(),
        Some(wanted) => {
            let canonical =
                |name: &str| Named::parse(name).map_or_else(|_| name.into(), |named| named.name);
            let target = canonical(wanted);
            entries.retain(|entry| names(entry).iter().any(|name| canonical(name) == target));
            if !entries.is_empty() {
                return Ok(entries);
            }
            format!("it holds no image {wanted:?}")
        }
    };
    Err(Error::Unsupported(format!(
        "{problem}. Choose one as oci:PATH:NAME, from {offered:?}"
    )))
}

enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` links a layer that it has already written. This is the target's member name.
    Link(Vec<u8>),
}

/// The members of an archive of images, or `None` for a root filesystem.
fn list_members(tar: impl Read) -> io::Result<Option<HashMap<Vec<u8>, Member>>> {
    let mut tar = TarStream::new(tar);
    let mut members = HashMap::new();
    let mut entries = 0;
    while let Some(entry) = tar.next()? {
        entries += 1;
        let name = member_name(&entry.path);
        let top = name.split(|&byte| byte == b'/').next().unwrap_or_default();
        if matches!(top, b"bin" | b"etc" | b"usr")
            || entries > MOST_MEMBERS
            || limits::PATH.check(name.len()).is_err()
        {
            return Ok(None);
        }
        let member = match entry.kind {
            EntryKind::File { size, .. } => Member::File {
                offset: tar.position(),
                size,
            },
            EntryKind::HardLink(target) => Member::Link(member_name(&target)),
            EntryKind::Symlink(target) => {
                Member::Link(member_name(&[&name, b"/../".as_slice(), &target].concat()))
            }
            _ => continue,
        };
        if !matches!(&member, Member::Link(target) if limits::PATH.check(target.len()).is_err()) {
            members.insert(name, member);
        }
    }
    if entries == 0 {
        return Err(io::Error::other("it is empty"));
    }
    let is_archive = [b"oci-layout".as_slice(), b"manifest.json"]
        .iter()
        .any(|&name| members.contains_key(name));
    if !is_archive
        && members
            .keys()
            .any(|name| name.starts_with(b"blobs/sha256/") || name.ends_with(b"/layer.tar"))
    {
        return Err(io::Error::other(
            "it has an image's layers, but no manifest at its top level",
        ));
    }
    Ok(is_archive.then_some(members))
}

fn member_name(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    names.join(&b'/')
}

enum Files<'a> {
    /// Only names of our own making are opened here.
    Directory(&'a Path),
    Archive(File, HashMap<Vec<u8>, Member>),
}

impl Files<'_> {
    fn open(&self, name: &str) -> Result<Box<dyn Read + '_>> {
        let (file, members) = match self {
            Self::Directory(dir) => return Ok(Box::new(open_regular(&dir.join(name))?)),
            Self::Archive(file, members) => (file, members),
        };
        let mut member = members.get(&member_name(name.as_bytes()));
        let Limit(most_links, _) = limits::SYMLINKS;
        for _ in 0..most_links {
            match member {
                Some(&Member::File { offset, size }) => {
                    return Ok(Box::new(Section {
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

    fn document(&self, name: &str) -> Result<Vec<u8>> {
        manifest::read_document(self.open(name)?, "the archive")
    }
}

impl Source for Files<'_> {
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.open(&format!("blobs/sha256/{}", digest.hex()))
    }
}

/// Refuses a pipe, which could block for ever and cannot be read twice.
fn open_regular(path: &Path) -> Result<File> {
    if !path.metadata().at("open", path)?.is_file() {
        return Err(io::Error::other("it is not a regular file")).at("read", path);
    }
    File::open(path).at("open", path)
}

/// Part of a file, read without its shared position.
struct Section<'a> {
    file: &'a File,
    offset: u64,
    end: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = usize::try_from(self.end - self.offset)
            .map_or(buffer.len(), |left| left.min(buffer.len()));
        let count = self.file.read_at(&mut buffer[..length], self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
