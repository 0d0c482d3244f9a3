//! Applies a `COPY` or an `ADD`. Its paths make one step, and each URL and here-document another.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use belljar_images::{Files, Progress, Stage, StepLock};
use sha2::digest::DynDigest;
use sha2::{Sha256, Sha384, Sha512};
use url::Url;

use super::cache_key::logins;
use super::checkout::Checkout;
use super::chmod::Chmod;
use super::copy::{Filter, Placement, Selection};
use super::dockerfile::{CopyArguments, GitUrl, HereDocument};
use super::image::Build;
use super::instructions::{CONTEXT_DESCRIPTION, STAGE_DESCRIPTION, StageBuilder};
use super::lone_file::LoneFile;
use super::stage::{SharedStage, blocking};
use super::{Error as BuildError, abridged};
use crate::{Error, Result};

type SharedFiles = Arc<dyn Files + Send + Sync>;

/// Applies `copy`, whose text is `text`. `source` is the stage that its `--from` names.
pub(super) async fn apply(
    builder: &StageBuilder,
    build: &mut Build,
    text: &str,
    copy: &CopyArguments,
    source: Option<SharedStage>,
) -> Result<()> {
    let placement = placement(builder, build, copy)?;
    let sources = builder.expand_all(build, &copy.sources)?;
    let excludes = builder.expand_all(build, &copy.excludes)?;
    let checksum = expand_flag(builder, build, &copy.checksum)?;
    let documents = copy.documents.iter();
    let documents = documents.map(|document| write_document(builder, build, document));
    let documents = documents.collect::<Result<Vec<_>>>()?;

    for source in sources.iter().filter(|_| copy.is_add) {
        GitUrl::parse(source).map_err(BuildError::GitUnsupported)?;
    }
    let is_url = |it: &String| it.starts_with("http://") || it.starts_with("https://");
    let (urls, patterns): (Vec<_>, Vec<_>) = sources
        .into_iter()
        .partition(|it| copy.is_add && is_url(it));
    if checksum.is_some() && (urls.len() != 1 || !patterns.is_empty()) {
        return Err(BuildError::ChecksumWithoutUrl.into());
    }
    let step_count = usize::from(!patterns.is_empty()) + urls.len() + documents.len();
    let step = CopyStep {
        builder,
        build,
        text,
        placement,
    };
    if step_count > 1 && !step.has_directory_target().await? {
        return Err(BuildError::TargetNotDirectory.into());
    }

    let filter = Filter {
        excludes: excludes.clone(),
        parents: copy.parents,
        unpacks: copy.unpack.unwrap_or(copy.is_add),
    };
    match source {
        _ if patterns.is_empty() => {}
        Some(source) => {
            let id = source.with_lock(|stage| stage.content_id());
            step.copy_stage(source, &id, patterns, filter).await?;
        }
        None => {
            let context = Arc::clone(&build.context);
            step.copy_files(context, patterns, filter).await?;
        }
    }
    for url in urls {
        if let Ok(Some(url)) = GitUrl::parse(&url) {
            let fetch = Checkout::fetch(build, &url, checksum.as_deref(), copy.keeps_git_dir);
            let Checkout { stage, path, id } = Box::pin(fetch).await?;
            let filter = Filter {
                excludes: excludes.clone(),
                ..Filter::default()
            };
            step.copy_stage(stage, &id, vec![path], filter).await?;
            continue;
        }
        let unpacks = copy.unpack == Some(true);
        Box::pin(step.add_url(&url, checksum.as_deref(), unpacks)).await?;
    }
    for document in documents {
        step.copy_files(Arc::new(document), vec!["*".into()], Filter::default())
            .await?;
    }
    Ok(())
}

/// Expands the target, `--chown` and `--chmod`.
fn placement(builder: &StageBuilder, build: &mut Build, copy: &CopyArguments) -> Result<Placement> {
    let target = builder.expand(build, &copy.target)?;
    let chmod = expand_flag(builder, build, &copy.chmod)?;
    Ok(Placement {
        is_directory: matches!(target.rsplit('/').next(), Some("" | "." | "..")),
        target: builder.absolute_path(&target),
        chown: expand_flag(builder, build, &copy.chown)?,
        chmod: chmod.map(Chmod::parse).transpose()?,
    })
}

/// Expands a flag's value. An empty one counts as no flag.
fn expand_flag(
    builder: &StageBuilder,
    build: &mut Build,
    word: &Option<String>,
) -> Result<Option<String>> {
    let mut values = builder.expand_all(build, word.as_slice())?;
    Ok(values.pop().filter(|value| !value.is_empty()))
}

/// Expands a here-document, and writes it to a temporary file.
fn write_document(
    builder: &StageBuilder,
    build: &mut Build,
    document: &HereDocument,
) -> Result<LoneFile> {
    let mut text = document.content();
    if document.expands {
        text = builder.expand_document(build, &text)?;
    }
    let mut content = build.runner.store.temporary_file()?;
    let written = content.write_all(text.as_bytes());
    written.map_err(Error::io("write a here-document"))?;
    Ok(lone_file(&document.name, 0o644, content))
}

/// Returns a tree in which `content` has the last name in `path`.
fn lone_file(path: &str, mode: u32, content: File) -> LoneFile {
    let name = Path::new(path).file_name();
    LoneFile {
        name: name.unwrap_or("__unnamed__".as_ref()).into(),
        mode,
        content,
    }
}

/// What the steps of one instruction have in common.
struct CopyStep<'a> {
    builder: &'a StageBuilder,
    build: &'a Build,
    text: &'a str,
    placement: Placement,
}

impl CopyStep<'_> {
    async fn begin(&self, description: String) -> Result<Option<StepLock>> {
        self.builder
            .begin(self.build, "COPY", self.text, description)
            .await
    }

    /// Whether the target was written as a directory, or is one in the image.
    async fn has_directory_target(&self) -> Result<bool> {
        if self.placement.is_directory {
            return Ok(true);
        }
        let target = self.placement.target.clone();
        let stage = &self.builder.stage;
        let found = stage.run_blocking(move |stage, reporter| {
            let image = stage.files(reporter)?;
            let listed = image.resolve(&target).and_then(|real| image.list(&real));
            Ok(listed.is_ok())
        });
        found.await
    }

    /// Copies from another stage or an image, whose files `origin` identifies.
    async fn copy_stage(
        &self,
        source: SharedStage,
        origin: &str,
        patterns: Vec<String>,
        filter: Filter,
    ) -> Result<()> {
        let placement = self.placement.clone();
        let mut description = format!("copy {patterns:?} of {origin} {placement:?}");
        if filter != Filter::default() {
            description += &format!(" {filter:?}");
        }
        let Some(lock) = self.begin(description).await? else {
            return Ok(());
        };
        let copied = self.builder.stage.run_blocking(move |stage, reporter| {
            source.with_lock(|source| {
                let files = source.files(reporter)?;
                let selection = Selection::find(files, &patterns, &filter, STAGE_DESCRIPTION)?;
                write_layer(stage, &lock, &selection, files, &placement, reporter)
            })?;
            Ok(stage.commit(lock, reporter)?)
        });
        copied.await
    }

    /// Copies from the host. The cache key has a digest of the files, so this fails if they change
    /// between the lookup and the copy.
    async fn copy_files(
        &self,
        files: SharedFiles,
        patterns: Vec<String>,
        filter: Filter,
    ) -> Result<()> {
        let found = blocking(move || {
            let selection = Selection::find(&*files, &patterns, &filter, CONTEXT_DESCRIPTION)?;
            Ok((selection.fingerprint(&*files)?, selection, files))
        });
        let (fingerprint, selection, files) = found.await?;
        let placement = self.placement.clone();
        let Some(lock) = self
            .begin(format!("copy {fingerprint} {placement:?}"))
            .await?
        else {
            return Ok(());
        };
        let copied = self.builder.stage.run_blocking(move |stage, reporter| {
            if write_layer(stage, &lock, &selection, &*files, &placement, reporter)? != fingerprint
            {
                return Err(BuildError::SourceChanged.into());
            }
            Ok(stage.commit(lock, reporter)?)
        });
        copied.await
    }

    /// Adds the file at `url`. It is cached by its content, so it is downloaded in every build,
    /// unless `checksum` says what the content is or the build is implicit.
    async fn add_url(&self, url: &str, checksum: Option<&str>, unpacks: bool) -> Result<()> {
        let url = Url::parse(url).map_err(|error| BuildError::InvalidUrl(error.to_string()))?;
        let patterns = vec!["*".into()];
        let filter = Filter {
            unpacks,
            ..Filter::default()
        };
        if checksum.is_none() && !self.build.request.is_implicit {
            let file = self.download(&url, None).await?;
            return self.copy_files(Arc::new(file), patterns, filter).await;
        }

        let placement = self.placement.clone();
        let logins = logins(&self.build.runner.planner.policy);
        let description = format!("download {url} {checksum:?} {unpacks} {placement:?} {logins}");
        let Some(lock) = self.begin(description).await? else {
            return Ok(());
        };
        let file = self.download(&url, checksum).await?;
        let copied = self.builder.stage.run_blocking(move |stage, reporter| {
            let selection = Selection::find(&file, &patterns, &filter, CONTEXT_DESCRIPTION)?;
            write_layer(stage, &lock, &selection, &file, &placement, reporter)?;
            Ok(stage.commit(lock, reporter)?)
        });
        copied.await
    }

    /// Downloads `url` through the proxy. Fails if the content does not have `checksum`.
    async fn download(&self, url: &Url, checksum: Option<&str>) -> Result<LoneFile> {
        let checksum = checksum.map(Checksum::parse).transpose()?;
        let runner = &self.build.runner;
        let spec = runner.planner.plan(runner.planner.policy.clone(), None)?;
        let mut content = runner.store.temporary_file()?;
        let for_writing = content.try_clone().map_err(Error::io("store a download"))?;
        belljar_supervisor::download(&spec, url, for_writing).await?;

        let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
        let path = path.into_owned();
        blocking(move || {
            if let Some(checksum) = checksum {
                checksum.check(&mut content)?;
            }
            Ok(lone_file(&path, 0o600, content))
        })
        .await
    }
}

/// Writes the layer to `lock`, and returns the fingerprint of the files that were read.
fn write_layer(
    stage: &mut Stage,
    lock: &StepLock,
    selection: &Selection,
    files: &dyn Files,
    placement: &Placement,
    progress: &dyn Progress,
) -> Result<String> {
    selection.write(files, stage.files(progress)?, placement, lock)
}

/// The value of a `--checksum`.
struct Checksum {
    expected: String,
    hasher: Box<dyn DynDigest + Send>,
}

impl Checksum {
    fn parse(text: &str) -> Result<Self, BuildError> {
        let invalid = || BuildError::InvalidChecksum(abridged(text));
        let (algorithm, hex) = text.split_once(':').ok_or_else(invalid)?;
        let hasher: Box<dyn DynDigest + Send> = match algorithm {
            "sha256" => Box::new(Sha256::default()),
            "sha384" => Box::new(Sha384::default()),
            "sha512" => Box::new(Sha512::default()),
            _ => return Err(invalid()),
        };
        if hex.len() != 2 * hasher.output_size() {
            return Err(invalid());
        }
        Ok(Self {
            expected: hex.to_ascii_lowercase(),
            hasher,
        })
    }

    fn check(mut self, file: &mut File) -> Result<()> {
        let hashed = file.rewind().and_then(|()| io::copy(file, &mut self));
        hashed.map_err(Error::io("read a download"))?;
        let digest = self.hasher.finalize();
        let found: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        if found != self.expected {
            return Err(BuildError::WrongChecksum(found).into());
        }
        Ok(())
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
