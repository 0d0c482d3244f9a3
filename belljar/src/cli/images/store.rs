//! The `belljar image` commands that work on stored images and start no sandbox.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use belljar::images::{Image, Listing, Store};
use belljar::{Dirs, TempPath, printable, with_host_packages};
use clap::Subcommand;
use indicatif::HumanBytes;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use crate::console::Console;
use crate::errors::{self, FAILED};
use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Download the current version of an image, and print its id
    Pull {
        /// A registry reference, or `base` to rebuild the base image
        name: String,
    },
    /// Import an image from a file, and print its id
    Import {
        /// An OCI archive or layout, the output of `docker save`, or a tar of a root filesystem
        path: PathBuf,
        /// The image's name [default: the name in the archive, or else its path]
        #[arg(short, long, value_name = "NAME")]
        tag: Option<String>,
    },
    /// Write an image as an OCI archive, which skopeo and `docker load` read
    Save {
        /// The image's name or id
        image: String,
        /// The file to write [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Remove cached build steps, and the images that were built for `setup`, recipes and Docker
    Prune,
    /// List the stored images
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove image names. An image is deleted when its last name is removed
    #[command(alias = "remove")]
    Rm {
        /// The names to remove. An id removes the image and all of its names
        #[arg(required = true)]
        images: Vec<String>,
    },
}

impl Command {
    /// Runs the subcommand, and returns the exit code: 0, or [`FAILED`] if `rm` could not remove
    /// one of its images.
    pub fn run(self, dirs: &Dirs, store: &Store) -> Result<u8> {
        match self {
            Self::Pull { name } => pull(store, &name)?,
            Self::Import { path, tag } => import(store, &path, tag.as_deref())?,
            Self::Save { image, output } => save(dirs, store, &image, output.as_deref())?,
            Self::Prune => prune(store)?,
            Self::Ls { json } => list(store, json)?,
            Self::Rm { images } => return Ok(remove(store, &images)),
        }
        Ok(0)
    }
}

/// Downloads or rebuilds the image, and prints its id. Offers to install any host package that this
/// needs.
fn pull(store: &Store, name: &str) -> Result<()> {
    let console = Console::default();
    let image = with_host_packages(&console, || store.pull(name, &console))?;
    output::line(image.id)
}

/// Stores the image at `path`. Prints its name on standard error, and its id on standard output.
fn import(store: &Store, path: &Path, tag: Option<&str>) -> Result<()> {
    let (name, image) = store.import(path, tag, &Console::default())?;
    output::message(&format!("stored as {}", printable(name)));
    output::line(image.id)
}

/// Writes `image` as an OCI archive to `path`, which is replaced atomically, or to standard output.
/// Refuses to write to a terminal, or to replace anything but a regular file.
fn save(dirs: &Dirs, store: &Store, image: &str, path: Option<&Path>) -> Result<()> {
    let Some(path) = path else {
        ensure!(
            !io::stdout().is_terminal(),
            "cannot write an archive to a terminal. Pass -o FILE"
        );
        return Ok(store.save(image, BufWriter::new(io::stdout().lock()))?);
    };
    let context = || format!("cannot write {path:?}");
    ensure!(
        path.is_file() || !path.exists(),
        "{}: it is not a regular file. Leave out -o, and redirect standard output",
        context()
    );

    let name = path.file_name().with_context(context)?;
    let directory = Path::new(".").join(path).with_file_name("");
    let directory = directory.canonicalize().with_context(context)?;
    let partial = TempPath::new(dirs, &directory).with_context(context)?;
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(directory.join(partial.name()))
        .with_context(context)?;
    store.save(image, BufWriter::new(&file))?;
    partial.persist(name).with_context(context)
}

/// Removes the cached build steps and the images that belljar built for itself, and prints how many
/// there were.
fn prune(store: &Store) -> Result<()> {
    let (images, steps) = store.prune()?;
    output::message(&format!(
        "removed layered images: {images}, cached steps: {steps}"
    ));
    Ok(())
}

/// Removes each of `images`. After a failure, prints the error and continues. Returns the exit
/// code: 0, or [`FAILED`] if any removal failed.
fn remove(store: &Store, images: &[String]) -> u8 {
    let mut code = 0;
    for image in images {
        if let Err(error) = store.remove(image) {
            errors::print(error);
            code = FAILED;
        }
    }
    code
}

/// Prints the stored images, as JSON or as a table.
fn list(store: &Store, json: bool) -> Result<()> {
    let listings = store.list()?;
    if json {
        output::json(&listings.iter().map(to_json).collect::<Vec<_>>())
    } else {
        output::table(
            ["NAME", "ID", "SIZE", "STORED"],
            listings.iter().flat_map(rows),
        )
    }
}

/// Returns a table row for each of the image's names, or one row if it has no name.
fn rows(listing: &Listing) -> Vec<[String; 4]> {
    let stored = stored_at(listing).to_zoned(TimeZone::system());
    let row = |name: &str| {
        [
            name.into(),
            short_id(&listing.image).into(),
            HumanBytes(listing.bytes).to_string(),
            stored.strftime("%F %R").to_string(),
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
        "stored": stored_at(listing),
        "layout": listing.image.layout().to_string_lossy(),
        "config": listing.image.config,
    })
}

/// Returns when the image was stored. The time is only displayed, so one that is out of range
/// becomes 1970.
fn stored_at(listing: &Listing) -> Timestamp {
    listing.stored.try_into().unwrap_or_default()
}

/// Returns the first 12 hex digits of the image's id.
pub fn short_id(image: &Image) -> &str {
    &image.id["sha256:".len()..][..12]
}
