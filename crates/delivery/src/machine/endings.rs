//! The end of a task and of a run, and the sequences that an end triggers.

use super::upstream::wait_of;
use super::{Machine, Rules, Trigger};
use crate::history::{Effect, EventKind, Run, RunState, Stamp, TaskState, Verdict, WaitState};
use towpath_config as config;
use towpath_config::triggers::SequenceId;

/// How often one sequence may run in one stage for one trigger.
pub const MAX_ROUNDS: usize = 10;
const LONGEST_MESSAGE: usize = 2000;

pub fn shortened(message: &str) -> String {
    message.chars().take(LONGEST_MESSAGE).collect()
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
            self.lane_mut(run).settled = Some(self.now);
        }
        run.suspension = None;
        let task = &mut run.tasks[index];
        (task.state, task.result, task.finished, task.message) = (state, result, Some(self.now), shortened(&message));
        let how = result.map_or(if state == TaskState::Skipped { "skipped" } else { "aborted" }, Verdict::as_str);
        let told = format!("{} {how}: {}", task.name, task.message);
        let told = told.trim_end_matches([':', ' ']).to_owned();
        let news = match (task.name.as_str(), result) {
            ("rollback", Some(_)) => Some(EventKind::RollbackFinished),
            // A person's no is not a failed gate.
            (name, Some(Verdict::Fail)) if name != "approval" && !task.awaits_merge() => Some(EventKind::GateFailed),
            _ => None,
        };
        [EventKind::TaskFinished].into_iter().chain(news).for_each(|kind| self.tell(run, kind, told.clone()));
    }

    pub(super) fn abort(&mut self, run: &mut Run, why: String) {
        if let Some(index) = run.running_index() {
            self.end_task(run, index, TaskState::Aborted, None, why.clone());
        }
        self.abandon_candidate(run);
        self.close(run, RunState::Aborted, None, shortened(&why));
    }

    fn close(&mut self, run: &mut Run, state: RunState, result: Option<Verdict>, message: String) {
        (run.state, run.result, run.message) = (state, result, message);
        (run.finished, run.has_turn, run.paused_by) = (Some(self.now), false, None);
        let now = self.now;
        self.lane_mut(run).note_end(run, now);
        let told = format!("{} {}: {}", run.sequence, result.map_or("aborted", Verdict::as_str), run.message);
        self.tell(run, EventKind::RunFinished, told.trim_end_matches([':', ' ']).to_owned());
    }

    /// As in Keptn, the result is that of the last task that ran. With none, it is the one that came in.
    pub(super) fn finish(&mut self, run: &mut Run, rules: &impl Rules) {
        let last = run.tasks.iter().rfind(|task| task.result.is_some()).cloned();
        let handed_on = run.incoming.filter(|result| *result != Verdict::Fail).unwrap_or(Verdict::Pass);
        let result = last.as_ref().and_then(|task| task.result).unwrap_or(handed_on);
        let has_timed_out = last.as_ref().is_some_and(|task| task.state == TaskState::TimedOut);
        let mut message = match &last {
            Some(task) if result != Verdict::Pass || run.is_rollback() => format!("{}: {}", task.name, task.message),
            None => run.tasks.last().map(|task| format!("skipped: {}", task.message)).unwrap_or_default(),
            _ => String::new(),
        };
        let stamp = Stamp { version: run.delivered(), at: self.now };
        match result {
            _ if run.has_task("rollback") => {}
            Verdict::Fail if run.has_deployed() => {
                self.lane_mut(run).withdraw_pass(stamp);
                self.abandon_candidate(run);
            }
            Verdict::Fail => {}
            _ if run.has_had(Effect::Live) => self.lane_mut(run).note_pass(stamp),
            _ => {}
        }
        let mut has_turn = run.has_turn;
        let (mut followers, spent) = self.followers(run, result, rules);
        if let Some(sequence) = spent {
            message =
                format!("{message} ({sequence} has run {MAX_ROUNDS} times for this trigger, which ends the loop)")
                    .trim()
                    .to_owned();
        }
        self.close(run, if has_timed_out { RunState::TimedOut } else { RunState::Finished }, Some(result), message);

        let (context, service) = (run.context.clone(), run.service.clone());
        let trigger =
            Trigger { context, service, version: run.delivered(), cause: run.cause.clone(), data: run.data.clone() };
        let never_tried =
            run.tasks.iter().find(|task| task.name == "deployment").is_some_and(|task| task.started.is_none());
        followers.sort_by_key(|(_, sequence)| !sequence.has_task("rollback"));
        for (stage, sequence) in followers {
            let id = SequenceId::new(stage, &sequence.name);
            let mut wait = None;
            // A trigger that selects a failure or loops back starts the sequence by itself.
            if result != Verdict::Fail && sequence.triggered_on.len() > 1 {
                wait = wait_of(rules.shipyard(), &id, WaitState::Waiting)
                    .filter(|wait| wait.sequences.contains(&run.sequence_id()));
            }
            if wait.is_some() && self.has_started_once(run, &id) {
                continue;
            }
            let number = self.start(&trigger, stage, sequence);
            self.update(number, |_, follower| {
                (follower.triggered_by, follower.incoming) = (Some(run.id.clone()), Some(result));
                follower.wait = wait;
                if result == Verdict::Fail {
                    // The reason reaches other stages, and the messages of commits.
                    follower.cause.reason =
                        shortened(&format!("{} failed in {}: {}", run.sequence, run.stage, run.public_message()));
                }
                if follower.stage != run.stage {
                    return;
                }
                follower.follows_deployment =
                    run.has_deployed() && !run.has_gone_back() && !follower.has_task("deployment");
                // What judges or undoes a deployment must find it still in place.
                follower.has_turn = follower.follows_deployment && std::mem::take(&mut has_turn);
                if follower.is_rollback() && never_tried {
                    follower.skipped = Some(format!("{} was never deployed here", run.version));
                }
            });
        }
    }

    fn abandon_candidate(&mut self, run: &Run) {
        if run.has_had(Effect::Candidate) {
            self.lane_mut(run).abandoned = Some(run.version.clone());
        }
    }

    /// The sequences to start, and one that would start if it had not run often enough.
    fn followers<'r>(
        &self,
        run: &Run,
        result: Verdict,
        rules: &'r impl Rules,
    ) -> (Vec<(&'r str, &'r config::Sequence)>, Option<String>) {
        let event = format!("{}.{}.finished", run.stage, run.sequence);
        let last_tasks = run.last_tasks();
        let fires =
            |trigger: &config::Trigger| trigger.event == event && trigger.selects_any(result.as_str(), &last_tasks);
        let triggered = rules.shipyard().sequences().filter(|(stage, sequence)| {
            sequence.triggered_on.iter().any(fires)
                && (!run.cause.only || *stage == run.stage)
                && !(run.is_rollback() && sequence.has_task("rollback") && *stage == run.stage)
        });
        let (followers, spent): (Vec<_>, Vec<_>) = triggered.partition(|(stage, sequence)| {
            let is_a_round =
                |other: &&Run| other.context == run.context && other.stage == *stage && other.sequence == sequence.name;
            self.runs.values().filter(is_a_round).count() < MAX_ROUNDS
        });
        (followers, spent.first().map(|(stage, sequence)| format!("{stage}.{}", sequence.name)))
    }
}
