//! The connections and requests that wait for the user's answer in `ask` mode.
//!
//! In that mode, traffic that no rule matches is held: it waits, as a numbered question, until the
//! user answers or the question times out.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Subject;
use crate::audit::Record;
use crate::lock;
use crate::refusal::Refusal;
use crate::target::Target;

/// The limit on questions that wait at one time.
const MAX_HELD: usize = 256;

/// The user's answer about a held connection or request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Answer {
    /// Let this connection or request through.
    Once,
    /// Allow the host until the sandbox stops. If the host has a narrowed rule (one that is limited
    /// to methods, paths or git refs), allow only this method and path.
    Always,
    /// Refuse the traffic, and ask no more about its host and port.
    Never,
}

/// The questions that are waiting, and the targets that the user answered "never" for.
pub(super) struct Questions {
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of the latest question.
    last_number: u64,
    held: BTreeMap<u64, Held>,
    never: HashSet<Target>,
}

/// A waiting question. Dropping it wakes the task that asked, which then checks the rules again.
struct Held {
    subject: Subject,
    record: Record,
    reply: oneshot::Sender<Answer>,
}

/// The asking task's handle to its question. Dropping it withdraws the question, as when the guest
/// disconnects.
pub(super) struct Question<'a> {
    questions: &'a Questions,
    number: u64,
    reply: oneshot::Receiver<Answer>,
    pub record: Record,
}

impl Questions {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            state: Mutex::default(),
        }
    }

    /// Adds a question, and gives it the next number. Fails if too many are waiting.
    pub fn add(&self, subject: Subject, mut record: Record) -> Result<Question<'_>, Refusal> {
        let mut state = lock(&self.state);
        if state.held.len() >= MAX_HELD {
            return Err(Refusal::over_limit(format!(
                "{MAX_HELD} questions are waiting already"
            )));
        }

        state.last_number += 1;
        let number = state.last_number;
        record.question = Some(number);
        let (sender, reply) = oneshot::channel();
        state.held.insert(
            number,
            Held {
                subject,
                record: record.clone(),
                reply: sender,
            },
        );
        Ok(Question {
            questions: self,
            number,
            reply,
            record,
        })
    }

    /// Delivers an answer and returns its subject, or `None` if the question is not waiting.
    /// "Never" is also remembered for the host and port, and withdraws the other questions about
    /// them.
    pub fn answer(&self, number: u64, answer: Answer) -> Option<Subject> {
        let mut state = lock(&self.state);
        let Held { subject, reply, .. } = state.held.remove(&number)?;
        if answer == Answer::Never {
            state
                .held
                .retain(|_, held| held.subject.target != subject.target);
            state.never.insert(subject.target.clone());
        }
        // Sending fails if the guest has just disconnected. The answer applies anyway.
        let _ = reply.send(answer);
        Some(subject)
    }

    /// Withdraws each question for whose subject `is_decided` returns true. That wakes the task
    /// that asked, which then checks the rules again.
    pub fn withdraw_if(&self, is_decided: impl Fn(&Subject) -> bool) {
        lock(&self.state)
            .held
            .retain(|_, held| !is_decided(&held.subject));
    }

    /// Returns whether the user has answered "never" for `target`.
    pub fn is_never(&self, target: &Target) -> bool {
        lock(&self.state).never.contains(target)
    }

    /// Returns the audit records of the waiting questions, oldest first.
    pub fn held(&self) -> Vec<Record> {
        lock(&self.state)
            .held
            .values()
            .map(|held| held.record.clone())
            .collect()
    }
}

impl Question<'_> {
    /// Waits for the answer. Returns `None` on timeout, or if the question was withdrawn.
    pub async fn wait_for_answer(&mut self) -> Option<Answer> {
        match tokio::time::timeout(self.questions.timeout, &mut self.reply).await {
            Ok(Ok(answer)) => Some(answer),
            Ok(Err(_)) | Err(_) => None,
        }
    }
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        lock(&self.questions.state).held.remove(&self.number);
    }
}
