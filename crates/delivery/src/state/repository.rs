//! Takes in what the repository brings: new tags start deliveries, and pins that people have moved go on record.

use std::sync::Arc;

use serde_json::Map;

use super::{DeliveryState, tags};
use crate::history::Cause;
use crate::machine::{Trigger, uuid};
use crate::manual_pins::{self, ManualPinChange};
use towpath_config::{DELIVERY, Project};
use towpath_core::object::ServiceId;

impl DeliveryState {
    pub(crate) fn set_project(&mut self, project: Arc<Project>) {
        if !Arc::ptr_eq(&project, &self.rules.project) {
            let before = std::mem::replace(&mut self.rules.project, project.clone());
            self.record_manual_pin_changes();
            self.take_in(tags::compare(&self.tags, Some(&before.snapshot), &project.snapshot));
        }
    }

    pub(super) fn record_manual_pin_changes(&mut self) {
        let project = self.rules.project.clone();
        let head = project.snapshot.head_id().map(str::to_owned);
        let Some(head) = head.filter(|head| self.head.as_ref() != Some(head)) else { return };
        self.unsaved.head = Some(head.clone());
        let found =
            self.head.replace(head).map_or(Ok(Vec::new()), |before| manual_pins::since(&project.snapshot, &before));
        for pin in found.inspect_err(|problem| tracing::warn!("{problem}")).unwrap_or_default() {
            if !self.is_promotion(&pin) && self.scope.covers(&pin.id) && project.stage(&pin.id.stage).is_some() {
                self.machine.record_manual_pin_change(pin);
            }
        }
    }

    /// A merge need not keep the task's trailer, so a promotion's commit can look like a person's.
    fn is_promotion(&self, pin: &ManualPinChange) -> bool {
        let tasks = self.open_runs().filter(|run| run.service_id() == pin.id).flat_map(|run| &run.tasks);
        tasks.filter_map(|task| task.pull_request.as_ref()).any(|pull| pull.to == pin.after.summary())
    }

    pub(super) fn take_in(&mut self, news: tags::TagChanges) {
        self.tags.extend(news.changed.clone());
        self.unsaved.tags.extend(news.changed);
        news.events.into_iter().for_each(|event| self.machine.record(event));
        let project = self.rules.project.clone();
        for tags::NewVersion { service, version, maker } in news.new_versions {
            let reason = format!("tag {service}-{}", version.name);
            let context = uuid(&[&project.name, &reason, &self.machine.now().to_rfc3339()]);
            let cause =
                Cause { actor: maker, reason, stages: project.stages_of(&service, &version), ..Cause::default() };
            let trigger = Trigger { context, service, version, cause, data: Map::new() };
            for stage in project.shipyard.first_stages(DELIVERY) {
                let is_served = self.scope.covers(&ServiceId::new(stage, &trigger.service));
                let sequence = project.shipyard.sequence(stage, DELIVERY).filter(|_| is_served);
                sequence.iter().for_each(|sequence| _ = self.machine.start(&trigger, stage, sequence));
            }
        }
    }
}
