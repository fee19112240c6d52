//! Decides whether a run's stage has moved on without it, so that the run must be aborted.

use std::cmp::Ordering;

use super::{Machine, Rules};
use crate::deploy_command;
use crate::history::{DatedVersion, Effect, Run, StageRecord, TaskKind};

impl Machine {
    /// Returns why the run must not go on: its version was rolled back, was overtaken, or is no longer pinned.
    pub(super) fn why_superseded(&self, run: &Run, rules: &impl Rules) -> Option<String> {
        // A task that is changing the pin finds this out by itself.
        let is_changing_pin = run.running_task().is_some_and(|task| task.kind().changes_pin());
        let deploys = run.has_task(TaskKind::Deployment) || run.has_deployed();
        if is_changing_pin || !deploys || run.skipped.is_some() || run.has_task(TaskKind::Rollback) {
            return None;
        }
        let record = self.stage_records.get(&run.service_id())?;
        // A person who requests a version overrides whatever happened before the request.
        let is_overridden = |earlier: &DatedVersion| run.requested_at().is_some_and(|request| request >= earlier.at);
        let hint = || format!("{} deploys it anyway", deploy_command(&run.service, &run.version, &run.stage));

        if let Some(rollback) = DatedVersion::find(&record.rolled_back, &run.version)
            && !is_overridden(rollback)
        {
            return Some(format!("{} was rolled back here; {}", run.version, hint()));
        }
        if let Some(pass) = record.good_passes().next()
            && !is_overridden(pass)
            && rules.order(&pass.version, &run.target_version()) == Some(Ordering::Greater)
        {
            return Some(format!("the newer {} has passed here; {}", pass.version.name, hint()));
        }
        let pinned = rules.pinned(&run.service_id())?;
        if !run.has_deployed() || pinned.contains(&run.version) || can_still_be_approved(run, record, &pinned) {
            return None;
        }
        let current = pinned.first().map_or("no version of it", String::as_str);
        Some(format!("it is no longer pinned: the stage runs {current}; {}", hint()))
    }
}

/// A version that has been judged may still be approved for the next stage while delivery tries a newer one here.
fn can_still_be_approved(run: &Run, record: &StageRecord, pinned: &[String]) -> bool {
    let was_replaced_by_delivery = record
        .pinned
        .as_ref()
        .is_some_and(|last| last.version.name != run.version && pinned.contains(&last.version.name));
    let was_in_place = run.has_effect(Effect::Live) || run.follows_deployment;
    let only_approvals_remain = run.unfinished_tasks().all(|task| task.kind() == TaskKind::Approval);
    was_replaced_by_delivery && was_in_place && only_approvals_remain
}
