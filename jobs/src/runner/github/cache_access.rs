//! Decides which caches a job may read and write.
//!
//! The guest names a workflow run, but that only tells the host where to look. The decision rests
//! on GitHub's answers: whether this runner has a job in that run, and which event triggered the
//! run.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use serde::Deserialize;
use serde::de::IgnoredAny;
use url::form_urlencoded::byte_serialize;

use super::api::Api;
use super::settings::is_repository;
use crate::runner::cache::Scope;
use crate::runner::{Error, Result};

/// The events that run a branch's own code, and that only someone with write access can trigger.
const BRANCH_EVENTS: [&str; 3] = ["push", "schedule", "workflow_dispatch"];

#[derive(Debug, Default, PartialEq)]
pub(super) struct CacheAccess {
    /// The first of these that has a cache is restored.
    pub read: Vec<Scope>,
    /// The cache that is saved when the job ends.
    pub write: Option<Scope>,
}

#[derive(Deserialize)]
struct Job {
    name: String,
    runner_name: Option<String>,
}

/// A workflow run, as GitHub's API describes it.
#[derive(Deserialize)]
struct Run {
    event: String,
    /// The path of the workflow's file.
    path: String,
    head_branch: Option<String>,
    head_sha: String,
    head_repository: Option<RepositoryId>,
}

#[derive(Deserialize)]
struct RepositoryId {
    id: u64,
}

#[derive(Deserialize)]
struct Repository {
    id: u64,
    default_branch: String,
}

/// Asks GitHub about the job of the runner named `runner`, and returns the job's cache access.
///
/// `run_hint` is the guest's `OWNER/NAME RUN_ID`. Returns `None` if that run has no job on this
/// runner. The runner is matched by its random name, because another repository's runner can have
/// its ID.
pub(super) async fn look_up(
    api: &Api,
    server: &str,
    runner: &str,
    run_hint: &str,
) -> Result<Option<CacheAccess>> {
    #[derive(Deserialize)]
    struct Page {
        jobs: Vec<Job>,
    }
    let Some((repository, run)) = parse_run_hint(run_hint) else {
        return Ok(None);
    };
    let repository_path = format!("repos/{repository}");
    let run_path = format!("{repository_path}/actions/runs/{run}");
    let pages: Vec<Page> = api.get_pages(&format!("{run_path}/jobs")).await?;
    let mut jobs = pages.into_iter().flat_map(|page| page.jobs);
    let Some(job) = jobs.find(|job| job.runner_name.as_deref() == Some(runner)) else {
        return Ok(None);
    };

    let run: Run = api.get(&run_path).await?;
    let repository: Repository = api.get(&repository_path).await?;
    let tip = match &run.head_branch {
        Some(branch) if BRANCH_EVENTS.contains(&&*run.event) => {
            branch_tip(api, &repository_path, branch).await?
        }
        _ => None,
    };
    Ok(Some(decide(
        server,
        &repository,
        &run,
        &job,
        tip.as_deref(),
    )))
}

/// Parses `OWNER/NAME RUN_ID`. It accepts only text that is safe in the path of a URL.
fn parse_run_hint(run_hint: &str) -> Option<(&str, u64)> {
    let (repository, run) = run_hint.trim_end().split_once(' ')?;
    is_repository(repository).then_some((repository, run.parse().ok()?))
}

/// Returns the newest commit of `branch`, or `None` if it does not exist or a tag has its name.
async fn branch_tip(api: &Api, repository_path: &str, branch: &str) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Branch {
        commit: Commit,
    }
    #[derive(Deserialize)]
    struct Commit {
        sha: String,
    }
    let branch: String = byte_serialize(branch.as_bytes()).collect();
    // Anyone who may push could name a branch after a release's tag, and poison the tag's cache.
    let tag = format!(
        "{repository_path}/git/ref/tags/{}",
        branch.replace("%2F", "/")
    );
    match api.get::<IgnoredAny>(&tag).await {
        Err(Error::Api { status: 404, .. }) => {}
        Err(error) => return Err(error),
        Ok(_) => return Ok(None),
    }

    let path = format!("{repository_path}/branches/{branch}");
    match api.get::<Branch>(&path).await {
        // The branch has been deleted or renamed.
        Err(Error::Api {
            status: 301 | 404, ..
        }) => Ok(None),
        found => Ok(Some(found?.commit.sha)),
    }
}

/// Decides the cache access of `job`. `tip` is the result of [`branch_tip`] for the run's branch.
///
/// A pull request has a cache of its own. So has a branch, but only a run of the branch's newest
/// commit may write that cache. Every job may read the default branch's cache. Each of these caches
/// is separate for each workflow file and job name.
fn decide(
    server: &str,
    repository: &Repository,
    run: &Run,
    job: &Job,
    tip: Option<&str>,
) -> CacheAccess {
    let id = repository.id.to_string();
    let scope = |kind: &[&str]| Scope::new(&[&[server, &id, &run.path, &job.name], kind].concat());
    let head_id = run.head_repository.as_ref().map(|head| head.id);

    let mut access = CacheAccess::default();
    match (run.event.as_str(), head_id, run.head_branch.as_deref()) {
        ("pull_request", Some(head_id), Some(branch)) => {
            let own = scope(&["pull", &head_id.to_string(), branch]);
            access.write = Some(own.clone());
            access.read.push(own);
        }
        (event, Some(head_id), Some(branch))
            if BRANCH_EVENTS.contains(&event) && head_id == repository.id && tip.is_some() =>
        {
            let own = scope(&["branch", branch]);
            if tip == Some(&run.head_sha) {
                access.write = Some(own.clone());
            }
            access.read.push(own);
        }
        // Events such as `pull_request_target` and `workflow_run` name the default branch, but
        // anyone can trigger them.
        _ => {}
    }
    access
        .read
        .push(scope(&["branch", &repository.default_branch]));
    access
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: u64 = 1;
    const FORK: u64 = 2;

    fn access(event: &str, head: u64, branch: &str, tip: Option<&str>) -> CacheAccess {
        let repository = Repository {
            id: OURS,
            default_branch: "main".into(),
        };
        let run = Run {
            event: event.into(),
            path: "ci.yml".into(),
            head_branch: Some(branch.into()),
            head_sha: "abc".into(),
            head_repository: Some(RepositoryId { id: head }),
        };
        let job = Job {
            name: "test".into(),
            runner_name: None,
        };
        decide("github", &repository, &run, &job, tip)
    }

    /// Only the newest commit of the default branch writes the cache that the default branch reads.
    #[test]
    fn default_branch_cache_is_protected() {
        let trusted = access("push", OURS, "main", Some("abc"));
        let writes_trusted_cache =
            |access: &CacheAccess| access.write.iter().any(|w| trusted.read.contains(w));
        assert!(writes_trusted_cache(&trusted));
        for (event, head, branch, tip) in [
            ("pull_request", FORK, "main", Some("abc")),
            ("pull_request", OURS, "main", Some("abc")),
            ("pull_request_target", OURS, "main", Some("abc")),
            ("workflow_run", OURS, "main", Some("abc")),
            ("issue_comment", OURS, "main", Some("abc")),
            ("push", FORK, "main", Some("abc")),
            ("push", OURS, "feature", Some("abc")),
            ("push", OURS, "main", Some("a tag called main is elsewhere")),
            ("push", OURS, "main", None),
        ] {
            let other = access(event, head, branch, tip);
            assert!(
                !writes_trusted_cache(&other),
                "{event} {head} {branch} {tip:?}"
            );
            assert_eq!(other.read.last(), trusted.write.as_ref());
        }
    }

    /// A tag's job does not read the cache of a branch with the same name.
    #[test]
    fn tag_does_not_read_branch_cache() {
        let written = access("push", OURS, "v2", Some("abc")).write;
        assert!(
            written.is_some_and(|scope| !access("push", OURS, "v2", None).read.contains(&scope))
        );
    }

    #[test]
    fn forks_do_not_share_caches() {
        let [one, other] = [FORK, 3].map(|fork| access("pull_request", fork, "fix", None));
        assert!(one.write.is_some_and(|scope| !other.read.contains(&scope)));
    }

    #[test]
    fn hint_cannot_change_the_api_path() {
        assert_eq!(parse_run_hint("me/app 7\n"), Some(("me/app", 7)));
        for run_hint in [
            "../x 7",
            "me/.. 7",
            "me/app/x 7",
            "me/a?b 7",
            "me/app 7/x",
            "",
        ] {
            assert_eq!(parse_run_hint(run_hint), None, "{run_hint}");
        }
    }
}
