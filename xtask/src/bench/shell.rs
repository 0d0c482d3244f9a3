//! A root shell in a running sandbox, and the sandbox's memory and CPU use on the host.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

/// A sandbox that runs a shell. Dropping it ends the sandbox.
pub struct Shell {
    belljar: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    /// Starts a shell and waits until it responds. `run` is a `belljar run` without a command.
    pub fn start(run: Command) -> Result<Self> {
        let mut shell = Self::spawn(run)?;
        shell.run(":")?;
        Ok(shell)
    }

    /// Like [`Shell::start`], but does not wait for the guest to boot.
    pub fn spawn(mut run: Command) -> Result<Self> {
        run.args(["--user", "root", "--", "sh", "-e"]);
        let mut belljar = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(belljar.stdout.take().context("no output")?);
        Ok(Self { belljar, output })
    }

    /// Runs `script` in the guest and waits for it. Its stdout is discarded. If the script fails,
    /// the shell exits, which ends the sandbox, and this returns an error.
    pub fn run(&mut self, script: &str) -> Result<()> {
        let input = self.belljar.stdin.as_mut().context("no input")?;
        input.write_all(format!("{{ {script}\n}} >/dev/null; echo\n").as_bytes())?;
        let answered = self.output.read_line(&mut String::new())? > 0;
        ensure!(answered, "`{script}` failed in the guest");
        Ok(())
    }

    /// Returns the process ids of the supervisor, which is the `belljar run` process, and of its
    /// children.
    pub fn processes(&self) -> Result<Vec<u32>> {
        let supervisor = self.belljar.id();
        let is_child = |process: &u32| {
            let status = fs::read_to_string(format!("/proc/{process}/status"));
            status.is_ok_and(|status| status.contains(&format!("\nPPid:\t{supervisor}\n")))
        };
        let all = fs::read_dir("/proc")?.flatten();
        let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(all.filter(is_child).chain([supervisor]).collect())
    }

    /// Returns the total proportional set size (PSS) of the sandbox's processes.
    pub fn memory_mib(&self) -> Result<f64> {
        let total = |process| memory_mib(process, u32::MAX);
        self.processes()?.into_iter().map(total).sum()
    }

    /// Returns the CPU time of the sandbox's threads. Threads that have exited are not counted.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let mut nanoseconds = 0.0;
        for process in self.processes()? {
            for thread in fs::read_dir(format!("/proc/{process}/task"))? {
                // The thread may have exited since the directory was read.
                let schedstat =
                    fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
                nanoseconds += schedstat
                    .split_whitespace()
                    .next()
                    .map_or(Ok(0.0), str::parse::<f64>)?;
            }
        }
        ensure!(nanoseconds > 0.0, "this kernel keeps no times in schedstat");
        Ok(nanoseconds / 1e9)
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // `wait` first closes the shell's stdin, which ends the sandbox. The exit status is of no
        // use.
        let _ = self.belljar.wait();
    }
}

/// Returns the proportional set size of `process`, in mappings that are smaller than `limit_kib`.
/// The limit serves to leave out the guest's RAM.
pub fn memory_mib(process: u32, limit_kib: u32) -> Result<f64> {
    let mut is_counted = false;
    let mut kibibytes = 0;
    for line in fs::read_to_string(format!("/proc/{process}/smaps"))?.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Size:", size, _] => is_counted = size.parse::<u32>()? < limit_kib,
            ["Pss:", size, _] if is_counted => kibibytes += size.parse::<u32>()?,
            _ => {}
        }
    }
    Ok(f64::from(kibibytes) / 1024.0)
}
