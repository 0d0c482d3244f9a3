//! `belljar image build`: builds a Dockerfile, and runs each `RUN` step in a sandbox.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use belljar::build::{BuildSecret, ImageBuild};
use belljar::images::Tag;
use belljar::policy::Document;
use belljar::policy::paths::{Disposition, check_pattern};
use belljar::{Dirs, PolicyFiles, Sandbox, printable};
use clap::Args;
use tracing::debug;

use crate::command_error::CommandError;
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
    /// Give RUN --mount=type=secret the real value of a file or a variable [default: the variable ID]
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]")]
    build_secret: Vec<String>,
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
        if self.network.secret.iter().any(|flag| flag.contains("id=")) {
            let message = "--secret takes NAME@HOST, and the step gets a placeholder. To give it the \
                           real value, as Docker's --secret does, use --build-secret";
            bail!(CommandError::new("build_secret_flag_invalid", message));
        }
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
        let project_dir = self.project_dir()?;
        let builder = Sandbox::builder()
            .dirs(dirs.clone())
            .workspace(&project_dir)
            .policy_files(policy)
            .machine(self.machine.options())
            .reporter(console.clone());
        let builder = self.network.apply(builder);
        let request = self.into_request(&project_dir)?;

        let mut signals = Signals::catch()?;
        let (tag, image) = tokio::select! {
            built = builder.build_image(request) => built?,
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
    fn into_request(self, project_dir: &Path) -> Result<ImageBuild> {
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
        let secrets = self.build_secret.iter();
        request.secrets = secrets
            .map(|flag| read_build_secret(flag, project_dir))
            .collect::<Result<_>>()?;
        Ok(request)
    }
}

/// Reads the secret that a `--build-secret` names, in the syntax of Docker's `--secret`. No error
/// quotes the flag, since a value may have been typed there by mistake.
fn read_build_secret(flag: &str, project_dir: &Path) -> Result<(String, BuildSecret)> {
    let invalid = || {
        let message = "write --build-secret id=ID,src=FILE or --build-secret id=ID,env=NAME";
        CommandError::new("build_secret_flag_invalid", message)
    };
    let mut id = None;
    let mut source = None;
    let mut variable = None;
    let mut is_variable = false;
    for field in flag.split(',') {
        match field.split_once('=') {
            Some(("id", value)) => id = Some(value),
            Some(("src" | "source", value)) => source = Some(value),
            Some(("env", value)) => variable = Some(value),
            Some(("type", kind @ ("env" | "file"))) => is_variable = kind == "env",
            _ => bail!(invalid()),
        }
    }
    let id = id.ok_or_else(invalid)?;
    if let Some(path) = source.filter(|_| !is_variable && variable.is_none()) {
        return Ok((id.into(), BuildSecret::read(path.as_ref(), project_dir)?));
    }
    let Some(value) = std::env::var_os(variable.or(source).unwrap_or(id)) else {
        let message = format!("the variable for the secret {} is not set", printable(id));
        bail!(CommandError::new("build_secret_variable_unset", message));
    };
    Ok((id.into(), BuildSecret::new(value.into_vec())))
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
