//! Moves every run on as far as it can go.

use std::collections::HashMap;

use super::proposals::moves_the_pin;
use super::timeouts::timeout;
use super::waits::is_own;
use super::{Machine, Rules};
use crate::history::{EventKind, Run, RunState, Stamp, Task, TaskState, Verdict, WaitState, format_time};
use towpath_config::parse_duration;
use towpath_core::object::ServiceId;

/// For each service and stage, the run that others wait for: its number and its version.
type Turns = HashMap<ServiceId, (i64, String)>;

impl Machine {
    pub fn advance(&mut self, rules: &impl Rules) {
        loop {
            let mut order: Vec<(bool, i64)> = self.open_runs().map(|run| (!run.is_rollback(), run.number)).collect();
            order.sort_unstable();
            let holders = self.open_runs().filter(|run| run.has_turn);
            let mut turns: Turns = holders.map(|run| (run.lane(), (run.number, run.version.clone()))).collect();
            let mut has_made_room = false;
            for (_, number) in order {
                self.update(number, |machine, run| {
                    while run.is_open() && machine.step(run, &turns, rules) {}
                    let was_holder = turns.get(&run.lane()).is_some_and(|(holder, _)| *holder == number);
                    if run.has_turn {
                        turns.insert(run.lane(), (number, run.version.clone()));
                    }
                    // A turn that is given up is free only in the next round, where the rollback that it may have
                    // triggered comes first.
                    if !run.is_open() && !was_holder {
                        turns.entry(run.lane()).or_insert((number, run.version.clone()));
                    }
                    has_made_room |= !run.is_open() || (was_holder && !run.has_turn);
                });
            }
            if !self.supersede_proposals(rules) && !has_made_room {
                return;
            }
        }
    }

    /// False once the run has to wait.
    fn step(&mut self, run: &mut Run, turns: &Turns, rules: &impl Rules) -> bool {
        let has_failed = run.tasks.iter().any(|task| task.result == Some(Verdict::Fail));
        let next = run.tasks.iter().position(|task| matches!(task.state, TaskState::Pending | TaskState::Running));
        if !rules.shipyard().spec.stages.iter().any(|stage| stage.name == run.stage) {
            self.abort(run, format!("stage {} was removed", run.stage));
        } else if has_failed {
            self.finish(run, rules);
        } else if let Some(why) = self.overtaken(run, rules).or_else(|| self.lost_evidence(run, rules)) {
            self.abort(run, why);
        } else if run.wait_state() == Some(WaitState::Waiting) {
            return self.await_upstream(run, rules);
        } else if next.is_none() && run.paused_by.is_none() {
            self.finish(run, rules);
        } else if let Some(index) = next.filter(|index| run.tasks[*index].state == TaskState::Running) {
            return self.watch(run, index, rules);
        } else if let Some(index) = next.filter(|_| run.paused_by.is_none()) {
            return self.try_to_start(run, index, turns, rules);
        } else {
            return wait(run, RunState::Paused, format!("paused by {}", run.paused_by.as_deref().unwrap_or("")));
        }
        false
    }

    fn watch(&mut self, run: &mut Run, index: usize, rules: &impl Rules) -> bool {
        let task = &run.tasks[index];
        if self.executor_deadline(run, rules).is_some_and(|deadline| deadline <= self.now) {
            self.end_task(run, index, TaskState::Finished, Some(Verdict::Fail), why_nothing_runs(&task.name));
            return true;
        }
        let is_overdue = self.deadline(run).is_some_and(|deadline| deadline <= self.now);
        if is_overdue {
            self.end_task(run, index, TaskState::TimedOut, Some(Verdict::Fail), why_it_timed_out(task));
        }
        is_overdue
    }

    fn try_to_start(&mut self, run: &mut Run, index: usize, turns: &Turns, rules: &impl Rules) -> bool {
        let name = run.tasks[index].name.clone();
        let skipped = match name.as_str() {
            _ if run.skipped.is_some() => run.skipped.clone(),
            "approval" if run.is_rollback() => Some("a rollback needs no approval".to_owned()),
            _ => None,
        };
        if let Some(why) = skipped {
            self.end_task(run, index, TaskState::Skipped, None, why);
            return true;
        }
        let heeds_freezes = matches!(name.as_str(), "deployment" | "release") && !run.is_rollback();
        if let Some((end, reason)) = rules.freeze(&run.stage, self.now).filter(|_| heeds_freezes) {
            let message = format!("frozen until {}{reason}", format_time(end));
            if run.state != RunState::Frozen {
                self.tell(run, EventKind::RunFrozen, message.clone());
            }
            return wait(run, RunState::Frozen, message);
        }
        let task = &mut run.tasks[index];
        let delay = task.triggered_after.as_deref().and_then(|delay| parse_duration(delay).ok());
        task.not_before = task.not_before.or(delay.map(|delay| self.now + delay));
        if let Some(end) = task.not_before.filter(|end| *end > self.now) {
            run.message = format!("{name} starts at {}", format_time(end));
            // Only a version that is in place has something to keep others away from.
            (run.state, run.has_turn) = (RunState::Running, run.has_turn && run.has_deployed());
            return false;
        }
        match turns.get(&run.lane()).filter(|(holder, _)| *holder != run.number) {
            _ if name == "approval" => {}
            // A pull request may be open for days, and the stage stands still meanwhile.
            Some((holder, _)) if self.awaits_merge(*holder) && !moves_the_pin(&name) => {}
            Some((_, version)) => return wait(run, RunState::Queued, format!("queued behind {version}")),
            None => run.has_turn = true,
        }
        self.begin(run, index, rules);
        true
    }

    fn begin(&mut self, run: &mut Run, index: usize, rules: &impl Rules) {
        run.tasks[index].is_declared = rules.declares(run, &run.tasks[index]);
        let (incoming, task) = (run.result_so_far(), &mut run.tasks[index]);
        (task.state, task.started) = (TaskState::Running, Some(self.now));
        if task.head.is_empty() {
            rules.head().clone_into(&mut task.head);
        }
        let (name, is_automatic) =
            (task.name.clone(), |result: Verdict| task.property(result.as_str()).as_deref() == Some("automatic"));
        match (name.as_str(), incoming) {
            ("approval", Some(Verdict::Fail)) => {
                self.end_task(run, index, TaskState::Finished, incoming, "what came before it failed".to_owned());
            }
            ("approval", Some(result)) if is_automatic(result) => {
                self.end_task(
                    run,
                    index,
                    TaskState::Finished,
                    Some(Verdict::Pass),
                    format!("automatic after a {result}"),
                );
            }
            ("approval", _) => {
                let message =
                    format!("waiting for `towpath approve {} {} --stage {}`", run.service, run.version, run.stage);
                self.tell(run, EventKind::ApprovalWaiting, message.clone());
                run.tasks[index].message.clone_from(&message);
                wait(run, RunState::WaitingForApproval, message);
            }
            ("test", _) if !run.tasks[index].is_declared && !rules.has_executor("test") => {
                self.end_task(run, index, TaskState::Finished, Some(Verdict::Fail), why_nothing_runs(&name));
            }
            _ => {
                if name == "deployment" {
                    Stamp { version: run.delivered(), at: self.now }.add_to(&mut self.lane_mut(run).unproven);
                } else if !is_own(&run.tasks[index]) {
                    "waiting for an outside executor".clone_into(&mut run.tasks[index].message);
                }
                (run.state, run.message) = (RunState::Running, format!("{name} is running"));
                self.tell(run, EventKind::TaskStarted, format!("{name} started"));
            }
        }
    }
}

/// A run that waits for anything but its own task lets the next one go first.
pub(super) fn wait(run: &mut Run, state: RunState, message: String) -> bool {
    (run.state, run.message, run.has_turn) = (state, message, false);
    false
}

fn why_nothing_runs(task: &str) -> String {
    let file = if task == "get-action" { "remediation.yaml".to_owned() } else { format!("workflows/{task}.yaml") };
    format!(
        "nothing runs it: there is no {file}, and no executor is known for `{task}`; add that file, list the task \
         under `executors` in project.yaml, or take it out of the shipyard"
    )
}

fn why_it_timed_out(task: &Task) -> String {
    let (name, limit) = (&task.name, humantime::format_duration(timeout(task).unwrap_or_default()));
    let silent: Vec<&str> =
        task.executors.iter().filter(|source| !task.answers.contains_key(*source)).map(String::as_str).collect();
    match name.as_str() {
        "approval" => format!("nobody approved it within {limit}"),
        _ if is_own(task) => format!("timed out after {limit}: {}", task.message),
        _ if silent.is_empty() => format!(
            "no executor took it within {limit}; run one that polls /api/controlPlane/v1/event/triggered/sh.keptn.event.{name}.triggered, or take the task out of the shipyard"
        ),
        _ => format!(
            "{} started it, and sent no `finished` event within {limit}; raise the task's `timeout` if it needs longer",
            silent.join(" and ")
        ),
    }
}
