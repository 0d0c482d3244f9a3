//! Compares `belljar image import` with `umoci unpack` followed by `mkfs.erofs`.

use std::fs;

use anyhow::Result;

use super::bench_dir::BenchDir;
use super::samples::{Comparison, time};
use super::{Programs, Scale};
use crate::process::capture_stdout;

/// The number of layers in the 1 GB test image. Each holds a copy of the base image's files.
const LAYERS: usize = 10;
const LAYER_BYTES: usize = 100_000_000;
const BASELINE_SCRIPT: &str = "umoci unpack --rootless --image ../oci:big ../out >&2
    mkfs.erofs --quiet ../out/root.erofs ../out/rootfs; sync -d ../out/root.erofs";

/// Creates a directory that has the test image at `../oci`, relative to its workspace.
fn build_image(programs: &Programs, scale: Scale) -> Result<BenchDir<'_>> {
    let dir = BenchDir::new(programs)?;
    let pack = format!("find /usr -type f -printf '%s %p\\n' | sort -k2 |
        awk '$1 + sum <= {LAYER_BYTES} {{ sum += $1; print substr($0, length($1) + 3) }}' | tar -cf files.tar -C / -T -");
    capture_stdout(dir.belljar_run("-- sh -ec").arg(pack))?;
    dir.run_on_host(&format!(
        "mkdir ../files; tar -xf files.tar -C ../files; umoci init --layout ../oci; umoci new --image ../oci:big
        for layer in $(seq {}); do umoci insert --rootless --image ../oci:big \"$PWD/../files\" /$layer; done
        umoci gc --layout ../oci; sync",
        scale.of(LAYERS)
    ))?;
    Ok(dir)
}

struct Cost {
    seconds: f64,
    /// The peak memory of the largest process.
    peak_mib: f64,
}

/// Runs `script` with an empty image cache, and returns its time and memory. The script gets the
/// path of belljar as `$0`. The previous run's output is deleted first.
fn measure(dir: &BenchDir<'_>, programs: &Programs, script: &str) -> Result<Cost> {
    dir.run_on_host("rm -rf ../out; sync")?;
    let mut timed = dir.command("time");
    timed
        .args(["-f%M", "-opeak", "sh", "-ec", script])
        .arg(&programs.belljar);
    timed.env("XDG_CACHE_HOME", dir.root.path().join("out"));
    let seconds = time(|| capture_stdout(&mut timed).map(drop))?;
    let kibibytes: f64 = fs::read_to_string(dir.workspace.join("peak"))?
        .trim()
        .parse()?;
    Ok(Cost {
        seconds,
        peak_mib: kibibytes / 1024.0,
    })
}

/// Builds the test image, and compares one `metric` of our import with the baseline's.
fn compare(
    programs: &Programs,
    scale: Scale,
    rounds: usize,
    metric: fn(Cost) -> f64,
) -> Result<Comparison> {
    let dir = build_image(programs, scale)?;
    let sample = |script| Ok(metric(measure(&dir, programs, script)?));
    Comparison::interleaved(
        rounds,
        || sample(r#""$0" image import ../oci"#),
        || sample(BASELINE_SCRIPT),
    )
}

/// Compares the time of an import.
pub fn seconds(programs: &Programs, scale: Scale) -> Result<Comparison> {
    compare(programs, scale, 3, |cost| cost.seconds)
}

/// Compares the peak memory of an import.
pub fn memory_mib(programs: &Programs, scale: Scale) -> Result<Comparison> {
    compare(programs, scale, 1, |cost| cost.peak_mib)
}
