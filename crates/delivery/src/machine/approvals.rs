//! Decides approval tasks, including those that need two people.

use super::endings::truncated;
use super::{Machine, TaskAnswer};
use crate::history::{Approver, EventKind};
use towpath_core::problem::{Problem, Result};

/// Who answers an approval, and whether a second person must approve too.
#[derive(Clone)]
pub struct Decider {
    pub approver: Approver,
    pub needs_second: bool,
}

impl Machine {
    /// Answers an approval task. One rejection is always enough.
    pub fn decide(&mut self, task: &str, decider: &Decider, answer: TaskAnswer) -> Result<()> {
        let name = &decider.approver.name;
        let Some((run, index)) = self.running(task) else { return self.answer(task, name, answer) };
        let TaskAnswer::Finished { message: reason, .. } = &answer else {
            return self.answer(task, name, answer);
        };
        if answer.is_failure() || !decider.needs_second {
            return self.answer(task, name, answer);
        }
        match run.tasks[index].first_approver.clone() {
            Some(first) if first.is_same_person(&decider.approver) => Err(already_approved(&first)),
            Some(first) => self.answer(task, &format!("{} and {name}", first.name), answer),
            None => {
                let approved = if reason.is_empty() { name.clone() } else { format!("{name} ({reason})") };
                let message = truncated(&format!(
                    "approved by {approved}, and waiting for a second approver to run `towpath approve {} {} --stage {}`",
                    run.service, run.version, run.stage
                ));
                self.update(run.number, |machine, run| {
                    run.tasks[index].first_approver = Some(decider.approver.clone());
                    run.tasks[index].message.clone_from(&message);
                    run.message.clone_from(&message);
                    machine.record_run_event(run, EventKind::ApprovalWaiting, message);
                });
                Ok(())
            }
        }
    }
}

pub fn already_approved(first: &Approver) -> Problem {
    Problem::new(format!("{} has approved it already, and the second approver must be another person", first.name))
        .hint("ask someone else")
}
