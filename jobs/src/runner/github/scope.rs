//! Which caches a job may read and write.
//!
//! The guest names a workflow run, which is only a hint of where to look. All that counts comes
//! from GitHub: that this runner has a job in that run, and what set the run off.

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

/// The events that run a branch's own code, at the word of someone who may write to it.
const BRANCH_EVENTS: [&str; 3] = ["push", "schedule", "workflow_dispatch"];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Access {
    /// The first of these that has a cache is restored.
    pub read: Vec<Scope>,
    pub write: Option<Scope>,
}

#[derive(Deserialize)]
struct Job {
    name: String,
    runner_name: Option<String>,
}

#[derive(Deserialize)]
struct Run {
    event: String,
    path: String,
    head_branch: Option<String>,
    head_sha: String,
    head_repository: Option<Id>,
}

#[derive(Deserialize)]
struct Id {
    id: u64,
}

#[derive(Deserialize)]
struct Repository {
    id: u64,
    default_branch: String,
}

/// `runner` is its name, which is random: its number may be one that another repository has had.
/// `hint` is the guest's `OWNER/NAME RUN_ID`. `None` means that GitHub does not bear it out.
pub(super) async fn access(
    api: &Api,
    server: &str,
    runner: &str,
    hint: &str,
) -> Result<Option<Access>> {
    #[derive(Deserialize)]
    struct Page {
        jobs: Vec<Job>,
    }
    let Some((repository, run)) = parse(hint) else {
        return Ok(None);
    };
    let repository_path = format!("repos/{repository}");
    let run_path = format!("{repository_path}/actions/runs/{run}");
    let pages: Vec<Page> = api.pages(&format!("{run_path}/jobs")).await?;
    let mut jobs = pages.into_iter().flat_map(|page| page.jobs);
    let Some(job) = jobs.find(|job| job.runner_name.as_deref() == Some(runner)) else {
        return Ok(None);
    };
    let run: Run = api.get(&run_path).await?;
    let repository: Repository = api.get(&repository_path).await?;
    let tip = match &run.head_branch {
        Some(branch) if BRANCH_EVENTS.contains(&&*run.event) => {
            tip(api, &repository_path, branch).await?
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

fn parse(hint: &str) -> Option<(&str, u64)> {
    let (repository, run) = hint.trim_end().split_once(' ')?;
    is_repository(repository).then_some((repository, run.parse().ok()?))
}

async fn tip(api: &Api, repository_path: &str, branch: &str) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Branch {
        commit: Commit,
    }
    #[derive(Deserialize)]
    struct Commit {
        sha: String,
    }
    let branch: String = byte_serialize(branch.as_bytes()).collect();
    // Whoever may push branches could give one the name of a release's tag, and fill its cache.
    let tag = format!(
        "{repository_path}/git/ref/tags/{}",
        branch.replace("%2F", "/")
    );
    match api.get::<IgnoredAny>(&tag).await {
        Err(Error::Api { status: 404, .. }) => {}
        found => return found.map(|_| None),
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

/// `tip` is the commit that the branch of the run's name is at, unless a tag has that name too.
fn decide(
    server: &str,
    repository: &Repository,
    run: &Run,
    job: &Job,
    tip: Option<&str>,
) -> Access {
    let id = repository.id.to_string();
    let scope = |kind: &[&str]| Scope::new(&[&[server, &id, &run.path, &job.name], kind].concat());
    let head = run.head_repository.as_ref().map(|head| head.id);
    let (own, may_write) = match (&*run.event, head, run.head_branch.as_deref()) {
        ("pull_request", Some(head), Some(branch)) => {
            (Some(scope(&["pull", &head.to_string(), branch])), true)
        }
        (event, Some(head), Some(branch))
            if BRANCH_EVENTS.contains(&event) && head == repository.id && tip.is_some() =>
        {
            (Some(scope(&["branch", branch])), tip == Some(&run.head_sha))
        }
        // `pull_request_target`, `workflow_run` and the like run in the default branch's name, but
        // a stranger can set them off.
        _ => (None, false),
    };
    let default = scope(&["branch", &repository.default_branch]);
    Access {
        write: own.clone().filter(|_| may_write),
        read: own.into_iter().chain([default]).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: u64 = 1;
    const FORK: u64 = 2;

    fn access(event: &str, head: u64, branch: &str, tip: Option<&str>) -> Access {
        let repository = Repository {
            id: OURS,
            default_branch: "main".into(),
        };
        let run = Run {
            event: event.into(),
            path: "ci.yml".into(),
            head_branch: Some(branch.into()),
            head_sha: "abc".into(),
            head_repository: Some(Id { id: head }),
        };
        let job = Job {
            name: "test".into(),
            runner_name: None,
        };
        decide("github", &repository, &run, &job, tip)
    }

    #[test]
    fn only_the_default_branch_at_its_tip_writes_what_the_default_branch_reads() {
        let trusted = access("push", OURS, "main", Some("abc"));
        let feeds = |access: &Access| access.write.iter().any(|w| trusted.read.contains(w));
        assert!(feeds(&trusted));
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
            assert!(!feeds(&other), "{event} {head} {branch} {tip:?}");
            assert_eq!(other.read.last(), trusted.write.as_ref());
        }
    }

    #[test]
    fn a_tags_job_reads_nothing_that_a_branch_of_its_name_wrote() {
        let written = access("push", OURS, "v2", Some("abc")).write;
        assert!(
            written.is_some_and(|scope| !access("push", OURS, "v2", None).read.contains(&scope))
        );
    }

    #[test]
    fn pull_requests_of_two_forks_share_nothing_that_they_write() {
        let [one, other] = [FORK, 3].map(|fork| access("pull_request", fork, "fix", None));
        assert!(one.write.is_some_and(|scope| !other.read.contains(&scope)));
    }

    #[test]
    fn a_hint_cannot_lead_the_host_to_another_path() {
        assert_eq!(parse("me/app 7\n"), Some(("me/app", 7)));
        for hint in [
            "../x 7",
            "me/.. 7",
            "me/app/x 7",
            "me/a?b 7",
            "me/app 7/x",
            "",
        ] {
            assert_eq!(parse(hint), None, "{hint}");
        }
    }
}
