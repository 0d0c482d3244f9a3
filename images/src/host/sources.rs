//! Picks the distribution's own archives from all that the host's apt knows. Pure text in and out.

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
    /// The `Origin` of its archives' signed `Release` files. Backports have another.
    pub fn origin(self) -> &'static str {
        match self {
            Self::Debian => "Debian",
            Self::Ubuntu => "Ubuntu",
        }
    }

    /// The same path on the host and in the image.
    fn keyring(self) -> String {
        format!(
            "/usr/share/keyrings/{}-archive-keyring.gpg",
            self.origin().to_lowercase()
        )
    }
}

impl Distribution {
    /// From the text of `/etc/os-release`.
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

    /// Whether an archive could be the distribution's. Only its signature can tell for certain.
    pub fn may_own(&self, source: &Source) -> bool {
        let (release, pocket) = source.suite.split_once('-').unwrap_or((&source.suite, ""));
        let aliases = ["oldstable", "stable", "testing", "unstable", "sid"];
        (release == self.codename || self.family == Family::Debian && aliases.contains(&release))
            && matches!(pocket, "" | "updates" | "security")
            && (source.component == "main"
                || self.family == Family::Ubuntu && source.component == "universe")
            && (source.uri.starts_with("http://") || source.uri.starts_with("https://"))
    }

    /// A `sources.list` that trusts the distribution's keys alone.
    pub fn sources_list(&self, sources: &[Source]) -> String {
        let keyring = self.family.keyring();
        let line = |Source {
                        uri,
                        suite,
                        component,
                    }: &Source| {
            format!("deb [signed-by={keyring}] {uri} {suite} {component}\n")
        };
        sources.iter().map(line).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source {
    pub uri: String,
    pub suite: String,
    pub component: String,
}

impl Source {
    /// For `apt-get indextargets --format`.
    pub const FORMAT: &str = "$(REPO_URI) $(RELEASE) $(COMPONENT)";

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

    /// The same without a `user:password@`.
    pub fn anonymous(&self) -> Self {
        let (scheme, rest) = self.uri.split_once("://").unwrap_or_default();
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let host = authority.rsplit('@').next().unwrap_or_default();
        Self {
            uri: format!("{scheme}://{host}/{path}"),
            ..self.clone()
        }
    }
}
