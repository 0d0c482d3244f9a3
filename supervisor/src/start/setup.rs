//! The message that turns a freshly booted guest into this sandbox's guest.

use std::ffi::OsString;
use std::time::SystemTime;

use belljar_protocol::{LogLevel, Setup};
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::name::Name;
use crate::spec::{Boot, GuestSpec};
use crate::workspace::Workspace;

/// Returns the setup message for the guest agent. It combines the spec with the image's defaults,
/// the mounts, the proxy's certificate, the time, a fresh random seed, and the placeholders (the
/// fake values that stand for secrets).
pub(super) fn message(
    guest: &GuestSpec,
    boot: &Boot,
    name: &Name,
    workspace: &Workspace,
    egress: &Egress,
) -> Result<Setup> {
    let image = &boot.image_config;
    let placeholders = egress.guest_env();

    let mut files = guest.files.clone();
    for template in &guest.templates {
        files.push(template.render(name.as_str(), &placeholders));
    }
    files.extend(egress.guest_files());

    let mut env: Vec<(OsString, OsString)> = Vec::new();
    for (name, value) in image.env.iter().filter_map(|entry| entry.split_once('=')) {
        env.push((name.into(), value.into()));
    }
    for (name, value) in guest.env.iter().cloned() {
        env.push((name.into(), value.into()));
    }
    // Placeholders come last, so that no other variable of the same name can replace one.
    for (name, value) in placeholders {
        env.push((name.into(), value.into()));
    }

    let user = guest.user.as_deref().or(image.user.as_deref());
    Ok(Setup {
        seed: random_seed()?,
        clock: SystemTime::now(),
        literal_networks: egress.literal_networks(),
        hostname: name.to_string(),
        user: user.unwrap_or("root").into(),
        mounts: workspace.mounts(),
        ca_pem: egress.ca_pem(),
        default_files: guest.default_files.clone(),
        files,
        env,
        log_level: LogLevel::from_name(belljar_logging::guest_level()),
        aliases: guest.aliases.clone(),
        purpose: guest.purpose,
    })
}

fn random_seed() -> Result<[u8; 32]> {
    let mut seed = [0; 32];
    // getrandom(2) always fills a buffer of this size.
    retry_on_intr(|| getrandom(&mut seed, GetRandomFlags::empty()))
        .map_err(Error::io("draw random bytes"))?;
    Ok(seed)
}
