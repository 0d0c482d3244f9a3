//! Turns a request, which is what the user asked for, into a final [`Spec`] for the supervisor.
//!
//! Every command that starts a VM, or says what one would be allowed, goes through [`plan`], so no
//! two of them can disagree. It reads files, but starts no VM and downloads nothing.
//!
//! A problem of the request itself, such as a mistake in a policy file, is an error. A problem of
//! this host or this directory, such as a missing login, is one of the plan's
//! [`blockers`](Plan::blockers): it stops a start, but the policy can still be shown.

mod credentials;
mod dev_container;
mod environment;
mod files_only;
mod git;
mod machine;
mod options;
#[cfg(test)]
mod plan_test;
mod rules;
mod secrets;
mod start_dir;
mod step;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belljar_policy::paths::PathRules;
use belljar_policy::{Layer, Notice, Policy};
use belljar_protocol::Purpose;
use belljar_supervisor::spec::{GuestSpec, MaskedSource, Shares, Signing, Storage, Vmm, Volume};
use belljar_supervisor::text::OsText;
use belljar_supervisor::{Backend, Error, Result, Spec, real_path};
use tracing::debug;

pub(crate) use self::files_only::reduce_to_files;
pub(crate) use self::step::StepPlanner;
use crate::config;
use crate::devcontainer::DevContainer;
use crate::download_cache;
use crate::event::Event;
use crate::host_info::HostInfo;
use crate::recipe::{AppliedRecipe, GuestDirs, Recipe};
use crate::request::{Lifetime, PolicySource, RecipeSource, Request, StoredRequest};

/// What a start would do, and what the user should know before it.
pub struct Plan {
    /// The sandbox, with every decision made.
    pub spec: Spec,
    /// The settings that were ignored, limited or imported, or that deserve a warning.
    pub notices: Vec<Notice>,
    /// Why the sandbox cannot start here and now. A start fails with the first of these.
    pub blockers: Vec<Error>,
    /// The events about the coding agent's login and files, which a start reports.
    pub(crate) events: Vec<Event>,
    /// The recipe, which says how to install the coding agent in the image.
    pub(crate) recipe: Option<Recipe>,
    /// The dev container, which says how to get the image and what runs before the command.
    pub(crate) dev_container: Option<DevContainer>,
    /// Plans the sandboxes that build this one's image.
    pub(crate) steps: StepPlanner,
}

impl Plan {
    /// Returns the rules that the file server would enforce in the workspace, including those that
    /// git's configuration adds.
    ///
    /// Fails, as the start would, if the rules hide a file that git tracks.
    pub fn path_rules(&self) -> Result<PathRules> {
        let review = self.spec.shares.as_ref().is_some_and(|it| it.review);
        let rules = &self.spec.policy.files;
        Ok(belljar_share::workspace_rules(
            &self.spec.workspace,
            rules,
            review,
        )?)
    }

    /// Fails if the proxy or the file server would refuse the plan, as for a secret that is not set
    /// or an SSH host that is denied. This starts no VM, and runs no secret's command.
    pub async fn dry_run(&self) -> Result<()> {
        Box::pin(belljar_supervisor::dry_run(&self.spec)).await
    }

    /// Whether the guest is emulated although the user did not ask for that.
    pub(crate) fn falls_back_to_emulation(&self) -> bool {
        let machine = &self.spec.machine;
        machine.options.vmm == Vmm::Auto && machine.backend == Backend::Qemu
    }
}

/// Makes every decision about the sandbox that `request` describes. A problem of this host does not
/// fail the call, but is added to the plan's blockers.
pub(crate) fn plan(mut request: Request, host: &HostInfo) -> Result<Plan> {
    let mut blockers = Vec::new();
    let mut events = Vec::new();

    events.extend(start_dir::choose_workspace(&mut request, &host.dirs));
    blockers.extend(check_shares_not_moved(&request).err());
    request.workspace = real_workspace(&request, host).unwrap_or_else(|error| {
        blockers.push(error);
        real_path(&absolute(&request.workspace))
    });
    let workspace = request.workspace.clone();
    let (mut policy, mut notices) = load_policy(&request.policy, &workspace, host)?;
    start_dir::apply(&mut request, &mut policy, &host.dirs)?;
    options::join(&mut request, &mut policy);
    rules::check_request(&request, &policy)?;

    let recipe = match request.recipe.take() {
        None => None,
        Some(RecipeSource::Applied(applied)) => Some(applied),
        Some(RecipeSource::New(recipe)) => {
            let applied = AppliedRecipe::new(recipe, host, &mut policy, &mut blockers);
            notices.extend(applied.recipe.add_rules(&mut policy));
            events.extend(applied.remove_keys(&mut request.env));
            if request.command.is_empty() {
                request.command = applied.default_command();
            }
            Some(applied)
        }
    };
    let dev_container = dev_container::apply(
        &mut request,
        &mut policy,
        recipe.as_ref(),
        host,
        &mut notices,
        &mut events,
    )?;
    secrets::remove_secret_env(&mut request.env, &policy, host);

    let machine = machine::plan(&request.machine, &policy, host)?;
    blockers.extend(machine::check_backend(&machine, &policy, host).err());

    // What a run under review writes must not reach a later run without the user's consent.
    request.no_download_caches |=
        request.review || !download_cache::is_wanted(&host.dirs, &workspace, &policy);
    let shares = plan_shares(&request, &policy, recipe.as_ref());
    let volume_errors = shares
        .volumes
        .iter()
        .map(|it| host.dirs.check_shareable(&it.source));
    blockers.extend(volume_errors.filter_map(Result::err));
    let reach = secrets::GuestReach::new(&workspace, &policy, &shares.volumes);
    let login_files = recipe.iter().flat_map(AppliedRecipe::existing_login_files);
    let proxy_env = secrets::proxy_env(&policy, &request.network, &reach, host);
    blockers.extend(secrets::check_sources(&policy, login_files, &reach, host).err());
    blockers.extend(credentials::check(&workspace, &shares.volumes, &policy, host).err());

    let mut guest = plan_guest(
        &request,
        &policy,
        &shares,
        recipe.as_ref(),
        host,
        &mut events,
    )?;
    if !request.no_git_config && recipe.as_ref().is_none_or(|it| it.recipe.copies_settings) {
        let added = git::add_to_guest(&mut guest, &request, &policy, &shares, host, &mut events);
        blockers.extend(added.err());
    }
    for blocker in &blockers {
        debug!(code = blocker.code(), "the sandbox cannot start here");
    }

    let spec = Spec {
        dirs: host.dirs.clone(),
        storage: plan_storage(&request, &policy, recipe.as_ref())?,
        workspace,
        policy: rules::with_ssh_hosts(&policy, &request.network),
        machine,
        shares: Some(shares),
        network: rules::with_local_mirrors(&request.network, &policy),
        proxy_env,
        guest,
    };
    Ok(Plan {
        spec,
        notices,
        blockers,
        events,
        recipe: recipe.map(|applied| applied.recipe),
        dev_container,
        steps: StepPlanner::new(request, policy, host.clone()),
    })
}

/// For a sandbox that is started again, fails if the workspace or a volume is no longer at its path.
fn check_shares_not_moved(request: &Request) -> Result<()> {
    let sources = request
        .volumes
        .iter()
        .map(|volume| request.workspace.join(&volume.source));
    let mut paths = [request.workspace.clone()].into_iter().chain(sources);
    // The other checks report any other problem with a path.
    match paths.find(|path| path.try_exists().is_ok_and(|exists| !exists)) {
        Some(path) if matches!(request.lifetime, Lifetime::Existing(_)) => {
            Err(belljar_supervisor::workspace::Error::DirectoryMissing { path }.into())
        }
        _ => Ok(()),
    }
}

/// Returns `directory` as an absolute path. An empty path stands for the current directory.
fn absolute(directory: &Path) -> PathBuf {
    let directory = Path::new(".").join(directory);
    std::path::absolute(&directory).unwrap_or(directory)
}

/// Returns the workspace's real path, or fails if the directory must not be shared. For a sandbox
/// that is started again, also fails if the stored path now leads elsewhere.
fn real_workspace(request: &Request, host: &HostInfo) -> Result<PathBuf> {
    let workspace = host.dirs.check_shareable(&absolute(&request.workspace))?;
    // The stored path was real, so another sandbox's guest may have put a link in its place.
    if matches!(request.lifetime, Lifetime::Existing(_)) && workspace != request.workspace {
        return Err(Error::Unshareable {
            path: request.workspace.clone(),
            reason: format!("it now leads to {workspace:?}"),
        });
    }
    Ok(workspace)
}

/// Returns the request's policy and its notices. The system policy is read afresh, and limits even
/// a policy that was given already resolved.
fn load_policy(
    source: &PolicySource,
    workspace: &Path,
    host: &HostInfo,
) -> Result<(Policy, Vec<Notice>)> {
    let (mut policy, notices) = match source {
        PolicySource::Given(policy) => {
            let mut policy = Policy::clone(policy);
            let mut notices = Vec::new();
            if policy.mirrors.awaits_image {
                notices = config::refresh_mirrors(&mut policy, &host.dirs, workspace)?;
            }
            (policy, notices)
        }
        PolicySource::Files(layers) => {
            let flags = layers.flags.clone();
            let (mut policy, notices) = config::load(&host.dirs, workspace, &layers.files, flags)?;
            for path in &layers.held {
                config::hold_file(&mut policy, workspace, path, Layer::Flags);
            }
            (policy, notices)
        }
    };
    config::apply_system_policy(&mut policy, &host.dirs)?;
    Ok((policy, notices))
}

/// Returns the volumes with absolute sources, and the coding agent's history directories.
fn plan_shares(request: &Request, policy: &Policy, recipe: Option<&AppliedRecipe>) -> Shares {
    let volumes = request.volumes.iter().map(|volume| Volume {
        source: request.workspace.join(&volume.source),
        ..volume.clone()
    });
    let history = recipe.map(|recipe| recipe.history_volumes(&request.workspace));
    Shares {
        review: request.review,
        undo: !request.no_undo,
        state_volumes: history.unwrap_or_default(),
        download_record: download_cache::record_path(&request.workspace, policy)
            .filter(|_| !request.no_download_caches),
        volumes: volumes.collect(),
        workspace_alias: request.workspace_alias.clone(),
        masked_source: request.masked_source.clone().map(|dir| MaskedSource {
            dir,
            rules: policy.files.clone(),
        }),
    }
}

/// Plans the guest's user, environment and files, and adds the recipe's events to `events`.
fn plan_guest(
    request: &Request,
    policy: &Policy,
    shares: &Shares,
    recipe: Option<&AppliedRecipe>,
    host: &HostInfo,
    events: &mut Vec<Event>,
) -> Result<GuestSpec> {
    let mut workdir = request.workspace.clone();
    workdir.extend(request.workdir.clone().map(OsString::from));

    let mut env = environment::inherited(host);
    env.extend(environment::for_policy(policy));
    let mut files = environment::host_files(&request.workspace, host);
    files.extend(config::guest_files(policy)?);
    let mut templates = Vec::new();
    if let Some(recipe) = recipe {
        let variables = recipe.variables();
        env.extend(variables.map(|(name, value)| (OsText::from(name), OsText::from(value))));
        events.extend(recipe.login_events(policy, host));
        let dirs = GuestDirs {
            workspace: &request.workspace,
            workdir: &workdir,
            volumes: &shares.volumes,
        };
        templates = recipe.guest_files(&dirs, policy, host, events);
    }
    env.extend(options::variables(policy, recipe, host, events));
    env.extend(request.env.iter().cloned());

    Ok(GuestSpec {
        purpose: Purpose::Commands {
            docker: request.docker || policy.docker,
        },
        user: request.user.clone(),
        workdir,
        aliases: start_dir::aliases(request),
        signing: Signing::Off,
        command: request.command.clone(),
        env,
        default_files: config::default_guest_files(policy),
        files,
        templates,
    })
}

/// Decides whether the disk is kept. A new kept sandbox also stores its request.
fn plan_storage(
    request: &Request,
    policy: &Policy,
    recipe: Option<&AppliedRecipe>,
) -> Result<Storage> {
    Ok(match &request.lifetime {
        Lifetime::Temporary => Storage::Temporary,
        Lifetime::Existing(name) => Storage::Existing(name.clone()),
        Lifetime::Kept(name) => {
            let stored = StoredRequest::new(request.clone(), policy.clone(), recipe.cloned());
            Storage::Kept {
                name: name.clone(),
                request: serde_json::to_value(stored).map_err(Error::io("encode the request"))?,
            }
        }
    })
}
