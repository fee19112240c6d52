//! Works out what a request would do beyond its own stage, so that the caller's role can be checked there too.
//!
//! Stopping a delivery in another stage is an impact, and so is putting another stage back to an older version. A
//! version that moves forward through the shipyard's triggers is not.

use std::cmp::Ordering;

use super::{DeliveryState, Order};
use crate::history::{DatedVersion, Run, TaskKind};
use crate::machine::has_yet_to_promote;
use towpath_config::triggers::{SequenceId, TriggerFilter};
use towpath_config::{Pin, Version};
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;

pub struct Impact {
    pub stage: String,
    /// What the request would do there, in words that follow "it would".
    pub effect: String,
}

impl Impact {
    fn of_aborting(run: &Run) -> Self {
        let effect = format!("abort the {} of {} in {}", run.sequence, run.version, run.stage);
        Self { stage: run.stage.clone(), effect }
    }
}

impl DeliveryState {
    /// Returns the impacts of aborting a run: the runs that wait for its result are aborted too.
    pub fn impacts_of_abort(&self, run: &Run) -> Vec<Impact> {
        self.machine.waiting_for(run, &self.project().shipyard).into_iter().map(Impact::of_aborting).collect()
    }

    pub fn impacts_of_rollback(&self, service: &str, stage: &str) -> Result<Vec<Impact>> {
        let id = ServiceId::new(stage, service);
        let (_, bad) = self.pin(stage, service)?;
        let mut impacts = self.impacts_of_taking_out(&id, &bad.name);
        for run in self.runs(&self.runs_aborted_by_rollback(&id, &bad.name)) {
            impacts.extend(self.impacts_of_abort(&run));
        }
        Ok(impacts)
    }

    /// Returns the impacts of removing a version from a stage: its pass there no longer lets it into later stages.
    fn impacts_of_taking_out(&self, id: &ServiceId, version: &str) -> Vec<Impact> {
        let mut impacts = Vec::new();
        for run in self.machine.relying_on(id, version) {
            if has_yet_to_promote(run) {
                impacts.push(Impact::of_aborting(run));
            }
            if run.cause.only {
                continue;
            }
            for later in self.project().shipyard.downstream_of(&run.sequence_id(), TriggerFilter::Passes) {
                if later.stage != run.stage && !run.cause.skips(&later.stage) {
                    let effect = format!("keep {version} from reaching {}", later.stage);
                    impacts.push(Impact { stage: later.stage, effect });
                }
            }
        }
        impacts
    }

    pub fn impacts_of_order(&self, order: &Order) -> Result<Vec<Impact>> {
        let shipyard = &self.project().shipyard;
        let sequences = self.sequences_for(order)?;
        let version = self.version_for(order, &sequences)?;
        let meant_for = self.project().stages_of(&order.service, &version);
        let mut impacts = Vec::new();
        for (stage, sequence) in &sequences {
            let rolls_back = TaskKind::Rollback.is_in(sequence);
            if rolls_back {
                impacts.extend(self.impacts_of_taking_out(&ServiceId::new(stage, &order.service), &version.name));
            }
            if order.only {
                continue;
            }
            let along = if rolls_back { TriggerFilter::AllTriggers } else { TriggerFilter::Passes };
            for later in shipyard.downstream_of(&SequenceId::new(stage, &sequence.name), along) {
                let Some(follower) = shipyard.sequence(&later.stage, &later.sequence) else { continue };
                if meant_for.as_ref().is_some_and(|stages| !stages.contains(&later.stage)) {
                    continue;
                }
                let effect = if TaskKind::Rollback.is_in(&follower) {
                    Some(format!("roll {} back in {}", version.name, later.stage))
                } else if TaskKind::Deployment.is_in(&follower) {
                    self.describe_downgrade(&ServiceId::new(&later.stage, &order.service), &version)
                } else {
                    None
                };
                if let Some(effect) = effect {
                    impacts.push(Impact { stage: later.stage, effect });
                }
            }
        }
        Ok(impacts)
    }

    /// Says how deploying the version would put the stage back, if it would.
    fn describe_downgrade(&self, id: &ServiceId, version: &Version) -> Option<String> {
        if DatedVersion::find(&self.machine.stage_record(id).rolled_back, &version.name).is_some() {
            return Some(format!("return {} to {}, where it was rolled back", version.name, id.stage));
        }
        let snapshot = &self.project().snapshot;
        let pin = Pin::read(snapshot, id).ok()?;
        let mut pinned = pin.version.into_iter().chain(pin.candidate);
        let newer = pinned.find(|pinned| pinned.order(version, snapshot) == Some(Ordering::Greater))?;
        Some(format!("replace the newer {} in {}", newer.name, id.stage))
    }
}
