//! The commands that fill and empty the cache.

mod build;

use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use belljar::images::{BASE, Image, KernelChoice, Listing, Store};
use belljar::{Dirs, Vmm, missing_packages, resolve_backend, with_host_packages};
use clap::Subcommand;
use indicatif::HumanBytes;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;
use tokio::task::block_in_place;

use crate::console::Console;
use crate::errors::{self, FAILED};
use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Pull, import, build, list and remove images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Fetch what a first run would: host packages, the base image and a kernel
    Setup {
        /// Install host packages without asking
        #[arg(short, long)]
        yes: bool,
        /// stock, or tuned, which is compiled here and boots faster
        #[arg(long)]
        kernel: Option<KernelChoice>,
    },
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Build a Dockerfile, with each RUN in a sandbox under the policy, and print the image's id
    Build(Box<build::Build>),
    #[command(flatten)]
    Store(StoreCommand),
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Get what a name stands for now, and print its id
    Pull {
        /// A registry reference, or `base` to make that afresh
        name: String,
    },
    /// Store an image from a file, and print its id
    Import {
        /// An OCI archive or layout, the output of `docker save`, or a tar of a root filesystem
        path: PathBuf,
        /// Its name [default: the one that it carries, or else its path]
        #[arg(short, long, value_name = "NAME")]
        tag: Option<String>,
    },
    /// Write an image as an OCI archive, which skopeo and `docker load` read
    Save {
        /// Its name or id
        image: String,
        /// The file to write [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Remove the cached steps of builds, and the images made for `setup`, recipes and Docker
    Prune,
    /// List the stored images
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove names, and an image with its last one
    #[command(alias = "remove")]
    Rm {
        /// Names, or ids to remove an image with all its names
        #[arg(required = true)]
        images: Vec<String>,
    },
}

impl Command {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let store = || Store::open(&dirs.cache);
        match self {
            Self::Image(ImageCommand::Build(build)) => build.run(dirs).await,
            Self::Image(ImageCommand::Store(command)) => block_in_place(|| command.run(&store()?)),
            Self::Setup { yes, kernel } => {
                block_in_place(|| set_up(&store()?, &kernel.unwrap_or_default(), yes)).map(|()| 0)
            }
        }
    }
}

impl StoreCommand {
    fn run(self, store: &Store) -> Result<u8> {
        let console = Console::default();
        match self {
            Self::Pull { name } => {
                output::line(with_host_packages(&console, || store.pull(&name, &console))?.id)?
            }
            Self::Import { path, tag } => {
                let (name, image) = store.import(&path, tag.as_deref(), &console)?;
                output::say(&format!("stored as {}", belljar::printable(name)));
                output::line(image.id)?;
            }
            Self::Save { image, output } => save(store, &image, output.as_deref())?,
            Self::Prune => {
                let (images, steps) = store.prune()?;
                output::say(&format!(
                    "removed layered images: {images}, cached steps: {steps}"
                ));
            }
            Self::Ls { json: true } => {
                output::json(&store.list()?.iter().map(to_json).collect::<Vec<_>>())?
            }
            Self::Ls { json: false } => {
                output::table(
                    ["NAME", "ID", "SIZE", "STORED"],
                    store.list()?.iter().flat_map(rows),
                )?;
            }
            Self::Rm { images } => return Ok(remove(store, &images)),
        }
        Ok(0)
    }
}

/// A file appears whole or not at all.
fn save(store: &Store, image: &str, path: Option<&Path>) -> Result<()> {
    let Some(path) = path else {
        ensure!(
            !io::stdout().is_terminal(),
            "an archive is not for a terminal. Pass -o FILE"
        );
        return Ok(store.save(image, BufWriter::new(io::stdout().lock()))?);
    };
    let failed = || format!("cannot write {path:?}");
    ensure!(
        path.is_file() || !path.exists(),
        "{}: it is not a regular file. Leave out -o, and redirect",
        failed()
    );
    let file =
        tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)).with_context(failed)?;
    store.save(image, BufWriter::new(&file))?;
    file.persist(path)
        .map(drop)
        .map_err(io::Error::from)
        .with_context(failed)
}

/// One that cannot be removed does not save the rest.
fn remove(store: &Store, images: &[String]) -> u8 {
    let mut code = 0;
    for error in images.iter().filter_map(|image| store.remove(image).err()) {
        errors::print(error);
        code = FAILED;
    }
    code
}

fn set_up(store: &Store, kernel: &KernelChoice, install_unasked: bool) -> Result<()> {
    let console = Console::default().install_unasked(install_unasked);
    with_host_packages(&console, || {
        store.require_packages(BASE, kernel, missing_packages(resolve_backend(Vmm::Auto)))
    })?;
    let vmlinux = store.kernel(kernel, &console)?.vmlinux;
    let image = store.image(BASE, &console)?;
    output::say(&format!(
        "ready, with the image {BASE} ({}) and the kernel {}",
        short_id(&image),
        vmlinux.display()
    ));
    Ok(())
}

fn rows(listing: &Listing) -> Vec<[String; 4]> {
    let stored = stored(listing)
        .to_zoned(TimeZone::system())
        .strftime("%F %R")
        .to_string();
    let row = |name: &str| {
        [
            name.into(),
            short_id(&listing.image).into(),
            HumanBytes(listing.bytes).to_string(),
            stored.clone(),
        ]
    };
    match listing.names.as_slice() {
        [] => vec![row("-")],
        names => names.iter().map(|name| row(name)).collect(),
    }
}

fn to_json(listing: &Listing) -> serde_json::Value {
    json!({
        "id": listing.image.id,
        "names": listing.names,
        "bytes": listing.bytes,
        "stored": stored(listing),
        "layout": listing.image.layout().to_string_lossy(),
        "config": listing.image.config,
    })
}

fn stored(listing: &Listing) -> Timestamp {
    listing.stored.try_into().unwrap_or_default()
}

fn short_id(image: &Image) -> &str {
    &image.id["sha256:".len()..][..12]
}
