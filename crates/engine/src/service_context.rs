//! Builds a service's `ServiceContext`: what its plan needs to know about the other services.
//!
//! Most reasons for keeping an object that has left Git start here. `prune.rs` in the `plan` crate acts on them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::index::{Index, Units};
use super::unit::{Unit, UnitId};
use towpath_config::{ClusterRef, Project};
use towpath_core::object::{ObjectId, ServiceId};
use towpath_crds::{Hold, InventoryEntry, Role, SyncState};
use towpath_kube::{Discovery, Suspension};
use towpath_plan::{
    DroppedSecret, OtherDeclarer, Prerequisite, Replacement, ServiceContext, SharedHolds, is_prerequisite,
};

pub struct ServiceContextBuilder<'a> {
    pub project: &'a Project,
    pub units: &'a Units,
    pub index: &'a Index,
    /// The UID of the cluster that the service is meant for.
    pub cluster: &'a str,
    pub discovery: &'a Discovery,
    /// Tells whether another unit is meant for the same cluster.
    pub is_here: &'a dyn Fn(&Unit) -> bool,
    /// Whether a service will be left as it is: suspended, or outside the command's scope.
    pub is_passive: &'a dyn Fn(&ServiceId) -> bool,
    pub suspensions: &'a [Suspension],
    /// Whether some service on this cluster has yet to be declared.
    pub has_pending_renders: bool,
    pub is_plan_only: bool,
    pub confirmed: &'a Arc<BTreeSet<String>>,
    pub project_rename: Option<&'a Hold>,
}

impl ServiceContextBuilder<'_> {
    pub fn build(&self, id: &UnitId, unit: &Unit) -> ServiceContext {
        let stage = &id.service.stage;
        let dropped: Vec<ObjectId> = unit.dropped().map(|entry| entry.id()).collect();
        let declared = unit.declared().into_iter().flat_map(|declared| declared.ids.iter());
        let replacement = self.index.replacements.awaited_by(id, unit, self.units, self.is_passive);
        // A replacement's hold is about a possible rename, and confirming it says that there is none.
        let may_be_renamed = unit.placement.is_none() && !matches!(replacement, Some(Replacement::Held(_)));

        let mut declarers_by_object = BTreeMap::new();
        for object in declared.clone().chain(&dropped) {
            if let Some(declarers) = self.other_declarers(id, object) {
                declarers_by_object.insert(object.clone(), declarers);
            }
        }

        let mut receivers_by_object = BTreeMap::new();
        let mut occupants = BTreeMap::new();
        for object in &dropped {
            if let Some(service) = self.failing_service_that_may_declare(id, may_be_renamed, object) {
                receivers_by_object.insert(object.clone(), service);
            }
            if is_prerequisite(&object.kind)
                && let Some(occupant) = self.occupant(id, object)
            {
                occupants.insert(object.clone(), occupant);
            }
        }

        let scaled = self.index.autoscaled.get(self.cluster);
        let is_autoscaled = |object: &&ObjectId| scaled.is_some_and(|scaled| scaled.contains(object));
        let spent = |job: &ObjectId| Some((job.clone(), self.index.spent_jobs.get(self.cluster)?.get(job)?.clone()));
        ServiceContext {
            replacement,
            dropped_uids: if dropped.is_empty() { Arc::default() } else { self.index.dropped_uids.clone() },
            dropped_secrets: self.dropped_secrets(unit),
            spent_jobs: declared.clone().filter_map(spent).collect(),
            autoscaled: declared.filter(is_autoscaled).cloned().collect(),
            suspended: self.suspensions.iter().map(|suspension| suspension.scope.clone()).collect(),
            other_declarers: declarers_by_object,
            has_pending_renders: self.has_pending_renders && !dropped.is_empty(),
            possible_receivers: receivers_by_object,
            occupants,
            pending_prerequisites: self.prerequisites_from_others(id, unit),
            wait_reason: self.reason_to_wait(id, unit),
            has_dependency_being_removed: unit.placement.is_none() && self.has_dependency_being_removed(unit),
            is_stage_removed: id.departed.is_some() || (!stage.is_empty() && self.project.stage(stage).is_none()),
            is_preview_environment: self.project.preview_of.is_some(),
            holds: SharedHolds { project_rename: self.project_rename.cloned(), ..self.index.holds(id, unit) },
            confirmed: self.confirmed.clone(),
        }
    }

    /// Lists the generated Secrets on this cluster that have left Git, if the unit generates a Secret itself.
    fn dropped_secrets(&self, unit: &Unit) -> Vec<DroppedSecret> {
        let mut secrets = Vec::new();
        let Some(rendered) = unit.declared().and_then(|declared| declared.rendered.as_ref()) else { return secrets };
        if self.index.with_dropped_secrets.is_empty() || rendered.all().all(|object| object.generated.is_empty()) {
            return secrets;
        }
        for other in self.index.with_dropped_secrets.iter().filter_map(|id| self.units.get(id)) {
            if other.record.spec.cluster.uid == self.cluster {
                let dropped = other.dropped().filter(|entry| entry.is_generated_secret());
                secrets.extend(dropped.map(|entry| DroppedSecret::new(entry, other.inventory())));
            }
        }
        secrets
    }

    fn other_declarers(&self, me: &UnitId, object: &ObjectId) -> Option<Vec<OtherDeclarer>> {
        let others = self.index.declarers.get(self.cluster)?.get(object)?.iter().filter(|id| *id != me);
        let describe = |(id, unit): (&UnitId, &Unit)| OtherDeclarer {
            service: id.service.clone(),
            has_applied: unit
                .inventory()
                .iter()
                .any(|entry| entry.name == object.name && !entry.uid.is_empty() && entry.id() == *object),
            only_needs_namespace: match unit.declared() {
                Some(declared) => declared.bare_namespace.as_ref() == Some(object),
                None => id.service.is_stage() && object.kind.is_namespace(),
            },
        };
        let declarers: Vec<OtherDeclarer> =
            others.filter_map(|id| self.units.get_key_value(id)).map(describe).collect();
        if declarers.is_empty() { None } else { Some(declarers) }
    }

    /// A failure must not become a deletion. The object may have moved to a service that does not render, and a
    /// removed service may be such a service under its old name.
    fn failing_service_that_may_declare(
        &self,
        me: &UnitId,
        may_be_renamed: bool,
        object: &ObjectId,
    ) -> Option<ServiceId> {
        for other in self.index.failed.iter().filter(|id| *id != me).filter_map(|id| self.units.get(id)) {
            let Some(placement) = &other.placement else { continue };
            if !(self.is_here)(other) {
                continue;
            }
            let is_same_stage = placement.id.stage == me.service.stage;
            let may_be_its_new_name = may_be_renamed && is_same_stage && other.inventory().is_empty();
            let may_share_a_namespace = is_same_stage
                || object.namespace.is_empty()
                || placement.sets("namespace", &object.namespace)
                || self.project.stage(&placement.id.stage).is_some_and(|stage| stage.namespace == object.namespace);
            // A stage that is renamed keeps its objects only through a namespace that it names.
            let may_be_its_stage =
                object.kind.is_namespace() && placement.id.is_stage() && other.inventory().is_empty();
            if may_be_its_new_name || may_be_its_stage || (may_share_a_namespace && placement.may_declare(&object.name))
            {
                return Some(placement.id.clone());
            }
        }
        None
    }

    /// Finds another service's object that would be deleted together with a Namespace or a custom resource definition.
    fn occupant(&self, me: &UnitId, container: &ObjectId) -> Option<(ServiceId, ObjectId)> {
        let mut others =
            self.units.iter().filter(|(id, unit)| *id != me && unit.record.spec.cluster.uid == self.cluster);
        others.find_map(|(id, unit)| {
            // A kept Secret does not count, since it waits for claims that only the Namespace's delete takes away.
            let occupies = |entry: &&InventoryEntry| entry.role != Role::Ceded && !entry.is_kept_for_claims();
            let mut objects = unit.inventory().iter().filter(occupies).map(|entry| entry.id());
            let object = objects.find(|object| self.discovery.takes_along(container, object))?;
            Some((id.service.clone(), object))
        })
    }

    /// Finds the Namespaces and kinds that the unit needs and that another service is about to apply.
    fn prerequisites_from_others(&self, me: &UnitId, unit: &Unit) -> BTreeMap<Prerequisite, ServiceId> {
        let Some(declared) =
            unit.declared().filter(|declared| declared.rendered.is_some() && !self.index.providers.is_empty())
        else {
            return BTreeMap::new();
        };
        let needs: BTreeSet<Prerequisite> = declared.ids.iter().flat_map(Prerequisite::under).collect();
        let will_bring = |id: &UnitId, need: &Prerequisite| {
            let provider = self.units.get(id).filter(|unit| (self.is_here)(unit)).and_then(Unit::declared);
            id != me
                && !(self.is_passive)(&id.service)
                && provider.is_some_and(|provider| provider.prerequisites.contains(need))
        };
        let with_provider = |need: Prerequisite| {
            let provider = self.index.providers.get(&need)?.iter().rfind(|id| will_bring(id, &need))?;
            Some((need, provider.service.clone()))
        };
        needs.into_iter().filter_map(with_provider).collect()
    }

    /// Says which other service the unit must wait for before it changes anything, if there is one.
    fn reason_to_wait(&self, me: &UnitId, unit: &Unit) -> Option<String> {
        match &unit.placement {
            Some(placement) if self.is_plan_only => {
                placement.dependencies().next().map(|id| format!("waiting for {id}"))
            }
            Some(placement) if unit.has_unapplied_inputs() => {
                placement.dependencies().find_map(|id| self.why_not_ready(id))
            }
            Some(_) => None,
            None if me.service.is_claim() => self.wait_for_users_of_claimed_cluster(me),
            None if me.departed.is_some() => self.wait_for_new_cluster(&me.service),
            None => self.wait_for_removed_dependents(&me.service),
        }
    }

    /// A cluster claim is deleted only after everything on its cluster, and everything in its stage if that is removed.
    fn wait_for_users_of_claimed_cluster(&self, me: &UnitId) -> Option<String> {
        let claimed = ClusterRef::claimed_by(&self.project.name, &me.service.stage);
        let is_stage_removed = self.project.stage(&me.service.stage).is_none();
        let (user, _) = self.units.iter().find(|(id, other)| {
            let is_on_the_cluster = other.record.spec.cluster.kubeconfig_secret.as_deref() == claimed.secret();
            let is_in_removed_stage = is_stage_removed && id.service.stage == me.service.stage;
            *id != me && !other.inventory().is_empty() && (is_on_the_cluster || is_in_removed_stage)
        })?;
        Some(format!("keeping the cluster until {} is gone", user.service))
    }

    /// A service that has moved is removed from its old cluster only once it is healthy on the new one.
    fn wait_for_new_cluster(&self, service: &ServiceId) -> Option<String> {
        if !self.project.placements.contains_key(service) {
            return None;
        }
        let reason = self.why_not_ready(service)?;
        Some(format!("on its new cluster: {reason}"))
    }

    /// A removed service is deleted only after the removed services that depended on it.
    fn wait_for_removed_dependents(&self, me: &ServiceId) -> Option<String> {
        let dependents = self.index.removed_dependents.get(&me.to_string())?;
        let (going, _) = dependents.iter().filter_map(|id| self.units.get_key_value(id)).find(|(id, unit)| {
            // A hold for a replacement ends by itself, and its service then has all its objects still to remove.
            let replacement = self.index.replacements.awaited_by(id, unit, self.units, self.is_passive);
            let has_more_to_remove = replacement != unit.service_context.replacement
                || unit.has_more_to_remove(&self.index.holds(id, unit), self.confirmed);
            has_more_to_remove && !(self.is_passive)(&id.service)
        })?;
        let place = if going.departed.is_some() { " from its old cluster" } else { "" };
        Some(format!("waiting for {}, which depends on it, to be removed{place}", going.service))
    }

    fn has_dependency_being_removed(&self, unit: &Unit) -> bool {
        let mut names = unit.record.spec.depends_on.iter().filter_map(|name| name.split_once('/'));
        names.any(|(stage, service)| {
            let dependency = self.units.get(&UnitId::current(&ServiceId::new(stage, service)));
            dependency.is_some_and(|dependency| dependency.placement.is_none())
        })
    }

    /// Returns `None` once the service runs what Git asks for and is healthy.
    fn why_not_ready(&self, id: &ServiceId) -> Option<String> {
        let Some(unit) = self.units.get(&UnitId::current(id)).filter(|unit| unit.placement.is_some()) else {
            return Some(format!("waiting for {id}, which is not in its stage"));
        };
        let is_current = (self.is_passive)(id) || unit.runs_what_git_asks();
        if unit.outcome.is_some() {
            if is_current && unit.health.is_good() {
                return None;
            }
            match unit.record.status.sync {
                SyncState::Failed => return Some(format!("waiting for {id}, which is failing")),
                SyncState::Held => return Some(format!("waiting for {id}, which is held")),
                SyncState::Unreachable => return Some(format!("waiting for {id}, which is unreachable")),
                _ => {}
            }
        }
        if unit.health.is_good() {
            Some(format!("waiting for {id} to be synced"))
        } else {
            Some(format!("waiting for {id} to be healthy"))
        }
    }
}
