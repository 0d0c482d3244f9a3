//! The journal, which the file server writes from inside each back end's jail.

use belljar_tests::Scratch;

use crate::undo::{assert_tree, tree};

#[test]
fn running_guest_sees_the_restored_files() {
    let scratch = Scratch::new();
    scratch.host(
        "mkdir dir; echo 1 >dir/deleted; echo 2 >written; echo 3 >moved; truncate -s 17M large",
    );
    let first = tree(&scratch);
    let script = "rm -r dir; echo guest >written; mv moved new; chmod 700 new; echo guest 1<>large; sync written
                  echo changed; read line; cat dir/deleted written moved; ls";
    let mut guest = scratch.run().sh(script).start();
    guest.expect("changed\n");
    scratch.belljar(["undo"]).output().success();
    assert_tree(&scratch, &first, "restored");
    guest.write("\n");
    assert_eq!(
        guest.finish().success(),
        "changed\n1\n2\n3\ndir\nlarge\nmoved\nwritten\n"
    );
}
