//! How long a task may take. Time does not count while the server is down or the service is suspended.

use std::time::Duration;

use chrono::TimeDelta;

use super::{Machine, Rules, is_run_by_towpath};
use crate::history::{Run, RunState, Task, TaskKind, Time};
use towpath_config::parse_duration;
use towpath_kube::Suspension;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a task waits for an executor that the server has never heard from. A running executor polls sooner.
const UNKNOWN_EXECUTOR_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the task's timeout. By default an approval waits for ever, and a workflow has a timeout of its own.
pub fn timeout(task: &Task) -> Option<Duration> {
    let configured = task.property("timeout").and_then(|text| parse_duration(&text).ok());
    if task.kind() == TaskKind::Approval || task.is_declared {
        return configured;
    }
    Some(configured.unwrap_or(DEFAULT_TIMEOUT))
}

fn can_time_out(task: &Task) -> bool {
    !task.awaits_merge() && timeout(task).is_some()
}

impl Machine {
    /// Returns the next time at which a deadline, a delay or a freeze ends.
    pub fn next_wakeup(&self, rules: &impl Rules) -> Option<Time> {
        self.open_runs().filter_map(|run| self.next_wakeup_of(run, rules)).min()
    }

    fn next_wakeup_of(&self, run: &Run, rules: &impl Rules) -> Option<Time> {
        if run.running_task().is_some() {
            return [self.deadline(run), self.executor_deadline(run, rules)].into_iter().flatten().min();
        }
        let end_of_delay = run.tasks.iter().filter_map(|task| task.not_before).find(|end| *end > self.now);
        end_of_delay.or_else(|| rules.freeze(&run.stage, self.now).map(|(end, _)| end))
    }

    /// Sets the suspensions that are in force. A task whose suspension has ended gets its whole timeout again.
    pub fn set_suspensions(&mut self, suspensions: &[Suspension]) {
        let covering = |run: &Run| suspensions.iter().find(|suspension| suspension.scope.covers(&run.service_id()));
        let mut changed = Vec::new();
        for run in self.open_runs() {
            let suspension = match run.running_task() {
                Some(task) if can_time_out(task) => covering(run).map(Suspension::to_string),
                _ => None,
            };
            if run.suspension != suspension {
                changed.push((run.number, suspension));
            }
        }
        for (number, suspension) in changed {
            self.update(number, |machine, run| machine.note_suspension(run, suspension));
        }
    }

    fn note_suspension(&self, run: &mut Run, suspension: Option<String>) {
        if suspension.is_none() {
            run.resumed = Some(self.now);
        }
        if let Some(task) = run.running_task()
            && run.state == RunState::Running
        {
            run.message = match &suspension {
                Some(suspension) => format!("{} cannot time out while {suspension}", task.name),
                None => format!("{} is running", task.name),
            };
        }
        run.suspension = suspension;
    }

    /// Returns when the run's running task times out, unless something changes first.
    pub(super) fn deadline(&self, run: &Run) -> Option<Time> {
        self.time_after(run, timeout(run.running_task()?)?)
    }

    /// Returns when the running task fails because no executor is known that could run it.
    pub(super) fn executor_deadline(&self, run: &Run, rules: &impl Rules) -> Option<Time> {
        let task = run.running_task()?;
        let is_taken = !task.executors.is_empty() || !task.answers.is_empty();
        if is_run_by_towpath(task) || task.kind() == TaskKind::Approval || is_taken || rules.has_executor(&task.name) {
            return None;
        }
        self.time_after(run, UNKNOWN_EXECUTOR_TIMEOUT)
    }

    /// Returns when the running task will have run for `limit`, counted from the last restart of its clock.
    fn time_after(&self, run: &Run, limit: Duration) -> Option<Time> {
        let task = run.running_task()?;
        if run.suspension.is_some() || !can_time_out(task) {
            return None;
        }
        let restarts = [Some(self.resumed), run.resumed, task.not_before];
        let start = restarts.into_iter().flatten().fold(task.started?, Time::max);
        start.checked_add_signed(TimeDelta::from_std(limit).ok()?)
    }

    pub fn has_overdue_task(&self, now: Time) -> bool {
        self.open_runs().filter_map(|run| self.deadline(run)).any(|deadline| deadline <= now)
    }

    pub fn has_task_with_timeout(&self) -> bool {
        self.open_runs().filter_map(Run::running_task).any(can_time_out)
    }
}
