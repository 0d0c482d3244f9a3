//! Measures the time to load a large policy and to make one decision with it. Run it with `cargo
//! bench -p belljar-policy`.

use std::hint::black_box;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{Document, Layers, NetworkRules, Policy, Verdict};

const FEW_RULES: usize = 10;
const MANY_RULES: usize = 10_000;
const MAX_LOAD_TIME: Duration = Duration::from_millis(100);
/// How many times slower a decision may be with `MANY_RULES` than with `FEW_RULES`.
const MAX_SLOWDOWN: f64 = 3.0;
const DECISIONS: u32 = 10_000;

/// A kind of policy, with a query that only rule 5 matches.
struct Scenario {
    name: &'static str,
    /// The policy key that has the rules.
    list: &'static str,
    /// Returns the text of the `n`th rule.
    rule: fn(usize) -> String,
    /// Empty if the query is for a file.
    host: &'static str,
    path: &'static str,
}

const SCENARIOS: [Scenario; 4] = [
    Scenario {
        name: "names and wildcards",
        list: "network.allow",
        rule: |n| format!("'{}h{n}.example.com'", ["", "*."][n % 2]),
        host: "a.h5.example.com",
        path: "/",
    },
    Scenario {
        name: "hosts with methods and paths",
        list: "network.allow",
        rule: |n| format!("{{ host = 'h{n}.example.com', methods = ['GET'], paths = ['/v1/**'] }}"),
        host: "h5.example.com",
        path: "/v1/a",
    },
    Scenario {
        name: "paths on one host",
        list: "network.allow",
        rule: |n| format!("{{ host = 'example.com', paths = ['/v1/p{n}/**'] }}"),
        host: "example.com",
        path: "/v1/p5/a",
    },
    Scenario {
        name: "file names, paths and extensions",
        list: "files.hide",
        rule: |n| {
            [
                format!("'name{n}'"),
                format!("'*.e{n}'"),
                format!("'/dir/f{n}'"),
            ][n % 3]
                .clone()
        },
        host: "",
        path: "dir/f5",
    },
];

/// Returns the shortest time of several runs, which is the one least disturbed by other work.
fn fastest_run<T>(mut work: impl FnMut() -> T) -> Duration {
    let once = |_| {
        let start = Instant::now();
        let result = work();
        let elapsed = start.elapsed();
        black_box(result);
        elapsed
    };
    (0..15).map(once).min().unwrap_or_default()
}

fn load(text: &str) -> (NetworkRules, PathRules) {
    let files = vec![Document::parse("bench.toml", text).expect("the rules are valid")];
    let (policy, _) = Policy::resolve(&Layers {
        files,
        ..Layers::default()
    })
    .expect("the rules are valid");
    (
        NetworkRules::new(&policy),
        PathRules::new(&policy.files, false).expect("the rules are valid"),
    )
}

/// Returns the time to load `count` rules, and the time for one decision.
fn measure(scenario: &Scenario, count: usize) -> (Duration, Duration) {
    let rules: Vec<String> = (0..count).map(scenario.rule).collect();
    let text = format!("{} = [\n{}\n]", scenario.list, rules.join(",\n"));
    let (network, files) = load(&text);
    let request = scenario.host.parse().ok().zip(scenario.path.parse().ok());
    let rule_matches = || match black_box(&request) {
        Some((host, path)) => matches!(network.request(host, 443, "GET", path), Verdict::Allow(_)),
        None => files.decide(Path::new(scenario.path), false).disposition == Disposition::Hide,
    };
    (
        fastest_run(|| load(&text)),
        fastest_run(|| assert!((0..DECISIONS).all(|_| rule_matches()))) / DECISIONS,
    )
}

fn main() -> ExitCode {
    println!(
        "{:32}{:>14}{:>18}{:>18}",
        "", "load 10,000", "decide under 10", "under 10,000"
    );
    let mut outcome = ExitCode::SUCCESS;
    for scenario in &SCENARIOS {
        let (_, few) = measure(scenario, FEW_RULES);
        let (load, many) = measure(scenario, MANY_RULES);
        println!("{:32}{load:>14.1?}{few:>18.1?}{many:>18.1?}", scenario.name);
        if load > MAX_LOAD_TIME || many > few.mul_f64(MAX_SLOWDOWN) {
            println!(
                "  over the limit of {MAX_LOAD_TIME:?} to load, or of {MAX_SLOWDOWN} times slower"
            );
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}
