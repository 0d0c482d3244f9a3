//! Runs one step in a sandbox of its own, and takes its changes out as a layer.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use belljar_images::{Claim, Image, KernelChoice};
use belljar_policy::{Mode, Policy, Rule, Sourced};
use belljar_protocol::Request;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::output::Transcript;
use super::stage::SharedStage;
use crate::builder::{Launch, Options};
use crate::sandbox::TIMED_OUT;
use crate::workspace::Held;
use crate::{Builder, Command, Error, ExitStatus, Reporter, Result, Sandbox, Vmm};

/// What all the steps of one build have in common.
pub(super) struct Workshop {
    /// Nothing of the sandbox that the image is for, but its back end and its added hosts.
    options: Options,
    kernel: KernelChoice,
    pub reporter: Arc<dyn Reporter>,
    /// Whether output is shown as it comes, rather than only after a failure.
    pub is_live: bool,
}

/// Commands, and what they run under.
pub(super) struct Step {
    /// Each with what to call it in a message.
    pub commands: Vec<(String, Command)>,
    pub user: Option<String>,
    pub policy: Policy,
    /// What the user is told while it runs.
    pub activity: Option<String>,
}

/// The part of a policy that belongs in a step's cache key.
///
/// What a login fetched must not reach a sandbox that lacks the login. The [`rules`] are left out,
/// or each `--allow` would install everything again.
pub(super) fn logins(policy: &Policy) -> Value {
    let secrets = policy.secrets.iter();
    secrets
        .map(|(name, secret)| {
            json!([
                name,
                format!("{:?}", secret.source),
                secret.field,
                secret.hosts
            ])
        })
        .collect()
}

/// What decides whether a connection is refused. A step that met a refusal is cached under this too.
///
/// It may well have succeeded, as `curl … | sh` does, and other rules must not inherit its result.
pub(super) fn rules(policy: &Policy) -> String {
    let bare =
        |rules: &[Sourced<Rule>]| Value::from_iter(rules.iter().map(|rule| json!(rule.value)));
    let network = &policy.network;
    let ceiling = policy
        .ceiling
        .allow
        .as_ref()
        .map(|allow| bare(&allow.value));
    json!([
        network.mode,
        bare(&network.allow),
        bare(&network.deny),
        ceiling
    ])
    .to_string()
}

impl Workshop {
    pub fn new(launch: &Launch, reporter: &Arc<dyn Reporter>) -> Self {
        let options = Options {
            workspace: launch.options.workspace.clone(),
            vmm: launch.options.vmm,
            no_jail: launch.options.no_jail,
            no_template: launch.options.no_template,
            network: launch.options.network.for_step(),
            ..Options::default()
        };
        Self {
            options,
            kernel: launch.kernel.clone(),
            reporter: Arc::clone(reporter),
            is_live: false,
        }
    }

    /// Settles on a back end, after which no step remarks on the choice.
    pub fn settle(&mut self) -> Result<()> {
        self.options.vmm = Vmm::Only(self.options.vmm.backend()?);
        Ok(())
    }

    /// Adds what `step` changes to `stage` and to the cache. If it fails, neither changes.
    pub async fn run(&self, stage: &SharedStage, mut claim: Claim, step: Step) -> Result<()> {
        let image = stage
            .with(|stage, reporter| Ok(stage.bootable(reporter)?))
            .await?;
        let shown = step
            .activity
            .as_ref()
            .map(|what| Shown::begin(&*self.reporter, what));
        self.in_sandbox(image, &mut claim, step).await?;
        drop(shown);
        stage
            .with(|stage, reporter| Ok(stage.commit(claim, reporter)?))
            .await
    }

    async fn in_sandbox(&self, image: Image, claim: &mut Claim, step: Step) -> Result<()> {
        let most_bytes = largest_layer(&image, &step.policy)?;
        let is_learning = step.policy.network.mode != Mode::Enforce;
        // Declared first, so that the sandbox has ended when this is dropped.
        let mut litter = Litter(None);
        let sandbox = start(self.builder(image, step.user, step.policy)).await?;
        litter.0 = Some(sandbox.dir().into());

        let transcript = Transcript::new(self.is_live.then_some(&*self.reporter));
        let (mut what, mut status) = (String::new(), ExitStatus::Code(0));
        for (name, command) in step.commands {
            (what, status) = (name, attend(&sandbox, command, &transcript).await?);
            if status != ExitStatus::Code(0) {
                break;
            }
        }
        if status == ExitStatus::Code(0) {
            receive(&sandbox, claim, most_bytes).await?;
        }
        let finished = sandbox.shutdown().await?;
        let ending = match status {
            _ if finished.exit_code == Some(TIMED_OUT) => "ran past the time limit".into(),
            ExitStatus::Code(0) => {
                if finished.egress.refused > 0 {
                    claim.narrow();
                }
                if finished.egress.failed > 0 {
                    self.reporter.notice("a server could not be reached, but the step succeeded and is cached. If it is incomplete: belljar image prune");
                }
                if is_learning {
                    litter.0 = None;
                    let advice = "for the rules that this step needs: belljar policy suggest";
                    self.reporter.notice(&format!("{advice} {}", finished.name));
                }
                return Ok(());
            }
            ExitStatus::Code(code) => format!("exited with {code}"),
            ExitStatus::Signal(signal) => format!("was ended by signal {signal}"),
            ExitStatus::OutOfMemory => "ran out of memory".into(),
        };
        litter.0 = None;
        Err(super::Error::Step {
            what,
            ending,
            sandbox: finished.name,
            output: transcript.unseen(),
        }
        .into())
    }

    fn builder(&self, image: Image, user: Option<String>, policy: Policy) -> Builder {
        let options = Options {
            step: Some(image),
            user,
            policy,
            ..self.options.clone()
        };
        let launch = Launch {
            options,
            kernel: self.kernel.clone(),
            ..Launch::default()
        };
        Builder::from_launch(launch).reporter(Arc::clone(&self.reporter))
    }
}

/// Boxed, since it is a start that leads here.
fn start(builder: Builder) -> Pin<Box<dyn Future<Output = Result<Sandbox>> + Send>> {
    Box::pin(builder.start())
}

async fn attend(
    sandbox: &Sandbox,
    command: Command,
    transcript: &Transcript<'_>,
) -> Result<ExitStatus> {
    let mut process = sandbox.spawn(command).await?;
    // It may have ended already.
    let _ = process.stdin.shutdown().await;
    tokio::join!(
        transcript.follow(Some(process.stdout)),
        transcript.follow(process.stderr)
    );
    process.handle.wait().await
}

/// A layer has what is on the step's disk, and at worst the whole image under another name.
fn largest_layer(image: &Image, policy: &Policy) -> Result<u64> {
    let erofs = std::fs::metadata(&image.erofs).map_err(Error::file("read", &image.erofs))?;
    let disk = policy
        .resources
        .disk
        .or(crate::start::least_defaults().disk);
    Ok(disk
        .map_or(0, |disk| disk.bytes())
        .saturating_add(erofs.len()))
}

async fn receive(sandbox: &Sandbox, claim: &Claim, most_bytes: u64) -> Result<()> {
    let guest = sandbox.guest();
    let (id, stream) = guest.expect_stream();
    let store = async {
        let mut tar = BufReader::with_capacity(1 << 20, stream.await?.take(most_bytes));
        let mut file = tokio::fs::File::from_std(claim.file()?);
        let stored = tokio::io::copy_buf(&mut tar, &mut file).await;
        match stored.and(file.flush().await) {
            Ok(()) if tar.get_ref().limit() == 0 => Err(Error::Refused(
                "the step's layer is larger than its disk, as with a huge sparse file. Remove that, or pass a larger --disk".into(),
            )),
            // The agent cuts the stream when it fails, and its answer says why.
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => Ok(Err(error)),
            stored => stored.map(Ok).map_err(Error::io("store the step's layer")),
        }
    };
    let (stored, _) = tokio::try_join!(store, guest.call(Request::ExportLayer(id)))?;
    stored.map_err(Error::io("receive the step's layer"))
}

/// A step's sandbox directory, which goes unless its audit log is of use.
struct Litter(Option<PathBuf>);

impl Drop for Litter {
    fn drop(&mut self) {
        // What is left shows in `belljar ls`.
        let _ = self.0.as_deref().map(Held::remove_dir);
    }
}

struct Shown<'a>(&'a dyn Reporter);

impl<'a> Shown<'a> {
    fn begin(reporter: &'a dyn Reporter, what: &str) -> Self {
        reporter.begin(what, None);
        Self(reporter)
    }
}

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}
