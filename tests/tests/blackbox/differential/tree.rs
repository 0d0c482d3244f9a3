//! Describes the files that a case has left, in a form that can be compared.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use belljar_tests::Scratch;
use ring::digest::{SHA256, digest};

/// A description of each path, by its path from the case's directory.
pub type Tree = BTreeMap<PathBuf, String>;

/// A file up to this size is described by its content, which reads better in a failure.
const MAX_QUOTED_BYTES: usize = 200;

/// Describes everything beneath `root`, and makes it all accessible to its owner.
pub fn describe(scratch: &Scratch, root: &Path) -> Tree {
    let mut tree = Tree::new();
    let mut pending = vec![root.to_owned()];
    // Modes are read before any is changed, since hard links share theirs.
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        let meta = fs::symlink_metadata(&path).unwrap();
        let name = path.strip_prefix(root).unwrap().to_owned();
        let mut description = format!("{:o}", meta.mode());
        if meta.is_symlink() {
            description += &format!(" -> {:?}", fs::read_link(&path).unwrap());
        } else if meta.is_file() {
            description += &format!(" links={}", meta.nlink());
            files.push(name.clone());
        } else if meta.is_dir() {
            fs::set_permissions(&path, Permissions::from_mode(meta.mode() | 0o700)).unwrap();
            if path.join("objects").is_dir() && path.join("HEAD").is_file() {
                description += &describe_repository(scratch, &path);
            } else {
                let children = fs::read_dir(&path).unwrap();
                pending.extend(children.map(|child| child.unwrap().path()));
            }
        }
        tree.insert(name, description);
    }

    for name in files {
        let path = root.join(&name);
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        let content = fs::read(path).unwrap();
        *tree.get_mut(&name).unwrap() += &if content.len() <= MAX_QUOTED_BYTES {
            format!(" \"{}\"", content.escape_ascii())
        } else {
            format!(" sha256:{}", hex::encode(digest(&SHA256, &content)))
        };
    }
    tree
}

/// Returns a git directory's `HEAD`, refs and index. Its files hold times and inode numbers.
fn describe_repository(scratch: &Scratch, git_dir: &Path) -> String {
    let mut script = scratch.command("sh");
    script.env("GIT_DIR", git_dir).args([
        "-c",
        r#"cat "$GIT_DIR/HEAD"; git for-each-ref; git ls-files --stage"#,
    ]);
    let output = script.output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    format!("\n{}", String::from_utf8_lossy(&text))
}

/// Returns a line for each path that differs, apart from those in or beneath `kept`.
pub fn compare(host: &Tree, sandbox: &Tree, kept: &[PathBuf]) -> Vec<String> {
    let only_in_sandbox = sandbox.keys().filter(|path| !host.contains_key(*path));
    let describe = |tree: &Tree, path| tree.get(path).cloned().unwrap_or("absent".into());
    host.keys()
        .chain(only_in_sandbox)
        .filter(|path| !kept.iter().any(|kept| path.starts_with(kept)))
        .filter(|path| host.get(*path) != sandbox.get(*path))
        .map(|path| {
            format!(
                "{path:?}\n    host: {}\n    sandbox: {}",
                describe(host, path),
                describe(sandbox, path)
            )
        })
        .collect()
}
