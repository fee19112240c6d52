//! Writes the result of a reconcile into the service's record, and saves that record.

use super::{Reconcile, ReconcileResult};
use crate::sync::Outcome;
use crate::unit::Declaration;
use towpath_core::problem::Result;
use towpath_crds::events::Event;
use towpath_crds::{Condition, HealthState, Hold, Role, Status, SyncState};
use towpath_kube::{Record, Records};

const MAX_MESSAGE_LENGTH: usize = 1500;

impl Reconcile {
    /// Commits are noted only when something was applied, so that an unrelated push causes no write.
    pub(super) fn note_version(&mut self, declaration: &Declaration, was_applied: bool) {
        let Some(placement) = &self.placement else { return };
        let record = &mut self.result.record;
        let status = &mut record.status;
        let head = self.revision.head();
        let is_new = was_applied
            || self.revision.is_rewound()
            || status.version != placement.version.name
            || status.head.is_empty();
        if is_new || placement.version.commit.is_some() {
            placement.version.commit.as_deref().unwrap_or(head).clone_into(&mut status.commit);
        }
        // While deletions from a rewound head are outstanding, the old head is what keeps them held.
        let is_outstanding =
            declaration.rewind.is_some() && status.inventory.iter().any(|entry| entry.role == Role::Leftover);
        if (is_new || declaration.rewind.is_some()) && !is_outstanding {
            head.clone_into(&mut status.head);
        }
        status.version = placement.version.name.clone();
        record.spec.depends_on = placement.dependencies().map(ToString::to_string).collect();
    }

    pub(super) fn write_notes(&mut self) {
        let mut notes = Vec::new();
        if let Outcome::Synced(Some(why_objects_stay)) = &self.result.outcome {
            notes.push(why_objects_stay.chars().take(MAX_MESSAGE_LENGTH).collect());
        }
        if let Some(warning) = self.placement.as_ref().and_then(|placement| placement.tag_warning.as_ref()) {
            notes.push(warning.clone());
            self.result.plan.notes.push(warning.clone());
        }
        self.result.record.status.notes = notes;
    }

    pub(super) fn update_status(&mut self, is_unreachable: bool) {
        let (sync, reason) = self.state_and_reason();
        let ReconcileResult { record: Record { status, .. }, outcome, health, plan, .. } = &mut self.result;
        if let Outcome::Failed(problems) = outcome {
            plan.problems = problems.clone();
        }
        status.sync = if is_unreachable { SyncState::Unreachable } else { sync };
        status.health = health.state;
        status.holds = plan.holds.clone();
        status.message = reason.chars().take(MAX_MESSAGE_LENGTH).collect();
        set_ready(status);
    }

    fn state_and_reason(&self) -> (SyncState, String) {
        let ReconcileResult { outcome, health, plan, .. } = &self.result;
        match (outcome, &self.suspension) {
            (Outcome::Failed(problems), _) => {
                let first = problems.first().map(ToString::to_string).unwrap_or_default();
                match problems.len().saturating_sub(1) {
                    0 => (SyncState::Failed, first),
                    more => (SyncState::Failed, format!("{first} (and {more} more)")),
                }
            }
            (_, Some(suspension)) => (SyncState::Suspended, suspension.to_string()),
            (Outcome::Synced(Some(note)), _) if health.message.is_empty() => (SyncState::Synced, note.clone()),
            (Outcome::Synced(_), _) => (SyncState::Synced, health.message.clone()),
            (Outcome::Replan, _) => (SyncState::Syncing, String::new()),
            (Outcome::Waiting(reason) | Outcome::Blocked(reason), _) => (SyncState::Waiting, reason.clone()),
            (Outcome::Held, _) => {
                let describe = |hold: &Hold| format!("hold {}: {}", hold.id, hold.reason);
                (SyncState::Held, plan.holds.iter().map(describe).collect::<Vec<_>>().join("; "))
            }
            (Outcome::Contested(objects), _) => (
                SyncState::Drifted,
                objects.iter().find_map(|id| self.drift_explanations.get(id)).cloned().unwrap_or_default(),
            ),
        }
    }

    pub(super) async fn store(&mut self, before: &Record) -> Result<()> {
        let records = Records(&self.context.home);
        let result = &mut self.result;
        if self.placement.is_none() && result.record.status.inventory.is_empty() && self.suspension.is_none() {
            records.delete(&result.record).await?;
            result.is_removed = true;
            return Ok(());
        }
        if result.is_unsaved || result.record != *before || result.record.uid.is_empty() {
            records.save(&mut result.record).await?;
            result.is_unsaved = false;
        }
        let is_new = |hold: &&Hold| before.status.holds.iter().all(|known| known.id != hold.id);
        for hold in result.record.status.holds.iter().filter(is_new) {
            (self.context.listener)(Event::Held { service: result.record.spec.id(), hold: hold.clone() });
        }
        let Status { sync, health, message, .. } = result.record.status.clone();
        let is_old_trouble = self.is_first && !message.is_empty();
        if is_old_trouble
            || (sync, health, &message) != (before.status.sync, before.status.health, &before.status.message)
        {
            (self.context.listener)(Event::State { service: result.record.spec.id(), sync, health, message });
        }
        Ok(())
    }
}

fn set_ready(status: &mut Status) {
    let is_ready = status.sync == SyncState::Synced && status.health == HealthState::Healthy;
    let reason = if status.sync == SyncState::Synced { status.health.to_string() } else { status.sync.to_string() };
    status.conditions = Condition::ready(&status.conditions, is_ready, &reason, &status.message);
}
