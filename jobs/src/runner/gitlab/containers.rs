//! A job's `image:` and `services:`, as containers inside its guest.
//!
//! The guest pulls the images, under the policy and without the host's logins. All containers share
//! the guest's network, as the containers of a Kubernetes pod do.

use std::time::Instant;

use belljar_sandbox::policy::Size;
use belljar_sandbox::{Command, Diagnostic, StoredSandbox, printable};
use tracing::{info, warn};

use super::job::{Image, Job, Service};
use super::paths::{BUILDS_DIR, CACHE_DIR};
use crate::event::JobEvent;
use crate::runner::cache::User;
use crate::runner::pool::Pool;
use crate::step::{self, StepError};

/// The limit on what one `docker` command may print.
const MAX_OUTPUT: Size = Size::from_bytes(16 << 20);
const JOB_CONTAINER: &str = "job";
const SHELL_SCRIPT: &str = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";
/// Waits for one of the TCP ports that the container `$1` exposes, for 30 s as GitLab does.
const WAIT_FOR_PORT_SCRIPT: &str = r#"
ports=$(docker inspect -f '{{range $port, $_ := .Config.ExposedPorts}}{{println $port}}{{end}}' "$1" | sed -n 's,/tcp,,p')
until [ -z "$ports" ]; do
    for port in $ports; do (: </dev/tcp/127.0.0.1/"$port") 2>/dev/null && exit; done
    [ "$SECONDS" -lt 30 ] || { docker logs --tail 10 "$1" >&2; exit 1; }
    sleep 0.2
done"#;

/// Returns a command that runs a shell in the job's container, with the script on its stdin.
pub(super) fn shell() -> Command {
    Command::new([
        "docker",
        "start",
        "--attach",
        "--interactive",
        JOB_CONTAINER,
    ])
}

/// Kills the script that runs in the job's container.
pub(super) async fn kill(sandbox: &StoredSandbox) -> Result<(), StepError> {
    let command = strings(&["docker", "kill", JOB_CONTAINER]);
    run_as_root(sandbox, "stop the job", command, "").await
}

/// Logs in to the job's registries, starts the services, creates the job's container, and waits
/// until the services listen. A service that does not listen in time is only reported.
pub(super) async fn start(
    pool: &Pool,
    sandbox: &StoredSandbox,
    job: &Job,
    services: &[Service],
) -> Result<(), StepError> {
    let started = Instant::now();
    let job_image = job.image();
    let mut images: Vec<&Image> = services.iter().map(|service| &service.image).collect();
    images.extend(&job_image);
    log_in_to_registries(sandbox, job, &images).await?;

    // A container copies `/etc/hosts` when it starts, so the names must be added first.
    add_host_names(sandbox, services).await?;
    for (index, service) in services.iter().enumerate() {
        start_service(pool, sandbox, index, service).await?;
    }
    if let Some(image) = &job_image {
        create_job_container(pool, sandbox, image).await?;
    }
    for (index, service) in services.iter().enumerate() {
        // GitLab's own executors only warn too, because the job may wait for the service itself.
        if let Err(error) = wait_for_service(sandbox, index, service).await {
            warn!(index, code = error.code(), "a service is not ready");
            pool.host.report(&JobEvent::ServiceNotReady(error.report()));
        }
    }
    info!(services = services.len(), elapsed = ?started.elapsed(), "started the job's containers");
    Ok(())
}

/// Logs in to each of the job's registries that one of `images` comes from.
async fn log_in_to_registries(
    sandbox: &StoredSandbox,
    job: &Job,
    images: &[&Image],
) -> Result<(), StepError> {
    for login in job.registry_logins() {
        if images
            .iter()
            .any(|image| image.name.starts_with(&login.url))
        {
            let mut command = strings(&["docker", "login", "--password-stdin"]);
            command.extend(strings(&["-u", &login.username, "--", &login.url]));
            let action = format!("log in to {}", printable(&login.url));
            run_as_root(sandbox, &action, command, &login.password).await?;
        }
    }
    Ok(())
}

/// Makes the host names of the services resolve to the guest's loopback.
async fn add_host_names(sandbox: &StoredSandbox, services: &[Service]) -> Result<(), StepError> {
    let mut entries = String::new();
    for name in services
        .iter()
        .flat_map(|service| service.image.host_names())
    {
        entries += &format!("127.0.0.1 {name}\n");
    }
    let command = strings(&["tee", "-a", "/etc/hosts"]);
    run_as_root(sandbox, "name the services", command, &entries).await
}

/// Pulls the service's image and starts its container. Does not wait until the service listens.
async fn start_service(
    pool: &Pool,
    sandbox: &StoredSandbox,
    index: usize,
    service: &Service,
) -> Result<(), StepError> {
    let image = &service.image;
    let name = printable(&image.name);
    pool.host.report(&JobEvent::StartingService(name.clone()));
    let mut command = strings(&[
        "docker",
        "run",
        "--detach",
        "--name",
        &service_container(index),
    ]);
    for (key, value) in &service.variables {
        command.push(format!("--env={key}={value}"));
    }
    command.extend(image_arguments(
        image,
        image.command.clone().unwrap_or_default(),
    ));
    run_as_root(sandbox, &format!("start the service {name}"), command, "").await
}

/// Pulls `image`, and creates the container that [`shell`] starts.
async fn create_job_container(
    pool: &Pool,
    sandbox: &StoredSandbox,
    image: &Image,
) -> Result<(), StepError> {
    let name = printable(&image.name);
    pool.host.report(&JobEvent::PullingImage(name.clone()));
    let mut command = strings(&["docker", "create", "--interactive", "--name", JOB_CONTAINER]);
    for path in [BUILDS_DIR, CACHE_DIR, "/var/run/docker.sock"] {
        command.push(format!("--volume={path}:{path}"));
    }
    // `--env=NAME` copies the value from the guest, where a secret's value is its placeholder.
    let configured = pool.config.env.iter().map(|(variable, _)| variable);
    // `--env=NAME` copies the value from the guest, which has only a fake value for a secret.
    for variable in configured.chain(pool.policy.secrets.keys()) {
        command.push(format!("--env={variable}"));
    }
    command.extend(image_arguments(image, strings(&["sh", "-c", SHELL_SCRIPT])));
    run_as_root(sandbox, &format!("use the image {name}"), command, "").await
}

/// Waits until the service accepts a connection on one of its exposed TCP ports, if it has any.
/// Fails after 30 s, with the end of the service's log.
async fn wait_for_service(
    sandbox: &StoredSandbox,
    index: usize,
    service: &Service,
) -> Result<(), StepError> {
    let action = format!("reach the service {}", printable(&service.image.name));
    let command = strings(&[
        "bash",
        "-c",
        WAIT_FOR_PORT_SCRIPT,
        "bash",
        &service_container(index),
    ]);
    run_as_root(sandbox, &action, command, "").await
}

/// Runs `command` in the guest with `input` on its stdin, and discards its stdout.
async fn run_as_root(
    sandbox: &StoredSandbox,
    action: &str,
    command: Vec<String>,
    input: &str,
) -> Result<(), StepError> {
    let process = sandbox
        .exec(User::Root.apply_to(Command::new(command)))
        .await?;
    let mut output = tokio::io::sink();
    step::run(action, process, input.as_bytes(), &mut output, MAX_OUTPUT).await?;
    Ok(())
}

/// Returns the name of a service's container.
fn service_container(index: usize) -> String {
    format!("service-{index}")
}

fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).collect()
}

/// Returns the last arguments of `docker run`: the network, the entry point, the image and
/// `command`.
fn image_arguments(image: &Image, command: Vec<String>) -> Vec<String> {
    let mut arguments = strings(&["--network=host"]);
    // `--entrypoint` takes only a program, so the entry point's arguments go before `command`.
    let mut entrypoint = image.entrypoint.clone().unwrap_or_default().into_iter();
    if let Some(program) = entrypoint.next() {
        arguments.push(format!("--entrypoint={program}"));
    }
    arguments.extend(strings(&["--", &image.name]));
    arguments.extend(entrypoint);
    arguments.extend(command);
    arguments
}
