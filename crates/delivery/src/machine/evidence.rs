//! A run relies on the passes that led to it. It goes no further once one of those is failed or rolled back.

use super::{Machine, Rules};
use crate::history::{Effect, Run, SequenceResult, Stamp, Task, TaskState, Time, Verdict, WaitState};
use towpath_config::triggers::SequenceId;
use towpath_core::object::ServiceId;

/// Why a version no longer counts as having passed a sequence.
pub(super) struct Objection {
    pub since: Time,
    pub reason: String,
}

/// Says how a run failed or was aborted, for the runs that depended on it.
pub(super) fn describe(stage: &str, ended: &SequenceResult) -> String {
    let SequenceResult { sequence, run, reason, .. } = ended;
    let how = if ended.has_failed() { "failed" } else { "was aborted" };
    format!("{sequence} {how} in {stage} (run {run}): {reason}")
}

/// Whether the run has yet to let its version into the stage, and can still be stopped cleanly.
pub fn is_on_its_way(run: &Run) -> bool {
    let is_promotion = |task: &Task| matches!(task.name.as_str(), "deployment" | "release");
    let is_committing = run.running_task().is_some_and(|task| is_promotion(task) && !task.awaits_merge());
    if run.is_rollback() || run.has_had(Effect::Live) || is_committing {
        return false;
    }
    let mut ahead = run.tasks.iter().filter(|task| matches!(task.state, TaskState::Pending | TaskState::Running));
    ahead.any(|task| is_promotion(task) || (task.name == "approval" && !run.has_deployed()))
}

impl Machine {
    /// Why the run must be aborted, if a pass that it relies on no longer holds.
    pub(super) fn lost_evidence(&self, run: &Run, rules: &impl Rules) -> Option<String> {
        if !is_on_its_way(run) || !self.has_failed_anywhere(run, rules) {
            return None;
        }
        let mut objections = self.relied_on(run).into_iter().filter_map(|id| self.objection(run, &id));
        // A person who has asked for the version here since then has overruled it.
        let reason = objections.find(|objection| run.asked().is_none_or(|asked| asked <= objection.since))?.reason;
        if run.has_had(Effect::Candidate) {
            let undo = format!("towpath rollback {} --stage {}", run.service, run.stage);
            return Some(format!("{reason}; the candidate stays until `{undo}` or the next version"));
        }
        Some(reason)
    }

    /// This spares most runs the search for their ancestors.
    fn has_failed_anywhere(&self, run: &Run, rules: &impl Rules) -> bool {
        let stages = rules.shipyard().spec.stages.iter();
        stages.filter_map(|stage| self.lanes.get(&ServiceId::new(&stage.name, &run.service))).any(|lane| {
            Stamp::find(&lane.rolled_back, &run.version).is_some()
                || lane.results.iter().any(|result| result.version == run.version && result.has_failed())
        })
    }

    /// The sequences whose passes led to this run, nearest first.
    fn relied_on(&self, run: &Run) -> Vec<SequenceId> {
        let mut found = Vec::new();
        // What follows a failure or a rollback does not rely on the version having passed in that stage.
        let mut failed_stages = Vec::new();
        let mut current = run;
        loop {
            if let Some(wait) = current.wait.as_ref().filter(|wait| wait.state == WaitState::Passed) {
                found.extend(wait.sequences.iter().cloned());
            }
            let parent_id = current.triggered_by.as_ref();
            let Some((_, parent)) = self.runs.range(..current.number).rfind(|(_, other)| Some(&other.id) == parent_id)
            else {
                break;
            };
            if parent.result == Some(Verdict::Fail) || parent.has_task("rollback") {
                failed_stages.push(&parent.stage);
            }
            found.push(parent.sequence_id());
            current = parent;
        }
        found.retain(|id| !failed_stages.contains(&&id.stage) && *id != run.sequence_id());
        found
    }

    pub(super) fn objection(&self, run: &Run, id: &SequenceId) -> Option<Objection> {
        let lane = self.lanes.get(&ServiceId::new(&id.stage, &run.service))?;
        if let Some(failure) = lane.failure(&run.version, &id.sequence) {
            return Some(Objection { since: failure.at, reason: describe(&id.stage, failure) });
        }
        let rollback = Stamp::find(&lane.rolled_back, &run.version)?;
        let newest = lane.result(&run.version, &id.sequence);
        if newest.is_some_and(|newest| newest.result.is_some() && newest.at > rollback.at) {
            return None;
        }
        Some(Objection { since: rollback.at, reason: format!("{} was rolled back in {}", run.version, id.stage) })
    }

    /// The open runs in other stages that rely on, or wait for, this version's pass in a stage.
    pub fn relying_on(&self, lane: &ServiceId, version: &str) -> Vec<&Run> {
        let relies = |run: &&Run| {
            let mut sequences = self.relied_on(run);
            if let Some(wait) = run.wait.as_ref().filter(|wait| wait.state == WaitState::Waiting) {
                sequences.extend(wait.sequences.iter().cloned());
            }
            sequences.iter().any(|id| id.stage == lane.stage)
        };
        self.open_runs()
            .filter(|run| run.service == lane.service && run.version == version && run.stage != lane.stage)
            .filter(|run| !run.is_rollback())
            .filter(relies)
            .collect()
    }
}
