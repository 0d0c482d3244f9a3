//! The queue of tasks for the guest agent, which collects them with a deferred `ioctl`.
//! `belljar_protocol::locks` describes the tasks.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use belljar_protocol::frame;
use belljar_protocol::locks::{Answer, MAX_TASKS, Task};
use zerocopy::IntoBytes;

use super::list::Holder;
use super::reply::Responder;
use crate::jailed::fuse::nodes::NodeId;
use crate::jailed::fuse::wire::IoctlOut;

/// What the answer to a task is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    /// The request with this id goes on.
    Resume(u64),
    /// The waiting request with this id fails, if it was interrupted.
    Interrupt(u64),
    /// The holder's locks are released, if it has closed its descriptor.
    Release(NodeId, Holder),
}

#[derive(Debug, Default)]
pub(super) struct AgentQueue {
    /// The guest agent's thread that does the tasks.
    thread: Option<u32>,
    /// That thread's call, and when it was made, while it waits for tasks.
    call: Option<(Responder, Instant)>,
    /// The tasks that a request waits for. They go first.
    urgent: VecDeque<(Task, Purpose)>,
    checks: VecDeque<(Task, Purpose)>,
    /// The purposes of the tasks that the guest agent is working on.
    sent: Vec<Purpose>,
}

impl AgentQueue {
    pub(super) fn is_agent(&self, thread: u32) -> bool {
        self.thread == Some(thread)
    }

    pub(super) fn has_checks(&self) -> bool {
        !self.checks.is_empty()
    }

    pub(super) fn push(&mut self, task: Task, purpose: Purpose) {
        match purpose {
            Purpose::Resume(_) => self.urgent.push_back((task, purpose)),
            _ => self.checks.push_back((task, purpose)),
        }
    }

    /// Accepts the guest agent's next call, and pairs its answers with the last tasks. A task
    /// without an answer has failed.
    pub(super) fn accept(
        &mut self,
        thread: u32,
        call: Responder,
        answers: Vec<Answer>,
    ) -> Vec<(Purpose, Answer)> {
        self.end_call_after(Duration::ZERO);
        self.thread = Some(thread);
        self.call = Some((call, Instant::now()));
        let answers = answers.into_iter().chain(std::iter::repeat(Answer::Failed));
        self.sent.drain(..).zip(answers).collect()
    }

    /// Passes tasks to the guest agent, if there are any and it is waiting.
    pub(super) fn send(&mut self) {
        let has_tasks = !self.urgent.is_empty() || self.has_checks();
        let Some((call, _)) = self.call.take_if(|_| has_tasks) else {
            return;
        };
        let mut tasks = Vec::new();
        // Answers come back together, so slow checks do not share a call with an urgent task. But
        // one goes along each time, so that checks cannot starve.
        let urgent = self.urgent.len().min(MAX_TASKS - 1);
        let checks = self
            .checks
            .len()
            .min(if urgent > 0 { 1 } else { MAX_TASKS });
        for (task, purpose) in self
            .urgent
            .drain(..urgent)
            .chain(self.checks.drain(..checks))
        {
            tasks.push(task);
            self.sent.push(purpose);
        }
        call.send(encode(&tasks));
    }

    /// Ends a call that has waited for `timeout`, with no tasks. No signal can end the call, so a
    /// guest agent that crashes could otherwise never exit.
    pub(super) fn end_call_after(&mut self, timeout: Duration) {
        if let Some((call, _)) = self.call.take_if(|(_, since)| since.elapsed() >= timeout) {
            call.send(encode(&[]));
        }
    }
}

/// Returns the body of the reply to the guest agent's call.
fn encode(tasks: &[Task]) -> io::Result<Vec<u8>> {
    Ok([IoctlOut::default().as_bytes(), &frame::encode(&tasks)?].concat())
}
