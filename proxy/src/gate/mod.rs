//! Whether something may pass: first the rules, and where none speaks, the mode.

mod ask;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use belljar_policy::packages::Download;
use belljar_policy::{
    Allowed, Layer, Mode, NetworkRules, Origin, Ports, RequestPath, Rule, RuleRef, Verdict,
};
use hyper::http::request;

use crate::audit::{Decision, Kind, Log, Record};
use crate::config::Config;
use crate::error::Error;
use crate::lock;
use crate::refusal::Refusal;
use crate::target::{HTTPS_PORT, Reach, Target};
pub use ask::Answer;
use ask::Questions;

pub(crate) struct Gate {
    sandbox: String,
    mode: Mode,
    rules: Mutex<NetworkRules>,
    questions: Questions,
    log: Arc<Log>,
}

/// Leave to go on.
pub(crate) struct Pass {
    pub terms: Allowed,
    /// The mode or the user gave it, and no rule.
    no_rule: bool,
}

impl Pass {
    pub fn reach(&self) -> Reach {
        if self.terms.exact {
            Reach::Private
        } else {
            Reach::Public
        }
    }

    /// Completes the record of what was attempted with this outcome.
    pub fn record(&self, attempt: Record) -> Record {
        let rule = (!self.no_rule).then(|| self.terms.rule.to_string());
        Record {
            rule,
            no_rule: self.no_rule,
            ..attempt
        }
    }
}

/// A connection, or one request on it.
#[derive(Clone)]
struct Subject {
    target: Target,
    /// Present only where some rule looks at methods and paths.
    request: Option<(String, RequestPath)>,
}

impl Subject {
    fn connection(target: &Target) -> Self {
        Self {
            target: target.clone(),
            request: None,
        }
    }
}

impl Gate {
    pub fn new(config: &Config, log: Arc<Log>) -> Self {
        Self {
            sandbox: config.sandbox.clone(),
            mode: config.policy.network.mode,
            rules: Mutex::new(NetworkRules::new(&config.policy)),
            questions: Questions::new(config.limits.answer),
            log,
        }
    }

    /// Whether the host has a secret or a narrowed rule, so that only HTTP may pass on any port.
    pub fn inspects(&self, target: &Target) -> bool {
        self.unruled(&Subject::connection(target)).terms.narrowed
    }

    /// The refusal that a connection gets, if that is certain without asking anyone.
    pub fn refusal(&self, target: &Target) -> Option<Refusal> {
        self.judge(&Subject::connection(target)).err()
    }

    /// The deny rule that covers an address, whichever name leads there.
    pub fn denies_address(&self, ip: IpAddr, port: u16) -> Option<RuleRef> {
        lock(&self.rules).denies_address(ip, port)
    }

    /// The deny rule or ceiling that covers a port of the host's own loopback.
    pub fn denies_loopback(&self, port: u16) -> Option<RuleRef> {
        match lock(&self.rules).connect(&IpAddr::from(Ipv4Addr::LOCALHOST).into(), port) {
            Verdict::Deny(denial) => Some(denial),
            Verdict::Allow(_) | Verdict::NoRule => None,
        }
    }

    /// Whether a rule, and not just the mode, allows a connection.
    pub fn has_rule_for(&self, target: &Target) -> bool {
        matches!(
            self.verdict(&Subject::connection(target)),
            Verdict::Allow(_)
        )
    }

    /// What a deny rule or the ceiling says against a request that needs no allow rule.
    pub fn denial(&self, target: &Target, head: &request::Parts) -> Option<Refusal> {
        match self
            .subject(target, head)
            .map(|subject| self.verdict(&subject))
        {
            Ok(Verdict::Allow(_) | Verdict::NoRule) => None,
            Ok(Verdict::Deny(rule)) => Some(Refusal::denied(&rule)),
            Err(refusal) => Some(refusal),
        }
    }

    /// Whether TLS to `target` is to be left closed.
    pub fn tunnels(&self, target: &Target) -> bool {
        self.unruled(&Subject::connection(target)).terms.tunnel
    }

    pub async fn admit_connection(&self, target: &Target) -> Result<Pass, Refusal> {
        let subject = Subject::connection(target);
        match self.judge(&subject)? {
            Some(pass) => Ok(pass),
            None => self.ask(&subject, Record::at(Kind::Connect, target)).await,
        }
    }

    /// `granted` belongs to the request's connection: an answer of "once" covers all of that,
    /// except where rules tell one request from another.
    pub async fn admit_request(
        &self,
        target: &Target,
        head: &request::Parts,
        granted: &AtomicBool,
    ) -> Result<Pass, Refusal> {
        let subject = self.subject(target, head)?;
        match self.judge(&subject)? {
            Some(pass) => Ok(pass),
            None if subject.request.is_none() && granted.load(Relaxed) => {
                Ok(self.unruled(&subject))
            }
            None => {
                let pass = self.ask(&subject, Record::request(target, head)).await?;
                granted.store(true, Relaxed);
                Ok(pass)
            }
        }
    }

    /// Adds a rule, and lets go of whatever was held for want of it.
    pub fn allow(&self, rule: Rule) -> Result<(), Error> {
        if let Some(denial) = self.outranking(&rule) {
            return Err(Error::Denied {
                rule: rule.to_string(),
                by: denial.to_string(),
            });
        }
        let record = Record {
            rule: Some(format!("allow {rule}")),
            ..Record::new(Kind::Rule, Decision::Allow)
        };
        lock(&self.rules).add_allow(rule, Layer::Flags.into());
        self.log.note(record);
        self.questions
            .release(|subject| self.verdict(subject) != Verdict::NoRule);
        Ok(())
    }

    /// Allows what the package index that `origin` allowed has named.
    pub fn allow_downloads(&self, downloads: impl IntoIterator<Item = Download>, origin: &Origin) {
        for download in downloads {
            lock(&self.rules).add_download(download, origin);
        }
    }

    pub fn held(&self) -> Vec<Record> {
        self.questions.held()
    }

    pub fn answer(&self, question: u64, answer: Answer) -> Result<(), Error> {
        let subject = self
            .questions
            .answer(question, answer)
            .ok_or(Error::NoQuestion(question))?;
        match answer {
            Answer::Always => self
                .rule_for(&subject)
                .map_or(Ok(()), |rule| self.allow(rule)),
            Answer::Once | Answer::Never => Ok(()),
        }
    }

    /// The least rule that allows `subject` for good. One for all of a narrowed host would lift its
    /// limits, and a `*` in the guest's path would be a wildcard.
    fn rule_for(&self, subject: &Subject) -> Option<Rule> {
        let whole = Rule::from(subject.target.pattern());
        match &subject.request {
            Some((method, path)) if self.has_rule_for(&subject.target) => {
                let path = path
                    .as_str()
                    .parse()
                    .ok()
                    .filter(|_| !path.loosest_reading().contains('*'))?;
                Some(whole.only(method.parse().ok()?, vec![path]))
            }
            _ => Some(whole),
        }
    }

    /// The denial that would leave `rule` with no effect, where it names a single host.
    fn outranking(&self, rule: &Rule) -> Option<RuleRef> {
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

    fn subject(&self, target: &Target, head: &request::Parts) -> Result<Subject, Refusal> {
        let mut subject = Subject::connection(target);
        if lock(&self.rules).judges_requests(&target.host) {
            let path = RequestPath::parse(head.uri.path());
            let path = path.map_err(|error| Refusal::forbidden(error.to_string()))?;
            subject.request = Some((head.method.to_string(), path));
        }
        Ok(subject)
    }

    fn verdict(&self, Subject { target, request }: &Subject) -> Verdict {
        let rules = lock(&self.rules);
        match request {
            Some((method, path)) => rules.request(&target.host, target.port, method, path),
            None => rules.connect(&target.host, target.port),
        }
    }

    fn unruled(&self, Subject { target, request }: &Subject) -> Pass {
        let request = request
            .as_ref()
            .map(|(method, path)| (method.as_str(), path));
        Pass {
            terms: lock(&self.rules).unruled(&target.host, target.port, request),
            no_rule: true,
        }
    }

    /// `None` leaves it to the user.
    fn judge(&self, subject: &Subject) -> Result<Option<Pass>, Refusal> {
        match (self.verdict(subject), self.mode) {
            (Verdict::Allow(terms), _) => Ok(Some(Pass {
                terms,
                no_rule: false,
            })),
            (Verdict::Deny(rule), _) => Err(Refusal::denied(&rule)),
            (Verdict::NoRule, Mode::Permissive) => Ok(Some(self.unruled(subject))),
            (Verdict::NoRule, Mode::Ask) if self.questions.is_never(&subject.target) => {
                Err(never())
            }
            (Verdict::NoRule, Mode::Ask) => Ok(None),
            (Verdict::NoRule, _) => Err(self.no_rule(subject)),
        }
    }

    fn no_rule(&self, subject: &Subject) -> Refusal {
        let reason = match &subject.request {
            Some((method, path)) => format!("no rule allows {method} {}", path.as_str()),
            None => "no rule allows it".to_owned(),
        };
        let mut refusal = Refusal::no_rule(reason, &self.sandbox, &subject.target);
        if self.has_rule_for(&subject.target) {
            refusal.hint = refusal.hint.map(|whole| {
                format!("widen the host's rule, or lift all of its limits with {whole}")
            });
        }
        refusal
    }

    async fn ask(&self, subject: &Subject, attempt: Record) -> Result<Pass, Refusal> {
        let unanswered = self.no_rule(subject);
        let hold = Record {
            decision: Decision::Hold,
            reason: Some(unanswered.reason.clone()),
            hint: Some(format!("belljar watch {}", self.sandbox)),
            no_rule: true,
            ..attempt
        };
        let mut question = self.questions.pose(subject.clone(), hold)?;
        // A rule or a "never" may have come since the subject was judged, and missed the question.
        if let Some(pass) = self.judge(subject)? {
            return Ok(pass);
        }
        self.log.permit(question.record.clone())?;
        let answer = question.answered().await;
        match (self.judge(subject)?, answer) {
            (Some(pass), _) => Ok(pass),
            (None, Some(Answer::Once | Answer::Always)) => Ok(self.unruled(subject)),
            (None, Some(Answer::Never)) => Err(never()),
            (None, None) => Err(Refusal {
                reason: format!("{unanswered}, and nobody answered"),
                ..unanswered
            }),
        }
    }
}

fn never() -> Refusal {
    Refusal::forbidden("the user answered \"never\"")
}
