//! A running sandbox whose shell takes one line at a time, and what it costs the host.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

pub struct Shell {
    belljar: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    /// `run` is a `belljar run` that lacks only its command.
    pub fn start(run: Command) -> Result<Self> {
        let mut shell = Self::begin(run)?;
        shell.run(":")?;
        Ok(shell)
    }

    /// Does not wait for the guest.
    pub fn begin(mut run: Command) -> Result<Self> {
        run.args(["--user", "root", "--", "sh", "-e"]);
        let mut belljar = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(belljar.stdout.take().context("no output")?);
        Ok(Self { belljar, output })
    }

    pub fn run(&mut self, script: &str) -> Result<()> {
        let input = self.belljar.stdin.as_mut().context("no input")?;
        input.write_all(format!("{{ {script}\n}} >/dev/null; echo\n").as_bytes())?;
        let answered = self.output.read_line(&mut String::new())? > 0;
        ensure!(answered, "`{script}` failed in the guest");
        Ok(())
    }

    /// The supervisor and its children.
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

    /// All of its processes' proportional set size.
    pub fn mebibytes(&self) -> Result<f64> {
        let whole = |process| mebibytes(process, u32::MAX);
        self.processes()?.into_iter().map(whole).sum()
    }

    /// The time that its present threads have spent on a CPU.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let mut nanoseconds = 0.0;
        for process in self.processes()? {
            for thread in fs::read_dir(format!("/proc/{process}/task"))? {
                // A thread may end meanwhile.
                let counts =
                    fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
                nanoseconds += counts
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
        // This closes the shell's input first, which ends the sandbox.
        let _ = self.belljar.wait();
    }
}

/// The proportional set size of a process, in its mappings that are smaller than `limit_kib`.
pub fn mebibytes(process: u32, limit_kib: u32) -> Result<f64> {
    let (mut counts, mut kibibytes) = (false, 0);
    for line in fs::read_to_string(format!("/proc/{process}/smaps"))?.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Size:", size, _] => counts = size.parse::<u32>()? < limit_kib,
            ["Pss:", size, _] if counts => kibibytes += size.parse::<u32>()?,
            _ => {}
        }
    }
    Ok(f64::from(kibibytes) / 1024.0)
}
