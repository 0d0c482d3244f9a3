//! A real guest makes seeded random changes, and each checkpoint must give its tree back.

use std::os::unix::fs::MetadataExt;

use belljar_tests::Scratch;

use super::{assert_tree, belljar, fill, named_checkpoint, start_changing, tree};

/// Makes `checkpoints` checkpoints, and returns to earlier ones while the guest runs, and to all of
/// them afterwards.
fn check_checkpoints(scratch: &Scratch, seed: u64, checkpoints: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    fill(scratch);
    let mut trees = vec![("0".to_owned(), tree(scratch))];
    let go_and_come_back = |(number, expected): &(String, String)| {
        let last = tree(scratch);
        let undone = belljar(scratch, &format!("undo box --to {number}"));
        let own = named_checkpoint(&undone);
        assert_tree(
            scratch,
            expected,
            &format!("seed {seed}, checkpoint {number}"),
        );
        if let Some(own) = own {
            belljar(scratch, &format!("undo box --to {own}")).success();
            assert_tree(scratch, &last, &format!("seed {seed}, back from {number}"));
        }
    };

    let mut guest = start_changing(scratch.run().arg("--name=box").timeout(900));
    for round in 0..checkpoints {
        let batch = seed * 1000 + round;
        guest.write(&format!("{batch} 15\n"));
        guest.expect(&format!("made {batch}\n"));
        let number = named_checkpoint(&belljar(scratch, "checkpoint box")).unwrap();
        trees.push((number, tree(scratch)));
        if round % 3 == 2 {
            go_and_come_back(random.choice(&trees).unwrap());
        }
    }
    guest.finish().success();
    random.shuffle(&mut trees[1..]);
    trees.iter().for_each(go_and_come_back);
    belljar(scratch, "undo").success();
    assert_tree(scratch, &trees[0].1, &format!("seed {seed}, the whole run"));
}

fn check_with_state_elsewhere(seed: u64, checkpoints: u64) {
    let mut scratch = Scratch::new();
    let state = tempfile::tempdir_in("/dev/shm").unwrap();
    scratch.state = state.path().into();
    let [workspace, state] =
        [&scratch.workspace, &scratch.state].map(|dir| dir.metadata().unwrap().dev());
    assert_ne!(workspace, state);
    check_checkpoints(&scratch, seed, checkpoints);
}

#[test]
fn state_on_the_same_file_system() {
    check_checkpoints(&Scratch::new(), 1, 6);
}

#[test]
fn state_on_another_file_system() {
    check_with_state_elsewhere(2, 6);
}

mod slow {
    #[test]
    fn more_seeds() {
        for seed in 3..6 {
            super::check_checkpoints(&super::Scratch::new(), seed, 20);
            super::check_with_state_elsewhere(seed + 3, 20);
        }
    }
}
