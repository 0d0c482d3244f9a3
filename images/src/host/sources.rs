//! Selects the distribution's official archives from the host's apt sources. This module does no
//! I/O.

use std::collections::HashMap;

/// The Debian or Ubuntu release that the host is, or is derived from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Distribution {
    pub family: Family,
    pub codename: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Debian,
    Ubuntu,
}

impl Family {
    /// Returns the `Origin` in the official archives' signed `Release` files. Backports have
    /// another.
    pub fn origin(self) -> &'static str {
        match self {
            Self::Debian => "Debian",
            Self::Ubuntu => "Ubuntu",
        }
    }

    /// Returns the path of the distribution's keyring, which is the same on the host and in the
    /// image.
    fn keyring(self) -> String {
        format!(
            "/usr/share/keyrings/{}-archive-keyring.gpg",
            self.origin().to_lowercase()
        )
    }
}

impl Distribution {
    /// Parses `/etc/os-release`. Returns `None` unless it names Debian, Ubuntu or a derivative.
    pub fn parse(os_release: &str) -> Option<Self> {
        let pairs = os_release
            .lines()
            .filter_map(|line| line.trim().split_once('='));
        let fields: HashMap<&str, &str> = pairs
            .map(|(key, value)| (key, value.trim_matches(['"', '\''])))
            .collect();
        let field = |key| {
            fields
                .get(key)
                .filter(|value| !value.is_empty())
                .map(ToString::to_string)
        };
        let (family, codename) = match field("UBUNTU_CODENAME") {
            Some(codename) => (Family::Ubuntu, codename),
            None if field("ID")? == "debian" => (Family::Debian, field("VERSION_CODENAME")?),
            None => (Family::Debian, field("DEBIAN_CODENAME")?),
        };
        Some(Self { family, codename })
    }

    /// Returns whether `source` could be an official archive of this release. Only the archive's
    /// signature can confirm that.
    pub fn may_be_official(&self, source: &Source) -> bool {
        const DEBIAN_ALIASES: [&str; 5] = ["oldstable", "stable", "testing", "unstable", "sid"];

        // A suite is a release with an optional suffix (a "pocket"), as in `bookworm-security`.
        let (release, pocket) = source.suite.split_once('-').unwrap_or((&source.suite, ""));
        let is_this_release = release == self.codename
            || (self.family == Family::Debian && DEBIAN_ALIASES.contains(&release));
        let is_standard_pocket = matches!(pocket, "" | "updates" | "security");
        let is_standard_component = source.component == "main"
            || (self.family == Family::Ubuntu && source.component == "universe");
        let is_http = source.uri.starts_with("http://") || source.uri.starts_with("https://");
        is_this_release && is_standard_pocket && is_standard_component && is_http
    }

    /// Returns the text of a `sources.list` that trusts only the distribution's keys.
    pub fn sources_list(&self, sources: &[Source]) -> String {
        let keyring = self.family.keyring();
        let mut list = String::new();
        for source in sources {
            let Source {
                uri,
                suite,
                component,
            } = source;
            list += &format!("deb [signed-by={keyring}] {uri} {suite} {component}\n");
        }
        list
    }
}

/// One apt source. The URI may hold a password, so never log it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source {
    pub uri: String,
    pub suite: String,
    pub component: String,
}

impl Source {
    /// The `--format` that makes `apt-get indextargets` print what [`parse_all`](Self::parse_all)
    /// reads.
    pub const FORMAT: &str = "$(REPO_URI) $(RELEASE) $(COMPONENT)";

    /// Parses one source from each line, and returns them sorted and without duplicates. A line
    /// that does not have exactly three words is skipped.
    pub fn parse_all(targets: &str) -> Vec<Self> {
        let parse = |line: &str| match *line.split_whitespace().collect::<Vec<_>>() {
            [uri, suite, component] => Some(Self {
                uri: uri.into(),
                suite: suite.into(),
                component: component.into(),
            }),
            _ => None,
        };
        let mut sources: Vec<Self> = targets.lines().filter_map(parse).collect();
        sources.sort();
        sources.dedup();
        sources
    }

    /// Returns a copy without any `user:password@` in the URI.
    pub fn without_credentials(&self) -> Self {
        let (scheme, rest) = self.uri.split_once("://").unwrap_or_default();
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let host = authority.rsplit('@').next().unwrap_or_default();
        Self {
            uri: format!("{scheme}://{host}/{path}"),
            ..self.clone()
        }
    }
}
