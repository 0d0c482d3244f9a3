//! `belljar image build`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use belljar::build::ImageBuild;
use belljar::images::Tag;
use belljar::policy::Document;
use belljar::{Dirs, PolicyFiles, Sandbox};
use clap::Args;

use crate::console::Console;
use crate::flags::{MachineFlags, NetworkFlags, PolicyFlags};
use crate::output;
use crate::signals::Signals;

#[derive(Args)]
#[command(
    mut_arg("publish", not_for_builds),
    mut_arg("host_port", not_for_builds),
    mut_arg("ssh", not_for_builds),
    mut_arg("timeout", |flag| flag.help("Fail a step that takes longer than this")),
)]
pub struct Build {
    /// The directory that COPY reads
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
    /// Set an ARG. Without a value, pass the host's variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Print only the id, or the end of a failed step's output
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten, next_help_heading = "Network")]
    network: NetworkFlags,
    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
    #[command(flatten, next_help_heading = "Machine")]
    machine: MachineFlags,
}

/// These lead to the host's own ports and keys, which a cached result must not depend on.
fn not_for_builds(flag: clap::Arg) -> clap::Arg {
    let refuse = |_: &str| Err::<u16, _>("a build's steps do not get this");
    flag.hide(true).value_parser(refuse)
}

impl Build {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let console = Arc::new(Console::default().quiet(self.quiet));
        let mut flags = Document::default();
        self.machine.write(&mut flags);
        self.network.write(&mut flags)?;
        self.policy.write(&mut flags)?;
        let policy = PolicyFiles {
            files: self.policy.files.clone(),
            flags,
            held: Vec::new(),
        };
        let builder = Sandbox::builder()
            .dirs(dirs.clone())
            .workspace(self.project()?)
            .policy_files(policy)
            .machine(self.machine.options())
            .reporter(console.clone());
        let builder = self.network.apply(builder);

        let mut signals = Signals::catch()?;
        let (tag, image) = tokio::select! {
            built = builder.build_image(self.request()) => built?,
            signal = signals.next() => return Ok(Signals::exit_code(signal)),
        };
        console.notice(&format!("stored as {tag}"));
        output::line(image.id).map(|()| 0)
    }

    /// The directory whose policy applies: the current one, unless the context is elsewhere.
    fn project(&self) -> Result<PathBuf> {
        let here = std::env::current_dir().context("cannot find the current directory")?;
        let context = here.join(&self.context);
        let is_here = context.starts_with(&here) && !context.iter().any(|name| name == "..");
        Ok(if is_here { here } else { context })
    }

    fn request(self) -> ImageBuild {
        let mut request = ImageBuild::new(self.context);
        (request.dockerfile, request.tag, request.target) = (self.file, self.tag, self.target);
        (request.no_cache, request.shows_output) = (self.no_cache, !self.quiet);
        let with_value = |flag: String| match flag.split_once('=') {
            Some((name, value)) => Some((name.into(), value.into())),
            None => std::env::var(&flag).ok().map(|value| (flag, value)),
        };
        request.arguments = self.build_arg.into_iter().filter_map(with_value).collect();
        request
    }
}
