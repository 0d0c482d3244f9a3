//! Makes the private copy that a job works on. The source itself is only read.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use belljar_sandbox::tree;
use tracing::{Span, debug};
use url::Url;

use super::{Error, Origin, Result};
use crate::blocking::spawn_blocking;
use crate::step::one_line;

/// The author of the job's commits, if the repository configures none.
pub(super) const COMMITTER_NAME: &str = "belljar job";
pub(super) const COMMITTER_EMAIL: &str = "job@belljar.invalid";

const GIT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// Variables that would point git at another repository, as when belljar runs in a git hook.
const REPOSITORY_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
];

/// Where a job's files come from.
#[derive(Clone, Debug)]
pub(super) enum Source {
    Repository {
        url: String,
        revision: Option<String>,
    },
    Directory(PathBuf),
}

impl Source {
    /// Describes the source for `result.json`, without credentials.
    pub fn origin(&self) -> Origin {
        match self {
            Self::Repository { url, revision } => Origin {
                repository: Some(without_credentials(url)),
                revision: revision.clone(),
                ..Origin::default()
            },
            Self::Directory(path) => Origin {
                directory: Some(path.to_string_lossy().into()),
                ..Origin::default()
            },
        }
    }

    /// Copies the source into the empty directory `workspace`. `out` is the result directory.
    ///
    /// Returns the checked-out commit if the source is a repository.
    pub async fn copy_to(&self, workspace: &Path, out: &Path) -> Result<Option<String>> {
        match self {
            Self::Repository { url, revision } => {
                let checkout = Checkout { url, workspace };
                checkout.create(revision.as_deref()).await.map(Some)
            }
            Self::Directory(source) => {
                let owned_source = source.clone();
                let workspace = workspace.to_owned();
                let out = out.to_owned();
                spawn_blocking(move || copy_directory(&owned_source, &workspace, &out))
                    .await
                    .map_err(belljar_sandbox::Error::io("copy the source"))?
                    .map_err(belljar_sandbox::Error::file("copy", source))?;
                Ok(None)
            }
        }
    }
}

/// Copies the directory `source` into `workspace`. If the result directory `out` is inside
/// `source`, its copy is deleted afterwards.
///
/// No symbolic link is followed, because another sandbox may be writing to `source`.
fn copy_directory(source: &Path, workspace: &Path, out: &Path) -> io::Result<()> {
    let source_dir = File::open(source)?;
    let workspace_parent = File::open(workspace.parent().unwrap_or(workspace))?;
    let (reader, writer) = io::pipe()?;
    let span = Span::current();
    std::thread::scope(|scope| {
        let sender = scope.spawn(move || {
            let _entered = span.enter();
            let mut writer = BufWriter::new(writer);
            tree::send(source_dir.as_fd(), ".".as_ref(), &mut writer)?;
            writer.flush()
        });
        let name = workspace.file_name().unwrap_or_default();
        let received = tree::receive(
            &mut BufReader::new(reader),
            workspace_parent.as_fd(),
            name,
            None,
        );
        match sender.join() {
            // The side that fails closes the pipe, and only that side's error has the cause.
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => received,
        }
    })?;

    // If the result directory is inside the source, it has been copied too.
    if let Ok(relative_out) = out.strip_prefix(source) {
        let copied_out = workspace.join(relative_out);
        if copied_out != workspace && copied_out.canonicalize()? == copied_out {
            fs::remove_dir_all(copied_out)?;
        }
    }
    Ok(())
}

/// A clone that no guest has seen yet. It is fetched with the user's own git and credentials.
struct Checkout<'a> {
    url: &'a str,
    workspace: &'a Path,
}

impl Checkout<'_> {
    /// Clones the repository and checks out `revision`, or else `HEAD`. Returns the commit ID.
    ///
    /// Also configures a committer in the clone, and removes the credentials from its remote's URL.
    async fn create(&self, revision: Option<&str>) -> Result<String> {
        // Without `--no-local`, the objects would be hard links to the source's.
        let clone = ["clone", "-q", "--no-local", "--no-checkout", "--template="];
        self.git_with_user_config(
            &[&clone[..], &["--origin=origin", "--", self.url, "."]].concat(),
        )
        .await?;

        let mut revision = revision.unwrap_or("HEAD");
        if !self.has_commit(revision).await && !self.has_commit(&format!("origin/{revision}")).await
        {
            // A clone does not fetch references such as `refs/pull/1/head`.
            debug!("the clone lacks the revision, so it is fetched");
            self.git_with_user_config(&["fetch", "-q", "origin", revision])
                .await?;
            revision = "FETCH_HEAD";
        }
        self.git_without_user_config(&["checkout", "-q", "-f", revision, "--"])
            .await?;

        let url = without_credentials(self.url);
        for (key, value) in [
            ("user.name", COMMITTER_NAME),
            ("user.email", COMMITTER_EMAIL),
            ("remote.origin.url", url.as_str()),
        ] {
            self.git_without_user_config(&["config", key, value])
                .await?;
        }
        let commit = self.git_without_user_config(&["rev-parse", "HEAD"]).await?;
        let commit = one_line(&commit);
        self.write_start_file(&commit).await?;
        Ok(commit)
    }

    /// Records the clone's refs, so that the job's own can be told from them. `scripts/common.sh`
    /// describes the file.
    async fn write_start_file(&self, commit: &str) -> Result<()> {
        let list_refs = ["for-each-ref", "--format=%(objectname) %(refname)"];
        let refs = self.git_without_user_config(&list_refs).await?;
        let text = [format!("{commit} {commit}\n").into_bytes(), refs].concat();
        let path = self.workspace.join(".git/belljar-start");
        Ok(fs::write(&path, text).map_err(belljar_sandbox::Error::file("write", &path))?)
    }

    /// Returns whether `revision` names a commit in the clone. Any failure of git counts as no.
    async fn has_commit(&self, revision: &str) -> bool {
        let commit = format!("{revision}^{{commit}}");
        self.git_without_user_config(&["rev-parse", "--verify", &commit])
            .await
            .is_ok()
    }

    /// Runs git with the user's configuration and credential helpers, but without prompts.
    async fn git_with_user_config(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        self.git(arguments, &[("GIT_TERMINAL_PROMPT", "0")]).await
    }

    /// Runs git with no configuration, so that `.gitattributes` cannot start one of the user's
    /// filters.
    async fn git_without_user_config(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let no_config = [
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_CONFIG_COUNT", "0"),
            ("GIT_CONFIG_PARAMETERS", ""),
        ];
        self.git(arguments, &no_config).await
    }

    /// Runs git on the host, without hooks, and returns its stdout. Fails unless git
    /// succeeds within [`GIT_TIMEOUT`]. The error shows the URL without its credentials.
    async fn git(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Result<Vec<u8>> {
        let shown = without_credentials(self.url);
        let failed = |reason: String| Error::Checkout {
            url: shown.clone(),
            reason: reason.replace(self.url, &shown),
        };

        let mut git = tokio::process::Command::new("git");
        for name in REPOSITORY_VARIABLES {
            git.env_remove(name);
        }
        // An older git writes the URL, with its password, into each reflog.
        git.args(["-c", "core.hooksPath=/dev/null"])
            .args(["-c", "core.logAllRefUpdates=false"])
            .args(arguments)
            .envs(variables.iter().copied())
            .current_dir(self.workspace)
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output = tokio::time::timeout(GIT_TIMEOUT, git.output())
            .await
            .map_err(|_| failed("git took more than an hour".into()))?
            .map_err(|error| failed(format!("git cannot be run: {error}")))?;
        if !output.status.success() {
            return Err(failed(one_line(&output.stderr)));
        }
        Ok(output.stdout)
    }
}

/// Removes the password from `url`. For HTTP it also removes the user name, which can be a token.
fn without_credentials(url: &str) -> String {
    let Some(mut parsed) = Url::parse(url).ok().filter(Url::has_authority) else {
        return url.into();
    };
    // These fail only for a URL that cannot have credentials.
    let _ = parsed.set_password(None);
    if parsed.scheme().starts_with("http") {
        let _ = parsed.set_username("");
    }
    parsed.into()
}

#[cfg(test)]
mod tests {
    use super::without_credentials;

    #[test]
    fn credentials_are_removed() {
        for (url, shown) in [
            ("https://me:pw@a.test/r.git", "https://a.test/r.git"),
            ("https://token@a.test/r.git", "https://a.test/r.git"),
            ("ssh://git@a.test/r.git", "ssh://git@a.test/r.git"),
            ("git@a.test:me/r.git", "git@a.test:me/r.git"),
            ("a.test:me/r.git", "a.test:me/r.git"),
            ("/srv/r.git", "/srv/r.git"),
        ] {
            assert_eq!(without_credentials(url), shown);
        }
    }
}
