//! Importing an image, beside `umoci unpack` and then `mkfs.erofs`.

use std::fs;

use anyhow::Result;

use super::place::Place;
use super::samples::{Pair, time};
use super::{Kit, Part};
use crate::process::capture_stdout;

/// The image is copies of the base image's own files, in this many layers, which make 1 GB.
const LAYERS: usize = 10;
const LAYER_BYTES: usize = 100_000_000;
const PEER: &str = "umoci unpack --rootless --image ../oci:big ../out >&2
    mkfs.erofs --quiet ../out/root.erofs ../out/rootfs; sync -d ../out/root.erofs";

fn image(kit: &Kit, part: Part) -> Result<Place<'_>> {
    let place = Place::new(kit)?;
    let pack = format!("find /usr -type f -printf '%s %p\\n' | sort -k2 |
        awk '$1 + sum <= {LAYER_BYTES} {{ sum += $1; print substr($0, length($1) + 3) }}' | tar -cf files.tar -C / -T -");
    capture_stdout(place.run("-- sh -ec").arg(pack))?;
    place.host(&format!(
        "mkdir ../files; tar -xf files.tar -C ../files; umoci init --layout ../oci; umoci new --image ../oci:big
        for layer in $(seq {}); do umoci insert --rootless --image ../oci:big \"$PWD/../files\" /$layer; done
        umoci gc --layout ../oci; sync",
        part.of(LAYERS)
    ))?;
    Ok(place)
}

/// The seconds that `script` takes on an empty cache, and its largest process's peak memory in MiB.
fn measure(place: &Place<'_>, kit: &Kit, script: &str) -> Result<[f64; 2]> {
    place.host("rm -rf ../out; sync")?;
    let mut timed = place.command("time");
    timed
        .args(["-f%M", "-opeak", "sh", "-ec", script])
        .arg(&kit.belljar);
    timed.env("XDG_CACHE_HOME", place.root.path().join("out"));
    let seconds = time(|| capture_stdout(&mut timed).map(drop))?;
    let kibibytes: f64 = fs::read_to_string(place.workspace.join("peak"))?
        .trim()
        .parse()?;
    Ok([seconds, kibibytes / 1024.0])
}

fn race(kit: &Kit, part: Part, rounds: usize, figure: usize) -> Result<Pair> {
    let place = image(kit, part)?;
    let turn = |script| Ok(measure(&place, kit, script)?[figure]);
    Pair::by_turns(
        rounds,
        || turn(r#""$0" image import ../oci"#),
        || turn(PEER),
    )
}

pub fn seconds(kit: &Kit, part: Part) -> Result<Pair> {
    race(kit, part, 3, 0)
}

pub fn mebibytes(kit: &Kit, part: Part) -> Result<Pair> {
    race(kit, part, 1, 1)
}
