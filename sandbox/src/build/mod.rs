//! Builds images: the layers on top of a sandbox's image, and Dockerfiles.
//!
//! A step that runs a command gets a sandbox of its own, whose changes become a layer. A step that
//! only adds files needs no guest. Each step's layer is cached, under a key made of the step's
//! description and of everything beneath it.

mod archive;
mod boot;
mod cache_key;
mod checkout;
mod chmod;
mod context;
mod copy;
mod copy_steps;
mod dev_container;
mod dockerfile;
mod error;
mod ignore;
mod image;
mod instructions;
mod layer;
mod lone_file;
mod mounts;
mod output;
mod overlay;
mod run;
mod secrets;
mod stage;
mod step;
mod tool_copy;
mod tool_layers;

pub(crate) use self::boot::{fetch_kernel, probe_backend};
pub(crate) use self::dev_container::DevContainerImage;
pub use self::dockerfile::Mistake;
#[cfg(feature = "fuzz")]
pub(crate) use self::dockerfile::fuzz;
pub use self::error::Error;
pub use self::image::ImageBuild;
pub(crate) use self::image::build_image;
pub(crate) use self::layer::{Layer, with_layers};
pub use self::secrets::BuildSecret;
pub(crate) use self::stage::blocking;
pub(crate) use self::step::StepRunner;

/// Returns `text` on one line, escaped for a message. Text over 100 characters is cut, and ends in
/// `…`.
fn abridged(text: &str) -> String {
    const MAX_CHARS: usize = 100;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    match words.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => crate::printable(&words[..end]) + "…",
        None => crate::printable(words),
    }
}
