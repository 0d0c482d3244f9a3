//! A fuzzing harness for reading layers, merging them, and writing the image.

use std::io::Read;
use std::path::Path;

use arbitrary::{Result, Unstructured};
use tar::{EntryType, Header};

use super::RootfsBuilder;
use crate::fixtures::Layer;
use crate::{FileKind, Files};

/// Path components. The ordinary names are repeated to make them more likely.
const NAMES: [&str; 12] = [
    "a",
    "b",
    "c",
    "a",
    "b",
    "c",
    ".wh.a",
    ".wh.b",
    ".wh..wh..opq",
    "..",
    ".",
    "",
];
/// Tar type flags, repeated in the same way.
const TYPE_FLAGS: &[u8] = b"000555221134677SLKxg";
const PAX_KEYS: [&str; 12] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "mtime",
    "GNU.sparse.realsize",
    "GNU.sparse.name",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.security.capability",
    "SCHILY.xattr.system.posix_acl_access",
    "SCHILY.xattr.trusted.overlay.opaque",
    "SCHILY.xattr.",
];

/// Applies arbitrary layers, some of them corrupt. If they are accepted, checks the resulting tree.
pub fn layers(input: &mut Unstructured<'_>) -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let mut image = RootfsBuilder::create(&dir.path().join("image")).unwrap();
    while !input.is_empty() {
        if image
            .add_layer(arbitrary_layer(input)?.as_slice(), "a layer")
            .is_err()
        {
            return Ok(());
        }
    }
    // A device number or an attribute may be too large for the format.
    if image.finish().is_ok() {
        check_tree(&image, Path::new(""));
    }
    Ok(())
}

fn arbitrary_path(input: &mut Unstructured<'_>) -> Result<String> {
    let names = (0..input.int_in_range(1..=3)?).map(|_| input.choose(&NAMES).copied());
    Ok(names.collect::<Result<Vec<_>>>()?.join("/"))
}

/// Returns a tar of up to six arbitrary entries, which may be corrupt.
fn arbitrary_layer(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let mut layer = Layer::default();
    for _ in 0..input.int_in_range(1..=6)? {
        if input.int_in_range(0..=7)? == 7 {
            layer = layer.pax(&[(input.choose(&PAX_KEYS)?, input.arbitrary()?)]);
        }
        let kind = EntryType::new(*input.choose(TYPE_FLAGS)?);
        // The flags 1 to 6 are links, devices, directories and pipes.
        let has_content = !b"123456".contains(&kind.as_byte());
        let len = input.int_in_range(0..=24)?;
        let (len, block_len) = if has_content { (len, 512) } else { (0, 0) };
        let mut content = input.bytes(len.min(input.len()))?.to_vec();
        content.resize(
            *input.choose(&[content.len(), content.len(), block_len])?,
            0,
        );
        layer = layer.entry(
            kind,
            &arbitrary_path(input)?,
            &arbitrary_path(input)?,
            &content,
        );
    }

    let mut tar = layer.tar();
    corrupt(input, &mut tar)?;
    Ok(tar)
}

/// Sometimes overwrites bytes of `tar`. A changed header gets a valid checksum, so that it is
/// parsed.
fn corrupt(input: &mut Unstructured<'_>, tar: &mut [u8]) -> Result<()> {
    while input.int_in_range(0..=7)? == 7 {
        let block = input.choose_iter(tar.chunks_exact_mut(512))?;
        // A tar header has its magic number at offset 257.
        let is_header = block[257..].starts_with(b"ustar");
        if is_header && input.arbitrary()? {
            // Switch to the magic number of a GNU header.
            block[257..265].copy_from_slice(b"ustar  \0");
        }
        let offset = input.choose_index(500)?;
        let len = input.int_in_range(1..=12)?;
        input.fill_buffer(&mut block[offset..][..len])?;
        if is_header {
            let mut header = Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    Ok(())
}

/// Checks recursively that no name is a whiteout (a `.wh.` deletion marker), `.` or `..`, that no
/// overlayfs attribute is left, and that files can be read.
fn check_tree(image: &RootfsBuilder, path: &Path) {
    let info = image.info(path).unwrap().unwrap();
    assert!(
        info.xattrs
            .iter()
            .all(|(name, _)| !name.starts_with(b"trusted.overlay."))
    );
    match info.kind {
        FileKind::Directory => {
            for name in image.list(path).unwrap() {
                assert_eq!(Path::new(&name).file_name(), Some(&*name));
                assert!(!name.as_encoded_bytes().starts_with(b".wh."), "{name:?}");
                check_tree(image, &path.join(name));
            }
        }
        FileKind::File(size) => {
            let read = image
                .open(path)
                .unwrap()
                .take(4096)
                .read_to_end(&mut Vec::new());
            assert_eq!(read.unwrap() as u64, size.min(4096));
        }
        // Resolving may fail, as for a symlink loop. It only must not panic or hang.
        _ => drop(image.resolve(path)),
    }
}
