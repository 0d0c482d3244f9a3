//! Property tests, each run on hundreds of randomly generated policies.

use std::path::Path;

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{
    Document, Forbidden, HostName, Layers, Method, Mode, NetworkRules, PathPattern, Policy, Ports,
    RequestPath, Resources, Rule, Verdict,
};
use fastrand::Rng;

const SEEDS: u64 = 200;
const QUERIES: usize = 60;

// The lists are short, so that rules often overlap.
const HOSTS: &[&str] = &["a.test", "x.a.test", "y.x.a.test", "b.test", "192.0.2.1"];
const HOST_PATTERNS: &[&str] = &[
    "a.test",
    "x.a.test",
    "*.a.test",
    "*.x.a.test",
    "b.test",
    "*.test",
    "*",
    "192.0.2.0/24",
    "192.0.2.1",
];
const PORTS: &[&str] = &["", "", "", ":443", ":22", ":20-90", ":*"];
const PATHS: &[&str] = &[
    "/",
    "/v1",
    "/v1/a",
    "/v1/a/b",
    "/V1//a",
    "/v1/a%2Fb",
    "/me/app.git/git-receive-pack",
    "/me/b/git-receive-pack",
];
const PATH_PATTERNS: &[&str] = &[
    "/**", "/", "/v1/**", "/v1/*", "/*/a", "/v1/a", "/v1/a*/b", "/me/**",
];
const FILES: &[&str] = &[
    "a",
    "a.key",
    "d/a",
    "d/b.key",
    "d/e/a",
    ".vscode/a",
    ".git/hooks/a",
    "belljar.toml",
];
const FILE_PATTERNS: &[&str] = &[
    "a",
    "/a",
    "*.key",
    "d/",
    "d/*",
    "d/e",
    ".vscode/",
    "*",
    ".git/hooks/",
];

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// Returns a TOML list of generated items, with a length in `lengths`.
fn random_list(
    rng: &mut Rng,
    lengths: std::ops::Range<usize>,
    mut item: impl FnMut(&mut Rng) -> String,
) -> String {
    let items: Vec<String> = (0..rng.usize(lengths)).map(|_| item(rng)).collect();
    format!("[{}]", items.join(", "))
}

/// Returns a TOML list of strings picked from `choices`.
fn random_strings(rng: &mut Rng, lengths: std::ops::Range<usize>, choices: &[&str]) -> String {
    random_list(rng, lengths, |rng| format!("'{}'", pick(rng, choices)))
}

/// Returns a network rule as a TOML inline table.
fn random_rule(rng: &mut Rng, is_allow: bool) -> String {
    let mut keys = vec![format!(
        "host = '{}{}'",
        pick(rng, HOST_PATTERNS),
        pick(rng, PORTS)
    )];
    let limits = [
        format!("methods = {}", random_strings(rng, 1..3, &["GET", "POST"])),
        format!("paths = {}", random_strings(rng, 1..3, PATH_PATTERNS)),
        format!("repos = {}", random_strings(rng, 1..2, &["me/app", "me/*"])),
        format!("push = {}", random_strings(rng, 0..2, &["agent/*", "*"])),
        "private = false".to_owned(),
    ];
    keys.extend(
        limits
            .into_iter()
            .take(if is_allow { 5 } else { 2 })
            .filter(|_| rng.u8(..5) == 0),
    );
    format!("{{ {} }}", keys.join(", "))
}

/// Generates one layer from a random half of all settings and of the `extra` lines. With
/// `with_negations`, some file patterns start with `!`.
fn random_layer(rng: &mut Rng, with_negations: bool, secret: &str, extra: &[String]) -> Document {
    let mut lines = vec![
        format!(
            "network.allow = {}",
            random_list(rng, 0..5, |rng| random_rule(rng, true))
        ),
        format!(
            "network.deny = {}",
            random_list(rng, 0..2, |rng| random_rule(rng, false))
        ),
        format!(
            "network.tunnel = {}",
            random_strings(rng, 0..2, HOST_PATTERNS)
        ),
        format!(
            "network.mode = '{}'",
            pick(rng, &["enforce", "learn", "ask", "permissive"])
        ),
        format!("resources.cpus = {}", rng.u8(1..9)),
        format!("resources.timeout = '{}h'", rng.u8(1..9)),
        format!("image = 'image{}'", rng.u8(..)),
        format!("setup = ['make {}']", rng.u8(..)),
        format!("decoys.files = ['~/{}']", rng.u8(..)),
        format!(
            "secrets.{secret}.hosts = {}",
            random_strings(rng, 1..3, &HOST_PATTERNS[..6])
        ),
    ];
    for key in ["hide", "readonly", "hold", "local", "share"] {
        let pattern = |rng: &mut Rng| {
            format!(
                "'{}{}'",
                if with_negations && rng.u8(..3) == 0 {
                    "!"
                } else {
                    ""
                },
                pick(rng, FILE_PATTERNS)
            )
        };
        lines.push(format!("files.{key} = {}", random_list(rng, 0..3, pattern)));
    }
    lines.extend_from_slice(extra);
    lines.retain(|_| rng.bool());
    Document::parse("generated.toml", &lines.join("\n")).unwrap()
}

fn random_system_policy(rng: &mut Rng, with_negations: bool) -> Document {
    let ceiling = [
        format!(
            "ceiling.allow = {}",
            random_list(rng, 0..6, |rng| random_rule(rng, true))
        ),
        "ceiling.forbid = ['permissive']".to_owned(),
    ];
    random_layer(rng, with_negations, "MACHINE", &ceiling)
}

fn random_layers(rng: &mut Rng, with_negations: [bool; 5]) -> Layers {
    let mut defaults = Resources::default();
    defaults.cpus = Some(2);
    Layers {
        defaults,
        machine: rng
            .bool()
            .then(|| random_system_policy(rng, with_negations[0])),
        user: Some(random_layer(rng, with_negations[1], "T", &[])),
        project: Some(random_layer(rng, with_negations[2], "T", &[])),
        project_trusted: rng.bool(),
        files: vec![random_layer(rng, with_negations[3], "T", &[])],
        flags: random_layer(rng, with_negations[4], "U", &[]),
        ..Layers::default()
    }
}

/// A random connection, or a request if `request` is set.
#[derive(Debug)]
struct Query {
    host: HostName,
    port: u16,
    request: Option<(&'static str, RequestPath)>,
}

/// What a verdict permits, in this order: any traffic, private addresses, a tunnel, traffic that is
/// not HTTP, a push to `main`, and a push to `agent/a`.
type Grants = [bool; 6];

impl Query {
    fn new(rng: &mut Rng) -> Self {
        Self {
            host: pick(rng, HOSTS).parse().unwrap(),
            port: [443, 443, 80, 22, 8080][rng.usize(..5)],
            request: rng.bool().then(|| {
                (
                    pick(rng, &["GET", "POST"]),
                    pick(rng, PATHS).parse().unwrap(),
                )
            }),
        }
    }

    /// Matches one allow rule directly, without the index.
    fn is_allowed_by(&self, rule: &Rule) -> bool {
        if !rule.host.matches(&self.host, self.port) {
            return false;
        }
        if rule.host.ports == Ports::Unstated && ![80, 443].contains(&self.port) {
            return false;
        }
        let Some((method, path)) = &self.request else {
            return true;
        };
        let has_method =
            |methods: &Vec<Method>| methods.iter().any(|each| each.as_str() == *method);
        let has_path = |paths: &Vec<PathPattern>| paths.iter().any(|each| each.matches(path));
        rule.methods.as_ref().is_none_or(has_method) && rule.paths.as_ref().is_none_or(has_path)
    }

    fn verdict(&self, rules: &NetworkRules) -> Verdict {
        match &self.request {
            Some((method, path)) => rules.request(&self.host, self.port, method, path),
            None => rules.connect(&self.host, self.port),
        }
    }

    /// Returns what is permitted in `mode`, if the user answers yes to every question.
    fn grants(&self, rules: &NetworkRules, mode: Mode) -> Grants {
        let allowed = match self.verdict(rules) {
            Verdict::Allow(allowed) => allowed,
            Verdict::NoRule if matches!(mode, Mode::Permissive | Mode::Ask) => rules
                .allow_without_rule(
                    &self.host,
                    self.port,
                    self.request.as_ref().map(|(method, path)| (*method, path)),
                ),
            _ => return Grants::default(),
        };
        let pushes = |name| allowed.git.as_ref().is_none_or(|git| git.allows_push(name));
        [
            true,
            allowed.exact,
            allowed.tunnel,
            !allowed.narrowed,
            pushes("refs/heads/main"),
            pushes("refs/heads/agent/a"),
        ]
    }
}

/// Returns a rank for the disposition of each of [`FILES`]. A higher rank is stricter.
fn file_strictness(policy: &Policy) -> Vec<usize> {
    use Disposition::{Hide, Hold, Local, Mask, Readonly, Share};
    let rules = PathRules::new(&policy.files, false).unwrap();
    let rank = |found| {
        [Share, Mask, Hold, Local, Readonly, Hide]
            .iter()
            .position(|&each| each == found)
            .unwrap()
    };
    FILES
        .iter()
        .map(|file| rank(rules.decide(Path::new(file), false).disposition))
        .collect()
}

/// Runs `property` with each seed. The property returns `None` to skip an invalid policy. Panics
/// unless most seeds give a valid one.
fn for_all(property: impl Fn(u64, &mut Rng) -> Option<()>) {
    let valid = (0..SEEDS)
        .filter(|&seed| property(seed, &mut Rng::with_seed(seed)).is_some())
        .count();
    assert!(valid as u64 > SEEDS / 2, "only {valid} policies were valid");
}

fn resolve(layers: &Layers) -> Option<Policy> {
    Some(Policy::resolve(layers).ok()?.0)
}

#[test]
fn untrusted_project_never_widens() {
    for_all(|seed, rng| {
        let layers = Layers {
            project_trusted: false,
            ..random_layers(rng, [true; 5])
        };
        let with = resolve(&layers)?;
        let without = resolve(&Layers {
            project: None,
            ..layers
        })?;
        let rules_with = NetworkRules::new(&with);
        let rules_without = NetworkRules::new(&without);

        for query in (0..QUERIES).map(|_| Query::new(rng)) {
            let after = query.grants(&rules_with, with.network.mode);
            let before = query.grants(&rules_without, without.network.mode);
            assert!(
                after
                    .iter()
                    .zip(before)
                    .all(|(&after, before)| before || !after),
                "seed {seed}: {query:?}"
            );
        }
        assert!(
            file_strictness(&with)
                .iter()
                .zip(file_strictness(&without))
                .all(|(&after, before)| after >= before),
            "seed {seed}"
        );
        assert!(
            with.resources.cpus.unwrap_or(2) <= without.resources.cpus.unwrap_or(2),
            "seed {seed}"
        );
        assert!(
            without
                .resources
                .timeout
                .is_none_or(|before| with.resources.timeout.unwrap() <= before),
            "seed {seed}"
        );
        let other_fields =
            |policy: Policy| (policy.image, policy.setup, policy.secrets, policy.decoys);
        assert_eq!(other_fields(with), other_fields(without), "seed {seed}");
        Some(())
    });
}

#[test]
fn ceiling_always_applies() {
    for_all(|seed, rng| {
        let machine = random_system_policy(rng, true);
        let policy = resolve(&Layers {
            machine: Some(machine.clone()),
            project_trusted: true,
            ..random_layers(rng, [true; 5])
        })?;
        let mut rules = NetworkRules::new(&policy);
        rules.add_allow("*:*".parse().unwrap(), belljar_policy::Layer::Flags.into());

        // Build an ordinary policy, without a ceiling, from the system policy's hosts and denies.
        let mut limit_policy = Document::default();
        limit_policy.network.deny = machine.network.deny.clone();
        match machine
            .ceiling
            .as_ref()
            .and_then(|ceiling| ceiling.value.allow.clone())
        {
            Some(allow) => limit_policy.network.allow = Some(allow.value),
            None if machine.network.allow.is_some() => {
                limit_policy.network.allow = machine.network.allow.clone();
                limit_policy.secrets = machine.secrets.clone();
            }
            None => limit_policy.allow("*:*".parse::<Rule>().unwrap()),
        }
        limit_policy.files = machine.files.clone();
        limit_policy.files.share = vec!["*".to_owned().into()];
        let limit_policy = resolve(&Layers {
            flags: limit_policy,
            ..Layers::default()
        })
        .unwrap();
        let limit_rules = NetworkRules::new(&limit_policy);
        for query in (0..QUERIES).map(|_| Query::new(rng)) {
            let got = query.grants(&rules, Mode::Permissive);
            let limit = query.grants(&limit_rules, Mode::Enforce);
            // Compare the grants for any traffic and for the two pushes.
            assert!(
                [0, 4, 5].iter().all(|&grant| limit[grant] || !got[grant]),
                "seed {seed}: {query:?}"
            );
        }
        assert!(
            file_strictness(&policy)
                .iter()
                .zip(file_strictness(&limit_policy))
                .all(|(&got, limit)| got >= limit),
            "seed {seed}"
        );
        assert!(
            machine
                .resources
                .cpus
                .is_none_or(|limit| policy.resources.cpus.unwrap() <= limit.value),
            "seed {seed}"
        );
        assert!(
            policy.network.mode != Mode::Permissive
                || policy.forbids(Forbidden::Permissive).is_none(),
            "seed {seed}"
        );
        Some(())
    });
}

/// A printed policy gives the same decisions when it is parsed again.
#[test]
fn to_toml_round_trip() {
    for_all(|seed, rng| {
        let negating = rng.usize(..5);
        let layers = random_layers(rng, std::array::from_fn(|layer| layer == negating));
        let policy = resolve(&layers)?;
        let shown = Document::parse("shown.toml", &policy.to_toml()).unwrap();
        // The ceiling is printed only as comments, so the system policy is passed again.
        let read_back = resolve(&Layers {
            machine: layers.machine,
            files: vec![shown],
            ..Layers::default()
        })
        .unwrap();
        let rules = NetworkRules::new(&policy);
        let rules_read_back = NetworkRules::new(&read_back);
        for query in (0..QUERIES).map(|_| Query::new(rng)) {
            for mode in [Mode::Enforce, Mode::Permissive] {
                assert_eq!(
                    query.grants(&rules, mode),
                    query.grants(&rules_read_back, mode),
                    "seed {seed}: {query:?}"
                );
            }
        }
        assert_eq!(
            file_strictness(&policy),
            file_strictness(&read_back),
            "seed {seed}"
        );
        let other_fields = |policy: Policy| {
            let secrets: Vec<_> = policy
                .secrets
                .into_iter()
                .map(|(name, secret)| (name, secret.source, secret.hosts))
                .collect();
            (
                policy.image,
                policy.setup,
                policy.resources,
                policy.network.mode,
                policy.decoys,
                secrets,
            )
        };
        assert_eq!(other_fields(policy), other_fields(read_back), "seed {seed}");
        Some(())
    });
}

#[test]
fn index_matches_linear_scan() {
    for_all(|seed, rng| {
        let text = format!(
            "network.allow = {}",
            random_list(rng, 1..12, |rng| random_rule(rng, false))
        );
        let policy = resolve(&Layers {
            flags: Document::parse("generated.toml", &text).unwrap(),
            ..Layers::default()
        })?;
        let rules = NetworkRules::new(&policy);
        for query in (0..QUERIES).map(|_| Query::new(rng)) {
            let allow = &policy.network.allow;
            let expected = allow.iter().any(|rule| query.is_allowed_by(&rule.value));
            assert_eq!(
                matches!(query.verdict(&rules), Verdict::Allow(_)),
                expected,
                "seed {seed}: {query:?}"
            );
        }
        Some(())
    });
}
