//! Runs that wait for their pull request to be merged. Such a run keeps its turn until another run supersedes it.

use std::cmp::Ordering;

use super::{Machine, Rules};
use crate::history::{EventKind, PullRequest, Run, RunState, Task, TaskKind, TaskState};

impl Machine {
    /// Records that a task's pull request was opened or merged.
    pub(super) fn note_pull_request(
        &mut self,
        run: &mut Run,
        index: usize,
        pull: PullRequest,
        merged_by: Option<String>,
    ) {
        let task = &mut run.tasks[index];
        if pull.merged.is_some() {
            // The task's timeout counts from the merge.
            task.not_before = Some(self.now);
            task.message = format!("pull request {} is merged", pull.number);
            task.actor = merged_by;
            run.state = RunState::Running;
            run.message = format!("{} is running", task.name);
        } else {
            task.message = format!("waiting for the merge of {}", pull.url);
            run.state = RunState::WaitingForMerge;
            run.message = task.message.clone();
            self.record_run_event(run, EventKind::PullRequestWaiting, run.message.clone());
            if run.tasks[index].kind() == TaskKind::Rollback {
                let message = format!("{} stays in {} until someone merges {}", run.version, run.stage, pull.url);
                run.message.clone_from(&message);
                self.record_run_event(run, EventKind::RollbackWaiting, message);
            }
        }
        run.tasks[index].pull_request = Some(pull);
    }

    pub(super) fn awaits_merge(&self, number: i64) -> bool {
        self.run(number).is_some_and(|run| run.state == RunState::WaitingForMerge)
    }

    /// Aborts each run that waits for a merge and that a queued run supersedes. Returns whether it aborted any.
    pub(super) fn supersede_pull_requests(&mut self, rules: &impl Rules) -> bool {
        let mut superseded = Vec::new();
        for waiting in self.open_runs().filter(|run| run.state == RunState::WaitingForMerge) {
            if let Some(successor) = self.open_runs().find(|run| supersedes(run, waiting, rules)) {
                let prefix = if successor.is_rollback() { "the rollback of " } else { "" };
                superseded.push((waiting.number, format!("superseded by {prefix}{}", successor.version)));
            }
        }
        let has_superseded = !superseded.is_empty();
        for (number, reason) in superseded {
            self.abort_run(number, reason);
        }
        has_superseded
    }
}

/// Whether `run` is queued behind `waiting`, and should replace it.
fn supersedes(run: &Run, waiting: &Run, rules: &impl Rules) -> bool {
    if run.state != RunState::Queued || run.service_id() != waiting.service_id() {
        return false;
    }
    let next_task = run.tasks.iter().find(|task| task.state == TaskState::Pending);
    match next_task.map(Task::kind) {
        Some(TaskKind::Rollback) => !waiting.is_rollback(),
        Some(TaskKind::Deployment) if run.version != waiting.version => {
            let was_requested_later = run.requested_at() > Some(waiting.created);
            was_requested_later || rules.order(&run.target_version(), &waiting.target_version()) != Some(Ordering::Less)
        }
        _ => false,
    }
}
