//! Moves every run on as far as it can go: starts tasks, times them out, and queues runs behind each other.
//!
//! For each service in each stage, one run at a time has the *turn*. Other runs there queue behind it.

use std::collections::HashMap;

use super::timeouts::timeout;
use super::{Machine, Rules, is_run_by_towpath};
use crate::history::{DatedVersion, EventKind, Run, RunState, Task, TaskKind, TaskState};
use crate::history::{Verdict, WaitState, format_time};
use towpath_config::parse_duration;
use towpath_core::object::ServiceId;

/// The run that other runs of the same service and stage queue behind.
struct TurnHolder {
    number: i64,
    version: String,
}

impl TurnHolder {
    fn of(run: &Run) -> Self {
        Self { number: run.number, version: run.version.clone() }
    }
}

type Turns = HashMap<ServiceId, TurnHolder>;

/// Whether a run can take another step at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Continue,
    /// The run has to wait, or has ended.
    Stop,
}

impl Machine {
    pub fn advance(&mut self, rules: &impl Rules) {
        loop {
            let has_made_room = self.advance_each_run(rules);
            let has_superseded = self.supersede_pull_requests(rules);
            if !has_made_room && !has_superseded {
                return;
            }
        }
    }

    /// Makes one pass over the open runs, rollbacks first. Returns whether a run ended or gave up its turn.
    fn advance_each_run(&mut self, rules: &impl Rules) -> bool {
        let mut order: Vec<(bool, i64)> = self.open_runs().map(|run| (!run.is_rollback(), run.number)).collect();
        order.sort_unstable();
        let holders = self.open_runs().filter(|run| run.has_turn);
        let mut turns: Turns = holders.map(|run| (run.service_id(), TurnHolder::of(run))).collect();
        let mut has_made_room = false;
        for (_, number) in order {
            self.update(number, |machine, run| {
                while run.is_open() && machine.step(run, &turns, rules) == Step::Continue {}
                let was_holder = turns.get(&run.service_id()).is_some_and(|holder| holder.number == number);
                if run.has_turn {
                    turns.insert(run.service_id(), TurnHolder::of(run));
                }
                // A turn that is given up is free only in the next pass, where the rollback that the run may have
                // triggered comes first.
                if !run.is_open() && !was_holder {
                    turns.entry(run.service_id()).or_insert_with(|| TurnHolder::of(run));
                }
                has_made_room |= !run.is_open() || (was_holder && !run.has_turn);
            });
        }
        has_made_room
    }

    fn step(&mut self, run: &mut Run, turns: &Turns, rules: &impl Rules) -> Step {
        if !rules.shipyard().spec.stages.iter().any(|stage| stage.name == run.stage) {
            self.abort(run, format!("stage {} was removed", run.stage));
            return Step::Stop;
        }
        if run.tasks.iter().any(|task| task.result == Some(Verdict::Fail)) {
            self.finish(run, rules);
            return Step::Stop;
        }
        if let Some(reason) = self.why_superseded(run, rules).or_else(|| self.invalidated_pass(run, rules)) {
            self.abort(run, reason);
            return Step::Stop;
        }
        if run.wait_state() == Some(WaitState::Waiting) {
            return self.await_upstream(run, rules);
        }
        let next_task = run.tasks.iter().position(Task::is_unfinished);
        if let Some(index) = next_task
            && run.tasks[index].state == TaskState::Running
        {
            return self.check_deadlines(run, index, rules);
        }
        if let Some(actor) = &run.paused_by {
            let message = format!("paused by {actor}");
            return wait(run, RunState::Paused, message);
        }
        let Some(index) = next_task else {
            self.finish(run, rules);
            return Step::Stop;
        };
        self.try_to_start(run, index, turns, rules)
    }

    /// Fails the running task if nothing can run it, or if its time is up.
    fn check_deadlines(&mut self, run: &mut Run, index: usize, rules: &impl Rules) -> Step {
        let task = &run.tasks[index];
        if self.executor_deadline(run, rules).is_some_and(|deadline| deadline <= self.now) {
            self.end_task(run, index, TaskState::Finished, Some(Verdict::Fail), why_nothing_runs(task));
            return Step::Continue;
        }
        if self.deadline(run).is_some_and(|deadline| deadline <= self.now) {
            self.end_task(run, index, TaskState::TimedOut, Some(Verdict::Fail), why_it_timed_out(task));
            return Step::Continue;
        }
        Step::Stop
    }

    /// Starts a pending task, unless it is skipped, frozen, delayed or queued behind another run.
    fn try_to_start(&mut self, run: &mut Run, index: usize, turns: &Turns, rules: &impl Rules) -> Step {
        let kind = run.tasks[index].kind();
        if let Some(reason) = why_skipped(run, kind) {
            self.end_task(run, index, TaskState::Skipped, None, reason);
            return Step::Continue;
        }
        if kind.promotes()
            && !run.is_rollback()
            && let Some((end, reason)) = rules.freeze(&run.stage, self.now)
        {
            let message = format!("frozen until {}{reason}", format_time(end));
            if run.state != RunState::Frozen {
                self.record_run_event(run, EventKind::RunFrozen, message.clone());
            }
            return wait(run, RunState::Frozen, message);
        }

        let task = &mut run.tasks[index];
        if task.not_before.is_none() {
            let delay = task.triggered_after.as_deref().and_then(|delay| parse_duration(delay).ok());
            task.not_before = delay.map(|delay| self.now + delay);
        }
        if let Some(start) = task.not_before
            && start > self.now
        {
            run.message = format!("{} starts at {}", task.name, format_time(start));
            run.state = RunState::Running;
            // During a delay, only a run whose version is in place has a reason to keep other runs away.
            run.has_turn &= run.has_deployed();
            return Step::Stop;
        }

        if kind != TaskKind::Approval {
            match turns.get(&run.service_id()).filter(|holder| holder.number != run.number) {
                None => run.has_turn = true,
                // A pull request may be open for days, and the stage does not change meanwhile.
                Some(holder) if self.awaits_merge(holder.number) && !kind.changes_pin() => {}
                Some(holder) => return wait(run, RunState::Queued, format!("queued behind {}", holder.version)),
            }
        }
        self.start_task(run, index, rules);
        Step::Continue
    }

    fn start_task(&mut self, run: &mut Run, index: usize, rules: &impl Rules) {
        run.tasks[index].is_declared = rules.declares(run, &run.tasks[index]);
        let task = &mut run.tasks[index];
        task.state = TaskState::Running;
        task.started = Some(self.now);
        if task.head.is_empty() {
            task.head = rules.head().to_owned();
        }
        let name = task.name.clone();
        match task.kind() {
            TaskKind::Approval => return self.start_approval(run, index),
            TaskKind::Test if !task.is_declared && !rules.has_executor(&name) => {
                let message = why_nothing_runs(task);
                return self.end_task(run, index, TaskState::Finished, Some(Verdict::Fail), message);
            }
            TaskKind::Deployment => {
                let deployed = DatedVersion { version: run.target_version(), at: self.now };
                deployed.add_to(&mut self.stage_record_mut(run).unproven);
            }
            _ if !is_run_by_towpath(task) => task.message = "waiting for an outside executor".to_owned(),
            _ => {}
        }
        run.state = RunState::Running;
        run.message = format!("{name} is running");
        self.record_run_event(run, EventKind::TaskStarted, format!("{name} started"));
    }

    /// Decides an approval from the result before it, or else makes the run wait for a person.
    fn start_approval(&mut self, run: &mut Run, index: usize) {
        match run.result_so_far() {
            Some(Verdict::Fail) => {
                let message = "what came before it failed".to_owned();
                self.end_task(run, index, TaskState::Finished, Some(Verdict::Fail), message);
            }
            Some(result) if run.tasks[index].property(result.as_str()).as_deref() == Some("automatic") => {
                let message = format!("automatic after a {result}");
                self.end_task(run, index, TaskState::Finished, Some(Verdict::Pass), message);
            }
            _ => {
                let message =
                    format!("waiting for `towpath approve {} {} --stage {}`", run.service, run.version, run.stage);
                self.record_run_event(run, EventKind::ApprovalWaiting, message.clone());
                run.tasks[index].message.clone_from(&message);
                wait(run, RunState::WaitingForApproval, message);
            }
        }
    }
}

/// Makes the run wait for something other than its own task. The run gives up its turn, so that the next can go first.
pub(super) fn wait(run: &mut Run, state: RunState, message: String) -> Step {
    run.state = state;
    run.message = message;
    run.has_turn = false;
    Step::Stop
}

fn why_skipped(run: &Run, kind: TaskKind) -> Option<String> {
    if run.skipped.is_some() {
        run.skipped.clone()
    } else if kind == TaskKind::Approval && run.is_rollback() {
        Some("a rollback needs no approval".to_owned())
    } else {
        None
    }
}

fn why_nothing_runs(task: &Task) -> String {
    let name = &task.name;
    let file = match task.kind() {
        TaskKind::GetAction => "remediation.yaml".to_owned(),
        _ => format!("workflows/{name}.yaml"),
    };
    format!(
        "nothing runs it: there is no {file}, and no executor is known for `{name}`; add that file, list the task \
         under `executors` in project.yaml, or take it out of the shipyard"
    )
}

fn why_it_timed_out(task: &Task) -> String {
    let limit = humantime::format_duration(timeout(task).unwrap_or_default());
    if task.kind() == TaskKind::Approval {
        return format!("nobody approved it within {limit}");
    }
    if is_run_by_towpath(task) {
        return format!("timed out after {limit}: {}", task.message);
    }
    let silent_executors: Vec<&str> =
        task.executors.iter().filter(|source| !task.answers.contains_key(*source)).map(String::as_str).collect();
    if silent_executors.is_empty() {
        let name = &task.name;
        return format!(
            "no executor took it within {limit}; run one that polls /api/controlPlane/v1/event/triggered/sh.keptn.event.{name}.triggered, or take the task out of the shipyard"
        );
    }
    format!(
        "{} started it, and sent no `finished` event within {limit}; raise the task's `timeout` if it needs longer",
        silent_executors.join(" and ")
    )
}
