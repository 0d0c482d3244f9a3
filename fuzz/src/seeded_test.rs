//! Gives each harness a short, reproducible run without libFuzzer.
use std::fs;
use std::path::Path;

use fastrand::Rng;

use crate::{Harness, run};

/// Runs `harness` on each of its seeds, and then on `rounds` more inputs. Three in four of those
/// are mutated seeds. The rest are random, as all are if there are no seeds.
fn run_seeded(name: &str, harness: Harness, rounds: usize) {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("seeds")
        .join(name);
    let files = fs::read_dir(dir).into_iter().flatten();
    let mut seeds: Vec<_> = files
        .map(|file| fs::read(file.unwrap().path()).unwrap())
        .collect();
    seeds.sort();

    let mut random = Rng::with_seed(1);
    for round in 0..seeds.len() + rounds {
        let input = match (seeds.get(round), random.choice(&seeds)) {
            (Some(seed), _) => seed.clone(),
            (None, Some(seed)) if round % 4 > 0 => mutate(seed.clone(), &mut random),
            _ => (0..random.usize(..600)).map(|_| random.u8(..)).collect(),
        };
        let passed = std::panic::catch_unwind(|| run(harness, &input)).is_ok();
        assert!(passed, "on the input {}", input.escape_ascii());
    }
}

/// Replaces up to three short ranges of `bytes`, each with a random byte or a copy of another
/// range.
fn mutate(mut bytes: Vec<u8>, random: &mut Rng) -> Vec<u8> {
    for _ in 0..random.u8(1..4) {
        let [to, from] = [(); 2].map(|()| random.usize(..=bytes.len()));
        let [target, source] = [to, from].map(|at| at..bytes.len().min(at + random.usize(..8)));
        let new = if random.bool() {
            bytes[source].to_vec()
        } else {
            vec![random.u8(..)]
        };
        bytes.splice(target, new);
    }
    bytes
}

/// Defines one test for each `harness: rounds` pair.
macro_rules! seeded {
    ($($harness:ident: $rounds:literal),*) => {$(
        #[test]
        fn $harness() {
            run_seeded(stringify!($harness), crate::$harness, $rounds);
        }
    )*};
}

seeded!(
    agent: 1000, block: 500, dockerfile: 2000, fuse: 200, git_files: 2000, importers: 1000,
    layers: 1000, mask: 300, mmio: 2000, network: 2000, push: 2000, terminal: 2000, vsock: 200
);
