//! Makes the private copy that a job works on. The source itself is only read.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use belljar_protocol::tree;
use url::Url;

use super::{Error, Origin, Result, pipe};

/// For the job's commits, where the repository names nobody.
pub(super) const COMMITTER: [(&str, &str); 2] = [
    ("user.name", "belljar job"),
    ("user.email", "job@belljar.invalid"),
];

const GIT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// What would lead git to the caller's repository, as in a hook.
const CALLERS_REPOSITORY: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
];

#[derive(Clone, Debug)]
pub(super) enum Source {
    Repository {
        url: String,
        revision: Option<String>,
    },
    Directory(PathBuf),
}

impl Source {
    pub fn origin(&self) -> Origin {
        match self {
            Self::Repository { url, revision } => Origin {
                repository: Some(without_password(url)),
                revision: revision.clone(),
                ..Origin::default()
            },
            Self::Directory(path) => Origin {
                directory: Some(path.to_string_lossy().into()),
                ..Origin::default()
            },
        }
    }

    /// Fills the empty directory `work`. For a repository, returns the commit.
    pub async fn copy_to(&self, work: &Path, out: &Path) -> Result<Option<String>> {
        match self {
            Self::Repository { url, revision } => {
                let checkout = Checkout { url, work };
                checkout.make(revision.as_deref()).await.map(Some)
            }
            Self::Directory(source) => {
                let paths = [source, work, out].map(Path::to_owned);
                tokio::task::spawn_blocking(move || copy(&paths[0], &paths[1], &paths[2]))
                    .await
                    .map_err(belljar_sandbox::Error::io("copy the source"))?
                    .map_err(belljar_sandbox::Error::file("copy", source))?;
                Ok(None)
            }
        }
    }
}

/// Follows no link, since a sandbox may be at work in `source`.
fn copy(source: &Path, work: &Path, out: &Path) -> io::Result<()> {
    let (from, to) = (
        File::open(source)?,
        File::open(work.parent().unwrap_or(work))?,
    );
    let (reader, writer) = io::pipe()?;
    std::thread::scope(|scope| {
        let sender = scope.spawn(move || {
            let mut writer = BufWriter::new(writer);
            tree::send(from.as_fd(), ".".as_ref(), &mut writer).and_then(|()| writer.flush())
        });
        let name = work.file_name().unwrap_or_default();
        let received = tree::receive(&mut BufReader::new(reader), to.as_fd(), name, None);
        match sender.join() {
            // Whichever side fails cuts the pipe, and only that side knows why.
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => received,
        }
    })?;
    // The result may lie in the source, and is no part of it.
    match out.strip_prefix(source).map(|inside| work.join(inside)) {
        Ok(copied) if copied != work && copied.canonicalize()? == copied => {
            fs::remove_dir_all(copied)
        }
        _ => Ok(()),
    }
}

/// A clone that no guest has seen yet. It is fetched with the user's own git and credentials.
struct Checkout<'a> {
    url: &'a str,
    work: &'a Path,
}

impl Checkout<'_> {
    async fn make(&self, revision: Option<&str>) -> Result<String> {
        // Without `--no-local`, the objects would be hard links to the source's.
        let clone = ["clone", "-q", "--no-local", "--no-checkout", "--template="];
        self.online(&[&clone[..], &["--origin=origin", "--", self.url, "."]].concat())
            .await?;
        let mut revision = revision.unwrap_or("HEAD");
        if !self.has(revision).await && !self.has(&format!("origin/{revision}")).await {
            // A clone lacks such references as `refs/pull/1/head`.
            self.online(&["fetch", "-q", "origin", revision]).await?;
            revision = "FETCH_HEAD";
        }
        self.offline(&["checkout", "-q", "-f", revision, "--"])
            .await?;
        let url = without_password(self.url);
        for (key, value) in COMMITTER.into_iter().chain([("remote.origin.url", &*url)]) {
            self.offline(&["config", key, value]).await?;
        }
        self.offline(&["rev-parse", "HEAD"]).await
    }

    async fn has(&self, revision: &str) -> bool {
        let commit = format!("{revision}^{{commit}}");
        self.offline(&["rev-parse", "--verify", &commit])
            .await
            .is_ok()
    }

    async fn online(&self, arguments: &[&str]) -> Result<String> {
        self.git(arguments, &[("GIT_TERMINAL_PROMPT", "0")]).await
    }

    /// Without the user's configuration, `.gitattributes` has no filter that it could start.
    async fn offline(&self, arguments: &[&str]) -> Result<String> {
        let alone = [
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_CONFIG_COUNT", "0"),
            ("GIT_CONFIG_PARAMETERS", ""),
        ];
        self.git(arguments, &alone).await
    }

    async fn git(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Result<String> {
        let shown = without_password(self.url);
        let failed = |said: String| {
            Error::step(format!("check out {shown}"), said.replace(self.url, &shown))
        };
        let mut git = tokio::process::Command::new("git");
        for name in CALLERS_REPOSITORY {
            git.env_remove(name);
        }
        // An older git writes the URL, with its password, into the log of each reference.
        git.args(["-c", "core.hooksPath=/dev/null"])
            .args(["-c", "core.logAllRefUpdates=false"])
            .args(arguments)
            .envs(variables.iter().copied())
            .current_dir(self.work)
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output = tokio::time::timeout(GIT_TIMEOUT, git.output())
            .await
            .map_err(|_| failed("git took more than an hour".into()))?
            .map_err(|error| failed(format!("git cannot be run: {error}")))?;
        if !output.status.success() {
            return Err(failed(pipe::one_line(&output.stderr)));
        }
        Ok(pipe::one_line(&output.stdout))
    }
}

/// Over HTTP the user's name can be a token too.
fn without_password(url: &str) -> String {
    let Some(mut parsed) = Url::parse(url).ok().filter(Url::has_authority) else {
        return url.into();
    };
    // These fail only for a URL that cannot have either.
    let _ = parsed.set_password(None);
    if parsed.scheme().starts_with("http") {
        let _ = parsed.set_username("");
    }
    parsed.into()
}

#[cfg(test)]
mod tests {
    use super::without_password;

    #[test]
    fn a_url_is_shown_without_its_credentials() {
        for (url, shown) in [
            ("https://me:pw@a.test/r.git", "https://a.test/r.git"),
            ("https://token@a.test/r.git", "https://a.test/r.git"),
            ("ssh://git@a.test/r.git", "ssh://git@a.test/r.git"),
            ("git@a.test:me/r.git", "git@a.test:me/r.git"),
            ("a.test:me/r.git", "a.test:me/r.git"),
            ("/srv/r.git", "/srv/r.git"),
        ] {
            assert_eq!(without_password(url), shown);
        }
    }
}
