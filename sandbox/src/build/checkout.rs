//! Fetches the git repository of an `ADD`. git runs in a step on the `base` image, so the policy
//! applies, and the host reads no repository.

use std::io::Read;
use std::path::Path;

use belljar_images::BASE;
use url::Url;

use super::Error as BuildError;
use super::cache_key::logins;
use super::dockerfile::GitUrl;
use super::ignore::normalize;
use super::image::Build;
use super::stage::{SharedStage, blocking};
use super::step::Step;
use crate::{Command, Error, Result, with_host_packages};

/// The length of a SHA-1 in hex, and that of a SHA-256.
const ID_LENGTHS: [usize; 2] = [40, 64];

/// The files of one commit.
pub(super) struct Checkout {
    pub stage: SharedStage,
    /// The path in `stage` that is to be copied.
    pub path: String,
    /// Identifies the files in a cache key. Unlike the stage's id, it does not depend on the time.
    pub id: String,
}

impl Checkout {
    /// Fetches `url`. A branch or a tag can move, so it is fetched in every build, unless `checksum`
    /// says what its commit is or the build is implicit.
    pub async fn fetch(
        build: &Build,
        url: &GitUrl<'_>,
        checksum: Option<&str>,
        keeps_git_dir: bool,
    ) -> Result<Self> {
        let runner = &build.runner;
        let policy = &runner.planner.policy;
        let parsed = Url::parse(url.remote);
        let mut public = parsed.map_err(|error| BuildError::InvalidUrl(error.to_string()))?;
        // These fail only for a URL without a host, which has no login.
        _ = public.set_password(None);
        _ = public.set_username("");

        let is_commit = ID_LENGTHS.contains(&url.reference.len())
            && url.reference.bytes().all(|it| it.is_ascii_hexdigit());
        let is_fixed = is_commit || checksum.is_some() || build.request.is_implicit;
        let description = format!(
            "checkout {url:?} {checksum:?} {keeps_git_dir} {}",
            logins(policy)
        );
        let store = runner.store.clone();
        let stage =
            SharedStage::open(&runner.reporter, move |_| Ok(store.new_stage(None)?)).await?;
        let uses_cache = is_fixed && !build.request.no_cache;
        let begun = stage.begin("ADD", description.clone(), Some(policy), uses_cache);
        if let Some(lock) = begun.await? {
            let store = runner.store.clone();
            let reporter = runner.reporter.clone();
            let image =
                blocking(move || with_host_packages(&*reporter, || store.image(BASE, &*reporter)));
            let command = Command::new(["/bin/sh", "-c", include_str!("checkout.sh")])
                .env("REMOTE", url.remote)
                .env("REMOTE_WITHOUT_LOGIN", public.as_str())
                .env("REF", url.reference)
                .env("CHECKSUM", checksum.unwrap_or_default())
                .env("KEEP_GIT_DIR", keeps_git_dir.to_string());
            let step = Step {
                commands: vec![("git".into(), command)],
                user: Some("root".into()),
                policy: policy.clone(),
                activity: None,
            };
            runner
                .run_on_image(image.await?, &stage, lock, step)
                .await?;
        }

        let commit = stage.run_blocking(|stage, reporter| {
            let mut commit = String::new();
            let file = stage.files(reporter)?.open(Path::new("checkout/commit"));
            file.and_then(|file| file.take(100).read_to_string(&mut commit))
                .map_err(Error::io("read the commit's id"))?;
            Ok(commit)
        });
        Ok(Self {
            id: format!("{description} {:?}", commit.await?),
            path: format!("/checkout/files/{}", normalize(url.directory).display()),
            stage,
        })
    }
}
