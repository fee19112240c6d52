//! What keeps a task from starting, and when that ends.

use std::cmp::Ordering;

use super::proposals::moves_the_pin;
use super::{Machine, Rules};
use crate::deploy_command;
use crate::history::{Effect, Run, Stamp, Task, TaskState, Time};

/// Whether Towpath itself carries a task out. An approval is neither its work nor an executor's.
pub fn is_own(task: &Task) -> bool {
    task.is_declared || matches!(task.name.as_str(), "deployment" | "evaluation" | "release" | "rollback")
}

impl Machine {
    /// When time alone next changes something.
    pub fn next_alarm(&self, rules: &impl Rules) -> Option<Time> {
        let of_run = |run: &Run| match run.running_task() {
            Some(_) => self.deadline(run).into_iter().chain(self.executor_deadline(run, rules)).min(),
            None => {
                let delay = run.tasks.iter().filter_map(|task| task.not_before).find(|end| *end > self.now);
                delay.or_else(|| Some(rules.freeze(&run.stage, self.now)?.0))
            }
        };
        self.open_runs().filter_map(of_run).min()
    }

    /// Why this run must not go on: the stage has moved on, or has turned its version away. A task that is moving the
    /// pin finds that out itself.
    pub(super) fn overtaken(&self, run: &Run, rules: &impl Rules) -> Option<String> {
        let is_moving = run.running_task().is_some_and(|task| moves_the_pin(&task.name));
        let is_concerned =
            (run.has_task("deployment") || run.has_deployed()) && run.skipped.is_none() && !run.has_task("rollback");
        let lane = self.lanes.get(&run.lane()).filter(|_| is_concerned && !is_moving)?;
        let is_unasked = |stamp: &&Stamp| run.asked().is_none_or(|asked| asked < stamp.at);
        let again = || format!("{} deploys it anyway", deploy_command(&run.service, &run.version, &run.stage));
        if Stamp::find(&lane.rolled_back, &run.version).filter(is_unasked).is_some() {
            return Some(format!("{} was rolled back here; {}", run.version, again()));
        }
        let is_newer = |stamp: &&Stamp| rules.order(&stamp.version, &run.delivered()) == Some(Ordering::Greater);
        if let Some(newer) = lane.good_passes().next().filter(is_unasked).filter(is_newer) {
            return Some(format!("the newer {} has passed here; {}", newer.version.name, again()));
        }
        let pinned = rules.pinned(&run.lane()).filter(|pinned| run.has_deployed() && !pinned.contains(&run.version))?;
        // A version that has been judged may still be approved for the next stage while a newer one is tried here.
        let is_by_delivery = lane
            .pinned
            .as_ref()
            .is_some_and(|last| last.version.name != run.version && pinned.contains(&last.version.name));
        let mut rest = run.tasks.iter().filter(|task| matches!(task.state, TaskState::Pending | TaskState::Running));
        let only_awaits_approval =
            (run.has_had(Effect::Live) || run.follows_deployment) && rest.all(|task| task.name == "approval");
        let now = pinned.first().map_or("no version of it", String::as_str);
        (!(is_by_delivery && only_awaits_approval))
            .then(|| format!("it is no longer pinned: the stage runs {now}; {}", again()))
    }
}
