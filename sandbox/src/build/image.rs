//! Builds the image that a Dockerfile describes: which stages are needed, and what each starts from.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::{Image, Store, Tag, local_path};
use belljar_policy::{HostName, NetworkRules, Verdict};
use belljar_supervisor::real_path;

use super::context::BuildContext;
use super::dockerfile::{Action, Dockerfile, Expander, MOST_BYTES, Mistake, Section};
use super::ignore::Ignore;
use super::instructions::Assembly;
use super::stage::SharedStage;
use super::step::StepRunner;
use super::{Error as BuildError, abridged};
use crate::plan::Plan;
use crate::{Error, Event, Reporter, Result, printable, with_host_packages};

const PLATFORM: &str = "linux/amd64";

/// What to build. Begin with [`ImageBuild::new`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ImageBuild {
    /// The directory that `COPY` reads.
    pub context: PathBuf,
    /// The default is `Dockerfile` in the context.
    pub dockerfile: Option<PathBuf>,
    /// The image's name. The default is `build:` and the start of its id.
    pub tag: Option<Tag>,
    /// The stage to build. The default is the last.
    pub target: Option<String>,
    /// Values for `ARG`s.
    pub arguments: BTreeMap<String, String>,
    /// Whether to run every step again.
    pub no_cache: bool,
    /// Whether the reporter gets each step's output as it comes. If not, a failure has its end.
    pub shows_output: bool,
}

impl ImageBuild {
    /// A build of the Dockerfile in `context`.
    pub fn new(context: impl Into<PathBuf>) -> Self {
        Self {
            context: context.into(),
            ..Self::default()
        }
    }
}

/// Builds a Dockerfile under the policy of `plan`, stores the image, and returns it with its name.
pub(crate) async fn build_image(
    plan: Plan,
    request: ImageBuild,
    reporter: &Arc<dyn Reporter>,
) -> Result<(Tag, Image)> {
    let dirs = &plan.spec.dirs;
    let workspace = &plan.spec.workspace;
    let default_path = || request.context.join("Dockerfile");
    let path = request.dockerfile.clone().unwrap_or_else(default_path);
    let homes = [real_path(&request.context), workspace.clone()];
    let file = Dockerfile::parse(&read(&path, &homes)?).map_err(in_file(&path))?;
    let ignore = ignore_file(&request.context, &path, &homes)?;
    let context = BuildContext::open(&request.context, ignore, dirs, workspace, &plan.spec.policy)?;

    let store = Store::open(&dirs.cache)?;
    let mut runner = StepRunner::new(plan.steps.clone(), store.clone(), reporter);
    runner.streams_output = request.shows_output;
    runner.reports_emulation = plan.falls_back_to_emulation().into();
    let mut build = Build {
        context: Arc::new(context),
        expander: Expander::new(file.escape),
        globals: platform_arguments(),
        built: BTreeMap::new(),
        request,
        runner,
    };
    let stage = build.stages(&file, &path).await?;

    let tag = build.request.tag;
    let stored = stage.with(move |stage, reporter| {
        let by_id = || format!("build:{}", &stage.id()["sha256:".len()..][..12]).parse();
        let tag = tag.map_or_else(by_id, Ok)?;
        let image = store.store_built(stage, &tag, reporter)?;
        Ok((tag, image))
    });
    stored.await
}

/// What a `FROM` or a `COPY --from` names.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Stage(usize),
    Image(String),
    Scratch,
}

/// A build in progress.
pub(super) struct Build {
    pub request: ImageBuild,
    pub runner: StepRunner,
    pub context: Arc<BuildContext>,
    pub expander: Expander,
    /// The `ARG`s before the first `FROM`.
    pub globals: BTreeMap<String, String>,
    built: BTreeMap<Origin, SharedStage>,
}

/// The stages that one needs.
struct Needs {
    base: Origin,
    /// By the line of the `COPY`.
    sources: BTreeMap<usize, Origin>,
}

impl Build {
    async fn stages(&mut self, file: &Dockerfile, path: &Path) -> Result<SharedStage> {
        let target = self.target(file)?;
        let plan = self.plan(file, target).map_err(in_file(path))?;
        self.remark_on_unused_arguments(file);
        let mut arguments = BTreeMap::new();
        for (index, needs) in plan {
            let section = &file.stages[index];
            let at = |line, text: &str| {
                let (path, instruction) = (path.to_owned(), abridged(text));
                move |source: Error| BuildError::Instruction {
                    path,
                    line,
                    instruction,
                    source: source.into(),
                }
            };
            let inherited = arguments.get(&needs.base).cloned().unwrap_or_default();
            let opened = self.open(&needs.base).await;
            let opened = opened.and_then(|stage| Assembly::new(stage, inherited));
            let mut assembly = opened.map_err(at(section.line, "FROM"))?;
            for instruction in &section.instructions {
                let failed = || at(instruction.line, &instruction.text);
                let source = match needs.sources.get(&instruction.line) {
                    Some(origin) => Some(self.source(origin).await.map_err(failed())?),
                    None => None,
                };
                assembly
                    .apply(self, instruction, source)
                    .await
                    .map_err(failed())?;
            }
            arguments.insert(Origin::Stage(index), assembly.arguments.clone());
            self.built.insert(Origin::Stage(index), assembly.finish());
        }
        self.source(&Origin::Stage(target)).await
    }

    fn target(&self, file: &Dockerfile) -> Result<usize> {
        let Some(target) = &self.request.target else {
            return Ok(file.stages.len() - 1);
        };
        named(&file.stages, target).ok_or_else(|| {
            let names: Vec<_> = file
                .stages
                .iter()
                .filter_map(|it| it.name.as_deref())
                .collect();
            let known = match names.is_empty() {
                true => "Name one with FROM IMAGE AS NAME".into(),
                false => format!("The stages are {}", names.join(", ")),
            };
            Error::Refused(format!("no stage is named {target:?}. {known}"))
        })
    }

    /// The stages that `target` depends on, in order.
    fn plan(
        &mut self,
        file: &Dockerfile,
        target: usize,
    ) -> Result<BTreeMap<usize, Needs>, Mistake> {
        for (line, (name, default)) in &file.arguments {
            let value = match (self.request.arguments.get(name), default) {
                (Some(given), _) => given.clone(),
                (None, Some(default)) => self.global(default, *line)?,
                (None, None) => continue,
            };
            self.globals.insert(name.clone(), value);
        }
        let (mut plan, mut wanted) = (BTreeMap::new(), BTreeSet::from([target]));
        while let Some(index) = wanted.pop_last() {
            let needs = self.needs(&file.stages, index)?;
            for origin in needs.sources.values().chain([&needs.base]) {
                if let Origin::Stage(earlier) = origin {
                    wanted.insert(*earlier);
                }
            }
            plan.insert(index, needs);
        }
        Ok(plan)
    }

    fn needs(&mut self, stages: &[Section], index: usize) -> Result<Needs, Mistake> {
        let (section, earlier) = (&stages[index], &stages[..index]);
        if let Some(platform) = &section.platform
            && !["", PLATFORM].contains(&self.global(platform, section.line)?.as_str())
        {
            return Err(Mistake::new(
                section.line,
                format!("only {PLATFORM} can be built"),
            ));
        }
        let base = origin(
            earlier,
            &self.global(&section.base, section.line)?,
            section.line,
        )?;
        let mut sources = BTreeMap::new();
        for instruction in &section.instructions {
            let (line, Action::Copy(transfer)) = (instruction.line, &instruction.action) else {
                continue;
            };
            let Some(from) = &transfer.from else { continue };
            let from = self.global(from, line)?;
            let source = match from.parse().ok().or_else(|| named(stages, &from)) {
                Some(stage) if stage < index => Origin::Stage(stage),
                Some(_) => {
                    return Err(Mistake::new(
                        line,
                        "COPY --from can only name an earlier stage",
                    ));
                }
                None => origin(earlier, &from, line)?,
            };
            sources.insert(line, source);
        }
        Ok(Needs { base, sources })
    }

    fn global(&mut self, word: &str, line: usize) -> Result<String, Mistake> {
        let expanded = self
            .expander
            .expand(word, &|name| self.globals.get(name).cloned());
        expanded.map_err(|reason| Mistake::new(line, reason))
    }

    fn remark_on_unused_arguments(&self, file: &Dockerfile) {
        let instructions = file.stages.iter().flat_map(|stage| &stage.instructions);
        let inner = instructions.flat_map(|instruction| match &instruction.action {
            Action::Arg(arguments) => arguments.as_slice(),
            _ => &[],
        });
        let outer = file.arguments.iter().map(|(_, argument)| argument);
        let declared: BTreeSet<&String> = outer.chain(inner).map(|(name, _)| name).collect();
        for name in self
            .request
            .arguments
            .keys()
            .filter(|name| !declared.contains(name))
        {
            let event = Event::UnusedBuildArgument(printable(name));
            self.runner.reporter.event(&event);
        }
    }

    /// A stage to read files from.
    async fn source(&mut self, origin: &Origin) -> Result<SharedStage> {
        if let Some(stage) = self.built.get(origin) {
            return Ok(stage.clone());
        }
        let stage = self.open(origin).await?;
        self.built.insert(origin.clone(), stage.clone());
        Ok(stage)
    }

    /// A new stage that starts from `origin`.
    async fn open(&self, origin: &Origin) -> Result<SharedStage> {
        let (store, built) = (self.runner.store.clone(), self.built.get(origin).cloned());
        let (origin, rules) = (
            origin.clone(),
            NetworkRules::new(&self.runner.planner.policy),
        );
        SharedStage::open(&self.runner.reporter, move |reporter| {
            match (built, origin) {
                (Some(built), _) => Ok(built.now(|stage| stage.fork())?),
                (None, Origin::Image(name)) => {
                    if let Some(registry) = store.registry_to_contact(&name)? {
                        check_registry(&rules, &registry)?;
                    }
                    let image = with_host_packages(reporter, || store.image(&name, reporter))?;
                    Ok(store.new_stage(Some(&image))?)
                }
                (None, _) => Ok(store.new_stage(None)?),
            }
        })
        .await
    }
}

/// A guest may have written the Dockerfile, so denies and the ceiling bind the host's pull too.
fn check_registry(rules: &NetworkRules, registry: &str) -> Result<()> {
    let with_port = registry
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = with_port.unwrap_or((registry, 443));
    let host: HostName = host
        .parse()
        .map_err(|error| Error::Refused(format!("{error}")))?;
    match rules.connect(&host, port) {
        Verdict::Deny(rule) => Err(Error::Refused(format!(
            "the registry {host} is denied ({}). To fetch the image all the same: belljar image pull",
            rule.origin
        ))),
        _ => Ok(()),
    }
}

fn named(stages: &[Section], name: &str) -> Option<usize> {
    let name = Some(name.to_ascii_lowercase());
    stages.iter().position(|stage| stage.name == name)
}

fn origin(earlier: &[Section], text: &str, line: usize) -> Result<Origin, Mistake> {
    match named(earlier, text) {
        Some(index) => Ok(Origin::Stage(index)),
        None if text == "scratch" => Ok(Origin::Scratch),
        None if text.is_empty() => Err(Mistake::new(
            line,
            "the image's name is empty. Give its ARG a value",
        )),
        // It could name any tar of the user's, and a guest may have written the Dockerfile.
        None if local_path(text).is_some() => Err(Mistake::new(
            line,
            "a Dockerfile cannot name an image by its path. Give it a name with: belljar image import PATH --tag NAME",
        )),
        None => Ok(Origin::Image(text.into())),
    }
}

fn platform_arguments() -> BTreeMap<String, String> {
    let (os, architecture) = PLATFORM.split_once('/').unwrap_or_default();
    let parts = [("PLATFORM", PLATFORM), ("OS", os), ("ARCH", architecture)];
    let for_side = |side| parts.map(|(part, value)| (format!("{side}{part}"), value.into()));
    ["BUILD", "TARGET"].into_iter().flat_map(for_side).collect()
}

/// The Dockerfile's own, such as `ci.Dockerfile.dockerignore`, comes before the context's.
fn ignore_file(context: &Path, dockerfile: &Path, homes: &[PathBuf]) -> Result<Ignore> {
    let candidates = [
        dockerfile.with_added_extension("dockerignore"),
        context.join(".dockerignore"),
    ];
    match candidates
        .iter()
        .find(|path| path.symlink_metadata().is_ok())
    {
        Some(path) => Ignore::parse(&read(path, homes)?).map_err(in_file(path)),
        None => Ok(Ignore::default()),
    }
}

/// A mistake is quoted, so a link in one of `homes` must not lead to some other file of the user's.
fn read(path: &Path, homes: &[PathBuf]) -> Result<String> {
    let read = || {
        let is_home = |path: &Path| homes.iter().any(|home| real_path(path).starts_with(home));
        if std::path::absolute(path)?.parent().is_some_and(is_home) && !is_home(path) {
            return Err(io::Error::other(
                "it is a link that leads out of the project. If you mean that file, name it",
            ));
        }
        let bytes =
            crate::files::read_within(crate::files::open_regular(path)?, MOST_BYTES as u64)?;
        if bytes.contains(&b'\r') && !bytes.contains(&b'\n') {
            return Err(io::Error::other(
                "its lines end in CR alone. Save it with LF or CRLF",
            ));
        }
        let text = String::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'));
        text.ok_or_else(|| io::Error::other("it is not UTF-8 text. Save it as UTF-8"))
    };
    read().map_err(Error::file("read", path))
}

fn in_file(path: &Path) -> impl FnOnce(Mistake) -> Error {
    let path = path.to_owned();
    move |mistake| BuildError::Dockerfile { path, mistake }.into()
}
