use super::*;

/// Checks that `input` is filtered to `expected`, both in one call and one byte at a time.
fn check(input: &[u8], expected: &str) {
    assert_eq!(
        TerminalFilter::default().filter(input),
        expected,
        "{}",
        input.escape_ascii()
    );
    let mut filter = TerminalFilter::default();
    assert_eq!(
        input
            .chunks(1)
            .map(|byte| filter.filter(byte))
            .collect::<String>(),
        expected
    );
}

#[test]
fn harmless_sequences_pass() {
    for sequence in [
        "grüße 日本\r\n\t\x08\x07",
        "\x1b[1;38;2;255;0;10mred\x1b[4:3m\x1b[m",
        "\x1b[2J\x1b[H\x1b[10;20H\x1b[K\x1b7\x1b8\x1b(B\x1b[2 q",
        "\x1b[?1049h\x1b[?2004h\x1b[?1006h\x1b[>1u\x1b[?u\x1b[?2026$p\x1b[6n\x1b[c\x1b[18t",
        "\x1b]0;a title\x07\x1b]11;?\x1b\\\x1b]9;4;1;50\x07",
        "\x1b]8;id=1;https://example.com/a;b\x1b\\link\x1b]8;;\x1b\\",
    ] {
        check(sequence.as_bytes(), sequence);
    }
}

#[test]
fn what_acts_on_the_host_is_dropped() {
    let long_title = format!("\x1b]0;{}\x07", "x".repeat(1 << 16));
    for sequence in [
        "\x1b]52;c;cm0gLXJm\x07",
        "\x1b]052;c;?\x1b\\",
        "\x1b]1337;File=name=eA==:eA==\x07",
        "\x1b]5113;ac=send\x1b\\",
        "\x1b]50;?\x07",
        "\x1b]7;file://host/tmp\x07",
        "\x1b]9;7;calc\x07",
        "\x1b]8;;file:///etc/passwd\x07",
        "\x1b[21t\x1b[20t\x1b[3;0;0t\x1b[5i\x1b[1;1;1;1;1;1*y",
        "\x1b[132$|\x1b[48*|\x1b[?40;3h",
        "\x1bP$q;id\x1b\\\x1bP+q6964\x1b\\\x1bP1000p\x1b\\",
        "\x1bPtmux;\x1b\x1b]52;c;eA==\x07\x1b\\",
        "\x1b_Ga=T,t=f;L2V0Yy9wYXNzd2Q=\x1b\\",
        "\x05\x1bZ\x1b%@\x1b G\u{9b}\u{9d}",
        &long_title,
    ] {
        check(format!("a{sequence}b").as_bytes(), "ab");
    }
}

#[test]
fn filter_is_idempotent() {
    let pieces: [&[u8]; 16] = [
        b"\x1b", b"[", b"]", b"P", b"\\", b"\x07", b"52", b"21", b"0", b";", b"t", b"?", b"\xc2",
        b"\x9b", b"\x18", b" ",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let input: Vec<u8> = (0..12)
            .filter_map(|_| random.choice(pieces))
            .flatten()
            .copied()
            .collect();
        let once = TerminalFilter::default().filter(&input);
        assert_eq!(
            TerminalFilter::default().filter(once.as_bytes()),
            once,
            "{}",
            input.escape_ascii()
        );
    }
}

/// A clipboard write is kept for the user to confirm. A read, an empty and a long write are not.
#[test]
fn clipboard_writes_are_captured() {
    let mut filter = TerminalFilter::default();
    assert_eq!(
        filter.filter(b"a\x1b]52;c;b25l\x07\x1b]52;;dHdv\x1b\\b"),
        "ab"
    );
    assert_eq!(filter.take_copied().as_deref(), Some("two"));
    let too_long = format!("\x1b]52;c;{}\x07", "eHh4".repeat(MAX_CLIPBOARD_BYTES));
    for sequence in ["\x1b]52;c;?\x07", "\x1b]52;c;\x07", &too_long] {
        assert_eq!(filter.filter(sequence.as_bytes()), "");
        assert_eq!(filter.take_copied(), None);
    }
}

/// A notification keeps its protocol and its text, and nothing else.
#[test]
fn notifications_become_plain_text() {
    let long = format!("9;{}", "é".repeat(3000));
    let shortened = format!("9;[sandbox] {}", "é".repeat(246));
    for (strings, expected) in [
        (&["9;Done; 3 tests"][..], "9;[sandbox] Done; 3 tests"),
        (&["9; 7;calc"], "9;[sandbox] 7;calc"),
        (&[&long], &shortened),
        (
            &["777;notify;Agent;--icon=x <a href>a\u{202e}\u{9b}b"],
            "777;notify;[sandbox] Agent;icon=x ‹a href>ab",
        ),
        (
            &[
                "99;i=1:d=0:a=report;Agent",
                "99;i=1:d=0:p=buttons;Yes",
                "99;i=1:p=body:e=1;b25lChtdNTI7Yzt0d28H",
                "99;i=1:d=1:a=focus;",
            ],
            "99;;[sandbox] Agent: one ]52;c;two",
        ),
    ] {
        let input: String = strings.iter().map(|it| format!("\x1b]{it}\x07")).collect();
        check(input.as_bytes(), &format!("\x1b]{expected}\x07"));
    }
    check(
        b"\x1b]99;i=1:p=?;\x1b\\\x1b]777;preexec\x07\x1b]9;9;/\x07",
        "",
    );
}

#[test]
fn notifications_and_bells_are_rate_limited() {
    let flood = "\x1b]9;a\x1b\\\x07\x1b]777;notify;b;c\x1b\\\x1b]99;;d\x1b\\".repeat(100);
    let shown = TerminalFilter::default().filter(flood.as_bytes());
    assert_eq!(shown.matches("[sandbox]").count(), 3);
    // A slow machine may earn another bell meanwhile.
    assert!((8..20).contains(&shown.matches('\x07').count()));
}
