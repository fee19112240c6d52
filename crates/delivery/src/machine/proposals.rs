//! Runs that wait for their pull request. Such a run keeps its turn, until another has a better claim.

use std::cmp::Ordering;

use super::{Machine, Rules};
use crate::history::{EventKind, PullRequest, Run, RunState, TaskState};

pub fn moves_the_pin(task: &str) -> bool {
    matches!(task, "deployment" | "release" | "rollback")
}

impl Machine {
    pub(super) fn note_pull_request(&mut self, run: &mut Run, index: usize, pull: PullRequest, by: Option<String>) {
        let task = &mut run.tasks[index];
        if pull.merged.is_some() {
            // The task's timeout counts from here.
            task.not_before = Some(self.now);
            task.message = format!("pull request {} is merged", pull.number);
            (run.state, run.message) = (RunState::Running, format!("{} is running", task.name));
            task.actor = by;
        } else {
            task.message = format!("waiting for the merge of {}", pull.url);
            (run.state, run.message) = (RunState::WaitingForMerge, task.message.clone());
            self.tell(run, EventKind::PullRequestWaiting, run.message.clone());
            if run.tasks[index].name == "rollback" {
                let message = format!("{} stays in {} until someone merges {}", run.version, run.stage, pull.url);
                run.message.clone_from(&message);
                self.tell(run, EventKind::RollbackWaiting, message);
            }
        }
        run.tasks[index].pull_request = Some(pull);
    }

    pub(super) fn awaits_merge(&self, number: i64) -> bool {
        self.run(number).is_some_and(|run| run.state == RunState::WaitingForMerge)
    }

    /// Whether any had to give way.
    pub(super) fn supersede_proposals(&mut self, rules: &impl Rules) -> bool {
        let outranks = |run: &Run, holder: &Run| {
            let next = run.tasks.iter().find(|task| task.state == TaskState::Pending).map(|task| task.name.as_str());
            match next.filter(|_| run.state == RunState::Queued && run.lane() == holder.lane()) {
                Some("rollback") => !holder.is_rollback(),
                Some("deployment") if run.version != holder.version => {
                    run.asked() > Some(holder.created)
                        || rules.order(&run.delivered(), &holder.delivered()) != Some(Ordering::Less)
                }
                _ => false,
            }
        };
        let superseded = |holder: &Run| {
            let run = self.open_runs().find(|run| outranks(run, holder))?;
            Some((
                holder.number,
                format!("superseded by {}{}", if run.is_rollback() { "the rollback of " } else { "" }, run.version),
            ))
        };
        let found: Vec<_> =
            self.open_runs().filter(|run| run.state == RunState::WaitingForMerge).filter_map(superseded).collect();
        found.iter().for_each(|(number, why)| self.set_aside(*number, why.clone()));
        !found.is_empty()
    }
}
