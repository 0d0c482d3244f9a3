//! Tests of the Dockerfile parser.

use super::*;

fn actions(text: &str) -> Vec<Action> {
    let stages = Dockerfile::parse(text).unwrap().stages.into_iter();
    let instructions = stages.flat_map(|stage| stage.instructions);
    instructions.map(|instruction| instruction.action).collect()
}

fn script(text: &str) -> Action {
    run(Program::Script(text.into()))
}

fn run(program: Program) -> Action {
    Action::Run(RunArguments {
        program,
        script_file: None,
        mounts: Vec::new(),
        is_offline: false,
    })
}

fn expand(word: &str) -> Result<String, String> {
    let lookup = |name: &str| match name {
        "A" => Some("one two".into()),
        "EMPTY" => Some(String::new()),
        "BIG" => Some("x".repeat(100_000)),
        _ => None,
    };
    Expander::new('\\').expand(word, &lookup)
}

/// A continuation skips comments and blank lines, also with a byte order mark and CRLF.
#[test]
fn line_continuations() {
    let text = "# syntax=any\nfrom a\n  run one \\  \n# comment\n\n  two # kept\nRUN\t[\"x\", \"y z\"]\nRUN [ -f x ]\\";
    let expected = [
        script("one   two # kept"),
        run(Program::Argv(vec!["x".into(), "y z".into()])),
        script("[ -f x ]"),
    ];
    assert_eq!(actions(text), expected);
    assert_eq!(
        actions(&format!("\u{feff}{}", text.replace('\n', "\r\n"))),
        expected
    );
    assert_eq!(
        actions("# escape=`\nFROM a\nRUN a\\ `\nb"),
        [script("a\\ b")]
    );
    assert_eq!(actions("\n# escape=`\nFROM a\nRUN a `"), [script("a `")]);
}

/// A here-document's lines are neither comments, continuations nor instructions.
#[test]
fn here_documents() {
    let text = "FROM a\nRUN <<-EOF\n\t# kept \\\n\n\tFROM b\n\tEOF\n\
                RUN cat << A >a && cat 3<<'B'\n1\nA\n2\nB\nONBUILD RUN <<C\n3\nC\nRUN a \\\\\nRUN b";
    let expected = [
        script("# kept \\\n\nFROM b\n"),
        script("cat << A >a && cat 3<<'B'\n1\nA\n2\nB"),
        Action::OnBuild("RUN <<C\n3\nC".into()),
        script("a \\\\"),
        script("b"),
    ];
    assert_eq!(actions(text), expected);
    assert_eq!(actions(&text.replace('\n', "\r\n")), expected);
    let trigger = Instruction::from_trigger("RUN <<C\n3\nC", 1).unwrap();
    assert_eq!(trigger.action, script("3\n"));
}

#[test]
fn env_has_two_forms() {
    let env = |pairs: &[(&str, &str)]| {
        Action::Env(pairs.iter().map(|&(a, b)| (a.into(), b.into())).collect())
    };
    assert_eq!(
        actions("FROM a\nENV A=\"x y\" B=x\\ y C= D==\nENV OLD x  y=z"),
        [
            env(&[("A", "\"x y\""), ("B", "x\\ y"), ("C", ""), ("D", "=")]),
            env(&[("OLD", "x  y=z")])
        ]
    );
}

#[test]
fn words_expand_as_in_a_shell() {
    for (word, expected) in [
        ("$A/${A}s$UNSET", "one two/one twos"),
        (r#"'$A' "$A" \$A "\$A\n" '\'"#, r"$A one two $A $A\n \"),
        ("${EMPTY:-a}${EMPTY-b}${UNSET-c}", "ac"),
        ("${EMPTY:+a}${EMPTY+b}${A:+c}${UNSET+d}", "bc"),
        ("${UNSET:-${A:?}}", "one two"),
        (
            "${A#*o}|${A##*o}|${A%o*}|${A%%o*}|${A#x}",
            "ne two||one tw||one two",
        ),
        (
            r"${A/o/0}|${A//o/$EMPTY}|${A/ */\/}|${A%\?}|${A%?}",
            "0ne two|ne tw|one/|one two|one tw",
        ),
        ("5$ \"it's\" ü}", "5$ it's ü}"),
    ] {
        assert_eq!(expand(word).as_deref(), Ok(expected), "{word}");
    }
    assert_eq!(
        expand("${EMPTY:?give one}").unwrap_err(),
        "EMPTY is not set: \"give one\""
    );
}

#[test]
fn mistakes_name_cause_and_line() {
    for (text, reason) in [
        ("add git@git.test:a.git#v1 b", "only over HTTP"),
        ("ADD https://git.test/a.git?tag=v1 b", "#REF:DIRECTORY"),
        ("ADD --from=a b c", "ADD --from is not supported"),
        ("HEALTHCHECK true", "HEALTHCHECK CMD COMMAND"),
        (
            "HEALTHCHECK --timeout=3 CMD true",
            "--timeout must be a duration",
        ),
        ("VOLUME \\\n", "VOLUME needs an argument"),
        ("ONBUILD FROM b", "FROM cannot follow ONBUILD"),
        ("ONBUILD COPY a", "a source and a target"),
        ("&& make", "`&&` is not an instruction"),
        ("RUN --mount=type=disk,dst=/c make", "type must be bind"),
        ("RUN --mount=taget=/c make", "no option `taget`"),
        ("RUN --mount=type=ssh,required make", "no SSH agent"),
        ("RUN --network=lan make", "must be default or host or none"),
        ("RUN --device=gpu make", "RUN --device is not supported"),
        ("RUN cat <<'EOF'\n EOF", "the here-document has no end"),
        ("COPY <<A /a\n${x[1]}\nA", "quote the delimiter"),
        ("RUN", "RUN needs an argument"),
        ("RUN []", "names no program"),
        ("COPY --unpack a b", "COPY --unpack is not supported"),
        ("COPY --from a b", "--from needs =VALUE"),
        ("COPY a", "a source and a target"),
        ("ENV A=x y", "`y` is not NAME=VALUE"),
        ("ENV A=\"x", "a closing \" is missing"),
        ("USER ${A:0:1}", "'0' is not supported"),
        ("SHELL bash -c", "a JSON list"),
        ("FROM b AS A", "an earlier stage is named a"),
        ("FROM b AS 1", "cannot name a stage"),
        ("FROM b c", "FROM IMAGE AS NAME"),
        ("\x1b[2J", r"\u{1b}"),
    ] {
        let mistake = Dockerfile::parse(&format!("FROM a AS a\n\n{text}")).unwrap_err();
        assert!(
            mistake.line == 3 && mistake.reason.contains(reason),
            "{text}: {mistake}"
        );
    }
    for (text, reason) in [
        ("", "no FROM"),
        ("ARG A", "no FROM"),
        ("RUN x", "before the first FROM"),
    ] {
        assert!(Dockerfile::parse(text).unwrap_err().reason.contains(reason));
    }
    assert_eq!(
        actions("FROM a\nRUN echo '<<EOF' $((1<<2)) $(( 1 << 2 )) <<<x").len(),
        1
    );
}

#[test]
fn size_and_nesting_limits() {
    for (text, reason) in [
        (" ".repeat(MAX_FILE_BYTES + 1), "over 1 MiB"),
        (
            "FROM a\n".repeat(MAX_INSTRUCTIONS + 1),
            "over 1000 instructions",
        ),
        (
            format!("FROM {}", "${A:-".repeat(100_000)),
            "nested over 16 deep",
        ),
    ] {
        assert!(
            Dockerfile::parse(&text)
                .unwrap_err()
                .reason
                .contains(reason)
        );
    }
    assert!(expand("$BIG$BIG").unwrap_err().contains("over 128 KiB"));
    assert!(
        expand(&"${BIG:+}".repeat(200))
            .unwrap_err()
            .contains("over 16 MiB")
    );
}

/// A mistake also names a line that exists.
#[test]
fn random_text_never_panics() {
    let pieces = [
        "FROM a",
        "\nRUN ",
        "\nCOPY ",
        "\nENV ",
        "\nARG ",
        "--from=",
        "--",
        "\\",
        "\n",
        "\r",
        " ",
        "\"",
        "'",
        "${",
        "$",
        "}",
        ":",
        "-",
        "=",
        "[",
        "]",
        "#",
        "<<",
        "é",
        "\u{a0}",
        "A",
        "\0",
        "\nADD ",
        "\nONBUILD ",
        "\nA\n",
        "--mount=",
        ",",
        "%",
        "/",
        "*",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let tail: String = (0..random.usize(..12))
            .filter_map(|_| random.choice(pieces))
            .collect();
        let text = format!("FROM a{tail}");
        if let Err(mistake) = Dockerfile::parse(&text) {
            assert!(
                (1..=text.lines().count()).contains(&mistake.line),
                "{text:?}"
            );
        }
    }
}
