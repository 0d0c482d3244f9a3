//! Long runs. `cargo xtask soak` runs the first test for an hour, and prints both tests'
//! measurements.

mod slow {
    use std::time::{Duration, Instant};

    use belljar_tests::Scratch;
    use belljar_tests::mocks::Mock;
    use belljar_tests::usage::Usage;

    const SECRET: &str = "tok_madeUpForTheSoak0123456789";
    const SAMPLES: u32 = 60;

    /// A script that repeats until the file `enough` exists. Each round builds a package, commits,
    /// makes five allowed requests and a refused one, and changes a held file (one whose changes
    /// wait for `belljar apply`).
    const WORK: &str = r#"
        git init -q; git config user.name Soak; git config user.email soak@example.com; git config gc.auto 50
        git config gc.autoDetach false; mkdir -p app .vscode; echo node_modules >.gitignore
        until [ -e enough ]; do
            round=$((round + 1))
            echo "print($round)" >app/__main__.py; seq $round | sed 's/^/x = /' >app/part$((round % 40)).py
            rm -rf node_modules; mkdir node_modules; cp -r app node_modules
            python3 -Sm compileall -q node_modules/app; python3 -Sm zipapp node_modules/app -o /var/tmp/app.pyz
            [ $(python3 -S /var/tmp/app.pyz) = $round ]
            echo $round >.vscode/round; git add -A; git commit -qm "Round $round"
            curl -fsS -H "Authorization: Bearer $TOKEN" -o '/tmp/page#1' "https://api.test/$round/[1-5]"
            [ $(curl -so /dev/null -w '%{http_code}' http://refused$round.test/) = 403 ]
            echo $round
        done
        git fsck --strict --no-dangling"#;

    /// A sandbox that builds, commits and makes requests does not use more host resources over
    /// time.
    #[test]
    fn resource_use_stays_flat() {
        let minutes = std::env::var("BELLJAR_TEST_SOAK_MINUTES")
            .map_or(5, |minutes| minutes.parse().unwrap());
        let scratch = Scratch::new();
        let mock = Mock::text(SECRET);
        let run = mock
            .route(&["api.test"], scratch.run())
            .args(Usage::options());
        let run = run
            .args(["--name=soak", "--secret=TOKEN@api.test"])
            .env("TOKEN", SECRET);
        let mut running = run.sh(WORK).timeout(minutes * 60 + 300).start();
        running.expect("1\n");

        let mut samples = Vec::new();
        for _ in 0..SAMPLES {
            let rounds = running.stdout().lines().count();
            std::thread::sleep(Duration::from_secs(60) * minutes / SAMPLES);
            running.until("another round", |running| {
                running.stdout().lines().count() > rounds
            });
            scratch.write("from-the-host", rounds.to_string());
            scratch
                .belljar(["exec", "soak"])
                .sh("cat from-the-host")
                .output()
                .success();
            samples.push(Usage::of(running.pid()));
            println!("after {rounds} rounds: {:?}", samples.last().unwrap());
        }
        scratch.write("enough", "");
        let rounds = running.finish().success().lines().count();
        assert_eq!(
            scratch.host("git rev-list --count HEAD"),
            format!("{rounds}\n")
        );
        assert_eq!(mock.seen().len(), 5 * rounds);

        // Compare the second third of the samples with the last. Caches are still filling in the
        // first.
        let median_of_third = |nth: usize, metric: fn(&Usage) -> u64| {
            let mut values: Vec<u64> = samples
                .chunks(samples.len() / 3)
                .nth(nth)
                .unwrap()
                .iter()
                .map(metric)
                .collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        let is_flat = |what: &str, slack: u64, metric: fn(&Usage) -> u64| {
            let middle = median_of_third(1, metric);
            let last = median_of_third(2, metric);
            println!("{what}: {middle} in the second third, and {last} in the last");
            last <= middle + slack
        };
        let flat = [
            is_flat("KiB", 1024, |usage| usage.kib),
            is_flat("descriptors", 16, |usage| usage.descriptors as u64),
            is_flat("threads", 2, |usage| usage.threads as u64),
        ];
        assert_eq!(flat, [true; 3]);
    }

    /// 300 starts in a row all finish, and leave nothing but their records.
    #[test]
    fn three_hundred_starts() {
        let scratch = Scratch::new();
        let mut slowest = Duration::ZERO;
        for number in 0..300 {
            let began = Instant::now();
            let ran = scratch
                .run()
                .args(["--", "echo", &number.to_string()])
                .timeout(60)
                .output();
            assert_eq!(ran.success(), format!("{number}\n"));
            slowest = slowest.max(began.elapsed());
        }
        println!("the slowest of 300 starts took {slowest:?}");
        assert_eq!(scratch.sandboxes().len(), 300);
        scratch.belljar(["prune"]).output().success();
        assert_eq!(scratch.host("ls -A ../state/belljar/sandboxes"), "");
    }
}
