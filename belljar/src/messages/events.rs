//! The sentences for the events of a start, a run and a build.

use belljar_sandbox::images::PREVIOUS_BASE;
use belljar_sandbox::policy::{Notice, NoticeKind};
use belljar_sandbox::recipe::rough_duration;
use belljar_sandbox::workspace::Unhidden;
use belljar_sandbox::{Event, LoginSource, RunEvent, Step, printable};

use super::error;

/// The most policy notices of one kind that a start shows.
const MAX_NOTICES_PER_KIND: usize = 12;
/// The most names that one line lists.
const MAX_LISTED: usize = 6;
const WAL_ADVICE: &str = "SQLite's WAL mode needs shared memory, which cannot cross a VM's \
                          boundary. To use the database from both sides at once: PRAGMA \
                          journal_mode=DELETE";

/// Returns the lines that describe `event` to the user. A finished [`Step`] has no lines.
pub fn event(event: &Event) -> Vec<String> {
    let line = match event {
        Event::Run(event) => return Vec::from_iter(run_event(event)),
        Event::PolicyNotices(notices) => return policy_notices(notices),
        Event::Emulated => "no usable KVM, so the guest is emulated: slow, and QEMU promises no \
                            isolation in this mode (see `belljar doctor`)"
            .into(),
        Event::BaseUpgraded => format!(
            "the base image now has this release's programs. The old one is kept as \
             {PREVIOUS_BASE}; to free it: belljar image rm {PREVIOUS_BASE}"
        ),
        Event::BaseUpgradeFailed(report) => format!(
            "using the old base image, which lacks some programs. To try again: belljar image \
             pull base. The cause: {}",
            error(report)
        ),

        Event::ParentShared(workspace) => format!(
            "sharing the whole project, {}. To share only this directory: --workspace .",
            printable(workspace)
        ),
        Event::CheckoutNotShared(checkout) => format!(
            "the workspace ends at its belljar.toml, so git finds no repository in the guest. To \
             share that too: --workspace {}",
            printable(checkout)
        ),

        Event::LoginChosen { agent, source } => match source {
            LoginSource::Secret(name) => format!("{agent} signs in with {name}"),
            LoginSource::File(path) => {
                format!("{agent} signs in with the login in {}", printable(path))
            }
        },
        Event::LoginExpired(report) => error(report),
        Event::LoginExpiresSoon { remaining, advice } => format!(
            "that login expires in {}, which may be before this run ends, and only the host can \
             renew it. {advice}",
            rough_duration(*remaining)
        ),
        Event::KeyNotPassed { variable, agent } => {
            format!("{variable} is not passed in as it is, since it is a key for {agent}")
        }
        Event::SecretsNotCopied(names) => {
            format!(
                "kept from the guest, as possible secrets: {}",
                join_limited(names)
            )
        }
        Event::FilesNotCopied(files) => {
            let with_cause = |(path, cause): &(String, String)| format!("{path} ({cause})");
            let files: Vec<String> = files.iter().map(with_cause).collect();
            format!("not copied: {}", join_limited(&files))
        }

        Event::ToolsAdded(used) => return super::tools::added(used),
        Event::VersionFileIgnored(file) => super::tools::ignored(file),

        Event::BuildInstruction {
            instruction,
            cached,
        } => format!("{instruction}{}", if *cached { " (cached)" } else { "" }),
        Event::BuildOutput(line) => format!("  | {line}"),
        Event::UnusedBuildArgument(name) => {
            format!("no ARG is named {name}, so its value is not used")
        }
        Event::DevContainerNotTrusted(path) => format!(
            "to review and allow what the dev container asks of this host: belljar trust --devcontainer={}",
            belljar_sandbox::printable(path)
        ),
        Event::CacheHasSecret { target, secret } => {
            format!("the cache at {target} is not kept, because the secret {secret} is in it")
        }
        Event::StepMayBeIncomplete => "a request to a server failed, so the step may be \
                                       incomplete. It is not cached, and runs again next time"
            .into(),
        Event::StepAuditKept(name) => {
            format!("to generate the rules that this step needs: belljar policy suggest {name}")
        }
    };
    vec![line]
}

/// Returns the line for an event of a running sandbox, or `None` if the user is not told.
pub(crate) fn run_event(event: &RunEvent) -> Option<String> {
    let line = match event {
        RunEvent::Reached(_) => return None,
        RunEvent::Network(record) => return record.notice(),
        RunEvent::NetworkEventLimit => "further refusals are only in the audit log".into(),
        RunEvent::TemplateUnavailable(report) => {
            format!("guests boot without a template for now: {}", error(report))
        }
        RunEvent::PortPublished(ports) => {
            format!(
                "the guest's port {} is at 127.0.0.1:{}",
                ports.guest, ports.host
            )
        }
        RunEvent::DesktopRequest { sandbox, request } => format!(
            "the guest asks to {}. To see it and answer, type Enter ~ ? or run: belljar requests \
             {sandbox}",
            request.headline()
        ),
        RunEvent::DiskReserveReached { file_system } => format!(
            "the host's file system at {file_system:?} is nearly full, so the guest gets \"No space \
             left on device\". To see what belljar stores: belljar df"
        ),
        RunEvent::DiskFull => "the disk that holds the state directory is full, so the guest is \
                               paused. Free some space and it will resume"
            .into(),
        RunEvent::DiskFreed => "there is room on the disk again, and the guest has resumed".into(),
        RunEvent::TimedOut => {
            "the time limit is reached, so the command is being stopped. Set the limit with \
             --timeout"
                .into()
        }
        RunEvent::Killed {
            error: report,
            kept_disk: true,
        } => format!(
            "writes to the guest's disk that were not synced may be lost: {}",
            error(report)
        ),
        RunEvent::Killed { error: report, .. } | RunEvent::Failed(report) => error(report),

        RunEvent::FilesMasked { masked, unparsable } => files_masked(masked, unparsable),
        RunEvent::Unhidden(found) => unhidden(found),
        RunEvent::HeldChangesTakenOver { from, count } => {
            let changes = if *count == 1 { "change" } else { "changes" };
            format!("took over {count} held {changes} from {from}")
        }
        RunEvent::HeldChangesLeft {
            from,
            error: report,
        } => format!(
            "cannot take over the changes that {from} holds: {}",
            error(report)
        ),
        RunEvent::HeldChangesDuplicated {
            from,
            error: report,
        } => format!("{from} keeps a copy of its changes: {}", error(report)),
        RunEvent::HeldChangesUnlisted(report) => {
            format!("the held changes cannot be listed: {}", error(report))
        }
        RunEvent::ChangesUnlisted(report) => {
            format!(
                "the workspace's changes cannot be listed: {}",
                error(report)
            )
        }
        RunEvent::DatabaseOpenElsewhere { path } => format!(
            "the host or another sandbox has {} open, so the guest gets \"database is locked\" until \
             that closes it. {WAL_ADVICE}",
            printable(path)
        ),
        RunEvent::OtherCheckoutProtected { path } => format!(
            "the guest cannot change {}, which belongs to a git checkout that it cannot see. Run \
             that git command on the host",
            printable(path)
        ),
        RunEvent::DatabaseOpenInGuest { path } => format!(
            "the guest has {} open, so the host and other sandboxes get \"database is locked\" until \
             it closes it. {WAL_ADVICE}",
            printable(path)
        ),
        RunEvent::SigningSkipped => "the guest's commits and tags are not signed, since your key \
                                     stays on the host. To have the host sign them: --sign-commits"
            .into(),
        RunEvent::SignedOnHost => "signing the guest's commits and tags with your key".into(),
        RunEvent::SigningFailed { cause } => format!(
            "cannot sign for the guest: {}. If the key has a passphrase, unlock it in your agent first",
            printable(cause)
        ),
        RunEvent::LocalFilesOutdated {
            dir,
            path,
            is_private,
        } => {
            let reset = format!(
                ", or run `belljar reset-local` in {} to use the host's from the next run on",
                printable(dir)
            );
            format!(
                "the host's {} is newer than the packages that were installed in the sandbox, and \
                 the guest still uses those. Install them again in the guest{}",
                printable(path),
                if *is_private { "" } else { &reset }
            )
        }
        RunEvent::OutputSkipped => "some output was skipped here. `belljar logs` has it".into(),
    };
    Some(line)
}

/// Returns the line that names the masked files, and those that are hidden as `unparsable`.
fn files_masked(masked: &[String], unparsable: &[(String, String)]) -> String {
    let mut parts = Vec::new();
    if !masked.is_empty() {
        let paths = Vec::from_iter(masked.iter().map(printable));
        parts.push(format!("masked the secrets in {}", join_limited(&paths)));
    }
    if !unparsable.is_empty() {
        let with_problem = |(path, problem): &(_, _)| format!("{} ({problem})", printable(path));
        let files = Vec::from_iter(unparsable.iter().map(with_problem));
        parts.push(format!(
            "hid what cannot be masked: {}",
            join_limited(&files)
        ));
    }
    format!(
        "{}. For a key that a program uses locally: --unmask GLOB",
        parts.join("; ")
    )
}

/// Returns the line for something that a `hide` rule leaves readable.
fn unhidden(found: &Unhidden) -> String {
    match found {
        Unhidden::List { pattern } => format!(
            "the pattern {} hides only a name with that comma. Give each pattern on its own",
            printable(pattern)
        ),
        Unhidden::SymlinkTarget { path, target } => format!(
            "{} is hidden, but it is a symlink to {}, which is not. Pass that to --hide too",
            printable(path),
            printable(target)
        ),
        Unhidden::HardLink { path } => format!(
            "{} is hidden, but its other hard links are not",
            printable(path)
        ),
        Unhidden::InHistory { path } => format!(
            "{} is hidden, but git's history has it, and the guest can read that. To hide the \
             history: --hide .git",
            printable(path)
        ),
    }
}

/// Returns the label of `step` for `--timings`.
pub fn step(step: Step) -> &'static str {
    match step {
        Step::FilesReady => "image, kernel and disk ready",
        Step::ServicesReady => "proxy and shares ready",
        Step::MachineLaunched => "machine launched",
        Step::MachineRestored => "machine launched from a template",
        Step::GuestReady => "guest ready",
        Step::GuestSetUp => "guest set up",
        Step::CommandStarted => "command started",
        Step::CommandEnded => "command ended",
        Step::MachineExited => "machine exited",
    }
}

/// Returns the lines for a policy's notices, which say what belljar ignored, limited or found
/// suspect while loading it. The lines are grouped by kind. Only the first few of each kind are
/// shown, so that one large file cannot push the others out of sight.
pub fn policy_notices(notices: &[Notice]) -> Vec<String> {
    let mut lines = Vec::new();
    for kind in [
        NoticeKind::Import,
        NoticeKind::Warning,
        NoticeKind::Ceiling,
        NoticeKind::Untrusted,
        NoticeKind::Index,
        NoticeKind::UntrustedImage,
    ] {
        let mut of_kind = notices.iter().filter(|notice| notice.kind == kind);
        let shown = of_kind.by_ref().take(MAX_NOTICES_PER_KIND);
        lines.extend(shown.map(Notice::to_string));
        let more = of_kind.count();
        if more > 0 {
            lines.push(format!(
                "and {more} more like these: `belljar policy show` lists them all"
            ));
        }
    }
    lines
}

/// Joins the first few `items`, and counts the rest.
fn join_limited(items: &[String]) -> String {
    let (shown, rest) = items.split_at(items.len().min(MAX_LISTED));
    if rest.is_empty() {
        return shown.join(", ");
    }
    format!("{}, and {} more", shown.join(", "), rest.len())
}
