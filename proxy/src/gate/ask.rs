//! What `ask` mode is holding, and the user's answers.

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

const MAX_HELD: usize = 256;

/// The user's word on something held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Answer {
    /// Let this one through.
    Once,
    /// Allow its host for as long as the sandbox runs, or just its method and path if the host has a
    /// narrowed rule.
    Always,
    /// Refuse it, and ask no more about its host and port.
    Never,
}

pub(super) struct Questions {
    patience: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    asked: u64,
    held: BTreeMap<u64, Held>,
    never: HashSet<Target>,
}

/// Dropping this wakes the one who asked, who then judges the subject again.
struct Held {
    subject: Subject,
    record: Record,
    reply: oneshot::Sender<Answer>,
}

/// An open question. It is withdrawn on drop, as when the guest hangs up.
pub(super) struct Question<'a> {
    questions: &'a Questions,
    number: u64,
    reply: oneshot::Receiver<Answer>,
    pub record: Record,
}

impl Questions {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            state: Mutex::default(),
        }
    }

    pub fn pose(&self, subject: Subject, mut record: Record) -> Result<Question<'_>, Refusal> {
        let mut state = lock(&self.state);
        if state.held.len() >= MAX_HELD {
            return Err(Refusal::over_limit(format!(
                "{MAX_HELD} questions are waiting already"
            )));
        }
        state.asked += 1;
        let number = state.asked;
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

    /// Delivers an answer, and returns what it was about if that is still held.
    pub fn answer(&self, number: u64, answer: Answer) -> Option<Subject> {
        let mut state = lock(&self.state);
        let Held { subject, reply, .. } = state.held.remove(&number)?;
        if answer == Answer::Never {
            state
                .held
                .retain(|_, held| held.subject.target != subject.target);
            state.never.insert(subject.target.clone());
        }
        // The guest may have hung up this very moment; the answer stands.
        let _ = reply.send(answer);
        Some(subject)
    }

    /// Withdraws the questions that need no answer any more.
    pub fn release(&self, settled: impl Fn(&Subject) -> bool) {
        lock(&self.state)
            .held
            .retain(|_, held| !settled(&held.subject));
    }

    pub fn is_never(&self, target: &Target) -> bool {
        lock(&self.state).never.contains(target)
    }

    pub fn held(&self) -> Vec<Record> {
        lock(&self.state)
            .held
            .values()
            .map(|held| held.record.clone())
            .collect()
    }
}

impl Question<'_> {
    /// `None` if no answer came in time, or none is needed any more.
    pub async fn answered(&mut self) -> Option<Answer> {
        tokio::time::timeout(self.questions.patience, &mut self.reply)
            .await
            .ok()?
            .ok()
    }
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        lock(&self.questions.state).held.remove(&self.number);
    }
}
