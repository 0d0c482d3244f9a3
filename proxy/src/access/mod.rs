//! Decides whether a connection or request is allowed. The rules decide first, and the mode decides
//! when no rule matches.
//!
//! Two of the policy's terms recur here. A narrowed rule is limited to methods, paths or git refs,
//! so the proxy must read the host's HTTP. The ceiling is the limit that the system policy sets on
//! all other rules.

mod ask;
mod download_record;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use belljar_policy::packages::Download;
use belljar_policy::{
    Allowed, HostName, HostPattern, Layer, Mode, NetworkRules, Origin, Ports, Removal, RequestPath,
    Rule, RuleRef, Verdict,
};
use hyper::http::request;
use tokio::sync::watch;

use crate::audit::{AuditLog, Decision, Kind, Record};
use crate::config::Config;
use crate::error::Error;
use crate::lock;
use crate::refusal::Refusal;
use crate::target::{AddressScope, HTTPS_PORT, Target};
pub use ask::Answer;
use ask::Questions;
use download_record::DownloadRecord;

/// One sandbox's network rules and mode. Allow rules can be added while the sandbox runs.
pub(crate) struct AccessControl {
    sandbox: String,
    mode: Mode,
    rules: Mutex<NetworkRules>,
    /// The hosts of the allow rules that have been removed.
    removed: watch::Sender<Vec<HostPattern>>,
    questions: Questions,
    download_record: Option<DownloadRecord>,
    log: Arc<AuditLog>,
}

/// Permission for a connection or request to proceed.
pub(crate) struct Permission {
    /// The conditions of the permission, such as the limits on a git push.
    pub terms: Allowed,
    /// Whether the mode or the user gave the permission, and not a rule.
    no_rule: bool,
}

impl Permission {
    /// Returns whether the allowed name may resolve to private addresses, or only to public ones.
    pub fn address_scope(&self) -> AddressScope {
        if self.terms.exact {
            AddressScope::Private
        } else {
            AddressScope::Public
        }
    }

    /// Returns the audit record `attempt` with the rule that allowed it, or marked as having no
    /// rule.
    pub fn annotate(&self, mut attempt: Record) -> Record {
        attempt.no_rule = self.no_rule;
        attempt.rule = if self.no_rule {
            None
        } else {
            Some(self.terms.rule.to_string())
        };
        attempt
    }
}

/// The connection or request that is being decided on.
#[derive(Clone)]
struct Subject {
    target: Target,
    /// The method and path. They are present only if some rule for the host looks at them.
    request: Option<(String, RequestPath)>,
}

impl Subject {
    /// Returns the subject for a whole connection, which has no method or path.
    fn connection(target: &Target) -> Self {
        Self {
            target: target.clone(),
            request: None,
        }
    }
}

impl AccessControl {
    pub fn new(config: &Config, log: Arc<AuditLog>) -> Self {
        let mut rules = NetworkRules::new(&config.policy);
        let download_record = config.download_record.clone().map(DownloadRecord::new);
        for download in download_record.iter().flat_map(DownloadRecord::read) {
            rules.add_download(download, &Layer::User.into());
        }
        Self {
            sandbox: config.sandbox.clone(),
            mode: config.policy.network.mode,
            removed: watch::Sender::default(),
            rules: Mutex::new(rules),
            download_record,
            questions: Questions::new(config.limits.answer),
            log,
        }
    }

    /// Returns whether the host has a secret or a narrowed rule. Such a host may only be sent HTTP,
    /// on any port.
    pub fn requires_http(&self, target: &Target) -> bool {
        self.permission_without_rule(&Subject::connection(target))
            .terms
            .narrowed
    }

    /// Returns the refusal for a connection, if it would be refused without asking the user.
    pub fn connection_refusal(&self, target: &Target) -> Option<Refusal> {
        self.decide(&Subject::connection(target)).err()
    }

    /// Returns whether a connection would have to wait for the user's answer.
    pub fn must_ask(&self, target: &Target) -> bool {
        matches!(self.decide(&Subject::connection(target)), Ok(None))
    }

    /// Returns the permission to look up the records of type `type_name` for `host`, or its
    /// refusal. No client waits long enough for the user to be asked.
    pub fn check_lookup(&self, host: &HostName, type_name: &str) -> Result<Permission, Refusal> {
        let target = Target {
            host: host.clone(),
            port: HTTPS_PORT,
        };
        let verdict = lock(&self.rules).lookup(host);
        match verdict {
            Verdict::Allow(terms) => Ok(Permission {
                terms,
                no_rule: false,
            }),
            Verdict::Deny(rule) => Err(Refusal::denied(&rule)),
            Verdict::NoRule if self.mode == Mode::Permissive => {
                Ok(self.permission_without_rule(&Subject::connection(&target)))
            }
            Verdict::NoRule => {
                let reason =
                    format!("a DNS query for {type_name} needs a rule with this exact name");
                Err(Refusal::no_rule(reason, &self.sandbox, &target))
            }
        }
    }

    /// Returns the deny rule that covers an address, whichever name resolved to it.
    pub fn denies_address(&self, ip: IpAddr, port: u16) -> Option<RuleRef> {
        lock(&self.rules).denies_address(ip, port)
    }

    /// Returns the deny rule or ceiling that covers a port of the host's loopback.
    pub fn denies_loopback(&self, port: u16) -> Option<RuleRef> {
        match lock(&self.rules).connect(&IpAddr::from(Ipv4Addr::LOCALHOST).into(), port) {
            Verdict::Deny(denial) => Some(denial),
            Verdict::Allow(_) | Verdict::NoRule => None,
        }
    }

    /// Returns whether a rule, and not just the mode, allows a connection.
    pub fn has_rule_for(&self, target: &Target) -> bool {
        matches!(
            self.verdict(&Subject::connection(target)),
            Verdict::Allow(_)
        )
    }

    /// Returns a refusal if a deny rule or the ceiling covers the request, or if the rules need its
    /// path and the path is ambiguous. This is the check for the proxy's own requests, which need
    /// no allow rule.
    pub fn request_denial(&self, target: &Target, head: &request::Parts) -> Option<Refusal> {
        let subject = match self.subject(target, head) {
            Ok(subject) => subject,
            Err(refusal) => return Some(refusal),
        };
        match self.verdict(&subject) {
            Verdict::Allow(_) | Verdict::NoRule => None,
            Verdict::Deny(rule) => Some(Refusal::denied(&rule)),
        }
    }

    /// Returns whether TLS to `target` is forwarded without being decrypted.
    pub fn tunnels(&self, target: &Target) -> bool {
        self.permission_without_rule(&Subject::connection(target))
            .terms
            .tunnel
    }

    /// Returns the permission for a connection, or its refusal. In `ask` mode, this may wait for
    /// the user. The caller records the outcome in the audit log.
    pub async fn check_connection(&self, target: &Target) -> Result<Permission, Refusal> {
        let subject = Subject::connection(target);
        match self.decide(&subject)? {
            Some(permission) => Ok(permission),
            None => self.ask(&subject, Record::at(Kind::Connect, target)).await,
        }
    }

    /// Returns the permission for a request, or its refusal. In `ask` mode, this may wait for the
    /// user. The caller records the outcome in the audit log.
    ///
    /// `granted` remembers the user's approval for the request's connection. An answer of "once"
    /// covers the whole connection, unless the host's rules look at methods and paths.
    pub async fn check_request(
        &self,
        target: &Target,
        head: &request::Parts,
        granted: &AtomicBool,
    ) -> Result<Permission, Refusal> {
        let subject = self.subject(target, head)?;
        match self.decide(&subject)? {
            Some(permission) => Ok(permission),
            None if subject.request.is_none() && granted.load(Relaxed) => {
                Ok(self.permission_without_rule(&subject))
            }
            None => {
                let permission = self.ask(&subject, Record::request(target, head)).await?;
                granted.store(true, Relaxed);
                Ok(permission)
            }
        }
    }

    /// Adds an allow rule, records it in the audit log, and releases the waiting traffic that the
    /// rule matches. Fails if the rule is for a single host that a deny rule or the ceiling covers.
    pub fn allow(&self, rule: Rule) -> Result<(), Error> {
        self.check_not_denied(&rule)?;
        let text = format!("allow {rule}");
        lock(&self.rules).add_allow(rule, Layer::Flags.into());
        self.announce_rule(text);
        Ok(())
    }

    /// Removes an allow rule, records that in the audit log, and ends the connections that relied
    /// on it.
    pub fn remove_allow(&self, rule: &Rule) -> Removal {
        let removal = lock(&self.rules).remove_allow(rule);
        if removal.was_found {
            self.announce_rule(format!("remove allow {rule}"));
            self.removed
                .send_modify(|removed| removed.push(rule.host.clone()));
        }
        removal
    }

    /// Returns how many allow rules have been removed so far.
    pub fn removal_count(&self) -> usize {
        self.removed.borrow().len()
    }

    /// Waits until a rule for `target`'s host is removed, and no other rule allows the connection.
    /// The first `earlier` removals do not count.
    pub async fn wait_for_revocation(&self, target: &Target, earlier: usize) {
        let mut removed = self.removed.subscribe();
        let revoked = removed.wait_for(|removed| {
            let mut later = removed.iter().skip(earlier);
            later.any(|it| it.hosts.matches(&target.host)) && !self.has_rule_for(target)
        });
        // The sender is part of `self`, so it is never dropped first.
        _ = revoked.await;
    }

    /// Like [`allow`](Self::allow), for a host that the secret `name` has been bound to.
    pub fn add_secret_host(&self, name: &str, host: &HostPattern) {
        lock(&self.rules).add_secret_host(host, &Layer::Flags.into());
        self.announce_rule(format!("secret {name} for {host}"));
    }

    /// Fails if `rule` is for a single host that a deny rule or the ceiling covers.
    pub fn check_not_denied(&self, rule: &Rule) -> Result<(), Error> {
        match self.overriding_denial(rule) {
            Some(denial) => Err(Error::Denied {
                rule: rule.to_string(),
                by: denial.to_string(),
            }),
            None => Ok(()),
        }
    }

    /// Records a new rule in the audit log, and releases the waiting traffic that it matches.
    fn announce_rule(&self, text: String) {
        self.log.record(Record {
            rule: Some(text),
            ..Record::new(Kind::Rule, Decision::Allow)
        });
        self.questions
            .withdraw_if(|subject| self.verdict(subject) != Verdict::NoRule);
    }

    /// Allows the downloads that a package index linked to. `origin` is that of the index's rule.
    pub fn allow_downloads(&self, downloads: impl IntoIterator<Item = Download>, origin: &Origin) {
        for download in downloads {
            lock(&self.rules).add_download(download, origin);
        }
    }

    /// Like [`allow_downloads`](Self::allow_downloads), for the links in a page that the guest may
    /// keep in a cache. Later runs allow them too.
    pub fn allow_listed_downloads(&self, downloads: Vec<Download>, origin: &Origin) {
        for download in downloads {
            let is_new = lock(&self.rules).add_download(download.clone(), origin);
            if is_new && let Some(record) = &self.download_record {
                record.add(&download);
            }
        }
    }

    /// Returns the audit records of the traffic that waits for the user's answer, oldest first.
    pub fn held(&self) -> Vec<Record> {
        self.questions.held()
    }

    /// Delivers the user's answer. "Always" also adds an allow rule, if a rule can express the
    /// traffic. Fails if the question is not waiting, or if that rule cannot be added.
    pub fn answer(&self, question: u64, answer: Answer) -> Result<(), Error> {
        let subject = self
            .questions
            .answer(question, answer)
            .ok_or(Error::NoQuestion(question))?;
        if answer != Answer::Always {
            return Ok(());
        }
        match self.rule_for(&subject) {
            Some(rule) => self.allow(rule),
            None => Ok(()),
        }
    }

    /// Returns the rule that an answer of "always" adds: one for the method and path if the host
    /// already has a narrowed allow rule, or else one for the whole host. Returns `None` if no rule
    /// can express the method or path.
    fn rule_for(&self, subject: &Subject) -> Option<Rule> {
        let whole_host = Rule::from(subject.target.pattern());
        match &subject.request {
            // The host has a narrowed rule, whose limits a rule for the whole host would lift.
            Some((method, path)) if self.has_rule_for(&subject.target) => {
                // In a rule, a `*` from the guest's path would become a wildcard.
                if path.loose_form().contains('*') {
                    return None;
                }
                let path = path.as_str().parse().ok()?;
                Some(whole_host.only(method.parse().ok()?, vec![path]))
            }
            _ => Some(whole_host),
        }
    }

    /// Returns the deny rule or ceiling that would leave `rule` with no effect. Only a rule for a
    /// single host is checked, and only on one port: its first, or 443 if it names none.
    fn overriding_denial(&self, rule: &Rule) -> Option<RuleRef> {
        let host = rule.host.exact()?;
        let port = match rule.host.ports {
            Ports::One(port) | Ports::Range(port, _) => port,
            Ports::Unstated | Ports::Any => HTTPS_PORT,
        };
        match lock(&self.rules).connect(host, port) {
            Verdict::Deny(denial) => Some(denial),
            Verdict::Allow(_) | Verdict::NoRule => None,
        }
    }

    /// Returns the subject for a request. Fails if the rules need its path and the path is
    /// ambiguous.
    fn subject(&self, target: &Target, head: &request::Parts) -> Result<Subject, Refusal> {
        let mut subject = Subject::connection(target);
        if lock(&self.rules).has_narrowed_rule(&target.host) {
            let path = RequestPath::parse(head.uri.path());
            let path = path.map_err(|error| Refusal::forbidden(error.to_string()))?;
            subject.request = Some((head.method.to_string(), path));
        }
        Ok(subject)
    }

    /// Returns what the rules say, regardless of the mode.
    fn verdict(&self, Subject { target, request }: &Subject) -> Verdict {
        let rules = lock(&self.rules);
        match request {
            Some((method, path)) => rules.request(&target.host, target.port, method, path),
            None => rules.connect(&target.host, target.port),
        }
    }

    /// Returns the permission that `subject` gets when the mode or the user allows it.
    fn permission_without_rule(&self, Subject { target, request }: &Subject) -> Permission {
        let request = request
            .as_ref()
            .map(|(method, path)| (method.as_str(), path));
        Permission {
            terms: lock(&self.rules).allow_without_rule(&target.host, target.port, request),
            no_rule: true,
        }
    }

    /// Applies the rules and the mode. Returns `Ok(None)` if the user has to be asked.
    fn decide(&self, subject: &Subject) -> Result<Option<Permission>, Refusal> {
        match (self.verdict(subject), self.mode) {
            (Verdict::Allow(terms), _) => Ok(Some(Permission {
                terms,
                no_rule: false,
            })),
            (Verdict::Deny(rule), _) => Err(Refusal::denied(&rule)),
            (Verdict::NoRule, Mode::Permissive) => Ok(Some(self.permission_without_rule(subject))),
            (Verdict::NoRule, Mode::Ask) if self.questions.is_never(&subject.target) => {
                Err(answered_never())
            }
            (Verdict::NoRule, Mode::Ask) => Ok(None),
            (Verdict::NoRule, _) => Err(self.no_rule_refusal(subject)),
        }
    }

    /// Returns the refusal for a subject that no rule matches, with a hint on how to allow it.
    fn no_rule_refusal(&self, subject: &Subject) -> Refusal {
        let reason = match &subject.request {
            Some((method, path)) => format!("no rule allows {method} {}", path.as_str()),
            None => "no rule allows it".to_owned(),
        };
        let mut refusal = Refusal::no_rule(reason, &self.sandbox, &subject.target);
        let Target { host, port } = &subject.target;
        let encoded_slash = subject
            .request
            .as_ref()
            .and_then(|(method, path)| lock(&self.rules).encoded_slash(host, *port, method, path));
        if let Some(miss) = encoded_slash {
            refusal.reason = format!("{}: {miss}", refusal.reason);
            refusal.hint = Some(format!("add the rule {}", miss.matching_rule));
        } else if self.has_rule_for(&subject.target) {
            refusal.hint = refusal.hint.map(|whole| {
                format!("widen the host's rule, or lift all of its limits with {whole}")
            });
        }
        refusal
    }

    /// Records a question in the audit log, and waits until the user answers, a new rule decides
    /// `subject`, or the question times out. Fails at once if too many questions are waiting, or if
    /// the record cannot be written.
    async fn ask(&self, subject: &Subject, attempt: Record) -> Result<Permission, Refusal> {
        let unanswered = self.no_rule_refusal(subject);
        let hold = Record {
            decision: Decision::Hold,
            reason: Some(unanswered.reason.clone()),
            hint: Some(format!("belljar watch {}", self.sandbox)),
            no_rule: true,
            ..attempt
        };
        let mut question = self.questions.add(subject.clone(), hold)?;
        // A new rule or a "never" may have arrived between the first check and adding the question.
        if let Some(permission) = self.decide(subject)? {
            return Ok(permission);
        }

        self.log.record_or_refuse(question.record.clone())?;
        let answer = question.wait_for_answer().await;
        match (self.decide(subject)?, answer) {
            (Some(permission), _) => Ok(permission),
            (None, Some(Answer::Once | Answer::Always)) => {
                Ok(self.permission_without_rule(subject))
            }
            (None, Some(Answer::Never)) => Err(answered_never()),
            (None, None) => Err(Refusal {
                reason: format!("{unanswered}, and nobody answered"),
                ..unanswered
            }),
        }
    }
}

/// Returns the refusal for a host and port that the user answered "never" for.
fn answered_never() -> Refusal {
    Refusal::forbidden("the user answered \"never\"")
}
