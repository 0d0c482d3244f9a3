//! A guest's requests to open a page in the host's browser or to copy text to its clipboard, and
//! the user's answers.
//!
//! On a terminal, the user types `~?` to review the requests. `ESC ] 52` (OSC 52) is the sequence
//! that sets a terminal's clipboard, to text in Base64.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use belljar_tests::{Pty, Scratch, TestCommand};
use serde_json::json;

/// Gives the host a fake `xdg-open`, which appends its argument to the file `opened`. Also puts
/// failing programs in the workspace first on the `PATH`, as a guest could have planted them.
fn with_browser(scratch: &Scratch, belljar: TestCommand) -> TestCommand {
    let script = format!("#!/bin/sh\necho \"$1\" >>{:?}\n", scratch.outside("opened"));
    let opener = scratch.write(scratch.outside("bin/xdg-open"), script);
    fs::set_permissions(opener, fs::Permissions::from_mode(0o755)).unwrap();
    scratch.host("mkdir -p bin; for name in xdg-open qemu-system-x86_64; do echo '#!/bin/false' >bin/$name; done; chmod +x bin/*");
    let path = std::env::var("PATH").unwrap();
    belljar.env(
        "PATH",
        format!(
            "{}/bin:{}:{path}",
            scratch.workspace.display(),
            scratch.outside("bin").display()
        ),
    )
}

/// A page is opened, and text is copied, only after the user has seen the request and agreed.
#[test]
fn open_and_copy_need_consent() {
    let scratch = Scratch::new();
    let opened = || fs::read_to_string(scratch.outside("opened")).unwrap_or_default();
    let script = r#"
        xdg-open 'https://no.test/?private'; xdg-open 'https://yes.test/a b'
        printf '\033]52;c;%s\a' "$(printf 'one\ntwo' | base64)"
        read -r line; echo "read $line"
        echo last | xclip -selection clipboard"#;
    let run = with_browser(&scratch, scratch.run().sh(script));
    let (terminal, mut running) = Pty::start(run, 200, 40);
    running.expect("asks to open a page of https://no.test.");
    running.expect("asks to copy 7 bytes");
    assert!(!running.stdout().contains("]52;") && opened().is_empty());

    terminal.press("~?");
    running.expect("open a page of https://no.test? [y/N]");
    assert!(running.stdout().contains("open https://no.test/?private"));
    terminal.press("\r");
    running.expect("open a page of https://yes.test? [y/N]");
    terminal.press("y\r");
    running.expect("copy 7 bytes to the clipboard? [y/N]");
    assert!(running.stdout().contains("  | two") && !running.stdout().contains("]52;"));
    terminal.press("y\r");
    running.expect("\x1b]52;c;b25lCnR3bw==\x07");
    running.until("the page has opened", |_| !opened().is_empty());
    assert_eq!(opened(), "https://yes.test/a%20b\n");

    running.until("the keys are the guest's", |_| terminal.is_raw());
    terminal.press("on\r");
    running.expect("read on");
    running.expect("copy 5 bytes to the clipboard? [y/N]");
    terminal.press("n\r");
    let shown = running.finish().success();
    assert_eq!(shown.matches("]52;").count(), 1);
}

/// Without a terminal, requests only wait. The guest is told why an invalid one fails.
#[test]
fn requests_without_a_terminal() {
    let scratch = Scratch::new();
    let script = "
        xdg-open https://a.test/; echo text | wl-copy
        ! xdg-open /etc/passwd; ! xclip -o; ! head -c 1000000 /dev/zero | pbcopy
        echo asked; read -r line";
    let run = scratch.run().args(["--name", "box"]).sh(script);
    let mut running = with_browser(&scratch, run).start();
    running.expect("asked");
    let listed = scratch
        .belljar(["requests", "--json", "box"])
        .output()
        .success();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&listed).unwrap(),
        json!([{"kind": "open", "url": "https://a.test/"}, {"kind": "copy", "text": "text\n"}])
    );
    running.write("y\n");
    let ran = running.finish();
    ran.success();
    ran.assert_stderr(&[
        "belljar requests box",
        "only http and https URLs",
        "cannot read the user's clipboard",
        "over 64 KiB",
        "not done: open a page of https://a.test",
    ]);
    assert!(!scratch.outside("opened").exists());
}
