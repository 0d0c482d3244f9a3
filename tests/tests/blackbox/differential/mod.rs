//! Compares a sandbox with the host, on the cases in `tests/differential/`.

mod cases;
mod sides;
mod tree;

use std::collections::BTreeSet;
use std::fs;

use self::cases::Case;
use self::sides::{Batch, Outcome};

/// Runs the cases that `selects` accepts, and fails with all their differences. If
/// `BELLJAR_TEST_CASES` is set, it chooses the cases instead.
fn run_cases(relayed: bool, selects: impl Fn(&Case) -> bool) {
    let filters = std::env::var("BELLJAR_TEST_CASES").ok();
    let mut count = 0;
    let mut failures = Vec::new();
    for group in cases::groups() {
        let full_name = |case: &Case| format!("{}/{}", group.name, case.name);
        let is_selected = |case: &Case| match &filters {
            Some(filters) => filters
                .split(',')
                .any(|filter| full_name(case).contains(filter)),
            None => selects(case),
        };
        for as_root in [false, true] {
            let in_batch = |case: &&Case| case.root == as_root && is_selected(case);
            let batch = Batch {
                group: &group,
                cases: group.cases.iter().filter(in_batch).collect(),
                as_root,
                relayed,
            };
            if batch.cases.is_empty() {
                continue;
            }
            for (case, (host, sandbox)) in batch.cases.iter().zip(batch.run()) {
                count += 1;
                let faults = faults(case, &host, &sandbox);
                if !faults.is_empty() {
                    failures.push(format!("== {}\n{}", full_name(case), faults.join("\n")));
                }
            }
            // The lab is killed if it stays silent for long.
            println!("{}: {} cases ran", group.name, batch.cases.len());
        }
    }
    assert!(count > 0, "no case is selected");
    assert!(
        failures.is_empty(),
        "{} of {count} cases failed\n{}",
        failures.len(),
        failures.join("\n")
    );
    println!("{count} cases passed");
}

/// Returns what is wrong with a case's outcomes.
fn faults(case: &Case, host: &Outcome, sandbox: &Outcome) -> Vec<String> {
    if host.exit != case.exit {
        return vec![format!(
            "the host exited with {}\n{}",
            host.exit, host.output
        )];
    }
    let transcript = || {
        format!(
            "-- the host exited with {}\n{}-- the sandbox exited with {}\n{}",
            host.exit, host.output, sandbox.exit, sandbox.output
        )
    };
    let is_output_equal = host.exit == sandbox.exit && host.output == sandbox.output;
    let mut faults = tree::compare(&host.tree, &sandbox.tree, &case.kept);
    let Some(expected) = &case.sandbox_output else {
        if !is_output_equal {
            faults.push(transcript());
        }
        return faults;
    };

    if sandbox.output != *expected {
        vec![format!("`sandbox_output` is wrong\n{}", transcript())]
    } else if is_output_equal && faults.is_empty() {
        vec!["the case no longer differs".into()]
    } else {
        Vec::new()
    }
}

#[test]
fn quick() {
    run_cases(false, |case| !case.slow && !case.root);
}

mod slow {
    #[test]
    fn all() {
        super::run_cases(false, |_| true);
    }

    #[test]
    fn relayed() {
        super::run_cases(true, |_| true);
    }
}

/// Each case has a script and its own name, and each allowed difference is both listed and used.
#[test]
fn data_is_consistent() {
    let differences = cases::differences();
    let mut used = BTreeSet::new();
    for group in cases::groups() {
        let mut names = BTreeSet::new();
        for case in group.cases {
            let name = format!("{}/{}", group.name, case.name);
            assert!(
                case.run.is_some() != case.python.is_some(),
                "{name}: one script"
            );
            assert_eq!(
                case.differs.is_some(),
                case.sandbox_output.is_some(),
                "{name}"
            );
            assert!(names.insert(case.name), "{name} is there twice");
            used.extend(case.differs);
        }
    }
    let listed: BTreeSet<String> = differences
        .into_iter()
        .filter(|(id, difference)| difference.suite.is_none() || used.contains(id))
        .map(|(id, _)| id)
        .collect();
    assert_eq!(used, listed);
}

/// The manual's page lists exactly the allowed differences.
#[test]
fn data_matches_the_manual() {
    let mut table = String::from("| in a sandbox | why |\n|---|---|\n");
    for difference in cases::differences().values() {
        table += &format!("| {} | {} |\n", difference.what, difference.why);
    }
    let page = fs::read_to_string(cases::path("../../docs/differences.md")).unwrap();
    assert!(
        page.ends_with(&table),
        "docs/differences.md must end with:\n{table}"
    );
}
