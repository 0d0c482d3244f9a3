//! Finds Yarn's registries. Yarn 1 reads `.yarnrc` and npm's settings, and later versions read only
//! `.yarnrc.yml`. Yarn is never run, since its command may be Corepack's, which would download it.

use belljar_policy::packages::IndexKind;
use serde_json::{Map, Value, json};
use url::Url;

use super::built_in::BuiltIn;
use super::collector::MirrorCollector;
use super::installed::Setting;
use super::npm::{self, Urls};
use crate::host_tools::{HostTools, ToolResult};

/// Yarn looks in every directory above a project.
const GUEST_FILE: &str = "/.yarnrc.yml";

/// The user's settings, under npm's names for them.
pub(super) struct Registries {
    classic: Urls,
    modern: Urls,
    /// The guest's URLs for npm's registries, other than its built-in one.
    of_npm: Urls,
    /// Yarn's own registry, if the user has chosen no other. Yarn 1's lock files lead straight there.
    built_in: Option<String>,
}

impl Registries {
    /// Reads the user's files and variables. `of_npm` is `None` if npm's settings are unreadable.
    pub fn query(host: &HostTools, built_in: &BuiltIn, of_npm: Option<Urls>) -> ToolResult<Self> {
        let mut classic = parse_classic(&host.read_settings(&host.home.join(".yarnrc"))?);
        let mut modern = read_modern(host)?;
        for (urls, variable) in [
            (&mut classic, "YARN_REGISTRY"),
            (&mut modern, "YARN_NPM_REGISTRY_SERVER"),
        ] {
            urls.extend(host.text(variable).map(|url| ("registry".into(), url)));
        }
        let has_no_default = |urls: &Urls| !urls.contains_key("registry");
        let uses_built_in = of_npm.as_ref().is_some_and(has_no_default)
            && has_no_default(&classic)
            && has_no_default(&modern);
        Ok(Self {
            classic,
            modern,
            of_npm: of_npm.unwrap_or_default(),
            built_in: uses_built_in
                .then(|| built_in.get(Setting::YarnRegistry))
                .flatten(),
        })
    }

    /// Allows the registries, and writes the guest's configuration. Where `.yarnrc.yml` names no
    /// registry, the guest's gets that of Yarn 1 or of npm, which is the one that is allowed.
    pub fn apply(self, collector: &mut MirrorCollector) {
        if let Some(url) = self.built_in {
            collector.add(IndexKind::Npm, &url);
        }
        let classic = npm::allow(&self.classic, collector);
        if !classic.is_empty() {
            let lines = classic
                .iter()
                .map(|(key, url)| format!("{key:?} {url:?}\n"));
            collector.write("~/.yarnrc", lines.collect::<Vec<_>>().concat());
        }

        let mut urls = self.of_npm;
        urls.extend(classic);
        urls.extend(npm::allow(&self.modern, collector));
        if !urls.is_empty() {
            collector.write(GUEST_FILE, modern_text(&urls));
        }
    }
}

/// Returns a `.yarnrc.yml`, as JSON, which is YAML too.
fn modern_text(urls: &Urls) -> String {
    let mut settings = json!({});
    let mut scopes = Map::new();
    let mut plain_http = Vec::new();
    for (key, url) in urls {
        let server = url.trim_end_matches('/');
        match key
            .strip_prefix('@')
            .and_then(|it| it.strip_suffix(":registry"))
        {
            Some(scope) => {
                scopes.insert(scope.into(), json!({ "npmRegistryServer": server }));
            }
            None => settings["npmRegistryServer"] = server.into(),
        }
        let parsed = Url::parse(url).ok().filter(|url| url.scheme() == "http");
        plain_http.extend(parsed.and_then(|url| url.host_str().map(str::to_owned)));
    }
    if !scopes.is_empty() {
        settings["npmScopes"] = scopes.into();
    }
    if !plain_http.is_empty() {
        settings["unsafeHttpWhitelist"] = plain_http.into();
    }
    format!("{settings:#}\n")
}

/// Reads the lines `registry "URL"` and `"@scope:registry" "URL"`.
fn parse_classic(text: &str) -> Urls {
    let settings = text.lines().filter_map(|line| {
        let mut words = line.split_whitespace().map(unquote);
        Some((words.next()?, words.next()?))
    });
    let registries = settings.filter(|(key, _)| npm::is_registry(key));
    registries
        .map(|(key, url)| (key.into(), url.into()))
        .collect()
}

/// Reads `npmRegistryServer`, at the top and under `npmScopes`.
fn read_modern(host: &HostTools) -> ToolResult<Urls> {
    let path = host.home.join(".yarnrc.yml");
    // The parser's message would quote a line, which may hold a token.
    let settings: Value = serde_saphyr::from_str(&host.read_settings(&path)?)
        .map_err(|_| format!("{path:?} is not a valid configuration"))?;
    let server = |settings: &Value| Some(settings["npmRegistryServer"].as_str()?.to_owned());
    let mut urls = Urls::from_iter(server(&settings).map(|url| ("registry".into(), url)));
    for (scope, settings) in settings["npmScopes"].as_object().into_iter().flatten() {
        urls.extend(server(settings).map(|url| (format!("@{scope}:registry"), url)));
    }
    Ok(urls)
}

fn unquote(word: &str) -> &str {
    word.trim_matches(['"', '\''])
}
