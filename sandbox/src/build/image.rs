//! Builds the image that a Dockerfile describes. This module finds the stages that are needed and
//! what each starts from, and `instructions` builds each stage.
//!
//! A stage is one `FROM` with the instructions that follow it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::{Image, Store, Tag, local_path};
use belljar_policy::{HostName, NetworkRules, Verdict};
use belljar_supervisor::real_path;

use super::context::BuildContext;
use super::dockerfile::{Action, Dockerfile, Expander, Instruction, Mistake, StageDefinition};
use super::ignore::Ignore;
use super::instructions::{Sources, StageBuilder};
use super::secrets::BuildSecret;
use super::stage::SharedStage;
use super::step::StepRunner;
use super::{Error as BuildError, abridged};
use crate::plan::Plan;
use crate::text_file::read_text;
use crate::{Error, Event, Reporter, Result, printable, with_host_packages};

const PLATFORM: &str = "linux/amd64";
/// The other values of `FROM --platform` that mean [`PLATFORM`].
const PLATFORM_ALIASES: [&str; 6] = [
    "",
    "amd64",
    "linux",
    "linux/amd64/v1",
    "linux/x86_64",
    "x86_64",
];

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
    /// Values for `RUN --mount=type=secret`, by id. The step gets the real value.
    pub secrets: BTreeMap<String, BuildSecret>,
    /// Whether to run every step again.
    pub no_cache: bool,
    /// Whether the reporter gets each step's output as it arrives. If not, the error of a failed
    /// step quotes its last lines.
    pub shows_output: bool,
    /// Whether the build is part of a sandbox's start. Cached steps are then not reported, and a URL
    /// is downloaded only once.
    pub(super) is_implicit: bool,
}

impl ImageBuild {
    /// Describes a build of the Dockerfile in `context`.
    pub fn new(context: impl Into<PathBuf>) -> Self {
        Self {
            context: context.into(),
            ..Self::default()
        }
    }
}

/// Builds a Dockerfile under the policy of `plan`, stores the image, and returns it with its name.
pub(crate) async fn build_image(
    plan: &Plan,
    request: ImageBuild,
    reporter: &Arc<dyn Reporter>,
) -> Result<(Tag, Image)> {
    let dirs = &plan.spec.dirs;
    let workspace = &plan.spec.workspace;
    let default_path = || request.context.join("Dockerfile");
    let path = request.dockerfile.clone().unwrap_or_else(default_path);
    let project_dirs = [real_path(&request.context), workspace.clone()];
    let file = Dockerfile::parse(&read_text(&path, &project_dirs)?).map_err(in_file(&path))?;
    let ignore = read_ignore_file(&request.context, &path, &project_dirs)?;
    let context = BuildContext::open(&request.context, ignore, dirs, workspace, &plan.spec.policy)?;
    let mask_reporter = Arc::clone(reporter);
    context
        .masks
        .on_masked(move |files| mask_reporter.event(&Event::Run(files.into())));

    let store = Store::open(&dirs.cache)?;
    let mut runner = StepRunner::new(plan.steps.clone(), store.clone(), reporter);
    runner.streams_output = request.shows_output;
    runner.reports_emulation = (plan.falls_back_to_emulation() && !request.is_implicit).into();
    let mut build = Build {
        context: Arc::new(context),
        expander: Expander::new(file.escape),
        global_arguments: platform_arguments(),
        used_caches: BTreeSet::new(),
        built: BTreeMap::new(),
        request,
        runner,
    };
    let stage = build.build_stages(&file, &path).await?;

    let tag = build.request.tag;
    let stored = stage.run_blocking(move |stage, reporter| {
        // Like Docker, this shortens an id to 12 hex digits.
        let by_id = || format!("build:{}", &stage.id()["sha256:".len()..][..12]).parse();
        let tag = tag.map_or_else(by_id, Ok)?;
        let image = store.store_built(stage, &tag, reporter)?;
        Ok((tag, image))
    });
    stored.await
}

/// What a `FROM`, a `COPY --from` or a mount names.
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
    pub global_arguments: BTreeMap<String, String>,
    /// The keys of the cache mounts that steps have had.
    pub used_caches: BTreeSet<String>,
    /// The finished stages, and the images that have been opened to copy from.
    built: BTreeMap<Origin, SharedStage>,
}

/// The stages and images that one stage depends on.
struct Dependencies {
    base: Origin,
    /// What its instructions name, by the word that names each.
    sources: BTreeMap<String, Origin>,
}

impl Dependencies {
    /// Returns the index of each stage among them.
    fn stages(&self) -> Vec<usize> {
        let origins = self.sources.values().chain([&self.base]);
        let stages = origins.filter_map(|origin| match origin {
            Origin::Stage(index) => Some(*index),
            _ => None,
        });
        stages.collect()
    }
}

impl Build {
    /// Builds the target stage and those that it depends on, and returns the target.
    async fn build_stages(&mut self, file: &Dockerfile, path: &Path) -> Result<SharedStage> {
        let target = self.target_index(file)?;
        self.evaluate_global_arguments(file)
            .map_err(in_file(path))?;
        let mut pending = self.needed_stages(file, [target]).map_err(in_file(path))?;
        self.report_unused_arguments(file);
        let mut arguments = BTreeMap::new();
        while let Some((index, mut dependencies)) = pending.pop_first() {
            let definition = &file.stages[index];
            let opened = self.new_stage(&dependencies.base).await;
            let stage = opened.map_err(at_instruction(path, definition.line, "FROM"))?;

            let triggers = stage.with_lock(|stage| stage.settings.on_build.clone());
            let triggers = triggers.iter();
            let triggers = triggers.map(|text| Instruction::from_trigger(text, definition.line));
            let triggers = triggers.collect::<Result<Vec<_>, _>>();
            let triggers = triggers.map_err(in_file(path))?;
            let sources = self.sources(&file.stages, index, &triggers);
            dependencies.sources.extend(sources.map_err(in_file(path))?);
            // Only now is it known which stages the `ONBUILD` instructions need.
            let missing = self.needed_stages(file, dependencies.stages());
            let missing = missing.map_err(in_file(path))?;
            if !missing.is_empty() {
                pending.extend(missing);
                pending.insert(index, dependencies);
                continue;
            }

            let inherited = arguments.get(&dependencies.base).cloned();
            let mut builder = StageBuilder::new(stage, inherited.unwrap_or_default());
            for instruction in triggers.iter().chain(&definition.instructions) {
                let applied = self.apply(&mut builder, instruction, &dependencies).await;
                applied.map_err(at_instruction(path, instruction.line, &instruction.text))?;
            }
            arguments.insert(Origin::Stage(index), builder.arguments.clone());
            self.built.insert(Origin::Stage(index), builder.finish());
        }
        self.source_stage(&Origin::Stage(target)).await
    }

    /// Opens the stages and images that `instruction` reads, and applies it.
    async fn apply(
        &mut self,
        builder: &mut StageBuilder,
        instruction: &Instruction,
        dependencies: &Dependencies,
    ) -> Result<()> {
        let mut sources = Sources::new();
        for word in instruction.origins() {
            let stage = self.source_stage(&dependencies.sources[word]).await?;
            sources.insert(word.into(), stage);
        }
        builder.apply(self, instruction, &sources).await
    }

    /// Returns the index of the stage to build.
    fn target_index(&self, file: &Dockerfile) -> Result<usize> {
        let Some(target) = &self.request.target else {
            return Ok(file.stages.len() - 1);
        };
        if let Some(index) = find_stage(&file.stages, target) {
            return Ok(index);
        }
        let known = file.stages.iter().filter_map(|stage| stage.name.clone());
        let error = BuildError::StageNotFound {
            name: target.clone(),
            known: known.collect(),
        };
        Err(error.into())
    }

    /// Evaluates the `ARG`s before the first `FROM`.
    fn evaluate_global_arguments(&mut self, file: &Dockerfile) -> Result<(), Mistake> {
        for (line, (name, default)) in &file.arguments {
            let value = match (self.request.arguments.get(name), default) {
                (Some(given), _) => given.clone(),
                (None, Some(default)) => self.expand_global(default, *line)?,
                (None, None) => continue,
            };
            self.global_arguments.insert(name.clone(), value);
        }
        Ok(())
    }

    /// Returns `wanted` and every stage that they depend on, by index, apart from those that have
    /// been built.
    fn needed_stages(
        &mut self,
        file: &Dockerfile,
        wanted: impl IntoIterator<Item = usize>,
    ) -> Result<BTreeMap<usize, Dependencies>, Mistake> {
        let mut needed = BTreeMap::new();
        let mut pending = BTreeSet::from_iter(wanted);
        while let Some(index) = pending.pop_last() {
            if self.built.contains_key(&Origin::Stage(index)) {
                continue;
            }
            let dependencies = self.dependencies(&file.stages, index)?;
            pending.extend(dependencies.stages());
            needed.insert(index, dependencies);
        }
        Ok(needed)
    }

    /// Returns the direct dependencies of the stage at `index`.
    fn dependencies(
        &mut self,
        stages: &[StageDefinition],
        index: usize,
    ) -> Result<Dependencies, Mistake> {
        let definition = &stages[index];
        let earlier = &stages[..index];
        if let Some(platform) = &definition.platform {
            let platform = self.expand_global(platform, definition.line)?;
            if platform != PLATFORM && !PLATFORM_ALIASES.contains(&platform.as_str()) {
                let reason = format!("only {PLATFORM} can be built");
                return Err(Mistake::new(definition.line, reason));
            }
        }
        let base = parse_origin(
            earlier,
            &self.expand_global(&definition.base, definition.line)?,
            definition.line,
        )?;
        let sources = self.sources(stages, index, &definition.instructions)?;
        Ok(Dependencies { base, sources })
    }

    /// Returns the stages and images that `instructions` read, in the stage at `index`.
    fn sources(
        &mut self,
        stages: &[StageDefinition],
        index: usize,
        instructions: &[Instruction],
    ) -> Result<BTreeMap<String, Origin>, Mistake> {
        let mut sources = BTreeMap::new();
        for instruction in instructions {
            let line = instruction.line;
            for word in instruction.origins() {
                let from = self.expand_global(word, line)?;
                let source = match from.parse().ok().or_else(|| find_stage(stages, &from)) {
                    Some(stage) if stage < index => Origin::Stage(stage),
                    Some(_) => {
                        return Err(Mistake::new(line, "`from` can only name an earlier stage"));
                    }
                    None => parse_origin(&stages[..index], &from, line)?,
                };
                sources.insert(word.into(), source);
            }
        }
        Ok(sources)
    }

    /// Expands `word` with the global `ARG`s.
    fn expand_global(&mut self, word: &str, line: usize) -> Result<String, Mistake> {
        let expanded = self
            .expander
            .expand(word, &|name| self.global_arguments.get(name).cloned());
        expanded.map_err(|reason| Mistake::new(line, reason))
    }

    /// Reports each build argument that no `ARG` declares.
    fn report_unused_arguments(&self, file: &Dockerfile) {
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

    /// Returns the stage to read the files of `origin` from. An image is opened on first use, and
    /// pulled if it is not cached.
    async fn source_stage(&mut self, origin: &Origin) -> Result<SharedStage> {
        if let Some(stage) = self.built.get(origin) {
            return Ok(stage.clone());
        }
        let stage = self.new_stage(origin).await?;
        self.built.insert(origin.clone(), stage.clone());
        Ok(stage)
    }

    /// Returns a new stage that starts from `origin`. An image that is not cached is pulled. Fails
    /// if the policy denies the registry that the pull would contact.
    async fn new_stage(&self, origin: &Origin) -> Result<SharedStage> {
        let store = self.runner.store.clone();
        let built = self.built.get(origin).cloned();
        let origin = origin.clone();
        let rules = NetworkRules::new(&self.runner.planner.policy);
        SharedStage::open(&self.runner.reporter, move |reporter| {
            if let Some(built) = built {
                return Ok(built.with_lock(|stage| stage.fork())?);
            }
            let Origin::Image(name) = origin else {
                return Ok(store.new_stage(None)?);
            };
            if let Some(registry) = store.registry_to_contact(&name)? {
                check_registry(&rules, &registry)?;
            }
            let image = with_host_packages(reporter, || store.image(&name, reporter))?;
            Ok(store.new_stage(Some(&image))?)
        })
        .await
    }
}

/// Fails if a deny rule or the system policy's limit on hosts (its ceiling) excludes `registry`. No
/// allow rule is needed.
///
/// The host does the pull, but these rules apply because a guest may have written the Dockerfile.
pub(super) fn check_registry(rules: &NetworkRules, registry: &str) -> Result<(), BuildError> {
    let with_port = registry
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = with_port.unwrap_or((registry, 443));
    let host = host
        .parse::<HostName>()
        .map_err(|error| BuildError::InvalidRegistry(error.to_string()))?;
    match rules.connect(&host, port) {
        Verdict::Deny(rule) => Err(BuildError::RegistryDenied {
            host,
            origin: rule.origin.to_string(),
        }),
        _ => Ok(()),
    }
}

/// Returns the index of the stage called `name`, in any letter case.
fn find_stage(stages: &[StageDefinition], name: &str) -> Option<usize> {
    let name = Some(name.to_ascii_lowercase());
    stages.iter().position(|stage| stage.name == name)
}

/// Resolves the name in a `FROM` or a `COPY --from` to an earlier stage, `scratch` or an image.
/// Fails if the name is empty or is a path on the host.
fn parse_origin(earlier: &[StageDefinition], text: &str, line: usize) -> Result<Origin, Mistake> {
    match find_stage(earlier, text) {
        Some(index) => Ok(Origin::Stage(index)),
        None if text == "scratch" => Ok(Origin::Scratch),
        None if text.is_empty() => Err(Mistake::new(
            line,
            "the image's name is empty. Give its ARG a value",
        )),
        // A guest may have written the Dockerfile, and a path could name any tar of the user's.
        None if local_path(text).is_some() => {
            let mistake = Mistake::new(line, "a Dockerfile cannot name an image by its path");
            Err(mistake.with_code("dockerfile_names_image_path"))
        }
        None => Ok(Origin::Image(text.into())),
    }
}

/// Returns the `ARG`s that Docker predefines, such as `TARGETARCH`.
fn platform_arguments() -> BTreeMap<String, String> {
    let (os, architecture) = PLATFORM.split_once('/').unwrap_or_default();
    let parts = [("PLATFORM", PLATFORM), ("OS", os), ("ARCH", architecture)];
    let for_side = |side| parts.map(|(part, value)| (format!("{side}{part}"), value.into()));
    ["BUILD", "TARGET"].into_iter().flat_map(for_side).collect()
}

/// Reads the Dockerfile's own ignore file, such as `ci.Dockerfile.dockerignore`, or else the
/// context's. If neither exists, nothing is ignored.
fn read_ignore_file(context: &Path, dockerfile: &Path, project_dirs: &[PathBuf]) -> Result<Ignore> {
    let candidates = [
        dockerfile.with_added_extension("dockerignore"),
        context.join(".dockerignore"),
    ];
    match candidates
        .iter()
        .find(|path| path.symlink_metadata().is_ok())
    {
        Some(path) => Ignore::parse(&read_text(path, project_dirs)?).map_err(in_file(path)),
        None => Ok(Ignore::default()),
    }
}

/// Returns a function for `map_err` that adds the file's path to a mistake.
fn in_file(path: &Path) -> impl FnOnce(Mistake) -> Error {
    let path = path.to_owned();
    move |mistake| BuildError::Dockerfile { path, mistake }.into()
}

/// Returns a function for `map_err` that adds the file, the line and the instruction to an error.
fn at_instruction(path: &Path, line: usize, text: &str) -> impl FnOnce(Error) -> BuildError {
    move |source| BuildError::Instruction {
        path: path.into(),
        line,
        instruction: abridged(text),
        source: source.into(),
    }
}
