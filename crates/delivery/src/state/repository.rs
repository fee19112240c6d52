//! Reacts to new commits and tags. A new tag starts a delivery, and a person's change of a pin is recorded.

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
            self.apply_tag_changes(tags::compare(&self.tags, Some(&before.snapshot), &project.snapshot));
        }
    }

    pub(super) fn record_manual_pin_changes(&mut self) {
        let project = self.rules.project.clone();
        let Some(head) = project.snapshot.head_id() else { return };
        if self.head.as_deref() == Some(head) {
            return;
        }
        self.unsaved.head = Some(head.to_owned());
        let Some(previous_head) = self.head.replace(head.to_owned()) else { return };
        let changes = match manual_pins::since(&project.snapshot, &previous_head) {
            Ok(changes) => changes,
            Err(problem) => return tracing::warn!("{problem}"),
        };
        for pin in changes {
            if !self.is_promotion(&pin) && self.scope.covers(&pin.id) && project.stage(&pin.id.stage).is_some() {
                self.machine.record_manual_pin_change(pin);
            }
        }
    }

    /// Whether a change came from a run's pull request. A merge need not keep the task's trailer, so such a commit can
    /// look like a person's.
    fn is_promotion(&self, pin: &ManualPinChange) -> bool {
        let tasks = self.open_runs().filter(|run| run.service_id() == pin.id).flat_map(|run| &run.tasks);
        tasks.filter_map(|task| task.pull_request.as_ref()).any(|pull| pull.to == pin.after.summary())
    }

    /// Records the changed tags, and starts a delivery for each new version.
    pub(super) fn apply_tag_changes(&mut self, changes: tags::TagChanges) {
        self.tags.extend(changes.changed.clone());
        self.unsaved.tags.extend(changes.changed);
        for event in changes.events {
            self.machine.record(event);
        }
        let project = self.rules.project.clone();
        for tags::NewVersion { service, version, maker } in changes.new_versions {
            let reason = format!("tag {service}-{}", version.name);
            let context = uuid(&[&project.name, &reason, &self.machine.now().to_rfc3339()]);
            let cause =
                Cause { actor: maker, reason, stages: project.stages_of(&service, &version), ..Cause::default() };
            let trigger = Trigger { context, service, version, cause, data: Map::new() };
            for stage in project.shipyard.first_stages(DELIVERY) {
                if self.scope.covers(&ServiceId::new(stage, &trigger.service))
                    && let Some(sequence) = project.shipyard.sequence(stage, DELIVERY)
                {
                    self.machine.start(&trigger, stage, &sequence);
                }
            }
        }
    }
}
