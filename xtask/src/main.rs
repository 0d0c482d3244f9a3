//! Tasks for contributors. Each installs and builds what it needs.

mod bench;
mod cargo;
mod chart;
mod dist;
mod fuzz;
mod lab;
mod packages;
mod paths;
mod process;
mod run_vm;
mod setup;
mod test;
mod unit;

use std::ffi::OsString;

use anyhow::{Result, bail};

const USAGE: &str = "\
usage: cargo xtask TASK

  run-vm [OPTIONS] -- COMMAND...       build belljar, and run a command in a VM
  test [--full] [FILTER...]            run the tests; --full adds the slow ones
  test --unit [FILTER...]              run only the tests that need no VM, kernel or image
  lab [--vmm V] [--part] [FILTER...]   run the back end's tests on kvm or firecracker, inside an emulated host
  bench [--json] [--debug] [ROW...]    compare belljar with baselines; --debug reuses the tests' build
  fuzz [--seconds N] [TARGET...]       fuzz each parser, for ten minutes by default
  soak [MINUTES]                       keep one sandbox busy, for an hour by default, and start 300 in a row
  deny                                 check the crates' licences, sources and duplicates
  dist                                 make a tarball and a .deb
  fresh [METHOD...]                    test installing by deb, tarball, cargo and readme, each in a new Debian root
  chart                                draw the chart of docs/performance.md from its table
  nomad                                dispatch jobs to a real Nomad cluster on the loopback, and kill a client
  packages                             install the host packages that the tests need";

fn main() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1);
    let task = arguments.next().unwrap_or_default();
    let arguments: Vec<OsString> = arguments.collect();
    match task.to_str() {
        Some("run-vm") => run_vm::run(&arguments),
        Some("test") => test::run(&arguments),
        Some("lab") => lab::run(&arguments),
        Some("bench") => bench::run(&arguments),
        Some("fuzz") => fuzz::run(&arguments),
        Some("soak") => test::soak(&arguments),
        Some("deny") => cargo::deny(),
        Some("dist") => dist::run(),
        Some("fresh") => dist::test_fresh_install(&arguments),
        Some("chart") => chart::run(),
        Some("nomad") => test::nomad(),
        Some("packages") => packages::install_for_tests(),
        _ => bail!("{USAGE}"),
    }
}
