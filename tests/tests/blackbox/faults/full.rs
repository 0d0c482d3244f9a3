//! A state directory on a full disk.
//!
//! The test's script mounts a small tmpfs there, in a private mount namespace. Its first guest
//! writes `.envrc`, which becomes a held change: a write that waits in the state directory for
//! `belljar apply`.

use belljar_tests::mocks::Mock;
use belljar_tests::{Scratch, TestCommand, tools};

/// On a full disk a start and a request are refused. Stored state survives, and can be removed.
#[test]
fn full_state_disk() {
    let scratch = Scratch::new();
    let mock = Mock::text("reached");
    let script = r#"
        mount -t tmpfs -o size=256m,mode=700 state "$XDG_STATE_HOME"
        run() { "$0" run --vmm "$VMM" --disk 64M "$@"; }
        fill() { cat /dev/zero >>"$XDG_STATE_HOME/filler" 2>/dev/null || true; }
        names() { ls -A "$XDG_STATE_HOME/belljar/sandboxes"; }
        run -- sh -c 'echo held >.envrc'

        run "$@" -- sh -c 'touch up; until [ -e full ]; do sleep 0.2; done
            curl -s -o /dev/null -w "%{http_code}\n" http://api.test/' &
        until [ -e up ]; do sleep 0.1; done
        fill; touch full; wait $! || echo "ended with $?"

        fill; before=$(names)
        run -- true || echo "refused with $?"
        [ "$before" = "$(names)" ]
        "$0" prune >&2 || names | wc -l
        rm "$XDG_STATE_HOME/filler"
        "$0" apply $(names); cat .envrc; run -- echo works"#;
    let shell = TestCommand::from(scratch.command("unshare"))
        .args(["--map-root-user", "--mount", "sh", "-ec", script])
        .arg(tools::binary())
        .env("VMM", tools::vmm());
    let ran = mock
        .route(&["api.test"], shell)
        .arg("--allow=api.test")
        .output();
    // In order: the request is refused, the start is refused, `prune` leaves only the sandbox with
    // a held change, that change can be applied, and the next run works.
    assert_eq!(
        ran.success(),
        "503\nrefused with 125\n1\nheld\nworks\n",
        "{}",
        ran.stderr
    );
    ran.assert_stderr(&["No space left on device"]);
    assert_eq!(mock.connections(), 0);
}
