//! Finds Maven's mirrors and repositories, in the user's and the installation's `settings.xml`.
//!
//! The guest's `settings.xml` is made anew of those parts, so the servers' passwords and the
//! profiles' properties stay on the host. Maven is never run.

use belljar_policy::packages::IndexKind;
use roxmltree::{Document, Node};

use super::built_in::BuiltIn;
use super::collector::MirrorCollector;
use super::installed::{Installed, Setting};
use crate::host_tools::{HostTools, ToolResult};

/// The id of the repository that every project inherits.
const CENTRAL: &str = "central";
/// The id of Maven's own mirror that blocks plain HTTP. Users redefine it to lift that.
const HTTP_BLOCKER: &str = "maven-default-http-blocker";
/// The URL that Maven gives a mirror that is never contacted.
const NO_URL: &str = "http://0.0.0.0/";

/// The user's settings.
#[derive(Default)]
pub(super) struct Settings {
    mirrors: Vec<Mirror>,
    profiles: Vec<Profile>,
    active_profiles: Vec<String>,
    /// Maven's built-in URL for `central`, unless a setting replaces it.
    central: Option<String>,
    /// The ids of the mirrors and repositories whose URLs cannot be worked out.
    unresolved: Vec<String>,
}

struct Mirror {
    id: String,
    mirror_of: String,
    /// `None` if the mirror only blocks, or lifts a block.
    url: Option<String>,
    is_blocked: bool,
}

struct Profile {
    id: String,
    /// The element `activation`, as XML.
    activation: String,
    is_active_by_default: bool,
    repositories: Vec<Repository>,
}

struct Repository {
    id: String,
    url: String,
    is_for_plugins: bool,
    /// The elements `releases` and `snapshots`, as XML.
    policies: String,
}

impl Settings {
    /// Reads the two files. The user's entries come first, as they do in Maven.
    pub fn query(host: &HostTools, built_in: &BuiltIn) -> ToolResult<Self> {
        let mut settings = Self::default();
        let home = Installed::on_host(host.search_path()).home_of("mvn");
        let user_file = host.home.join(".m2/settings.xml");
        let global_file = home.map(|home| home.join("conf/settings.xml"));
        for path in [&user_file].into_iter().chain(&global_file) {
            let text = host.read_settings(path)?;
            if text.trim().is_empty() {
                continue;
            }
            // The parser's message could quote a password.
            let document = Document::parse(text.trim_start())
                .map_err(|error| format!("line {} of {path:?} is not XML", error.pos().row))?;
            settings.read(document.root_element(), *path == user_file, host);
        }
        if !settings.replaces_central() {
            settings.central = built_in.get(Setting::MavenCentral);
        }
        Ok(settings)
    }

    fn read(&mut self, root: Node, is_users: bool, host: &HostTools) {
        for node in items(root, "mirrors") {
            let id = text(node, "id");
            // The guest's Maven has its own copy of the blocker.
            if (id == HTTP_BLOCKER && !is_users) || self.mirrors.iter().any(|it| it.id == id) {
                continue;
            }
            let is_blocked = text(node, "blocked") == "true";
            let is_used = !is_blocked && id != HTTP_BLOCKER;
            let url = is_used.then(|| self.url_of(node, host)).flatten();
            if url.is_some() || !is_used {
                self.mirrors.push(Mirror {
                    id,
                    mirror_of: text(node, "mirrorOf"),
                    url,
                    is_blocked,
                });
            }
        }

        for node in items(root, "profiles") {
            let mut repositories = Vec::new();
            for (list, is_for_plugins) in [("repositories", false), ("pluginRepositories", true)] {
                for repository in items(node, list) {
                    let policies = ["releases", "snapshots"].map(|name| copy(repository, name));
                    repositories.extend(self.url_of(repository, host).map(|url| Repository {
                        id: text(repository, "id"),
                        url,
                        is_for_plugins,
                        policies: policies.concat(),
                    }));
                }
            }
            let id = text(node, "id");
            if !repositories.is_empty() && self.profiles.iter().all(|it| it.id != id) {
                let by_default = child(node, "activation").map(|it| text(it, "activeByDefault"));
                self.profiles.push(Profile {
                    id,
                    activation: copy(node, "activation"),
                    is_active_by_default: by_default.is_some_and(|it| it == "true"),
                    repositories,
                });
            }
        }
        let active = items(root, "activeProfiles").filter_map(|node| node.text());
        self.active_profiles
            .extend(active.map(|id| id.trim().into()));
    }

    /// Returns the `url` of `node`. A `${env.NAME}` is expanded only at its start, since one in its
    /// path is likely to be a token.
    fn url_of(&mut self, node: Node, host: &HostTools) -> Option<String> {
        let mut url = text(node, "url");
        if let Some((name, rest)) = url.strip_prefix("${env.").and_then(|it| it.split_once('}'))
            && let Some(value) = host.text(name)
        {
            url = value + rest;
        }
        if url.contains("${") {
            self.unresolved.push(text(node, "id"));
            return None;
        }
        Some(url)
    }

    /// Returns whether Maven never contacts its built-in repository under these settings.
    fn replaces_central(&self) -> bool {
        let is_active =
            |it: &&Profile| it.is_active_by_default || self.active_profiles.contains(&it.id);
        let active = self.profiles.iter().filter(is_active);
        let redefined: Vec<_> = active
            .flat_map(|profile| &profile.repositories)
            .filter(|repository| repository.id == CENTRAL)
            .map(|repository| repository.is_for_plugins)
            .collect();
        (redefined.contains(&false) && redefined.contains(&true)) || self.is_mirrored(CENTRAL, true)
    }

    /// Returns whether a mirror takes the requests for the repository `id`.
    fn is_mirrored(&self, id: &str, is_external: bool) -> bool {
        self.mirrors.iter().any(|mirror| {
            let patterns: Vec<_> = mirror.mirror_of.split(',').map(str::trim).collect();
            let matches = patterns.contains(&id)
                || patterns.contains(&"*")
                || (is_external && patterns.contains(&"external:*"));
            matches && !patterns.contains(&&*format!("!{id}"))
        })
    }

    /// Allows the mirrors and repositories, and writes the guest's `settings.xml`.
    pub fn apply(self, collector: &mut MirrorCollector) {
        for id in &self.unresolved {
            collector.warn(format!(
                "Maven's `{id}` has a property in its URL, which may be a secret: allow it by name"
            ));
        }
        if let Some(url) = &self.central {
            collector.add(IndexKind::Redirects, url);
        }

        let mut mirrors = String::new();
        for mirror in &self.mirrors {
            let url = match &mirror.url {
                Some(url) => collector.add(IndexKind::Redirects, url).map(String::from),
                None => Some(NO_URL.into()),
            };
            if let Some(url) = url {
                mirrors += &mirror_xml(&mirror.id, &mirror.mirror_of, &url, mirror.is_blocked);
            }
        }
        let mut profiles = String::new();
        for profile in &self.profiles {
            profiles += &self.profile_xml(profile, &mut mirrors, collector);
        }
        if mirrors.is_empty() && profiles.is_empty() {
            return;
        }
        let mut active = String::new();
        for profile in &self.profiles {
            if self.active_profiles.contains(&profile.id) {
                active += &leaf("activeProfile", &profile.id);
            }
        }
        let parts = [
            element("mirrors", &mirrors),
            element("profiles", &profiles),
            element("activeProfiles", &active),
        ];
        collector.write("~/.m2/settings.xml", element("settings", &parts.concat()));
    }

    /// Allows the repositories of `profile`, and returns the guest's copy of it.
    fn profile_xml(
        &self,
        profile: &Profile,
        mirrors: &mut String,
        collector: &mut MirrorCollector,
    ) -> String {
        let mut for_artifacts = String::new();
        let mut for_plugins = String::new();
        for repository in &profile.repositories {
            let Some(url) = collector.add(IndexKind::Redirects, &repository.url) else {
                continue;
            };
            // Maven blocks plain HTTP except to loopback, which has another name in the guest. A
            // mirror for this very id wins over the blocker.
            let id = &repository.id;
            let own_mirror = mirror_xml(id, id, url.as_str(), false);
            if collector.mirrors.is_loopback(&url)
                && !self.is_mirrored(id, false)
                && !mirrors.contains(&own_mirror)
            {
                *mirrors += &own_mirror;
            }
            let content = leaf("id", id) + &leaf("url", url.as_str()) + &repository.policies;
            if repository.is_for_plugins {
                for_plugins += &element("pluginRepository", &content);
            } else {
                for_artifacts += &element("repository", &content);
            }
        }
        let parts = [
            leaf("id", &profile.id),
            profile.activation.clone(),
            element("repositories", &for_artifacts),
            element("pluginRepositories", &for_plugins),
        ];
        element("profile", &parts.concat())
    }
}

fn mirror_xml(id: &str, mirror_of: &str, url: &str, is_blocked: bool) -> String {
    let mut content = leaf("id", id) + &leaf("mirrorOf", mirror_of) + &leaf("url", url);
    if is_blocked {
        content += &leaf("blocked", "true");
    }
    element("mirror", &content)
}

fn child<'a, 'input>(node: Node<'a, 'input>, name: &str) -> Option<Node<'a, 'input>> {
    node.children().find(|it| it.tag_name().name() == name)
}

/// Returns the elements in the child `list`.
fn items<'a, 'input>(node: Node<'a, 'input>, list: &str) -> impl Iterator<Item = Node<'a, 'input>> {
    let children = child(node, list).into_iter().flat_map(|it| it.children());
    children.filter(Node::is_element)
}

/// Returns the text of the child `name`, without comments.
fn text(node: Node, name: &str) -> String {
    child(node, name).map(own_text).unwrap_or_default()
}

fn own_text(node: Node) -> String {
    let parts = node.children().filter(Node::is_text);
    let text: String = parts.filter_map(|it| it.text()).collect();
    text.trim().into()
}

/// Returns the child `name` as XML, without comments and attributes.
fn copy(node: Node, name: &str) -> String {
    fn to_xml(node: Node) -> String {
        let name = node.tag_name().name();
        let children: String = node
            .children()
            .filter(Node::is_element)
            .map(to_xml)
            .collect();
        if children.is_empty() {
            leaf(name, &own_text(node))
        } else {
            element(name, &children)
        }
    }
    child(node, name).map(to_xml).unwrap_or_default()
}

fn element(name: &str, content: &str) -> String {
    format!("<{name}>\n{content}</{name}>\n")
}

fn leaf(name: &str, text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;");
    format!("<{name}>{escaped}</{name}>\n")
}
