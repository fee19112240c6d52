//! Ends tasks and runs, and starts the sequences that the end of a run triggers.

use super::upstream::wait_of;
use super::{Machine, Rules, Trigger};
use crate::history::{DatedVersion, Effect, EventKind, Run, RunState, Task, TaskKind, TaskState};
use crate::history::{UpstreamWait, Verdict, WaitState};
use towpath_config::triggers::SequenceId;
use towpath_config::{self as config, Sequence};

/// How often one sequence may run in one stage for one trigger.
pub const MAX_ROUNDS: usize = 10;
const MAX_MESSAGE_LENGTH: usize = 2000;

pub fn truncated(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_LENGTH).collect()
}

/// The sequences that the end of a run triggers.
struct Triggered<'a> {
    /// The sequences to start, each with the name of its stage.
    to_start: Vec<(&'a str, &'a Sequence)>,
    /// The name of a sequence that does not start, because it has run `MAX_ROUNDS` times.
    at_limit: Option<String>,
}

impl Machine {
    pub(super) fn end_task(
        &mut self,
        run: &mut Run,
        index: usize,
        state: TaskState,
        result: Option<Verdict>,
        message: String,
    ) {
        if run.tasks[index].effect.is_some() {
            self.stage_record_mut(run).settled = Some(self.now);
        }
        run.suspension = None;
        let task = &mut run.tasks[index];
        task.state = state;
        task.result = result;
        task.finished = Some(self.now);
        task.message = truncated(&message);

        let ending = match result {
            Some(result) => result.as_str(),
            None if state == TaskState::Skipped => "skipped",
            None => "aborted",
        };
        let summary = format!("{} {ending}: {}", task.name, task.message).trim_end_matches([':', ' ']).to_owned();
        let notification = notification_event(task);
        self.record_run_event(run, EventKind::TaskFinished, summary.clone());
        if let Some(kind) = notification {
            self.record_run_event(run, kind, summary);
        }
    }

    pub(super) fn abort(&mut self, run: &mut Run, reason: String) {
        if let Some(index) = run.running_index() {
            self.end_task(run, index, TaskState::Aborted, None, reason.clone());
        }
        self.abandon_candidate(run);
        self.close(run, RunState::Aborted, None, truncated(&reason));
    }

    fn close(&mut self, run: &mut Run, state: RunState, result: Option<Verdict>, message: String) {
        let now = self.now;
        run.state = state;
        run.result = result;
        run.message = message;
        run.finished = Some(now);
        run.has_turn = false;
        run.paused_by = None;
        let relied_on = self.relied_on(run);
        self.stage_record_mut(run).note_end(run, now, relied_on);
        let summary = format!("{} {}: {}", run.sequence, result.map_or("aborted", Verdict::as_str), run.message);
        self.record_run_event(run, EventKind::RunFinished, summary.trim_end_matches([':', ' ']).to_owned());
    }

    /// Ends a run whose tasks are done or have failed, and starts the sequences that it triggers.
    ///
    /// As in Keptn, the result is that of the last task that ran. If no task ran, the incoming result is handed on.
    pub(super) fn finish(&mut self, run: &mut Run, rules: &impl Rules) {
        let last_task = run.tasks.iter().rfind(|task| task.result.is_some());
        let handed_on = run.incoming.filter(|result| *result != Verdict::Fail).unwrap_or(Verdict::Pass);
        let result = last_task.and_then(|task| task.result).unwrap_or(handed_on);
        let has_timed_out = last_task.is_some_and(|task| task.state == TaskState::TimedOut);
        let mut message = match last_task {
            Some(task) if result != Verdict::Pass || run.is_rollback() => format!("{}: {}", task.name, task.message),
            Some(_) => String::new(),
            None => run.tasks.last().map(|task| format!("skipped: {}", task.message)).unwrap_or_default(),
        };
        self.record_result_in_stage(run, result);

        let had_turn = run.has_turn;
        let triggered = self.triggered_sequences(run, result, rules);
        if let Some(sequence) = triggered.at_limit {
            let note = format!("({sequence} has run {MAX_ROUNDS} times for this trigger, which ends the loop)");
            message = format!("{message} {note}").trim().to_owned();
        }
        let state = if has_timed_out { RunState::TimedOut } else { RunState::Finished };
        self.close(run, state, Some(result), message);
        self.start_followers(run, result, had_turn, triggered.to_start, rules);
    }

    /// Updates the stage's lists of the versions that have passed there and of those that have not.
    fn record_result_in_stage(&mut self, run: &Run, result: Verdict) {
        if run.has_task(TaskKind::Rollback) {
            return;
        }
        let version = DatedVersion { version: run.target_version(), at: self.now };
        if result == Verdict::Fail {
            if run.has_deployed() {
                self.stage_record_mut(run).withdraw_pass(version);
                self.abandon_candidate(run);
            }
        } else if run.has_effect(Effect::Live) {
            self.stage_record_mut(run).note_pass(version);
        }
    }

    /// Starts a run of each sequence, rollbacks first. One of the new runs may inherit the ended run's turn.
    fn start_followers(
        &mut self,
        ended: &Run,
        result: Verdict,
        mut can_pass_turn: bool,
        mut sequences: Vec<(&str, &Sequence)>,
        rules: &impl Rules,
    ) {
        let trigger = Trigger {
            context: ended.context.clone(),
            service: ended.service.clone(),
            version: ended.target_version(),
            cause: ended.cause.clone(),
            data: ended.data.clone(),
        };
        let deployment = ended.tasks.iter().find(|task| task.kind() == TaskKind::Deployment);
        let was_never_deployed = deployment.is_some_and(|task| task.started.is_none());
        sequences.sort_by_key(|(_, sequence)| !TaskKind::Rollback.is_in(sequence));
        for (stage, sequence) in sequences {
            let id = SequenceId::new(stage, &sequence.name);
            let wait = follower_wait(ended, result, &id, sequence, rules);
            if wait.is_some() && self.has_started_once(ended, &id, rules.shipyard()) {
                continue;
            }
            let number = self.start(&trigger, stage, sequence);
            self.update(number, |_, follower| {
                follower.triggered_by = Some(ended.id.clone());
                follower.incoming = Some(result);
                follower.wait = wait;
                if result == Verdict::Fail {
                    // The reason reaches other stages and commit messages, so it must not quote a log.
                    let reason = format!("{} failed in {}: {}", ended.sequence, ended.stage, ended.public_message());
                    follower.cause.reason = truncated(&reason);
                }
                if follower.stage != ended.stage {
                    return;
                }
                follower.follows_deployment =
                    ended.has_deployed() && !ended.has_gone_back() && !follower.has_task(TaskKind::Deployment);
                // A run that judges or undoes a deployment must find that deployment still in place.
                if follower.follows_deployment && can_pass_turn {
                    follower.has_turn = true;
                    can_pass_turn = false;
                }
                if follower.is_rollback() && was_never_deployed {
                    follower.skipped = Some(format!("{} was never deployed here", ended.version));
                }
            });
        }
    }

    fn abandon_candidate(&mut self, run: &Run) {
        if run.has_effect(Effect::Candidate) {
            self.stage_record_mut(run).abandoned = Some(run.version.clone());
        }
    }

    fn triggered_sequences<'a>(&self, run: &Run, result: Verdict, rules: &'a impl Rules) -> Triggered<'a> {
        let event = format!("{}.{}.finished", run.stage, run.sequence);
        let last_tasks = run.last_tasks();
        let fires =
            |trigger: &config::Trigger| trigger.event == event && trigger.selects_any(result.as_str(), &last_tasks);
        let mut triggered = Triggered { to_start: Vec::new(), at_limit: None };
        for (stage, sequence) in rules.shipyard().sequences() {
            let is_same_stage = stage == run.stage;
            if !sequence.triggered_on.iter().any(fires) || (run.cause.only && !is_same_stage) {
                continue;
            }
            // A rollback is never rolled back.
            if is_same_stage && run.is_rollback() && TaskKind::Rollback.is_in(sequence) {
                continue;
            }
            let is_earlier_round =
                |other: &&Run| other.context == run.context && other.stage == stage && other.sequence == sequence.name;
            if self.runs.values().filter(is_earlier_round).count() < MAX_ROUNDS {
                triggered.to_start.push((stage, sequence));
            } else if triggered.at_limit.is_none() {
                triggered.at_limit = Some(format!("{stage}.{}", sequence.name));
            }
        }
        triggered
    }
}

/// Returns the wait that a triggered run starts with, if its sequence needs several upstream sequences to pass.
fn follower_wait(
    ended: &Run,
    result: Verdict,
    id: &SequenceId,
    sequence: &Sequence,
    rules: &impl Rules,
) -> Option<UpstreamWait> {
    // A trigger that selects a failure, or that loops back, starts the sequence by itself.
    if result == Verdict::Fail || sequence.triggered_on.len() <= 1 {
        return None;
    }
    wait_of(rules.shipyard(), id, WaitState::Waiting).filter(|wait| wait.sequences.contains(&ended.sequence_id()))
}

/// Returns the event that notifies people of how a task ended, if the ending deserves one.
fn notification_event(task: &Task) -> Option<EventKind> {
    let result = task.result?;
    match task.kind() {
        TaskKind::Rollback => Some(EventKind::RollbackFinished),
        // A person who rejects an approval or closes a pull request is not a failed gate.
        TaskKind::Approval => None,
        _ if result == Verdict::Fail && !task.awaits_merge() => Some(EventKind::GateFailed),
        _ => None,
    }
}
