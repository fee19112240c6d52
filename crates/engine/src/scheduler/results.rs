//! Handles the result of a finished task, and schedules the unit's next reconcile.

use std::time::Duration;

use tokio::time::Instant;

use super::{Message, Mode, Scheduler, Timer};
use crate::reconcile::ReconcileResult;
use crate::sync::Outcome;
use crate::unit::{Activity, Declaration, Unit, UnitId};
use towpath_config::ClusterRef;
use towpath_core::problem::Problem;

/// A failure that is not known to be transient, such as a hook's, is not tried again sooner than this.
const MIN_PERMANENT_FAILURE_RETRY_DELAY: Duration = Duration::from_secs(15);

pub enum Finished {
    Declared(UnitId, Box<Result<Declaration, Vec<Problem>>>),
    Reconciled(UnitId, ClusterRef, Box<ReconcileResult>),
    /// The task belongs to no unit, and has no result.
    Background,
}

impl Scheduler {
    pub(super) fn finish(&mut self, finished: Finished) {
        match finished {
            Finished::Declared(id, declaration) => self.finish_declaring(id, *declaration),
            Finished::Reconciled(id, cluster, result) => {
                if let Some(target) = self.targets.get_mut(&cluster) {
                    target.busy -= 1;
                    target.reconciles_since_check += 1;
                    if matches!(&result.outcome, Outcome::Failed(problems) if problems.iter().any(|problem| problem.is_transient))
                    {
                        target.probe();
                    }
                }
                self.finish_reconcile(id, *result);
            }
            Finished::Background => {}
        }
    }

    fn finish_declaring(&mut self, id: UnitId, declaration: Result<Declaration, Vec<Problem>>) {
        let Some(unit) = self.units.get_mut(&id) else { return };
        unit.activity = Activity::Idle;
        unit.is_overtaken = false;
        // If something changed while the task ran, its declaration is already out of date and is discarded.
        if !unit.needs_declaring {
            // The outcome from when Git had the service says nothing of its removal, which its dependencies wait for.
            if unit.placement.is_none() && unit.declared().is_none_or(|declared| declared.wanted.is_some()) {
                unit.outcome = None;
            }
            unit.declaration = Some(declaration);
            self.index = None;
            let is_cluster_still_waiting = match self.targets.get_mut(&unit.cluster) {
                Some(target) => {
                    let was_undeclared = target.undeclared.remove(&id);
                    was_undeclared && !target.undeclared.is_empty()
                }
                None => false,
            };
            if !is_cluster_still_waiting {
                self.unpark();
            }
        }
        self.dirty.insert(id);
    }

    fn finish_reconcile(&mut self, id: UnitId, result: ReconcileResult) {
        let ReconcileResult {
            record,
            is_unsaved,
            outcome,
            health,
            plan,
            repaired,
            departed,
            is_removed,
            newer_project_state,
        } = result;
        if let Some(project_state) = newer_project_state {
            self.handle_message(Message::ProjectState(project_state));
        }
        for waiting in self.parked_behind.remove(&id.service).unwrap_or_default() {
            if self.parked.remove(&waiting) {
                self.dirty.insert(waiting);
            }
        }
        if let Some(record) = departed {
            let departed = UnitId::of(&record);
            self.units.insert(departed.clone(), Unit::new(record));
            self.open_targets();
            self.invalidate_declaration(&departed);
            self.invalidate_declaration(&id);
        }
        let is_health_awaited = self.is_health_awaited(&id.service);
        let Some(unit) = self.units.get_mut(&id) else { return };
        let is_first = unit.outcome.is_none();
        let is_infrastructure = unit.is_infrastructure();
        let has_changed = unit.record.status.inventory != record.status.inventory
            || (unit.health.outputs_revision != health.outputs_revision && !(is_first && id.service.is_claim()));
        unit.activity = Activity::Idle;
        unit.is_unsaved = is_unsaved;
        unit.health = health;
        if self.mode == Mode::Plan {
            unit.plan = Some(plan);
            unit.outcome = Some(outcome);
            return self.report_progress(is_first);
        }
        if is_removed && unit.placement.is_none() {
            self.remove_unit(&id);
            if id.service.is_stage() {
                // The stage's Namespace has taken along the claims for which its services kept Secrets.
                let keepers = self.units.iter().filter(|(_, unit)| unit.record.status.has_only_kept_secrets());
                self.dirty.extend(keepers.map(|(keeper, _)| keeper.clone()));
            }
            return self.report_progress(is_first);
        }
        unit.record = if is_removed { Unit::blank_record(&self.revision.project.name, &id.service) } else { record };
        for (object, culprit) in repaired {
            unit.drift_backoff.note_repair(object, culprit, Instant::now());
        }
        unit.needs_declaring |= outcome == Outcome::Replan;
        if std::mem::take(&mut unit.is_overtaken) || outcome == Outcome::Replan {
            self.dirty.insert(id.clone());
        }
        unit.outcome = Some(outcome);
        let is_fully_synced = unit.is_fully_synced();
        let is_followed = is_health_awaited || !is_fully_synced || is_infrastructure;
        if is_followed {
            self.timers.extend(next_timers(&id, unit));
        }
        if let Some(Ok(declared)) = &mut unit.declaration {
            if is_fully_synced {
                declared.rendered = None;
            }
            declared.prerequisites.clear();
        }
        if let Some(target) = self.targets.get_mut(&unit.cluster) {
            if is_fully_synced {
                target.unfinished.remove(&id);
            } else {
                target.unfinished.insert(id.clone());
            }
        }
        if is_followed {
            self.start_watching();
        }
        if is_infrastructure && has_changed {
            self.redeclare_consumers_of(&id.service);
        }
        self.report_progress(is_first);
    }
}

/// Advances the unit's backoffs, and returns the timers for its next retry, poll, recheck and drift repair.
fn next_timers(id: &UnitId, unit: &mut Unit) -> Vec<(Instant, Timer)> {
    let now = Instant::now();
    let mut timers = Vec::new();
    match &unit.outcome {
        Some(Outcome::Failed(problems)) if unit.may_retry => {
            let floor = if problems.iter().all(|problem| problem.is_transient) {
                Duration::ZERO
            } else {
                MIN_PERMANENT_FAILURE_RETRY_DELAY
            };
            unit.may_retry = false;
            unit.failures += 1;
            timers.push((now + floor + unit.retries.next_delay(), Timer::Retry(id.clone(), unit.failures)));
        }
        // A hook that is running again has not succeeded yet.
        Some(Outcome::Failed(_) | Outcome::Waiting(_)) => {}
        _ => unit.reset_retries(),
    }
    let needs_polling =
        unit.health.needs_polling || unit.lacks_outputs() || matches!(unit.outcome, Some(Outcome::Waiting(_)));
    if !needs_polling {
        unit.polls.reset();
    } else if !unit.is_poll_scheduled {
        unit.is_poll_scheduled = true;
        timers.push((now + unit.polls.next_delay(), Timer::Requeue(id.clone())));
    }
    if !unit.waits_for_others_objects() {
        unit.rechecks.reset();
    } else if unit.next_recheck.is_none_or(|time| time <= now) {
        let time = now + unit.rechecks.next_delay();
        unit.next_recheck = Some(time);
        timers.push((time, Timer::Requeue(id.clone())));
    }
    if let Some(time) = unit.drift_backoff.next_repair_time(now) {
        timers.push((time, Timer::Requeue(id.clone())));
    }
    timers
}
