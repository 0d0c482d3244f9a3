//! What must hold for every policy, tried on hundreds of generated ones.

use std::path::Path;

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{
    Document, Forbidden, HostName, Layers, Mode, NetworkRules, Policy, Ports, RequestPath,
    Resources, Verdict,
};
use fastrand::Rng;

const SEEDS: u64 = 200;
const QUESTIONS: usize = 60;

// Few names, so that rules often meet.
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

fn list(
    rng: &mut Rng,
    lengths: std::ops::Range<usize>,
    mut item: impl FnMut(&mut Rng) -> String,
) -> String {
    let items: Vec<String> = (0..rng.usize(lengths)).map(|_| item(rng)).collect();
    format!("[{}]", items.join(", "))
}

fn words(rng: &mut Rng, lengths: std::ops::Range<usize>, choices: &[&str]) -> String {
    list(rng, lengths, |rng| format!("'{}'", pick(rng, choices)))
}

fn rule(rng: &mut Rng, is_allow: bool) -> String {
    let mut keys = vec![format!(
        "host = '{}{}'",
        pick(rng, HOST_PATTERNS),
        pick(rng, PORTS)
    )];
    let limits = [
        format!("methods = {}", words(rng, 1..3, &["GET", "POST"])),
        format!("paths = {}", words(rng, 1..3, PATH_PATTERNS)),
        format!("repos = {}", words(rng, 1..2, &["me/app", "me/*"])),
        format!("push = {}", words(rng, 0..2, &["agent/*", "*"])),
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

/// One layer. `negates` lets its file patterns take each other back.
fn layer(rng: &mut Rng, negates: bool, secret: &str, extra: &[String]) -> Document {
    let mut lines = vec![
        format!("network.allow = {}", list(rng, 0..5, |rng| rule(rng, true))),
        format!("network.deny = {}", list(rng, 0..2, |rng| rule(rng, false))),
        format!("network.tunnel = {}", words(rng, 0..2, HOST_PATTERNS)),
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
            words(rng, 1..3, &HOST_PATTERNS[..6])
        ),
    ];
    for key in ["hide", "readonly", "hold", "local", "share"] {
        let pattern = |rng: &mut Rng| {
            format!(
                "'{}{}'",
                if negates && rng.u8(..3) == 0 { "!" } else { "" },
                pick(rng, FILE_PATTERNS)
            )
        };
        lines.push(format!("files.{key} = {}", list(rng, 0..3, pattern)));
    }
    lines.extend_from_slice(extra);
    lines.retain(|_| rng.bool());
    Document::parse("generated.toml", &lines.join("\n")).unwrap()
}

fn machine(rng: &mut Rng, negates: bool) -> Document {
    let ceiling = [
        format!("ceiling.allow = {}", list(rng, 0..6, |rng| rule(rng, true))),
        "ceiling.forbid = ['permissive']".to_owned(),
    ];
    layer(rng, negates, "MACHINE", &ceiling)
}

fn all_layers(rng: &mut Rng, negates: [bool; 5]) -> Layers {
    let mut defaults = Resources::default();
    defaults.cpus = Some(2);
    Layers {
        defaults,
        machine: rng.bool().then(|| machine(rng, negates[0])),
        user: Some(layer(rng, negates[1], "T", &[])),
        project: Some(layer(rng, negates[2], "T", &[])),
        project_trusted: rng.bool(),
        files: vec![layer(rng, negates[3], "T", &[])],
        flags: layer(rng, negates[4], "U", &[]),
        ..Layers::default()
    }
}

#[derive(Debug)]
struct Question {
    host: HostName,
    port: u16,
    request: Option<(&'static str, RequestPath)>,
}

/// Whether an answer allows each of: passing at all, private addresses, a
/// tunnel, bytes that are not HTTP, and pushes to two refs.
type Grants = [bool; 6];

impl Question {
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

    fn verdict(&self, rules: &NetworkRules) -> Verdict {
        match &self.request {
            Some((method, path)) => rules.request(&self.host, self.port, method, path),
            None => rules.connect(&self.host, self.port),
        }
    }

    /// What gets through if the mode, or a user who says yes to everything, lifts all that it can.
    fn grants(&self, rules: &NetworkRules, mode: Mode) -> Grants {
        let terms = match self.verdict(rules) {
            Verdict::Allow(terms) => terms,
            Verdict::NoRule if matches!(mode, Mode::Permissive | Mode::Ask) => rules.unruled(
                &self.host,
                self.port,
                self.request.as_ref().map(|(method, path)| (*method, path)),
            ),
            _ => return Grants::default(),
        };
        let pushes = |name| terms.git.as_ref().is_none_or(|git| git.allows_push(name));
        [
            true,
            terms.exact,
            terms.tunnel,
            !terms.narrowed,
            pushes("refs/heads/main"),
            pushes("refs/heads/agent/a"),
        ]
    }
}

fn strictness(policy: &Policy) -> Vec<usize> {
    use Disposition::{Hide, Hold, Local, Readonly, Share};
    let rules = PathRules::new(&policy.files, false).unwrap();
    let rank = |found| {
        [Share, Hold, Local, Readonly, Hide]
            .iter()
            .position(|&each| each == found)
            .unwrap()
    };
    FILES
        .iter()
        .map(|file| rank(rules.decide(Path::new(file), false).disposition))
        .collect()
}

/// Runs `property` on each seed, which it may turn down, and insists that most are not.
fn for_all(property: impl Fn(u64, &mut Rng) -> Option<()>) {
    let tried = (0..SEEDS)
        .filter(|&seed| property(seed, &mut Rng::with_seed(seed)).is_some())
        .count();
    assert!(tried as u64 > SEEDS / 2, "only {tried} policies were valid");
}

fn resolve(layers: &Layers) -> Option<Policy> {
    Some(Policy::resolve(layers).ok()?.0)
}

#[test]
fn an_untrusted_project_never_turns_a_denial_into_an_allow() {
    for_all(|seed, rng| {
        let layers = Layers {
            project_trusted: false,
            ..all_layers(rng, [true; 5])
        };
        let (with, without) = (
            resolve(&layers)?,
            resolve(&Layers {
                project: None,
                ..layers
            })?,
        );
        let (rules_with, rules_without) = (NetworkRules::new(&with), NetworkRules::new(&without));
        for question in (0..QUESTIONS).map(|_| Question::new(rng)) {
            let after = question.grants(&rules_with, with.network.mode);
            let before = question.grants(&rules_without, without.network.mode);
            assert!(
                after
                    .iter()
                    .zip(before)
                    .all(|(&after, before)| before || !after),
                "seed {seed}: {question:?}"
            );
        }
        assert!(
            strictness(&with)
                .iter()
                .zip(strictness(&without))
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
        let rest = |policy: Policy| (policy.image, policy.setup, policy.secrets, policy.decoys);
        assert_eq!(rest(with), rest(without), "seed {seed}");
        Some(())
    });
}

#[test]
fn nothing_lifts_the_ceiling() {
    for_all(|seed, rng| {
        let machine = machine(rng, true);
        let policy = resolve(&Layers {
            machine: Some(machine.clone()),
            project_trusted: true,
            ..all_layers(rng, [true; 5])
        })?;
        let mut rules = NetworkRules::new(&policy);
        rules.add_allow("*:*".parse().unwrap(), belljar_policy::Layer::Flags.into());

        // The machine's hosts and denies as an ordinary policy, which knows nothing of ceilings.
        let mut most = Document::default();
        most.network.deny = machine.network.deny.clone();
        match machine
            .ceiling
            .as_ref()
            .and_then(|ceiling| ceiling.value.allow.clone())
        {
            Some(allow) => most.network.allow = Some(allow.value),
            None if machine.network.allow.is_some() => {
                (most.network.allow, most.secrets) =
                    (machine.network.allow.clone(), machine.secrets.clone());
            }
            None => most.allow("*:*".parse::<belljar_policy::Rule>().unwrap()),
        }
        most.files = machine.files.clone();
        most.files.share = vec!["*".to_owned().into()];
        let most = resolve(&Layers {
            flags: most,
            ..Layers::default()
        })
        .unwrap();
        let most_rules = NetworkRules::new(&most);
        for question in (0..QUESTIONS).map(|_| Question::new(rng)) {
            let (got, limit) = (
                question.grants(&rules, Mode::Permissive),
                question.grants(&most_rules, Mode::Enforce),
            );
            assert!(
                [0, 4, 5].iter().all(|&grant| limit[grant] || !got[grant]),
                "seed {seed}: {question:?}"
            );
        }
        assert!(
            strictness(&policy)
                .iter()
                .zip(strictness(&most))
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

#[test]
fn what_is_shown_decides_the_same_when_it_is_read_back() {
    for_all(|seed, rng| {
        let negating = rng.usize(..5);
        let layers = all_layers(rng, std::array::from_fn(|layer| layer == negating));
        let policy = resolve(&layers)?;
        let shown = Document::parse("shown.toml", &policy.to_toml()).unwrap();
        // The ceiling is shown in comments: it stays with the machine.
        let read_back = resolve(&Layers {
            machine: layers.machine,
            files: vec![shown],
            ..Layers::default()
        })
        .unwrap();
        let (rules, rules_read_back) = (NetworkRules::new(&policy), NetworkRules::new(&read_back));
        for question in (0..QUESTIONS).map(|_| Question::new(rng)) {
            for mode in [Mode::Enforce, Mode::Permissive] {
                assert_eq!(
                    question.grants(&rules, mode),
                    question.grants(&rules_read_back, mode),
                    "seed {seed}: {question:?}"
                );
            }
        }
        assert_eq!(strictness(&policy), strictness(&read_back), "seed {seed}");
        let rest = |policy: Policy| {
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
        assert_eq!(rest(policy), rest(read_back), "seed {seed}");
        Some(())
    });
}

#[test]
fn the_index_finds_what_trying_each_rule_would() {
    for_all(|seed, rng| {
        let text = format!(
            "network.allow = {}",
            list(rng, 1..12, |rng| rule(rng, false))
        );
        let policy = resolve(&Layers {
            flags: Document::parse("generated.toml", &text).unwrap(),
            ..Layers::default()
        })?;
        let rules = NetworkRules::new(&policy);
        for question in (0..QUESTIONS).map(|_| Question::new(rng)) {
            let expected = policy
                .network
                .allow
                .iter()
                .map(|rule| &rule.value)
                .any(|rule| {
                    rule.host.matches(&question.host, question.port)
                        && (rule.host.ports != Ports::Unstated
                            || [80, 443].contains(&question.port))
                        && question.request.as_ref().is_none_or(|(method, path)| {
                            rule.methods
                                .as_ref()
                                .is_none_or(|list| list.iter().any(|each| each.as_str() == *method))
                                && rule
                                    .paths
                                    .as_ref()
                                    .is_none_or(|list| list.iter().any(|each| each.matches(path)))
                        })
                });
            assert_eq!(
                matches!(question.verdict(&rules), Verdict::Allow(_)),
                expected,
                "seed {seed}: {question:?}"
            );
        }
        Some(())
    });
}
