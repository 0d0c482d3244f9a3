//! A state directory whose disk has no room at all.

use belljar_tests::mocks::Mock;
use belljar_tests::{Belljar, Scratch, tools};

#[test]
fn with_no_room_a_start_and_a_request_are_refused_and_what_is_stored_stays_and_can_be_removed() {
    let (scratch, mock) = (Scratch::new(), Mock::text("reached"));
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
    let shell = Belljar::from(scratch.command("unshare"))
        .args(["--map-root-user", "--mount", "sh", "-ec", script])
        .arg(tools::binary())
        .env("VMM", tools::vmm());
    let ran = mock
        .behind(&["api.test"], shell)
        .arg("--allow=api.test")
        .output();
    assert_eq!(
        ran.success(),
        "503\nrefused with 125\n1\nheld\nworks\n",
        "{}",
        ran.stderr
    );
    ran.said(&["No space left on device"]);
    assert_eq!(mock.connections(), 0);
}
