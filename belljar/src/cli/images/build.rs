//! `belljar image build`: builds a Dockerfile, and runs each `RUN` step in a sandbox.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use belljar::build::ImageBuild;
use belljar::images::Tag;
use belljar::policy::Document;
use belljar::policy::paths::{Disposition, check_pattern};
use belljar::{Dirs, PolicyFiles, Sandbox};
use clap::Args;
use tracing::debug;

use crate::console::Console;
use crate::flags::{MachineFlags, NetworkFlags, PolicyFlags};
use crate::output;
use crate::signals::Signals;

#[derive(Args)]
#[command(
    mut_arg("publish", reject_flag),
    mut_arg("host_port", reject_flag),
    mut_arg("ssh", reject_flag),
    mut_arg("timeout", |flag| flag.help("Fail a step that takes longer than this")),
)]
pub struct Build {
    /// The build context: the directory that COPY reads from
    #[arg(default_value = ".")]
    context: PathBuf,
    /// The Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The image's name [default: build:ID]
    #[arg(short, long, value_name = "NAME[:TAG]")]
    tag: Option<Tag>,
    /// Build this stage, rather than the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Set an ARG. Without VALUE, use the host's environment variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Let COPY take the real values of the matching files, which would be masked
    #[arg(long, value_name = "GLOB")]
    unmask: Vec<String>,
    /// Run every step, even if its result is cached
    #[arg(long)]
    no_cache: bool,
    /// Print only the image's id, or the last output of a step that fails
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten, next_help_heading = "Network")]
    network: NetworkFlags,
    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
    #[command(flatten, next_help_heading = "Machine")]
    machine: MachineFlags,
}

/// Hides `flag` and makes it an error. A build takes no flag that exposes the host's ports or keys,
/// because a cached result must not depend on them.
fn reject_flag(flag: clap::Arg) -> clap::Arg {
    let refuse = |_: &str| Err::<u16, _>("this flag is not available in builds");
    flag.hide(true).value_parser(refuse)
}

impl Build {
    /// Builds and stores the image, and prints its id. Returns the exit code: 0, or 128 plus the
    /// number of a signal that cancelled the build.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let console = Arc::new(Console::default().quiet(self.quiet));
        let mut flags = Document::default();
        self.machine.add_to_policy(&mut flags);
        self.network.add_to_policy(&mut flags)?;
        self.policy.add_to_policy(&mut flags);
        for pattern in &self.unmask {
            check_pattern(pattern).context("--unmask")?;
            flags.files.add(Disposition::Unmask, pattern.clone());
        }
        let policy = PolicyFiles {
            files: self.policy.files.clone(),
            flags,
            held: Vec::new(),
        };
        let builder = Sandbox::builder()
            .dirs(dirs.clone())
            .workspace(self.project_dir()?)
            .policy_files(policy)
            .machine(self.machine.options())
            .reporter(console.clone());
        let builder = self.network.apply(builder);

        let mut signals = Signals::catch()?;
        let (tag, image) = tokio::select! {
            built = builder.build_image(self.into_request()) => built?,
            signal = signals.next() => return Ok(Signals::exit_code(signal)),
        };
        console.notice(&format!("stored as {tag}"));
        output::line(image.id)?;
        Ok(0)
    }

    /// Returns the directory whose policy applies: the current directory if it contains the build
    /// context, or else the context itself.
    fn project_dir(&self) -> Result<PathBuf> {
        let current_dir = std::env::current_dir().context("cannot find the current directory")?;
        let context = current_dir.join(&self.context);
        let is_inside =
            context.starts_with(&current_dir) && !context.iter().any(|name| name == "..");
        Ok(if is_inside { current_dir } else { context })
    }

    /// Converts the flags to the library's description of a build.
    fn into_request(self) -> ImageBuild {
        let mut request = ImageBuild::new(self.context);
        request.dockerfile = self.file;
        request.tag = self.tag;
        request.target = self.target;
        request.no_cache = self.no_cache;
        request.shows_output = !self.quiet;
        request.arguments = self
            .build_arg
            .into_iter()
            .filter_map(parse_build_arg)
            .collect();
        request
    }
}

/// Splits `NAME[=VALUE]`. A name without a value gets the value of the host's environment variable.
/// Returns `None` if that is unset or is not UTF-8.
fn parse_build_arg(flag: String) -> Option<(String, String)> {
    if let Some((name, value)) = flag.split_once('=') {
        return Some((name.into(), value.into()));
    }
    let Ok(value) = std::env::var(&flag) else {
        // The error is not logged, because it may hold the value.
        debug!("skipping a build argument that is unset on the host, or is not UTF-8");
        return None;
    };
    Some((flag, value))
}
