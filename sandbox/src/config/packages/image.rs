//! The package indexes that images name.
//!
//! belljar's own image is `base`, with the layers of the sandbox's tools, and what it names is
//! allowed. Any other image may be hostile, so its hosts are allowed only once the user trusts them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_images::{BASE, Image, Store};
use belljar_policy::{Layer, Notice, NoticeKind, Origin, Policy};
use tracing::debug;
use url::Url;

use super::built_in::BuiltIn;
use super::collector::{MirrorCollector, preset_origin};
use super::distribution::Source;
use super::record::{Record, image_error, sources_of};
use crate::Dirs;
use crate::config::store::{workspace_state_file, write_atomically};
use crate::config::{Error, file};
use crate::event::{Reporter, with_host_packages};
use crate::host_tools::HostTools;

/// The directory of the hosts that the user trusts for each image, in the state directory.
const TRUST_DIR: &str = "image-trust";
/// The most hosts that one notice lists.
const MAX_LISTED_HOSTS: usize = 8;

/// The tools whose layers have a package manager, each with that manager's program.
const TOOLS_WITH_MANAGER: [(&str, &str); 8] = [
    ("go", "go"),
    ("java", "mvn"),
    ("maven", "mvn"),
    ("node", "npm"),
    ("pnpm", "npm"),
    ("python", "pip3"),
    ("rust", "cargo"),
    ("yarn", "npm"),
];

/// The images that matter to one sandbox, as far as they are stored.
#[derive(Default)]
pub(super) struct Images {
    /// belljar's own image.
    pub own: Option<Record>,
    /// Whether the guest runs belljar's own image.
    pub runs_own: bool,
    /// The image that the guest runs in its place.
    pub other: Option<ImageSources>,
    /// Whether one of these has yet to be fetched or built.
    pub is_incomplete: bool,
}

impl Images {
    /// Reads the stored images for a sandbox with `policy`. Fetches and builds nothing.
    pub fn find(
        dirs: &Dirs,
        workspace: &Path,
        policy: &Policy,
        host: &HostTools,
    ) -> Result<Self, Error> {
        let store = Store::open(&dirs.cache).map_err(image_error)?;
        let base = store.find(BASE);
        let mut images = Self {
            own: base.as_ref().map(|it| Record::of(dirs, it)).transpose()?,
            ..Self::default()
        };
        if let Some(reference) = policy.image.as_deref().filter(|it| *it != BASE) {
            let image = store.find(reference);
            let other = image.map(|image| ImageSources::new(dirs, reference, &image));
            images.other = other.transpose()?;
            images.is_incomplete = images.other.is_none();
            return Ok(images);
        }

        images.runs_own = true;
        images.is_incomplete = base.is_none();
        let lacks_manager = |tool: &String| {
            let name = tool.split('@').next().unwrap_or_default();
            let mut managers = TOOLS_WITH_MANAGER.iter();
            managers.any(|(tool, program)| *tool == name && !host.has(program))
        };
        if let Some(base) = base
            && policy.tools.iter().any(lacks_manager)
        {
            match Record::load(dirs, &tools_key(&base, workspace, policy)) {
                Some(record) => images.own = Some(record),
                None => images.is_incomplete = true,
            }
        }
        Ok(images)
    }

    /// Reads the images for a step that installs something on the image named `reference`.
    /// `with_tools` stands for belljar's own image, if that is the one.
    pub fn for_step(
        dirs: &Dirs,
        workspace: &Path,
        reference: Option<String>,
        with_tools: Option<&Image>,
        host: &HostTools,
    ) -> Result<Self, Error> {
        let mut policy = Policy::default();
        policy.image = reference;
        let mut images = Self::find(dirs, workspace, &policy, host)?;
        if let Some(image) = with_tools
            && images.runs_own
        {
            images.own = Some(Record::of(dirs, image)?);
        }
        Ok(images)
    }

    /// Allows the sources of the image that the guest runs, as far as they are trusted. Adds
    /// notices for the hosts that belljar's own image gave, and for those that need trust.
    pub fn apply(
        &self,
        built_in: &BuiltIn,
        collector: &mut MirrorCollector,
        notices: &mut Vec<Notice>,
    ) {
        collector.mirrors.awaits_image = self.is_incomplete;
        let not_on_host = built_in.not_on_host();
        let mut given = Vec::new();
        for (setting, value) in not_on_host.iter() {
            given.extend(value.iter().flat_map(|it| sources_of(*setting, it)));
        }
        if let Some(own) = &self.own
            && self.runs_own
        {
            for (source, url) in not_yet_allowed(own.sources.clone(), collector) {
                collector.mirrors.add(source.kind, &url);
                given.push(source);
            }
        }
        if !given.is_empty() {
            let text = format!(
                "the preset `packages` allows these hosts, which belljar's own image names: {}",
                describe(&given)
            );
            notices.push(Notice::new(NoticeKind::Index, &preset_origin(), text));
        }

        let Some(other) = &self.other else {
            return;
        };
        let is_unknown = |setting| not_on_host.get(&setting) == Some(&None);
        let mut untrusted = Vec::new();
        for (source, url) in not_yet_allowed(other.record.sources_with(is_unknown), collector) {
            if other.trusted.contains(&authority(&url)) {
                collector.mirrors.add_public(source.kind, &url);
            } else {
                untrusted.push(source);
            }
        }
        if !untrusted.is_empty() {
            let origin = Origin {
                file: Some(other.reference.clone()),
                ..Layer::User.into()
            };
            let text = describe(&untrusted);
            notices.push(Notice::new(NoticeKind::UntrustedImage, &origin, text));
        }
    }
}

/// Records what `image` names, which is `base` with the layers of the tools in `policy`.
pub(crate) fn remember_tool_image(
    dirs: &Dirs,
    workspace: &Path,
    policy: &Policy,
    base: &Image,
    image: &Image,
) -> Result<(), Error> {
    Record::of(dirs, image)?.save(dirs, &tools_key(base, workspace, policy))
}

/// The workspace is a part of the key, because its files choose among a tool's companions.
fn tools_key(base: &Image, workspace: &Path, policy: &Policy) -> String {
    format!("{} {workspace:?} {:?}", base.id, policy.tools)
}

/// The package sources of an image that is not belljar's own, and the user's trust in them.
pub struct ImageSources {
    reference: String,
    record: Record,
    /// The hosts that the user has trusted for an image of this name.
    trusted: BTreeSet<String>,
}

impl ImageSources {
    /// Reads the sources of an image, and pulls the image if it is not stored.
    pub fn read(dirs: &Dirs, reference: &str, reporter: &dyn Reporter) -> crate::Result<Self> {
        let store = Store::open(&dirs.cache)?;
        let image = with_host_packages(reporter, || store.image(reference, reporter))?;
        Ok(Self::new(dirs, reference, &image)?)
    }

    pub(super) fn new(dirs: &Dirs, reference: &str, image: &Image) -> Result<Self, Error> {
        let trusted = file::read_if_present(&trust_file(dirs, reference)?)?.unwrap_or_default();
        debug!(image = reference, "reading an image's package sources");
        Ok(Self {
            reference: reference.into(),
            record: Record::of(dirs, image)?,
            trusted: trusted.lines().map(str::to_owned).collect(),
        })
    }

    /// Returns each host that the image names, as `HOST[:PORT]`, with a package manager that uses it.
    pub fn hosts(&self) -> BTreeMap<String, String> {
        hosts_of(&self.record.sources_with(|_| true))
    }

    /// Returns whether the user has trusted every one of the [`hosts`](Self::hosts).
    pub fn is_trusted(&self) -> bool {
        self.hosts().keys().all(|host| self.trusted.contains(host))
    }

    /// Records that the user trusts the [`hosts`](Self::hosts). A host that a later image of this
    /// name adds is not trusted.
    pub fn trust(&self, dirs: &Dirs) -> Result<(), Error> {
        let hosts: Vec<_> = self.hosts().into_keys().collect();
        write_atomically(&trust_file(dirs, &self.reference)?, &hosts.join("\n"))
    }

    /// Revokes any trust in the sources of an image.
    pub fn distrust(dirs: &Dirs, reference: &str) -> Result<(), Error> {
        let path = trust_file(dirs, reference)?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::Write(path, error)),
            _ => Ok(()),
        }
    }
}

fn trust_file(dirs: &Dirs, reference: &str) -> Result<PathBuf, Error> {
    let name = Store::full_name(reference).map_err(image_error)?;
    workspace_state_file(dirs, TRUST_DIR, name.as_ref())
}

/// Returns those of `sources` that the guest would use, and whose hosts have no index yet.
fn not_yet_allowed(sources: Vec<Source>, collector: &MirrorCollector) -> Vec<(Source, Url)> {
    let mut needed = Vec::new();
    for source in sources {
        let is_replaced = source.manager == "apt" && collector.replaces_apt_sources;
        if let Ok(url) = Url::parse(&source.url)
            && !is_replaced
            && !collector.mirrors.has_host(&url)
        {
            needed.push((source, url));
        }
    }
    needed
}

/// Returns `HOST`, or `HOST:PORT` if the port is not the scheme's own.
fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port()
        .map_or_else(|| host.into(), |port| format!("{host}:{port}"))
}

fn hosts_of(sources: &[Source]) -> BTreeMap<String, String> {
    let hosts = sources.iter().filter_map(|source| {
        let url = Url::parse(&source.url).ok().filter(Url::has_host)?;
        Some((authority(&url), source.manager.clone()))
    });
    hosts.collect()
}

/// Lists the hosts of `sources`, as in `a.test (apt), b.test (pip)`.
fn describe(sources: &[Source]) -> String {
    let hosts = hosts_of(sources);
    let listed = hosts.iter().take(MAX_LISTED_HOSTS);
    let mut words: Vec<_> = listed.map(|(host, by)| format!("{host} ({by})")).collect();
    if hosts.len() > MAX_LISTED_HOSTS {
        words.push(format!("and {} more", hosts.len() - MAX_LISTED_HOSTS));
    }
    words.join(", ")
}
