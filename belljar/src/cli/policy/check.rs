//! `belljar policy check`: evaluates a URL or a path with the code that enforces the policy.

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

use crate::command_error::CommandError;
use crate::flags::{RecipeFlag, SandboxFlags};
use crate::output;

#[derive(Args)]
pub struct Check {
    /// The URL to check, or HOST[:PORT] to check a connection
    #[arg(required_unless_present = "path", conflicts_with = "path")]
    url: Option<String>,
    /// Check this file or directory instead. It counts as allowed if the guest can see and write it
    #[arg(long)]
    path: Option<PathBuf>,
    /// The HTTP method of the request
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

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Decision {
    Allow,
    Deny,
    /// The connection would wait for the user's answer.
    Hold,
}

/// The result of a check, as `--json` prints it.
#[derive(Serialize)]
struct Answer {
    decision: Decision,
    /// Whether the guest sees the path, and where its writes go. Present only for a path.
    #[serde(skip_serializing_if = "Option::is_none")]
    disposition: Option<Disposition>,
    /// The rule that matched, or the reason for the decision if no rule did.
    rule: String,
    /// Where the rule is defined.
    origin: Option<Origin>,
}

impl Answer {
    fn with_reason(decision: Decision, reason: impl ToString) -> Self {
        Self {
            decision,
            disposition: None,
            rule: reason.to_string(),
            origin: None,
        }
    }

    fn with_rule(decision: Decision, rule: RuleRef) -> Self {
        Self {
            origin: Some(rule.origin),
            ..Self::with_reason(decision, rule.text)
        }
    }

    /// Returns the line to print without `--json`.
    fn to_line(&self) -> String {
        let verdict = match (self.disposition, self.decision) {
            (Some(disposition), _) => disposition.to_string(),
            (None, Decision::Allow) => "allowed".into(),
            (None, Decision::Hold) => "held".into(),
            (None, Decision::Deny) => "denied".into(),
        };
        let rule = printable(&self.rule);
        match &self.origin {
            Some(origin) => format!("{verdict}: {rule} ({origin})"),
            None => format!("{verdict}: {rule}"),
        }
    }
}

impl Check {
    /// Prints the decision for the URL or the path, with the rule that made it. Starts no sandbox
    /// and makes no connection.
    ///
    /// Returns the exit code: 0 if it is allowed, and 1 if it is denied or would wait for the user.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let plan = super::plan(&self.options, &self.recipe, dirs).await?;
        for line in messages::policy_notices(&plan.notices) {
            output::message(&line);
        }

        let answer = match &self.path {
            Some(path) => {
                let workspace = &plan.spec.workspace;
                let path = crate::workspace::resolve_path(Some(workspace), path);
                check_path(&plan.path_rules()?, workspace, &path)
            }
            None => {
                // clap requires a URL when there is no path.
                let target = Target::parse(self.url.as_deref().unwrap_or_default())?;
                check_network(&plan.spec.policy, target, &self.method)?
            }
        };
        if self.json {
            output::json(&answer)?;
        } else {
            output::line(answer.to_line())?;
        }
        Ok(if answer.decision == Decision::Allow {
            0
        } else {
            1
        })
    }
}

/// The destination of the connection or request to check.
struct Target {
    host: HostName,
    port: u16,
    /// The path of an HTTP request, as it was typed. Normalizing it would hide a refusal.
    path: Option<String>,
}

impl Target {
    /// Parses a URL or `HOST[:PORT]`. Fails unless that names exactly one host and one port.
    fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let rest = rest.split('#').next().unwrap_or(rest);
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (default_port, is_http) = match scheme.to_ascii_lowercase().as_str() {
            "" => (Some(443), !path.is_empty()),
            "https" | "wss" => (Some(443), true),
            "http" | "ws" => (Some(80), true),
            "ssh" => (Some(22), false),
            _ => (None, false),
        };

        let host_and_port = authority.rsplit('@').next().unwrap_or(authority);
        let pattern: HostPattern = host_and_port.parse()?;
        let port = match pattern.ports {
            Ports::One(port) => Some(port),
            Ports::Unstated => default_port,
            Ports::Range(..) | Ports::Any => None,
        };
        let (Some(host), Some(port)) = (pattern.exact(), port) else {
            let message = format!(
                "`{pattern}` is not one host and port. Write a URL such as https://example.com/, \
                 or HOST:PORT"
            );
            bail!(CommandError::new("check_target_invalid", message));
        };

        let slash = if path.starts_with('/') { "" } else { "/" };
        Ok(Self {
            host: host.clone(),
            port,
            path: is_http.then(|| format!("{slash}{path}")),
        })
    }
}

/// Returns what the proxy would do with a connection or request to `target`.
fn check_network(policy: &Policy, target: Target, method: &Method) -> Result<Answer> {
    let Target { host, port, path } = target;
    let rules = NetworkRules::new(policy);
    let mut encoded_slash = None;
    // Like the proxy, look at the path only if a rule for this host restricts requests.
    let verdict = match path {
        Some(path) if rules.has_narrowed_rule(&host) => match RequestPath::parse(&path) {
            Ok(path) => {
                encoded_slash = rules.encoded_slash(&host, port, method.as_str(), &path);
                rules.request(&host, port, method.as_str(), &path)
            }
            Err(error) => return Ok(Answer::with_reason(Decision::Deny, error)),
        },
        _ => rules.connect(&host, port),
    };

    let mut is_exact_rule = false;
    let answer = match verdict {
        Verdict::Deny(rule) => Answer::with_rule(Decision::Deny, rule),
        Verdict::NoRule => match (answer_without_rule(policy, &host, port), encoded_slash) {
            (answer, Some(miss)) if answer.decision == Decision::Deny => {
                let rule = &miss.matching_rule;
                let reason = format!("{miss}. To allow it: add the rule {rule}");
                Answer::with_reason(Decision::Deny, reason)
            }
            (answer, _) => answer,
        },
        Verdict::Allow(terms) => {
            is_exact_rule = terms.exact;
            Answer::with_rule(Decision::Allow, terms.rule)
        }
    };

    // The proxy also refuses some addresses. No name is resolved here, so this checks only a host
    // that is written as an address.
    if answer.decision != Decision::Deny
        && let Some(ip) = host.ip()
    {
        let refusal = egress::refused_address(ip, is_exact_rule).with_context(|| {
            CommandError::new(
                "host_addresses_unavailable",
                "cannot list the host's addresses",
            )
        })?;
        if let Some(reason) = refusal {
            return Ok(Answer::with_reason(
                Decision::Deny,
                format!("{host} is {reason}"),
            ));
        }
    }
    Ok(answer)
}

/// Returns what the network mode does with a connection that no rule matches.
fn answer_without_rule(policy: &Policy, host: &HostName, port: u16) -> Answer {
    let mode = policy.network.mode;
    if matches!(mode, Mode::Enforce | Mode::Learn) {
        let pattern = HostPattern::for_connection(host, port);
        let reason = format!("no rule allows it. To allow it: --allow {pattern}");
        return Answer::with_reason(Decision::Deny, reason);
    }
    let decision = if mode == Mode::Ask {
        Decision::Hold
    } else {
        Decision::Allow
    };
    Answer {
        origin: policy.origins.get("network.mode").cloned(),
        ..Answer::with_reason(decision, format!("mode {mode}"))
    }
}

/// Returns the disposition of `path`, and the rule that sets it. A path counts as denied if it is
/// hidden, read-only or outside the workspace.
fn check_path(rules: &PathRules, workspace: &Path, path: &Path) -> Answer {
    let Some(relative) = config::in_workspace(workspace, path) else {
        let reason = "it is outside the workspace, and so outside the VM";
        return Answer::with_reason(Decision::Deny, reason);
    };
    let is_dir =
        workspace.join(&relative).is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
    let found = rules.decide(&relative, is_dir);

    let decision = match found.disposition {
        Disposition::Hide | Disposition::Readonly => Decision::Deny,
        _ => Decision::Allow,
    };
    let rule = match (found.rule, found.reason) {
        (Some(rule), _) => rule.pattern.clone(),
        (None, Some(reason)) => format!("by default, since {reason}"),
        (None, None) if found.disposition == Disposition::Mask => {
            "by default, since such files have secrets".into()
        }
        (None, None) => "no rule covers it".into(),
    };
    Answer {
        decision,
        disposition: Some(found.disposition),
        rule,
        origin: found.rule.map(|rule| rule.origin.clone()),
    }
}
