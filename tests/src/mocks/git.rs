//! A git server for a mock, built on `git http-backend`.

use std::path::Path;
use std::process::Command;

use super::{RecordedRequest, Reply, reply};
use crate::TestCommand;

/// Answers a fetch from, or a push to, the bare repositories in `root`. It runs `git http-backend`
/// as a CGI program, and checks no credentials.
pub fn git_backend(root: &Path, request: &RecordedRequest) -> Reply {
    let mut git = Command::new("git");
    git.arg("http-backend")
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    git.env("GIT_PROJECT_ROOT", root).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "someone"),
        ("REQUEST_METHOD", &request.method),
        ("PATH_INFO", &request.path),
        ("QUERY_STRING", &request.query),
        ("CONTENT_TYPE", request.header("content-type")),
        ("HTTP_CONTENT_ENCODING", request.header("content-encoding")),
        ("GIT_PROTOCOL", request.header("git-protocol")),
    ]);
    let output = TestCommand::from(git)
        .output_with(request.body.clone())
        .stdout;
    let end = output
        .windows(4)
        .position(|bytes| bytes == b"\r\n\r\n")
        .unwrap();
    let head = str::from_utf8(&output[..end]).unwrap();
    let field = |name| head.lines().find_map(|line| line.strip_prefix(name));
    let status = field("Status: ").map_or(200, |status| status[..3].parse().unwrap());
    reply(
        status,
        &[(
            "content-type",
            field("Content-Type: ").unwrap_or("text/plain"),
        )],
        &output[end + 4..],
    )
}
