//! `belljar trust --image`, which lets the preset `packages` allow the package sources that an image
//! names.

use anyhow::Result;
use belljar::config::ImageSources;
use belljar::{Dirs, printable};

use crate::console::{self, Console};
use crate::output;

/// Prints the hosts of the image's sources, and records them as trusted. Asks first, unless `yes` is
/// set, they are trusted already, or there is no terminal. Returns 1 if the user declines.
pub fn trust(dirs: &Dirs, image: &str, yes: bool) -> Result<u8> {
    let sources = ImageSources::read(dirs, image, &Console::default())?;
    let name = printable(image);
    let hosts = sources.hosts();
    if hosts.is_empty() {
        output::line(format!("{name} names no package source."))?;
        return Ok(0);
    }
    output::line(format!(
        "With trust, the preset `packages` lets a guest of {name} download from:"
    ))?;
    for (host, manager) in hosts {
        output::line(format!("  {} ({manager})", printable(host)))?;
    }
    if !yes && !sources.is_trusted() && console::can_prompt() && !console::confirm("trust them?") {
        output::message("nothing has changed");
        return Ok(1);
    }
    sources.trust(dirs)?;
    output::message("trusted. A host that a later version of the image adds needs trust again");
    Ok(0)
}

pub fn revoke(dirs: &Dirs, image: &str) -> Result<u8> {
    ImageSources::distrust(dirs, image)?;
    output::message(&format!(
        "the package sources of {} are not trusted",
        printable(image)
    ));
    Ok(0)
}
