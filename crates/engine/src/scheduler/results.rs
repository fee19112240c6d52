//! Takes in what a task found or did, and plans the service's next look.

use std::time::Duration;

use tokio::time::Instant;

use super::{Alarm, Message, Mode, Scheduler};
use crate::step::Done;
use crate::sync::Outcome;
use crate::targets::Target;
use crate::unit::{Declaration, Unit, UnitId};
use towpath_config::ClusterRef;
use towpath_core::problem::Problem;

/// A failure that is not known to pass, such as a hook's, is not tried again sooner.
const SHORTEST_LASTING_RETRY: Duration = Duration::from_secs(15);

pub enum Finished {
    Declared(UnitId, Box<Result<Declaration, Vec<Problem>>>),
    Stepped(UnitId, ClusterRef, Box<Done>),
    Chore,
}

impl Scheduler {
    pub(super) fn finish(&mut self, finished: Finished) {
        match finished {
            Finished::Declared(id, declaration) => self.finish_declaring(id, *declaration),
            Finished::Stepped(id, cluster, done) => {
                if let Some(target) = self.targets.get_mut(&cluster) {
                    (target.busy, target.steps_ended) = (target.busy - 1, target.steps_ended + 1);
                    if matches!(&done.outcome, Outcome::Failed(problems) if problems.iter().any(|problem| problem.is_transient))
                    {
                        target.probe();
                    }
                }
                self.finish_step(id, *done);
            }
            Finished::Chore => {}
        }
    }

    fn finish_declaring(&mut self, id: UnitId, declaration: Result<Declaration, Vec<Problem>>) {
        let Some(unit) = self.units.get_mut(&id) else { return };
        (unit.is_busy, unit.is_being_declared, unit.is_overtaken) = (false, false, false);
        if !unit.needs_declaring {
            // How it fared while Git had it says nothing of its removal, which its dependencies wait for.
            if unit.placement.is_none() && unit.declared().is_none_or(|declared| declared.wanted.is_some()) {
                unit.outcome = None;
            }
            unit.declaration = Some(declaration);
            self.index = None;
            let target = self.targets.get_mut(&unit.cluster);
            if target.is_none_or(|target| !target.undeclared.remove(&id) || target.undeclared.is_empty()) {
                self.unpark();
            }
        }
        self.dirty.insert(id);
    }

    fn finish_step(&mut self, id: UnitId, done: Done) {
        let Done { record, is_unsaved, outcome, health, plan, repaired, departed, is_removed, newer_project_state } =
            done;
        if let Some(project_state) = newer_project_state {
            self.take_in(Message::ProjectState(project_state));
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
            self.outdate(&departed);
            self.outdate(&id);
        }
        let is_health_awaited = self.is_health_awaited(&id.service);
        let Some(unit) = self.units.get_mut(&id) else { return };
        let (is_first, is_infrastructure) = (unit.outcome.is_none(), unit.is_infrastructure());
        let has_changed = unit.record.status.inventory != record.status.inventory
            || (unit.health.outputs_revision != health.outputs_revision && !(is_first && id.service.is_claim()));
        (unit.is_busy, unit.is_unsaved, unit.health) = (false, is_unsaved, health);
        if self.mode == Mode::Plan {
            (unit.plan, unit.outcome) = (Some(plan), Some(outcome));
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
        repaired.into_iter().for_each(|(object, culprit)| unit.fights.note_repair(object, culprit, Instant::now()));
        unit.needs_declaring |= outcome == Outcome::Replan;
        if std::mem::take(&mut unit.is_overtaken) || outcome == Outcome::Replan {
            self.dirty.insert(id.clone());
        }
        unit.outcome = Some(outcome);
        let is_at_rest = unit.is_at_rest();
        let is_followed = is_health_awaited || !is_at_rest || is_infrastructure;
        if is_followed {
            self.alarms.extend(next_alarms(&id, unit));
        }
        if let Some(Ok(declared)) = &mut unit.declaration {
            declared.rendered.take_if(|_| is_at_rest);
            declared.prerequisites.clear();
        }
        if let Some(Target { unrested, .. }) = self.targets.get_mut(&unit.cluster) {
            _ = if is_at_rest { unrested.remove(&id) } else { unrested.insert(id.clone()) };
        }
        if is_followed {
            self.start_watching();
        }
        if is_infrastructure && has_changed {
            self.spread_news(&id.service);
        }
        self.report_progress(is_first);
    }
}

fn next_alarms(id: &UnitId, unit: &mut Unit) -> Vec<(Instant, Alarm)> {
    let now = Instant::now();
    let mut alarms = Vec::new();
    match &unit.outcome {
        Some(Outcome::Failed(problems)) if unit.may_retry => {
            let floor = if problems.iter().all(|problem| problem.is_transient) {
                Duration::ZERO
            } else {
                SHORTEST_LASTING_RETRY
            };
            (unit.may_retry, unit.failures) = (false, unit.failures + 1);
            alarms.push((now + floor + unit.retries.next_delay(), Alarm::Retry(id.clone(), unit.failures)));
        }
        // A hook that is running again has not succeeded yet.
        Some(Outcome::Failed(_) | Outcome::Waiting(_)) => {}
        _ => {
            (unit.may_retry, unit.failures) = (true, 0);
            unit.retries.reset();
        }
    }
    if !unit.health.needs_polling && !unit.lacks_outputs() && !matches!(unit.outcome, Some(Outcome::Waiting(_))) {
        unit.polls.reset();
    } else if !std::mem::replace(&mut unit.is_look_planned, true) {
        alarms.push((now + unit.polls.next_delay(), Alarm::Look(id.clone())));
    }
    if !unit.waits_for_others_objects() {
        unit.rechecks.reset();
    } else if unit.next_recheck.is_none_or(|time| time <= now) {
        let time = now + unit.rechecks.next_delay();
        unit.next_recheck = Some(time);
        alarms.push((time, Alarm::Look(id.clone())));
    }
    alarms.extend(unit.fights.next_round(now).map(|time| (time, Alarm::Look(id.clone()))));
    alarms
}
