//! Reads refs from their files (gitrepository-layout(5)).

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use crate::common::disk::RootDir;

const MAX_PACKED_BYTES: u64 = 256 << 20;

/// Object ids by full ref name.
pub(crate) type Refs = BTreeMap<String, String>;

/// Returns whether `name` follows the rules of git-check-ref-format(1).
pub(crate) fn is_ref_name(name: &str) -> bool {
    let is_valid =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.split('/').all(is_valid)
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
}

/// Parses `text` as one SHA-1 or SHA-256 object id, with optional trailing whitespace. Returns the
/// id in lower case.
pub(crate) fn object_id(text: &[u8]) -> Option<String> {
    let id = str::from_utf8(text.trim_ascii_end()).ok()?;
    let valid = [40, 64].contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    valid.then(|| id.to_ascii_lowercase())
}

/// Returns the refs in `packed-refs`, or none if that file is missing. Skips the lines that are not
/// valid refs, such as comments.
pub(crate) fn packed_refs(root: &RootDir, git_dir: &Path) -> io::Result<Refs> {
    let path = git_dir.join("packed-refs");
    if !root.stat(&path)?.is_some_and(|meta| meta.is_file()) {
        return Ok(Refs::new());
    }
    let text = root.read(&path, MAX_PACKED_BYTES)?;
    let refs = text.split(|&byte| byte == b'\n').filter_map(|line| {
        let (id, name) = str::from_utf8(line).ok()?.split_once(' ')?;
        is_ref_name(name).then_some((name.into(), object_id(id.as_bytes())?))
    });
    Ok(refs.collect())
}

/// Returns the refs that are files under `refs/`. Skips symbolic and invalid refs.
pub(crate) fn loose_refs(root: &RootDir, git_dir: &Path) -> io::Result<Refs> {
    let mut refs = Refs::new();
    root.walk(&git_dir.join("refs"), |path, _| {
        let name = path.strip_prefix(git_dir).ok().and_then(Path::to_str);
        let name = name.filter(|name| is_ref_name(name));
        let id = root.read_small_file(path).and_then(|text| object_id(&text));
        if let (Some(name), Some(id)) = (name, id) {
            refs.insert(name.into(), id);
        }
        Ok(true)
    })?;
    Ok(refs)
}
