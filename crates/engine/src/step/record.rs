//! Writes down how a step left its service.

use super::{Done, Step};
use crate::sync::Outcome;
use crate::unit::Declaration;
use towpath_core::problem::Result;
use towpath_crds::events::Event;
use towpath_crds::{Condition, HealthState, Hold, Role, Status, SyncState};
use towpath_kube::{Record, Records};

const LONGEST_MESSAGE: usize = 1500;

impl Step {
    /// Commits are noted only when something was applied, so that an unrelated push causes no write.
    pub(super) fn note_version(&mut self, declaration: &Declaration, was_applied: bool) {
        let (Some(placement), record) = (&self.placement, &mut self.done.record) else { return };
        let (status, head) = (&mut record.status, self.revision.head());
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
        if let Outcome::Synced(Some(why_objects_stay)) = &self.done.outcome {
            notes.push(why_objects_stay.chars().take(LONGEST_MESSAGE).collect());
        }
        if let Some(warning) = self.placement.as_ref().and_then(|placement| placement.tag_warning.as_ref()) {
            notes.push(warning.clone());
            self.done.plan.notes.push(warning.clone());
        }
        self.done.record.status.notes = notes;
    }

    pub(super) fn describe(&mut self, is_unreachable: bool) {
        let (sync, reason) = self.state_and_reason();
        let Done { record: Record { status, .. }, outcome, health, plan, .. } = &mut self.done;
        if let Outcome::Failed(problems) = outcome {
            plan.problems = problems.clone();
        }
        status.sync = if is_unreachable { SyncState::Unreachable } else { sync };
        (status.health, status.holds) = (health.state, plan.holds.clone());
        status.message = reason.chars().take(LONGEST_MESSAGE).collect();
        set_ready(status);
    }

    fn state_and_reason(&self) -> (SyncState, String) {
        let Done { outcome, health, plan, .. } = &self.done;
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
            (Outcome::Contested(objects), _) => {
                (SyncState::Drifted, objects.iter().find_map(|id| self.fights.get(id)).cloned().unwrap_or_default())
            }
        }
    }

    pub(super) async fn store(&mut self, before: &Record) -> Result<()> {
        let (records, done) = (Records(&self.context.home), &mut self.done);
        if self.placement.is_none() && done.record.status.inventory.is_empty() && self.suspension.is_none() {
            records.delete(&done.record).await?;
            done.is_removed = true;
            return Ok(());
        }
        if done.is_unsaved || done.record != *before || done.record.uid.is_empty() {
            records.save(&mut done.record).await?;
            done.is_unsaved = false;
        }
        let is_new = |hold: &&Hold| before.status.holds.iter().all(|known| known.id != hold.id);
        for hold in done.record.status.holds.iter().filter(is_new) {
            (self.context.listener)(Event::Held { service: done.record.spec.id(), hold: hold.clone() });
        }
        let Status { sync, health, message, .. } = done.record.status.clone();
        let is_old_trouble = self.is_first && !message.is_empty();
        if is_old_trouble
            || (sync, health, &message) != (before.status.sync, before.status.health, &before.status.message)
        {
            (self.context.listener)(Event::State { service: done.record.spec.id(), sync, health, message });
        }
        Ok(())
    }
}

fn set_ready(status: &mut Status) {
    let is_ready = status.sync == SyncState::Synced && status.health == HealthState::Healthy;
    let reason = if status.sync == SyncState::Synced { status.health.to_string() } else { status.sync.to_string() };
    status.conditions = Condition::ready(&status.conditions, is_ready, &reason, &status.message);
}
