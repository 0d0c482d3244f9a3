//! A job's `image:` and `services:`, as containers inside its guest.
//!
//! The guest pulls them, under the policy and with none of the host's logins. All of them share
//! the guest's network, as the containers of a Kubernetes pod do.

use belljar_policy::Size;
use belljar_sandbox::{Command, StoredSandbox, printable};

use super::job::{Image, Job, Service};
use super::{BUILDS, CACHE};
use crate::job::{self, pipe};
use crate::runner::cache::User;
use crate::runner::pool::Pool;

const JOB_CONTAINER: &str = "job";
const SHELL: &str = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";
/// Waits for one of the TCP ports that the container `$1` exposes, as long as GitLab does.
const AWAIT_PORT: &str = r#"
ports=$(docker inspect -f '{{range $port, $_ := .Config.ExposedPorts}}{{println $port}}{{end}}' "$1" | sed -n 's,/tcp,,p')
until [ -z "$ports" ]; do
    for port in $ports; do (: </dev/tcp/127.0.0.1/"$port") 2>/dev/null && exit; done
    [ "$SECONDS" -lt 30 ] || { docker logs --tail 10 "$1" >&2; exit 1; }
    sleep 0.2
done"#;

/// Runs the script on its input in the job's container.
pub(super) fn shell() -> Command {
    Command::new([
        "docker",
        "start",
        "--attach",
        "--interactive",
        JOB_CONTAINER,
    ])
}

/// Ends the script that runs in the job's container.
pub(super) async fn kill(sandbox: &StoredSandbox) -> job::Result<()> {
    let kill = User::Root.runs(Command::new(["docker", "kill", JOB_CONTAINER]));
    pipe::output("stop the job", sandbox.exec(kill).await?)
        .await
        .map(drop)
}

/// Starts the services, and creates the job's container.
pub(super) async fn start(
    pool: &Pool,
    sandbox: &StoredSandbox,
    job: &Job,
    services: &[Service],
) -> job::Result<()> {
    let run = async |action: &str, words: Vec<String>, input: &str| {
        let process = sandbox.exec(User::Root.runs(Command::new(words))).await?;
        let (mut output, limit) = (tokio::io::sink(), Size::from_bytes(16 << 20));
        pipe::run(action, process, input.as_bytes(), &mut output, limit).await
    };
    let image = job.image();
    let images: Vec<&Image> = services.iter().map(|s| &s.image).chain(&image).collect();
    for login in job.registries() {
        if images
            .iter()
            .any(|image| image.name.starts_with(&login.url))
        {
            let (user, url) = (&login.username, &login.url);
            let line = words(&["docker", "login", "--password-stdin", "-u", user, "--", url]);
            run(
                &format!("log in to {}", printable(url)),
                line,
                &login.password,
            )
            .await?;
        }
    }

    // A container takes its copy of this file when it starts.
    let names: Vec<String> = services.iter().flat_map(|s| s.image.host_names()).collect();
    let entries: String = names
        .iter()
        .map(|name| format!("127.0.0.1 {name}\n"))
        .collect();
    run(
        "name the services",
        words(&["tee", "-a", "/etc/hosts"]),
        &entries,
    )
    .await?;

    for (index, Service { image, variables }) in services.iter().enumerate() {
        let name = printable(&image.name);
        pool.say(&format!("starting the service {name}"));
        let mut line = words(&["docker", "run", "--detach", "--name", &service(index)]);
        line.extend(
            variables
                .iter()
                .map(|(key, value)| format!("--env={key}={value}")),
        );
        line.extend(image_words(
            image,
            image.command.clone().unwrap_or_default(),
        ));
        run(&format!("start the service {name}"), line, "").await?;
    }
    if let Some(image) = &image {
        let name = printable(&image.name);
        pool.say(&format!("pulling the image {name}"));
        let mut line = words(&["docker", "create", "--interactive", "--name", JOB_CONTAINER]);
        let shared = [BUILDS, CACHE, "/var/run/docker.sock"];
        line.extend(shared.map(|path| format!("--volume={path}:{path}")));
        // The client has the guest's variables, and so each secret's placeholder.
        let names = pool
            .config
            .env
            .iter()
            .map(|(name, _)| name)
            .chain(pool.policy.secrets.keys());
        line.extend(names.map(|name| format!("--env={name}")));
        line.extend(image_words(image, words(&["sh", "-c", SHELL])));
        run(&format!("use the image {name}"), line, "").await?;
    }
    for (index, Service { image, .. }) in services.iter().enumerate() {
        let action = format!("reach the service {}", printable(&image.name));
        let line = words(&["bash", "-c", AWAIT_PORT, "bash", &service(index)]);
        // GitLab only warns, since the job may wait for it by itself.
        if let Err(error) = run(&action, line, "").await {
            pool.say(&error.with_causes());
        }
    }
    Ok(())
}

fn service(index: usize) -> String {
    format!("service-{index}")
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).collect()
}

/// The end of a `docker run`. Its `--entrypoint` takes one word, so the others lead the command.
fn image_words(image: &Image, command: Vec<String>) -> Vec<String> {
    let mut entrypoint = image.entrypoint.clone().unwrap_or_default().into_iter();
    let mut line = words(&["--network=host"]);
    line.extend(entrypoint.next().map(|word| format!("--entrypoint={word}")));
    line.extend(words(&["--", &image.name]));
    line.extend(entrypoint.chain(command));
    line
}
