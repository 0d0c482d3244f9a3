//! The library, through its example program.

use belljar_tests::{Scratch, TestCommand, tools};

/// The example runs commands, copies files, and is notified of a refused request.
#[test]
fn embed_example() {
    let scratch = Scratch::new();
    let example = tools::binary().with_file_name("examples/embed");
    let printed = TestCommand::from(scratch.command(example))
        .output()
        .success();
    assert_eq!(
        printed,
        "exit code 0: hello from the guest\napple\npear\nDeny example.com\ncopied out: SECRET PLAN\n"
    );
}
