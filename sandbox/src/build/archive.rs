//! Unpacks the archives of an `ADD`, from one tar into another. No file is created on the host.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Component, Path, PathBuf};

use belljar_images::{FileKind, Files, TarReader};

use super::copy::{MAX_CONTENT_BYTES, MAX_FILES};
use super::ignore::normalize;
use super::overlay::Overlay;

/// Enough to decompress a tar's first header, even from bzip2's largest block.
const PROBE_BYTES: u64 = 2 << 20;

/// Whether `content` is a tar. As in Docker, the file's name does not count.
pub(super) fn is_archive(content: impl Read) -> io::Result<bool> {
    let mut start = Vec::new();
    content.take(PROBE_BYTES).read_to_end(&mut start)?;
    let first = TarReader::new(&start[..]).and_then(|mut tar| tar.next_entry());
    Ok(matches!(first, Ok(Some(_))))
}

/// Adds the files of the archive `content` to `output`, in the directory `target` of `image`.
/// `spool` is an empty file that is used meanwhile.
pub(super) fn unpack(
    content: &mut dyn Read,
    mut spool: File,
    image: &dyn Files,
    target: &Path,
    output: &mut Overlay,
) -> io::Result<()> {
    io::copy(content, &mut spool)?;
    spool.rewind()?;
    let mut tar = TarReader::new(spool)?;
    let mut count = 0;
    let mut bytes: u64 = 0;
    while let Some((name, mut info)) = tar.next_entry()? {
        let path = place(image, target, &name)?;
        match &mut info.kind {
            // The archive's `./` does not change the target.
            FileKind::Directory if path == target => continue,
            FileKind::File(size) => bytes = bytes.saturating_add(*size),
            FileKind::HardLink(first) => *first = place(image, target, first)?,
            _ => {}
        }
        count += 1;
        if count > MAX_FILES || bytes > MAX_CONTENT_BYTES {
            return Err(io::Error::other(format!(
                "it holds over {MAX_FILES} files or {} GiB",
                MAX_CONTENT_BYTES >> 30
            )));
        }
        // The image's tree makes missing parents too, but they would belong to root.
        if output.owner.is_some() {
            output.make_directories(path.parent().unwrap_or(&path))?;
        }
        info.owner = output.owner.unwrap_or(info.owner);
        output.add(&path, info, &mut tar)?;
    }
    Ok(())
}

/// Returns the path in the image of the archive's entry `name`. Fails if `name` leaves `target`.
fn place(image: &dyn Files, target: &Path, name: &Path) -> io::Result<PathBuf> {
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other(format!("its entry {name:?} has a `..`")));
    }
    let name = normalize(name);
    Ok(match (name.parent(), name.file_name()) {
        (Some(parent), Some(last)) => image.resolve(&target.join(parent))?.join(last),
        _ => target.into(),
    })
}
