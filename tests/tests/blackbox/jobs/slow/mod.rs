//! Jobs with real outside programs: a browser, schedulers, and systemd's checker.

mod kubernetes;
mod nomad;
mod report;

use belljar_tests::{Scratch, tools};

#[test]
fn systemd_units_are_valid() {
    let scratch = Scratch::new();
    // `systemd-analyze` requires each program to exist.
    let script = format!(
        "for unit in '{}'/*.service '{0}'/*.timer; do
             sed -E 's,=/usr/bin/[a-z-]+,=/bin/true,' \"$unit\" >\"${{unit##*/}}\"
         done
         systemd-analyze verify --recursive-errors=no ./* 2>&1 && ls | wc -l",
        tools::source("deploy/systemd").display()
    );
    assert_eq!(scratch.host(&script), "5\n");
}
