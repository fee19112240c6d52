//! Decides what happens to an object that is in a service's inventory, but that Git no longer declares.
//!
//! `decide_removal` asks these questions in order, and the first that applies settles the matter:
//!
//! 1. Is the object gone, or no longer this service's? Then it only leaves the inventory (`Work::Forget`).
//! 2. Did a hook create it, in a stage that still exists? Then it is released: it stays, without Towpath's labels.
//! 3. Does another service declare it, or are other services still being rendered? Then it is kept for now.
//! 4. Is it already terminating? Then the delete goes on.
//! 5. May it be on its way to another service, or missing from the render only because an API is down? Then it is
//!    kept for now (`reason_to_postpone`).
//! 6. Is it marked to stay? Then it is released (`plan_release`).
//! 7. Otherwise it is deleted (`plan_delete`).
//!
//! A release (6) or a delete (7) waits until someone has confirmed each of its holds. A delete also waits while
//! it would take another service's object along (`keep_if_occupied`). If a question cannot be answered, the object is
//! kept.
//!
//! `passwords.rs` and `delete_guards.rs` then look at the plan as a whole, and may still cancel a delete. For example,
//! a ConfigMap stays while the update of a workload is held.
//!
//! The engine's `service_context.rs` works out what is known here about other services. Its `sync/prune.rs` sends the
//! deletes, and only after all of the service's applies have succeeded. A service that is suspended, does not render or
//! is held as a whole never gets that far.

use serde_json::Value;

use super::contents::LostObject;
use super::{Change, Planner, Work, contents, fields, health, holds, is_prerequisite, targets};
use towpath_config::ClusterRef;
use towpath_core::object::{Object, ObjectId, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::events::Verb;
use towpath_crds::{Hold, InventoryEntry};
use towpath_kube::{ApiError, Lookup, Resource};
use towpath_render::wave_of;

impl Planner<'_> {
    pub(super) async fn plan_removal(&self, entry: &InventoryEntry) -> Result<Change> {
        let change = Change::new(entry.clone(), Work::Forget);
        match self.decide_removal(change.clone()).await {
            Ok(decided) => Ok(decided),
            // A removal that cannot be decided keeps its object, and does not stop the service's applies.
            Err(problem) => Ok(Change { work: Work::Undecided(problem), ..change }),
        }
    }

    /// Takes a change whose work is `Work::Forget`, and returns it with the work that the object needs.
    async fn decide_removal(&self, mut change: Change) -> Result<Change> {
        let id = change.id.clone();
        let context = self.input.service_context;

        let Some((resource, live)) = self.find_owned_object(&change.entry).await? else {
            return Ok(change);
        };

        // As with Helm, what a hook created stays, because a chart may render it only on an install.
        if change.entry.is_made_by_a_hook() && !context.is_stage_removed {
            let release = Change { verb: Some(Verb::Release), work: Work::Release { resource }, ..change };
            return Ok(release.with_note("a hook made it"));
        }

        let declarers = self.other_declarers(&id);
        // A service that has returned to a cluster which it had left has its objects there again. This removal is
        // then that of its old record, which only has to forget them.
        let has_returned = declarers.iter().any(|other| other.service == *self.input.id && other.has_applied);
        if has_returned {
            return Ok(change);
        }
        if let Some(receiver) = declarers.first() {
            return Ok(keep_for_now(change, &format!("moves to {}", receiver.service)));
        }
        if context.has_pending_renders {
            return Ok(keep_for_now(change, "stays until the other services are rendered"));
        }

        change.wave = wave_of(&live);
        if live.is_terminating() {
            if let Some(cause) = health::failed_destroy(&live) {
                return Err(Problem::new(format!("cannot destroy {id}: {cause}"))
                    .hint("its state is kept; mend that, and it is tried again"));
            }
            // The change has no verb, because the delete was reported when it began.
            return Ok(Change { work: Work::Delete { resource, uid: live.uid().to_owned() }, ..change });
        }

        if let Some(reason) = self.reason_to_postpone(&id, &live) {
            return Ok(keep_for_now(change, &reason));
        }

        // A stage that looks mistyped and a rewound branch hold a release as well as a delete.
        let subject = holds::subject_of(&change.entry);
        let mut required_holds = Vec::new();
        if let Some(hold) = &context.holds.stray_stage {
            required_holds.push(hold.over(&subject));
        }
        if let Some(hold) = &context.holds.rewind {
            required_holds.push(hold.over(&subject));
        }

        // Removing a preview environment deletes a Namespace only if the preview created it.
        let is_namespace_adopted_by_preview =
            context.is_preview_environment && change.entry.adopted && id.kind.is_namespace();
        if holds::is_marked_to_stay(&live) || is_namespace_adopted_by_preview {
            required_holds.extend(self.plan_release(&mut change, resource, subject));
        } else {
            required_holds.extend(self.plan_delete(&mut change, resource, live, subject).await?);
        }
        change.holds = required_holds.into_iter().filter_map(|hold| context.unconfirmed(hold)).collect();
        Ok(self.keep_if_occupied(change))
    }

    /// Says why the object's absence from the render cannot be trusted yet, if there is such a reason.
    fn reason_to_postpone(&self, id: &ObjectId, live: &Value) -> Option<String> {
        if let Some(receiver) = self.receiver_at_head(id) {
            return Some(format!("stays for {receiver}, which declares it at the branch head"));
        }
        if let Some(failing_service) = self.input.service_context.possible_receivers.get(id)
            && !holds::allows_pruning(live)
        {
            return Some(format!("stays until {failing_service} renders, since it may have moved there"));
        }
        if let Some(group) = self.unavailable_api() {
            return Some(format!("stays while the API {group}, which the chart asks about, is unavailable"));
        }
        None
    }

    /// Makes `change` a release. Returns a hold if the object would be lost anyway, together with its cluster.
    fn plan_release(&self, change: &mut Change, resource: Resource, subject: String) -> Option<Hold> {
        change.verb = Some(Verb::Release);
        change.work = Work::Release { resource };
        change.note = Some("it is marked to stay".to_owned());

        let cluster = ClusterRef::of_secret(self.input.record.spec.cluster.kubeconfig_secret.as_deref());
        if self.input.service_context.is_stage_removed && cluster.is_claimed() {
            let reason = format!("{} is marked to stay, but its claimed cluster would be destroyed", change.id);
            return Some(holds::single("release", subject, reason));
        }
        None
    }

    /// Makes `change` a delete. Returns the holds that the delete needs, including those that are already confirmed.
    async fn plan_delete(
        &self,
        change: &mut Change,
        resource: Resource,
        live: Value,
        subject: String,
    ) -> Result<Vec<Hold>> {
        let mut required_holds = Vec::new();
        if let Some(hold) = &self.input.service_context.holds.mass_prune
            && !holds::allows_pruning(&live)
        {
            required_holds.push(hold.over(&subject));
        }

        let lost = self.objects_lost_with(&live).await?;
        required_holds.extend(self.data_loss_hold(&change.entry, &live, &lost));
        change.takes_along = lost.into_iter().map(|item| item.id).collect();

        let is_service_removed = self.input.wanted.is_none();
        if is_service_removed {
            change.note = targets::on_removal(&live);
            if let Some(reason) = targets::clobbering(&live) {
                required_holds.push(holds::single("clobber", subject, reason));
            }
            required_holds.extend(targets::data_hold(&self.live.cluster, &live).await?);
        } else if targets::is_uninstall(&change.id) {
            change.note = Some("no target runs, so what they have installed stays".to_owned());
        }

        change.verb = Some(Verb::Delete);
        change.work = Work::Delete { resource, uid: live.uid().to_owned() };
        change.before = Some(live);
        Ok(required_holds)
    }

    /// Cancels the delete of a Namespace or a custom resource definition that would take another service's object.
    fn keep_if_occupied(&self, change: Change) -> Change {
        let context = self.input.service_context;
        let Some((service, object)) = context.occupants.get(&change.id) else {
            return change;
        };
        let would_be_deleted_now = change.holds.is_empty() && change.verb == Some(Verb::Delete);
        // A plan shows where things are heading. A sync deletes the object once the other service has been removed.
        let shows_final_state = self.input.is_plan_only && context.is_stage_removed;
        if !would_be_deleted_now || shows_final_state {
            return change;
        }
        keep_for_now(Change { verb: None, ..change }, &format!("stays while {service} has {object}"))
    }

    /// Returns the live object, if it exists and is still the one that this service applied.
    async fn find_owned_object(&self, entry: &InventoryEntry) -> Result<Option<(Resource, Value)>> {
        let Some((resource, live)) = self.find_live_object(entry).await? else {
            return Ok(None);
        };
        let is_owned = match fields::owner(&live) {
            Some(owner) => owner.project == self.live.summarizer.project && owner.service == *self.input.id,
            None => live.uid() == entry.uid,
        };
        if is_owned { Ok(Some((resource, live))) } else { Ok(None) }
    }

    /// Reads the object from the API server. Returns `None` only if it is certain that the object does not exist.
    async fn find_live_object(&self, entry: &InventoryEntry) -> Result<Option<(Resource, Value)>> {
        let id = entry.id();
        let cluster = &self.live.cluster;
        if let Lookup::Served(resource) = cluster.discovery().find(&entry.api_version, &id.kind)
            && let Ok(live) = cluster.get(resource, &id).await
        {
            return Ok(live.map(|live| (resource.clone(), live)));
        }

        // The cached discovery may be stale, so refresh it and try once more.
        let failed = |error: ApiError| error.while_trying(format_args!("tell whether {id} still exists"));
        let discovery = cluster.discover().await.map_err(failed)?;
        match discovery.find(&entry.api_version, &id.kind) {
            Lookup::Served(resource) => {
                let live = cluster.get(resource, &id).await.map_err(failed)?;
                Ok(live.map(|live| (resource.clone(), live)))
            }
            Lookup::Absent if !cluster.defines(&entry.api_version, &id.kind).await.map_err(failed)? => Ok(None),
            _ => Err(Problem::new(format!("cannot tell whether {id} still exists: its kind is not being served"))
                .hint("mend the APIService or the definition behind it")),
        }
    }

    /// Returns the service of this stage to which the object has moved at the branch head, if there is one.
    pub(super) fn receiver_at_head(&self, id: &ObjectId) -> Option<ServiceId> {
        let giver = self.input.id;
        let mut candidates = self.input.at_head.get(id)?.iter().map(|service| ServiceId::new(&giver.stage, service));
        candidates.find(|receiver| self.moves_at_head(id, giver, receiver))
    }

    /// Lists the objects that Kubernetes would delete together with this one, and that someone might miss.
    async fn objects_lost_with(&self, live: &Value) -> Result<Vec<LostObject>> {
        let context = self.input.service_context;
        if context.is_preview_environment {
            return Ok(Vec::new());
        }
        let mut lost = if is_prerequisite(&live.group_kind()) {
            contents::of(self.live, self.input.id, live, &context.dropped_uids).await?
        } else {
            self.cascades.of(&self.live.cluster, live, &context.dropped_uids).await?
        };
        if holds::allows_pruning(live) {
            lost.retain(|item| item.is_marked_to_stay);
        }
        Ok(lost)
    }

    /// Returns a hold if the delete would destroy data, either in the object itself or in the `lost` objects.
    fn data_loss_hold(&self, entry: &InventoryEntry, live: &Value, lost: &[LostObject]) -> Option<Hold> {
        let id = entry.id();
        let is_stage_removed = self.input.service_context.is_stage_removed;
        if self.input.id.is_claim() && is_stage_removed {
            // A removed stage's cluster claim is deleted last, when nothing on that cluster is held any more.
            return None;
        }
        let is_namespace_of_removed_stage =
            is_stage_removed && self.input.id.is_stage() && id.kind.is_namespace() && !entry.adopted;
        let data = holds::data_at_stake(&id, live);

        let reason = if lost.is_empty() {
            if is_namespace_of_removed_stage || holds::allows_pruning(live) {
                return None;
            }
            let data = data?;
            format!("deleting {id} destroys {data}")
        } else if is_namespace_of_removed_stage {
            let stage = &self.input.id.stage;
            let names = LostObject::names(lost);
            format!("deleting {id} also deletes {names}; `towpath forget --stage {stage}` leaves it in place")
        } else {
            format!("deleting {id} destroys {}: {}", data.unwrap_or(holds::OWNED_DATA), LostObject::names(lost))
        };
        Some(holds::single("delete", LostObject::subject(live.uid(), lost), reason))
    }
}

/// Leaves the object in the cluster and in the inventory. Users see `reason` after the object's name.
fn keep_for_now(change: Change, reason: &str) -> Change {
    let note = format!("{} {reason}", change.id);
    Change { work: Work::KeepForNow, ..change }.with_note(note)
}
