//! Launches the machine process, the jailed host process that runs the VM, and waits for the guest
//! agent (PID 1 in the guest) to connect.
//!
//! That moment is the ready point. A template is a snapshot of a guest at the ready point, which a
//! later start can restore instead of booting.

use std::path::PathBuf;
use std::time::Duration;

use belljar_images::Store;
use belljar_share::Handoff;
use belljar_vmm::{Machine, MachineConfig, Origin, Template, TemplateConfig};
use tracing::{Span, warn};

use crate::error::{Diagnostic, Error, ErrorReport, Result};
use crate::event::{EventSink, RunEvent, Step};
use crate::guest::{EgressHandler, Guest, OwnedGuest};
use crate::spec::{Boot, Spec};

const GUEST_AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/belljar-guest-agent"));
const GUEST_AGENT_ID: &str = env!("BELLJAR_AGENT_ID");
/// The directory of templates, in the cache.
const TEMPLATES: &str = "templates";

/// Returns the VM's configuration for `spec`. Builds the initramfs if it is not cached.
pub(super) fn machine_config(
    spec: &Spec,
    boot: &Boot,
    store: &Store,
    scratch_disk: PathBuf,
    disk_reserve_bytes: u64,
    files: Handoff,
) -> Result<MachineConfig> {
    let machine = &spec.machine;
    // A guest must not use its devices before a template is made of it, and the user's own kernel
    // might.
    let may_use_template = !machine.options.no_template && boot.kernel_is_known();
    Ok(MachineConfig {
        backend: machine.backend,
        kernel: boot.vmlinux.clone(),
        kernel_patches_itself: !boot.kernel_is_tuned,
        // The initramfs holds this program's guest agent. So it is chosen at each start, and is not
        // stored with a sandbox's kernel and image.
        initramfs: store.initramfs(&boot.kernel(), GUEST_AGENT, GUEST_AGENT_ID)?,
        cpus: machine.cpus,
        memory_bytes: machine.memory_bytes,
        root_disk: boot.root_disk.clone(),
        socket_dir: scratch_disk.with_extension("sockets"),
        scratch_disk,
        disk_reserve_bytes,
        files: crate::file_server::config(files),
        jail: !machine.options.no_jail,
        templates: may_use_template.then(|| TemplateConfig {
            dir: spec.dirs.cache.join(TEMPLATES),
            ready_timeout: machine.boot_timeout,
        }),
    })
}

/// Starts the VM, and waits up to `timeout` for its guest to be ready. Returns the guest, and the
/// template if it was restored from one.
///
/// If a restored guest does not become ready, a new guest is booted. If that one does, the template
/// was at fault and is discarded.
pub(super) async fn launch(
    config: MachineConfig,
    egress: EgressHandler,
    events: &EventSink,
    timeout: Duration,
) -> Result<(OwnedGuest, Option<Template>)> {
    let wait_until_ready =
        |machine| Guest::wait_until_ready(machine, egress.clone(), events.clone(), timeout);
    let cold_config = config
        .without_templates()
        .map_err(Error::io("copy a descriptor"))?;

    let machine = spawn_machine(config, events).await?;
    let Origin::Template(template) = machine.origin() else {
        return Ok((wait_until_ready(machine).await?, None));
    };
    let template = template.clone();
    match wait_until_ready(machine).await {
        Ok(guest) => Ok((guest, Some(template))),
        Err(error) => {
            warn!(
                code = error.code(),
                "the restored guest did not become ready; retrying with a cold boot"
            );
            let guest = wait_until_ready(spawn_machine(cold_config, events).await?).await?;
            template.invalidate();
            report_no_template(events, error.report());
            Ok((guest, None))
        }
    }
}

/// Starts the machine's processes, and reports whether the guest is booted or restored.
async fn spawn_machine(config: MachineConfig, events: &EventSink) -> Result<Machine> {
    let span = Span::current();
    // This blocks for as long as a boot when it has to make a template.
    let machine =
        tokio::task::spawn_blocking(move || span.in_scope(|| belljar_vmm::launch(config)))
            .await
            .map_err(Error::io("launch the machine"))??;
    match machine.origin() {
        Origin::Template(_) => events.reached(Step::MachineRestored),
        Origin::ColdBoot => events.reached(Step::MachineLaunched),
        Origin::ColdBootAfterError(error) => {
            report_no_template(events, error.report());
            events.reached(Step::MachineLaunched);
        }
    }
    Ok(machine)
}

fn report_no_template(events: &EventSink, error: ErrorReport) {
    warn!(%error, "no template can be used");
    events.send(RunEvent::TemplateUnavailable(error));
}
