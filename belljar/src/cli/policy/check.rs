//! `belljar policy check`: puts a question to the code that enforces the policy.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use belljar::policy::paths::{Disposition, PathRules};
use belljar::policy::{
    HostName, HostPattern, Method, Mode, NetworkRules, Origin, Policy, Ports, RequestPath, RuleRef,
    Verdict,
};
use belljar::{Dirs, config, egress, messages, printable};
use clap::Args;
use serde::Serialize;

use crate::flags::{RecipeFlag, SandboxFlags};
use crate::output;

#[derive(Args)]
pub struct Check {
    /// A URL, or HOST[:PORT] for a connection
    #[arg(required_unless_present = "path", conflicts_with = "path")]
    url: Option<String>,
    /// Ask about this file or directory. It is allowed if the guest can see and write it
    #[arg(long)]
    path: Option<PathBuf>,
    /// The request's method
    #[arg(long, short = 'X', default_value = "GET", conflicts_with = "path")]
    method: Method,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    recipe: RecipeFlag,
    #[command(flatten)]
    options: SandboxFlags,
}

#[derive(Serialize)]
struct Answer {
    /// `allow`, `deny`, or `hold` for a connection that would wait for the user.
    decision: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    disposition: Option<Disposition>,
    /// The rule that decides, or the reason where none does.
    rule: String,
    origin: Option<Origin>,
}

impl Answer {
    fn because(decision: &'static str, reason: impl ToString) -> Self {
        Self {
            decision,
            disposition: None,
            rule: reason.to_string(),
            origin: None,
        }
    }

    fn by(decision: &'static str, rule: RuleRef) -> Self {
        Self {
            origin: Some(rule.origin),
            ..Self::because(decision, rule.text)
        }
    }
}

impl Check {
    pub fn run(self, dirs: &Dirs) -> Result<u8> {
        let plan = super::plan(&self.options, &self.recipe, dirs)?;
        let path_rules = plan.path_rules()?;
        for line in messages::policy_notices(&plan.notices) {
            output::say(&line);
        }
        let answer = match &self.path {
            Some(path) => file(&path_rules, &plan.spec.workspace, path),
            None => network(
                &plan.spec.policy,
                self.url.as_deref().unwrap_or_default(),
                &self.method,
            )?,
        };
        if self.json {
            output::json(&answer)?;
        } else {
            let verdict = match (answer.disposition, answer.decision) {
                (Some(disposition), _) => disposition.to_string(),
                (None, "allow") => "allowed".into(),
                (None, "hold") => "held".into(),
                (None, _) => "denied".into(),
            };
            let origin = answer
                .origin
                .as_ref()
                .map(|origin| format!(" ({origin})"))
                .unwrap_or_default();
            output::line(format!("{verdict}: {}{origin}", printable(&answer.rule)))?;
        }
        Ok(u8::from(answer.decision != "allow"))
    }
}

/// The host, the port and, for HTTP, the path as it was typed: tidying it would hide a refusal.
fn target(text: &str) -> Result<(HostName, u16, Option<String>)> {
    let text = text.trim();
    let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
    let rest = rest.split('#').next().unwrap_or(rest);
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (usual_port, is_http) = match scheme.to_ascii_lowercase().as_str() {
        "" => (Some(443), !path.is_empty()),
        "https" | "wss" => (Some(443), true),
        "http" | "ws" => (Some(80), true),
        "ssh" => (Some(22), false),
        _ => (None, false),
    };
    let pattern: HostPattern = authority.rsplit('@').next().unwrap_or(authority).parse()?;
    let port = match pattern.ports {
        Ports::One(port) => Some(port),
        Ports::Unstated => usual_port,
        Ports::Range(..) | Ports::Any => None,
    };
    let (Some(host), Some(port)) = (pattern.exact(), port) else {
        bail!(
            "`{pattern}` is not one host and port. Write a URL such as https://example.com/, or HOST:PORT"
        );
    };
    let slash = if path.starts_with('/') { "" } else { "/" };
    Ok((
        host.clone(),
        port,
        is_http.then(|| format!("{slash}{path}")),
    ))
}

fn network(policy: &Policy, text: &str, method: &Method) -> Result<Answer> {
    let (host, port, path) = target(text)?;
    let rules = NetworkRules::new(policy);
    // Like the proxy, look at the path only where some rule does.
    let verdict = match path
        .filter(|_| rules.has_narrowed_rule(&host))
        .as_deref()
        .map(RequestPath::parse)
    {
        Some(Ok(path)) => rules.request(&host, port, method.as_str(), &path),
        Some(Err(error)) => return Ok(Answer::because("deny", error)),
        None => rules.connect(&host, port),
    };
    let (answer, exact) = match (verdict, policy.network.mode) {
        (Verdict::Deny(rule), _) => return Ok(Answer::by("deny", rule)),
        (Verdict::NoRule, Mode::Enforce | Mode::Learn) => {
            let pattern = HostPattern::for_connection(&host, port);
            return Ok(Answer::because(
                "deny",
                format!("no rule allows it. To allow it: --allow {pattern}"),
            ));
        }
        (Verdict::Allow(terms), _) => (Answer::by("allow", terms.rule), terms.exact),
        (Verdict::NoRule, mode) => {
            let decision = if mode == Mode::Ask { "hold" } else { "allow" };
            let origin = policy.origins.get("network.mode").cloned();
            (
                Answer {
                    origin,
                    ..Answer::because(decision, format!("mode {mode}"))
                },
                false,
            )
        }
    };
    // A name is not looked up here, so only an address that is given as one can be checked.
    let Some(ip) = host.ip() else {
        return Ok(answer);
    };
    let refusal = egress::refused_address(ip, exact).context("cannot list the host's addresses")?;
    Ok(refusal.map_or(answer, |reason| {
        Answer::because("deny", format!("{host} is {reason}"))
    }))
}

fn file(rules: &PathRules, workspace: &Path, path: &Path) -> Answer {
    let Some(inside) = config::in_workspace(workspace, path) else {
        return Answer::because("deny", "it is outside the workspace, and so outside the VM");
    };
    let is_dir =
        workspace.join(&inside).is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
    let found = rules.decide(&inside, is_dir);
    let decision = if matches!(found.disposition, Disposition::Hide | Disposition::Readonly) {
        "deny"
    } else {
        "allow"
    };
    let answer = match (found.rule, found.reason) {
        (Some(rule), _) => Answer::by(
            decision,
            RuleRef {
                text: rule.pattern.clone(),
                origin: rule.origin.clone(),
            },
        ),
        (None, Some(reason)) => Answer::because(decision, format!("by default, since {reason}")),
        (None, None) => Answer::because(decision, "no rule covers it"),
    };
    Answer {
        disposition: Some(found.disposition),
        ..answer
    }
}
