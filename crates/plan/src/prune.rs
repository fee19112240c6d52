//! Plans for an object that Git no longer declares. Each guard here keeps it unless its removal is certain.

use serde_json::Value;

use super::contents::Item;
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
        // A removal that cannot be decided keeps its object, and does not stop the service's applies.
        Ok(self
            .decide_removal(change.clone())
            .await
            .unwrap_or_else(|problem| Change { work: Work::Undecided(problem), ..change }))
    }

    async fn decide_removal(&self, mut change: Change) -> Result<Change> {
        let (id, around) = (change.id.clone(), self.subject.service_context);
        let linger =
            |change: Change, why: String| Ok(Change { work: Work::Linger, ..change }.noting(format!("{id} {why}")));
        let Some((resource, live)) = self.find_own(&change.entry).await? else { return Ok(change) };
        // As with Helm, what a hook made stays: a chart may render it only on an install.
        if change.entry.is_made_by_a_hook() && !around.is_stage_removed {
            return Ok(Change { verb: Some(Verb::Release), work: Work::Release { resource }, ..change }
                .noting("a hook made it"));
        }
        match self.rivals(&id) {
            // The service has come back to a cluster that it had left, and has its objects there again.
            rivals if rivals.iter().any(|rival| rival.service == *self.subject.id && rival.has_applied) => {
                return Ok(change);
            }
            [receiver, ..] => return linger(change, format!("moves to {}", receiver.service)),
            [] if around.is_unsettled => {
                return linger(change, "stays until the other services are rendered".to_owned());
            }
            [] => {}
        }
        change.wave = wave_of(&live);
        let work = Work::Delete { resource: resource.clone(), uid: live.uid().to_owned() };
        if let Some(cause) = health::failed_destroy(&live).filter(|_| live.is_terminating()) {
            return Err(Problem::new(format!("cannot destroy {id}: {cause}"))
                .hint("its state is kept; mend that, and it is tried again"));
        } else if live.is_terminating() {
            return Ok(Change { work, ..change });
        }
        let is_free = holds::is_free_to_go(&live);
        if let Some(receiver) = self.receiver_at_head(&id) {
            return linger(change, format!("stays for {receiver}, which declares it at the branch head"));
        } else if let Some(other) = around.doubts.get(&id).filter(|_| !is_free) {
            return linger(change, format!("stays until {other} renders, since it may have moved there"));
        } else if let Some(group) = self.unavailable_api() {
            return linger(change, format!("stays while the API {group}, which the chart asks about, is unavailable"));
        }

        let subject = holds::subject_of(&change.entry);
        let mut all: Vec<Hold> = [&around.holds.stray_stage, &around.holds.rewind]
            .into_iter()
            .flatten()
            .map(|hold| hold.over(&subject))
            .collect();
        // A preview takes along only a Namespace that it has made.
        if holds::is_marked_to_stay(&live) || (around.is_disposable && change.entry.adopted && id.kind.is_namespace()) {
            (change.verb, change.work) = (Some(Verb::Release), Work::Release { resource });
            change.note = Some("it is marked to stay".to_owned());
            let cluster = ClusterRef::of_secret(self.subject.record.spec.cluster.kubeconfig_secret.as_deref());
            if around.is_stage_removed && cluster.is_claimed() {
                all.push(holds::single(
                    "release",
                    subject,
                    format!("{id} is marked to stay, but its claimed cluster would be destroyed"),
                ));
            }
        } else {
            all.extend(around.holds.mass_prune.iter().filter(|_| !is_free).map(|hold| hold.over(&subject)));
            let lost = self.lost_with(&live).await?;
            all.extend(self.data_hold(&change.entry, &live, &lost));
            change.takes_along = lost.into_iter().map(|item| item.id).collect();
            if self.subject.wanted.is_none() {
                change.note = targets::on_removal(&live);
                all.extend(targets::clobbering(&live).map(|reason| holds::single("clobber", subject, reason)));
                all.extend(targets::data_hold(&self.live.cluster, &live).await?);
            } else if targets::is_uninstall(&id) {
                change.note = Some("no target runs, so what they have installed stays".to_owned());
            }
            (change.verb, change.work, change.before) = (Some(Verb::Delete), work, Some(live));
        }
        change.holds = all.into_iter().filter_map(|hold| around.unconfirmed(hold)).collect();
        match around.occupants.get(&id) {
            Some((service, object)) if change.holds.is_empty() && change.verb == Some(Verb::Delete) => {
                // A preview shows where things are heading; the sync gets there once the other service has.
                let note = format!("{id} stays while {service} has {object}");
                let is_heading_there = self.subject.is_preview && around.is_stage_removed;
                Ok(if is_heading_there {
                    change
                } else {
                    Change { verb: None, work: Work::Linger, ..change }.noting(note)
                })
            }
            _ => Ok(change),
        }
    }

    /// The live object, if it exists and is still the one that this service applied.
    async fn find_own(&self, entry: &InventoryEntry) -> Result<Option<(Resource, Value)>> {
        let (id, cluster) = (entry.id(), &self.live.cluster);
        let failed = |error: ApiError| error.while_trying(format_args!("tell whether {id} still exists"));
        let mut found = None;
        if let Lookup::Served(resource) = cluster.discovery().find(&entry.api_version, &id.kind) {
            found = cluster.get(resource, &id).await.ok().map(|live| (resource.clone(), live));
        }
        let (resource, live) = match found {
            Some(found) => found,
            None => match cluster.discover().await.map_err(failed)?.find(&entry.api_version, &id.kind) {
                Lookup::Served(resource) => (resource.clone(), cluster.get(resource, &id).await.map_err(failed)?),
                Lookup::Absent if !cluster.defines(&entry.api_version, &id.kind).await.map_err(failed)? => {
                    return Ok(None);
                }
                _ => {
                    return Err(Problem::new(format!(
                        "cannot tell whether {id} still exists: its kind is not being served"
                    ))
                    .hint("mend the APIService or the definition behind it"));
                }
            },
        };
        let is_own = |live: &Value| match fields::owner(live) {
            Some(owner) => owner.project == self.live.summarizer.project && owner.service == *self.subject.id,
            None => live.uid() == entry.uid,
        };
        Ok(live.filter(is_own).map(|live| (resource, live)))
    }

    pub(super) fn receiver_at_head(&self, id: &ObjectId) -> Option<ServiceId> {
        let me = self.subject.id;
        let mut candidates = self.subject.at_head.get(id)?.iter().map(|service| ServiceId::new(&me.stage, service));
        candidates.find(|receiver| self.head_moves(id, me, receiver))
    }

    /// The objects that would go with this one, and that someone might miss.
    async fn lost_with(&self, live: &Value) -> Result<Vec<Item>> {
        let also_deleted = &self.subject.service_context.dropped_uids;
        if self.subject.service_context.is_disposable {
            return Ok(Vec::new());
        }
        let mut lost = if is_prerequisite(&live.group_kind()) {
            contents::of(self.live, self.subject.id, live, also_deleted).await?
        } else {
            self.cascades.of(&self.live.cluster, live, also_deleted).await?
        };
        if holds::is_free_to_go(live) {
            lost.retain(|item| item.is_marked_to_stay);
        }
        Ok(lost)
    }

    fn data_hold(&self, entry: &InventoryEntry, live: &Value, lost: &[Item]) -> Option<Hold> {
        let id = entry.id();
        let is_stage_removed = self.subject.service_context.is_stage_removed;
        if self.subject.id.is_claim() && is_stage_removed {
            // It goes last, when nothing there is held any more.
            return None;
        }
        let is_stages_own = is_stage_removed && self.subject.id.is_stage() && id.kind.is_namespace() && !entry.adopted;
        let stake = holds::data_at_stake(&id, live);
        let reason = if is_stages_own && !lost.is_empty() {
            let stage = &self.subject.id.stage;
            format!(
                "deleting {id} also deletes {}; `towpath forget --stage {stage}` leaves it in place",
                Item::names(lost)
            )
        } else if !lost.is_empty() {
            format!("deleting {id} destroys {}: {}", stake.unwrap_or(holds::OWNED_DATA), Item::names(lost))
        } else if is_stages_own || holds::is_free_to_go(live) {
            return None;
        } else {
            format!("deleting {id} destroys {}", stake?)
        };
        Some(holds::single("delete", Item::subject(live.uid(), lost), reason))
    }
}
