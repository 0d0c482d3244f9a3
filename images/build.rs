//! Joins the fragments in `kernel-config/`, for `src/kernel/tuned.rs` to embed.

use std::path::PathBuf;
use std::{env, fs, io};

const FRAGMENTS: &str = "../kernel-config";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={FRAGMENTS}");
    let mut paths = fs::read_dir(FRAGMENTS)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "config")
    });
    paths.sort();
    let fragments = paths
        .iter()
        .map(fs::read_to_string)
        .collect::<io::Result<Vec<_>>>()?;
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out_dir.join("kernel.config"), fragments.join("\n"))
}
