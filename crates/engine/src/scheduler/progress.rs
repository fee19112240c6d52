//! How far a run has come, and whether waiting longer could change anything.

use serde_json::Value;

use super::results::Finished;
use super::{Mode, Scheduler};
use crate::sync::Outcome;
use crate::unit::{Unit, UnitId};
use towpath_core::object::ServiceId;
use towpath_crds::events::Event;
use towpath_crds::{HealthState, SyncState};
use towpath_kube::ProjectState;

/// How often a one-off sync tries something that fails with a transient error.
const ATTEMPTS: u32 = 6;

impl Scheduler {
    pub(super) fn report_progress(&mut self, is_first_reconcile: bool) {
        if is_first_reconcile && self.mode != Mode::Serve {
            if self.reconciled_count == 0 {
                self.total_count = self.units.keys().filter(|id| self.is_reconciled(&id.service)).count();
            }
            self.reconciled_count += 1;
            (self.context.listener)(Event::Progress {
                done: self.reconciled_count,
                total: self.total_count.max(self.reconciled_count),
            });
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        let is_idle = self.tasks.is_empty() && self.targets.values().all(|target| target.live.is_some());
        match self.mode {
            Mode::Serve => false,
            Mode::Plan => is_idle,
            Mode::Sync { awaits_health } => {
                is_idle
                    && !self.units.iter().any(|(id, unit)| {
                        self.is_in_scope(&id.service) && self.is_worth_waiting_for(unit, awaits_health)
                    })
            }
        }
    }

    /// Whether anything waits for this service's health. If nothing does, polling could only keep a sync from ending.
    pub(super) fn is_health_awaited(&self, id: &ServiceId) -> bool {
        let has_moved = self.units_of(id).any(|(id, _)| id.departed.is_some());
        self.mode != Mode::Sync { awaits_health: false } || self.depended_on.contains(id) || has_moved
    }

    fn is_worth_waiting_for(&self, unit: &Unit, awaits_health: bool) -> bool {
        match &unit.outcome {
            Some(Outcome::Waiting(_)) => true,
            Some(Outcome::Failed(problems)) => {
                unit.record.status.sync != SyncState::Unreachable
                    && unit.failures < ATTEMPTS
                    && problems.iter().all(|problem| problem.is_transient)
            }
            Some(Outcome::Blocked(_)) if self.cluster_uid(unit).is_none() => {
                let claim =
                    self.units.get(&UnitId::current(&ServiceId::new(&unit.record.spec.stage, ServiceId::CLAIM)));
                claim.is_some_and(|claim| claim.health.is_good() || may_become_healthy(claim))
            }
            Some(Outcome::Blocked(_)) => {
                let own = unit.record.spec.id();
                let dependencies = unit.placement.iter().flat_map(|placement| placement.dependencies());
                let mut awaited = dependencies.chain(unit.record.spec.departed.then_some(&own));
                awaited.any(|id| self.units.get(&UnitId::current(id)).is_some_and(may_become_healthy))
            }
            _ => {
                (awaits_health || unit.is_infrastructure())
                    && unit.record.status.sync != SyncState::Suspended
                    && may_become_healthy(unit)
            }
        }
    }

    /// A confirmation must not outlive its hold, or it would let the same deletion through on some later day.
    pub(super) fn drop_spent_confirmations(&mut self) {
        let is_settled = |(stage, service): &(String, String)| {
            let service = ServiceId::new(stage, service);
            self.is_in_scope(&service)
                && self.units_of(&service).all(|(_, unit)| unit.is_fully_synced() || unit.only_keeps_secrets())
        };
        let spent =
            self.project_state.confirmations().filter(|(_, confirmation)| confirmation.services.iter().all(is_settled));
        let keys: Vec<String> = spent.map(|(hold, _)| ProjectState::confirmation_key(hold)).collect();
        if keys.is_empty() || self.mode == Mode::Plan {
            return;
        }
        for key in &keys {
            self.project_state.remove(key);
        }
        let home = self.context.home.clone();
        let project = self.revision.project.name.clone();
        self.tasks.spawn(async move {
            if let Err(problem) =
                ProjectState::write(&home, &project, keys.into_iter().map(|key| (key, Value::Null)).collect()).await
            {
                tracing::warn!("{problem}");
            }
            Finished::Background
        });
    }
}

fn may_become_healthy(unit: &Unit) -> bool {
    matches!(unit.health.state, HealthState::Progressing | HealthState::Degraded)
        && !unit.health.is_final
        && matches!(unit.outcome, Some(Outcome::Synced(_) | Outcome::Held | Outcome::Contested(_)))
}
