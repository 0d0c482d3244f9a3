//! Concatenates the fragments in `kernel-config/`, for `src/kernel/tuned.rs` to embed.

use std::path::PathBuf;
use std::{env, fs, io};

const FRAGMENTS_DIR: &str = "../kernel-config";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={FRAGMENTS_DIR}");

    let mut paths = Vec::new();
    for entry in fs::read_dir(FRAGMENTS_DIR)? {
        let path = entry?.path();
        if path.extension() == Some("config".as_ref()) {
            paths.push(path);
        }
    }
    paths.sort();

    let fragments = paths
        .iter()
        .map(fs::read_to_string)
        .collect::<io::Result<Vec<_>>>()?;
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out_dir.join("kernel.config"), fragments.join("\n"))
}
