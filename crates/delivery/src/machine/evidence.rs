//! A run relies on the passes that led to it. This file aborts the run once its version fails again, or is rolled back,
//! in one of those earlier stages.

use std::collections::BTreeSet;

use super::{Machine, Rules};
use crate::history::{DatedVersion, Effect, Run, SequenceResult, TaskKind, Time, Verdict, WaitState};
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
pub fn has_yet_to_promote(run: &Run) -> bool {
    let is_committing = run.running_task().is_some_and(|task| task.kind().promotes() && !task.awaits_merge());
    if run.is_rollback() || run.has_effect(Effect::Live) || is_committing {
        return false;
    }
    run.unfinished_tasks()
        .any(|task| task.kind().promotes() || (task.kind() == TaskKind::Approval && !run.has_deployed()))
}

impl Machine {
    /// Returns why the run must be aborted, if a pass that it relies on no longer holds.
    pub(super) fn invalidated_pass(&self, run: &Run, rules: &impl Rules) -> Option<String> {
        if !has_yet_to_promote(run) || !self.has_failed_anywhere(run, rules) {
            return None;
        }
        let mut objections = self.relied_on(run).into_iter().filter_map(|id| self.objection(run, &id));
        // A person who requested the version for this stage after the objection arose has overruled it.
        let reason =
            objections.find(|objection| run.requested_at().is_none_or(|asked| asked <= objection.since))?.reason;
        if run.has_effect(Effect::Candidate) {
            let undo = format!("towpath rollback {} --stage {}", run.service, run.stage);
            return Some(format!("{reason}; the candidate stays until `{undo}` or the next version"));
        }
        Some(reason)
    }

    /// Whether the version has failed or was rolled back in any stage. This cheap check spares most runs the search
    /// for their ancestors.
    fn has_failed_anywhere(&self, run: &Run, rules: &impl Rules) -> bool {
        let stages = rules.shipyard().spec.stages.iter();
        stages.filter_map(|stage| self.stage_records.get(&ServiceId::new(&stage.name, &run.service))).any(
            |stage_record| {
                DatedVersion::find(&stage_record.rolled_back, &run.version).is_some()
                    || stage_record.results.iter().any(|result| result.version == run.version && result.has_failed())
            },
        )
    }

    /// Returns the sequences whose passes led to this run, nearest first.
    pub(super) fn relied_on(&self, run: &Run) -> Vec<SequenceId> {
        let mut found = Vec::new();
        // What follows a failure or a rollback does not rely on the version having passed in that stage.
        let mut failed_stages = Vec::new();
        let mut current = run;
        loop {
            if let Some(wait) = current.wait.as_ref().filter(|wait| wait.state == WaitState::Passed) {
                found.extend(self.with_their_sources(run, &wait.sequences));
            }
            let Some(parent) = self.parent(current) else { break };
            if parent.result == Some(Verdict::Fail) || parent.has_task(TaskKind::Rollback) {
                failed_stages.push(&parent.stage);
            }
            found.push(parent.sequence_id());
            current = parent;
        }
        let own = run.sequence_id();
        let mut seen = BTreeSet::new();
        found.retain(|id| !failed_stages.contains(&&id.stage) && *id != own && seen.insert(id.clone()));
        found
    }

    /// Returns the run whose end triggered `run`.
    pub(super) fn parent(&self, run: &Run) -> Option<&Run> {
        let id = run.triggered_by.as_ref()?;
        self.runs.range(..run.number).map(|(_, earlier)| earlier).rfind(|earlier| earlier.id == *id)
    }

    /// Returns the sequences of a wait, followed by the sequences that their newest results relied on.
    fn with_their_sources(&self, run: &Run, awaited: &[SequenceId]) -> Vec<SequenceId> {
        let results = awaited.iter().filter_map(|id| self.newest_result(run, id));
        awaited.iter().chain(results.flat_map(|result| &result.relied_on)).cloned().collect()
    }

    /// Returns why the run's version no longer counts as having passed the sequence `id`, if it does not.
    pub(super) fn objection(&self, run: &Run, id: &SequenceId) -> Option<Objection> {
        let stage_record = self.stage_records.get(&ServiceId::new(&id.stage, &run.service))?;
        if let Some(failure) = stage_record.failure(&run.version, &id.sequence) {
            return Some(Objection { since: failure.at, reason: describe(&id.stage, failure) });
        }
        let rollback = DatedVersion::find(&stage_record.rolled_back, &run.version)?;
        let newest = stage_record.result(&run.version, &id.sequence);
        if newest.is_some_and(|newest| newest.result.is_some() && newest.at > rollback.at) {
            return None;
        }
        Some(Objection { since: rollback.at, reason: format!("{} was rolled back in {}", run.version, id.stage) })
    }

    /// Returns the open runs in other stages that rely on, or wait for, this version's pass in a stage.
    pub fn relying_on(&self, source: &ServiceId, version: &str) -> Vec<&Run> {
        let relies = |run: &&Run| {
            let mut sequences = self.relied_on(run);
            if let Some(wait) = run.wait.as_ref().filter(|wait| wait.state == WaitState::Waiting) {
                sequences.extend(self.with_their_sources(run, &wait.sequences));
            }
            sequences.iter().any(|id| id.stage == source.stage)
        };
        self.open_runs()
            .filter(|run| run.service == source.service && run.version == version && run.stage != source.stage)
            .filter(|run| !run.is_rollback())
            .filter(relies)
            .collect()
    }
}
