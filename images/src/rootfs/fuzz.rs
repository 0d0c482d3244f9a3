//! A fuzzing harness for reading layers, merging them, and writing the image.

use std::io::Read;
use std::path::Path;

use arbitrary::{Result, Unstructured};
use tar::{EntryType, Header};

use super::Builder;
use crate::fixtures::Layer;
use crate::{FileKind, Files};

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
const TYPES: &[u8] = b"000555221134677SLKxg";
const RECORDS: [&str; 12] = [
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

/// Layers with any entries, some of them damaged. The result is a tree of plain names.
pub fn layers(input: &mut Unstructured<'_>) -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let mut image = Builder::create(&dir.path().join("image")).unwrap();
    while !input.is_empty() {
        if image
            .add_layer(layer(input)?.as_slice(), "a layer")
            .is_err()
        {
            return Ok(());
        }
    }
    // A device number or an attribute may be more than the format holds.
    if image.finish().is_ok() {
        check(&image, Path::new(""));
    }
    Ok(())
}

fn path(input: &mut Unstructured<'_>) -> Result<String> {
    let names = (0..input.int_in_range(1..=3)?).map(|_| input.choose(&NAMES).copied());
    Ok(names.collect::<Result<Vec<_>>>()?.join("/"))
}

fn layer(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let mut layer = Layer::default();
    for _ in 0..input.int_in_range(1..=6)? {
        if input.int_in_range(0..=7)? == 7 {
            layer = layer.pax(&[(input.choose(&RECORDS)?, input.arbitrary()?)]);
        }
        let kind = EntryType::new(*input.choose(TYPES)?);
        let has_content = !b"123456".contains(&kind.as_byte());
        let len = input.int_in_range(0..=24)? * usize::from(has_content);
        let mut content = input.bytes(len.min(input.len()))?.to_vec();
        content.resize(
            *input.choose(&[content.len(), content.len(), 512 * usize::from(has_content)])?,
            0,
        );
        layer = layer.entry(kind, &path(input)?, &path(input)?, &content);
    }
    let mut tar = layer.tar();
    while input.int_in_range(0..=7)? == 7 {
        let block = input.choose_iter(tar.chunks_exact_mut(512))?;
        let is_header = block[257..].starts_with(b"ustar");
        if is_header && input.arbitrary()? {
            block[257..265].copy_from_slice(b"ustar  \0");
        }
        let (at, len) = (input.choose_index(500)?, input.int_in_range(1..=12)?);
        input.fill_buffer(&mut block[at..][..len])?;
        if is_header {
            let mut header = Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    Ok(tar)
}

fn check(image: &Builder, path: &Path) {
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
                check(image, &path.join(name));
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
        _ => drop(image.resolve(path)),
    }
}
