//! Compares the importer's verdicts with those of the real `@anthropic-ai/sandbox-runtime`.

mod slow {
    use std::collections::BTreeMap;
    use std::fs;
    use std::path::Path;
    use std::process::Command;

    use belljar_policy::import::{self, Context};
    use belljar_policy::{HostName, Layers, NetworkRules, Policy, Verdict};
    use fastrand::Rng;
    use serde_json::{Value, json};

    const PACKAGE: &str = "@anthropic-ai/sandbox-runtime@0.0.78";
    const CASES: usize = 5000;

    const PATTERNS: &[&str] = &[
        "a.test",
        "A.Test",
        "x.a.test",
        "*.a.test",
        "*.A.TEST",
        "*.x.a.test",
        "b.test",
        "a_b.test",
        "xn--bcher-kva.test",
        "192.0.2.1",
        "[2001:db8::1]",
        "[2001:DB8:0::1]",
        "[::ffff:192.0.2.1]",
    ];
    /// Some of these make the settings invalid, and some are valid but never match.
    const ODD_PATTERNS: &[&str] = &[
        "*",
        "localhost",
        "127.0.0.1",
        "bücher.test",
        "192.0.513",
        "0xc0.0.2.1",
        "*.2.1",
        "*.test",
        "a.test.",
        " a.test",
        "https://a.test/",
        "**.a.test",
        "2001:db8::1",
        "192.0.2.0/24",
        "a.test:0443",
        "a.test:*",
        "a..test",
    ];
    const HOSTS: &[&str] = &[
        "a.test",
        "A.TEST",
        "a.test.",
        "x.a.test",
        "y.x.a.test",
        "xa.test",
        "a.test.b.test",
        "b.test",
        "a_b.test",
        "xn--bcher-kva.test",
        "192.0.2.1",
        "192.0.513",
        "3221225985",
        "0300.0.2.1",
        "::ffff:192.0.2.1",
        "2001:db8::1",
        "[2001:db8:0:0:0:0:0:1]",
        "localhost",
        "127.1",
        ".a.test",
        "x..a.test",
        "a.test..",
        "b.test\0.a.test",
        "b.test%.a.test",
        "b.test@x.a.test",
        "b.test/.a.test",
    ];

    /// Generates settings, and a host and port to check against them.
    fn random_case(rng: &mut Rng) -> Value {
        let mut patterns = |count| -> Vec<String> {
            let pattern = |_| {
                let from = if rng.u8(..8) == 0 {
                    ODD_PATTERNS
                } else {
                    PATTERNS
                };
                format!(
                    "{}{}",
                    rng.choice(from).unwrap(),
                    rng.choice(["", "", "", ":443", ":22"]).unwrap()
                )
            };
            (0..count).map(pattern).collect()
        };
        let network = json!({ "allowedDomains": patterns(5), "deniedDomains": patterns(1) });
        json!({
            "settings": { "network": network, "filesystem": { "denyRead": [], "allowWrite": [], "denyWrite": [] } },
            "host": rng.choice(HOSTS),
            "port": rng.choice([443, 80, 22, 8443]),
        })
    }

    /// Runs a program in `directory` and returns its stdout. Panics if it fails.
    fn run(directory: &Path, program: &str, args: &[&str]) -> Vec<u8> {
        let output = Command::new(program)
            .args(args)
            .current_dir(directory)
            .output();
        let output = output.unwrap_or_else(|error| panic!("this test needs {program}: {error}"));
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        output.stdout
    }

    /// Installs sandbox-runtime in a temporary directory, and returns its verdict on each case.
    fn sandbox_runtime_verdicts(cases: &[Value]) -> Vec<Value> {
        let scratch = tempfile::tempdir().unwrap();
        let directory = scratch.path();
        fs::write(directory.join("package.json"), "{}").unwrap();
        fs::write(directory.join("cases.json"), json!(cases).to_string()).unwrap();
        fs::write(
            directory.join("ask.mjs"),
            include_str!("sandbox_runtime.mjs"),
        )
        .unwrap();
        run(
            directory,
            "npm",
            &[
                "install",
                "--ignore-scripts",
                "--no-audit",
                "--no-fund",
                "--no-update-notifier",
                PACKAGE,
            ],
        );
        serde_json::from_slice(&run(directory, "node", &["ask.mjs"])).unwrap()
    }

    /// Returns `Ok` if the imported policy allows the case's host, and otherwise the reason.
    fn belljar_verdict(case: &Value) -> Result<(), &'static str> {
        let directory = Path::new("/workspace");
        let context = Context {
            workspace: directory,
            home: directory,
            directory,
            resolve_links: &Path::to_owned,
        };
        let import = import::read("settings", &case["settings"].to_string(), context)
            .map_err(|_| "a deny entry is not a valid host")?;
        let (policy, _) = Policy::resolve(&Layers {
            files: vec![import.document],
            ..Layers::default()
        })
        .unwrap();
        let host: HostName = case["host"]
            .as_str()
            .unwrap()
            .parse()
            .map_err(|_| "the name has an empty label")?;
        match NetworkRules::new(&policy)
            .connect(&host, case["port"].as_u64().unwrap().try_into().unwrap())
        {
            Verdict::Allow(_) => Ok(()),
            Verdict::Deny(_) => Err("a deny entry matches another spelling of its host"),
            Verdict::NoRule if ["localhost", "127.0.0.1"].contains(&host.as_str()) => {
                Err("the host's loopback is not carried over")
            }
            Verdict::NoRule => Err("no rule"),
        }
    }

    /// belljar may deny what sandbox-runtime allows, but only for a known reason.
    #[test]
    fn import_never_allows_more() {
        let mut rng = Rng::with_seed(1);
        let cases: Vec<Value> = (0..CASES).map(|_| random_case(&mut rng)).collect();
        let answers = sandbox_runtime_verdicts(&cases);
        assert_eq!(answers.len(), CASES);

        let mut both_allow = 0;
        let mut both_deny = 0;
        let mut differences: BTreeMap<&str, Vec<&Value>> = BTreeMap::new();
        for (case, theirs) in cases.iter().zip(&answers) {
            match (belljar_verdict(case), theirs["allowed"] == true) {
                (Ok(()), true) => both_allow += 1,
                (Err(_), false) => both_deny += 1,
                (Ok(()), false) => panic!("belljar allows more than sandbox-runtime: {case}"),
                (Err(_), true) if theirs["valid"] == false => {
                    differences
                        .entry("sandbox-runtime would not start with these settings")
                        .or_default()
                        .push(case);
                }
                (Err(reason), true) => differences.entry(reason).or_default().push(case),
            }
        }
        println!("{CASES} cases: both allow {both_allow}, both deny {both_deny}");
        for (reason, cases) in &differences {
            println!("only belljar denies, since {reason}: {}", cases.len());
            for case in cases {
                println!(
                    "  {} {} under {}",
                    case["host"], case["port"], case["settings"]["network"]
                );
            }
        }
        assert!(both_allow > CASES / 10 && both_deny > CASES / 10);
        assert_eq!(
            differences.get("no rule"),
            None,
            "a difference has no explanation"
        );
    }
}
