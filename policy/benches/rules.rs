//! How long a large policy takes to load, and a decision under it: `cargo bench -p belljar-policy`.

use std::hint::black_box;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{Document, Layers, NetworkRules, Policy, Verdict};

const FEW: usize = 10;
const MANY: usize = 10_000;
const LOAD_LIMIT: Duration = Duration::from_millis(100);
/// A thousand times the rules may cost this many times as much.
const SLOWDOWN_LIMIT: f64 = 3.0;
const DECISIONS: u32 = 10_000;

/// A kind of policy: its list, its `n`th rule, and a question that only rule 5 answers.
struct Shape {
    name: &'static str,
    list: &'static str,
    rule: fn(usize) -> String,
    /// Empty if the question is about a file.
    host: &'static str,
    path: &'static str,
}

const SHAPES: [Shape; 4] = [
    Shape {
        name: "names and wildcards",
        list: "network.allow",
        rule: |n| format!("'{}h{n}.example.com'", ["", "*."][n % 2]),
        host: "a.h5.example.com",
        path: "/",
    },
    Shape {
        name: "hosts with methods and paths",
        list: "network.allow",
        rule: |n| format!("{{ host = 'h{n}.example.com', methods = ['GET'], paths = ['/v1/**'] }}"),
        host: "h5.example.com",
        path: "/v1/a",
    },
    Shape {
        name: "paths on one host",
        list: "network.allow",
        rule: |n| format!("{{ host = 'example.com', paths = ['/v1/p{n}/**'] }}"),
        host: "example.com",
        path: "/v1/p5/a",
    },
    Shape {
        name: "file names, paths and endings",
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

/// The best of several runs, which is the one least disturbed by other work.
fn best<T>(mut work: impl FnMut() -> T) -> Duration {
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

/// The time to load `count` rules, and the time for one decision.
fn measure(shape: &Shape, count: usize) -> (Duration, Duration) {
    let rules: Vec<String> = (0..count).map(shape.rule).collect();
    let text = format!("{} = [\n{}\n]", shape.list, rules.join(",\n"));
    let (network, files) = load(&text);
    let request = shape.host.parse().ok().zip(shape.path.parse().ok());
    let is_ruled = || match black_box(&request) {
        Some((host, path)) => matches!(network.request(host, 443, "GET", path), Verdict::Allow(_)),
        None => files.decide(Path::new(shape.path), false).disposition == Disposition::Hide,
    };
    (
        best(|| load(&text)),
        best(|| assert!((0..DECISIONS).all(|_| is_ruled()))) / DECISIONS,
    )
}

fn main() -> ExitCode {
    println!(
        "{:32}{:>14}{:>18}{:>18}",
        "", "load 10,000", "decide under 10", "under 10,000"
    );
    let mut outcome = ExitCode::SUCCESS;
    for shape in &SHAPES {
        let ((_, few), (load, many)) = (measure(shape, FEW), measure(shape, MANY));
        println!("{:32}{load:>14.1?}{few:>18.1?}{many:>18.1?}", shape.name);
        if load > LOAD_LIMIT || many > few.mul_f64(SLOWDOWN_LIMIT) {
            println!(
                "  over the limit of {LOAD_LIMIT:?} to load, or of {SLOWDOWN_LIMIT} times slower"
            );
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}
