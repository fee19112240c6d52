//! Tells one service what it needs to know about the others.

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

pub struct Neighbourhood<'a> {
    pub project: &'a Project,
    pub units: &'a Units,
    pub index: &'a Index,
    /// The UID of the cluster that the service is meant for.
    pub cluster: &'a str,
    pub discovery: &'a Discovery,
    pub is_here: &'a dyn Fn(&Unit) -> bool,
    /// Whether a service will be left as it is: suspended, or outside the command's scope.
    pub is_passive: &'a dyn Fn(&ServiceId) -> bool,
    pub suspensions: &'a [Suspension],
    pub is_unsettled: bool,
    pub is_preview: bool,
    pub confirmed: &'a Arc<BTreeSet<String>>,
    pub project_rename: Option<&'a Hold>,
}

impl Neighbourhood<'_> {
    pub fn around(&self, id: &UnitId, unit: &Unit) -> ServiceContext {
        let stage = &id.service.stage;
        let dropped: Vec<ObjectId> = unit.dropped().map(|entry| entry.id()).collect();
        let declared = unit.declared().into_iter().flat_map(|declared| declared.ids.iter());
        let containers = dropped.iter().filter(|object| is_prerequisite(&object.kind));
        let scaled = self.index.autoscaled.get(self.cluster);
        let spent = |job: &ObjectId| Some((job.clone(), self.index.spent_jobs.get(self.cluster)?.get(job)?.clone()));
        let replacement = self.index.replacements.awaited_by(id, unit, self.units, self.is_passive);
        // The hold is about a possible rename, and confirming it says that there is none.
        let may_be_renamed = unit.placement.is_none() && !matches!(replacement, Some(Replacement::Held(_)));
        let doubt = |object: &ObjectId| Some((object.clone(), self.doubt(id, may_be_renamed, object)?));
        ServiceContext {
            replacement,
            dropped_uids: if dropped.is_empty() { Arc::default() } else { self.index.dropped_uids.clone() },
            dropped_secrets: self.dropped_secrets(unit),
            spent_jobs: declared.clone().filter_map(spent).collect(),
            autoscaled: declared
                .clone()
                .filter(|object| scaled.is_some_and(|scaled| scaled.contains(object)))
                .cloned()
                .collect(),
            suspended: self.suspensions.iter().map(|suspension| suspension.scope.clone()).collect(),
            rivals: declared
                .chain(&dropped)
                .filter_map(|object| Some((object.clone(), self.rivals(id, object)?)))
                .collect(),
            is_unsettled: self.is_unsettled && !dropped.is_empty(),
            doubts: dropped.iter().filter_map(doubt).collect(),
            occupants: containers
                .filter_map(|container| Some((container.clone(), self.occupant(id, container)?)))
                .collect(),
            coming: self.coming(id, unit),
            gate: self.gate(id, unit),
            has_dependency_to_go: unit.placement.is_none() && self.has_dependency_to_go(unit),
            is_stage_removed: id.departed.is_some() || (!stage.is_empty() && self.project.stage(stage).is_none()),
            is_disposable: self.project.preview_of.is_some(),
            holds: SharedHolds { project_rename: self.project_rename.cloned(), ..self.index.holds(id, unit) },
            confirmed: self.confirmed.clone(),
        }
    }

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

    fn rivals(&self, me: &UnitId, object: &ObjectId) -> Option<Vec<OtherDeclarer>> {
        let claimants = self.index.claims.get(self.cluster)?.get(object)?.iter().filter(|id| *id != me);
        let rival = |(id, unit): (&UnitId, &Unit)| OtherDeclarer {
            service: id.service.clone(),
            has_applied: unit
                .inventory()
                .iter()
                .any(|entry| entry.name == object.name && !entry.uid.is_empty() && entry.id() == *object),
            gives_way: match unit.declared() {
                Some(declared) => declared.bare_namespace.as_ref() == Some(object),
                None => id.service.is_stage() && object.kind.is_namespace(),
            },
        };
        let rivals: Vec<OtherDeclarer> = claimants.filter_map(|id| self.units.get_key_value(id)).map(rival).collect();
        (!rivals.is_empty()).then_some(rivals)
    }

    /// A failure must not become a deletion: an object may have moved to a service that does not render, and a
    /// service that is gone may be that one under a new name.
    fn doubt(&self, me: &UnitId, may_be_renamed: bool, object: &ObjectId) -> Option<ServiceId> {
        let mut failed = self.index.failed.iter().filter(|id| *id != me).filter_map(|id| self.units.get(id));
        failed.find_map(|other| {
            let placement = other.placement.as_ref().filter(|_| (self.is_here)(other))?;
            let is_same_stage = placement.id.stage == me.service.stage;
            let may_be_its_new_name = may_be_renamed && is_same_stage && other.inventory().is_empty();
            let may_share_a_place = is_same_stage
                || object.namespace.is_empty()
                || placement.sets("namespace", &object.namespace)
                || self.project.stage(&placement.id.stage).is_some_and(|stage| stage.namespace == object.namespace);
            // A stage that is renamed keeps its objects only through a namespace that it names.
            let may_be_its_stage =
                object.kind.is_namespace() && placement.id.is_stage() && other.inventory().is_empty();
            (may_be_its_new_name || may_be_its_stage || (may_share_a_place && placement.may_declare(&object.name)))
                .then(|| placement.id.clone())
        })
    }

    fn occupant(&self, me: &UnitId, container: &ObjectId) -> Option<(ServiceId, ObjectId)> {
        let mut others =
            self.units.iter().filter(|(id, unit)| *id != me && unit.record.spec.cluster.uid == self.cluster);
        others.find_map(|(id, unit)| {
            // A kept Secret waits for claims that only the Namespace's delete takes away.
            let occupies = |entry: &&InventoryEntry| entry.role != Role::Ceded && !entry.is_kept_for_claims();
            let mut objects = unit.inventory().iter().filter(occupies).map(|entry| entry.id());
            Some((id.service.clone(), objects.find(|object| self.discovery.takes_along(container, object))?))
        })
    }

    fn coming(&self, me: &UnitId, unit: &Unit) -> BTreeMap<Prerequisite, ServiceId> {
        let Some(declared) =
            unit.declared().filter(|declared| declared.rendered.is_some() && !self.index.founders.is_empty())
        else {
            return BTreeMap::new();
        };
        let needs: BTreeSet<Prerequisite> = declared.ids.iter().flat_map(Prerequisite::under).collect();
        let will_bring = |id: &UnitId, need: &Prerequisite| {
            let founder = self.units.get(id).filter(|unit| (self.is_here)(unit)).and_then(Unit::declared);
            id != me
                && !(self.is_passive)(&id.service)
                && founder.is_some_and(|founder| founder.prerequisites.contains(need))
        };
        let with_founder = |need: Prerequisite| {
            let founder = self.index.founders.get(&need)?.iter().rfind(|id| will_bring(id, &need))?;
            Some((need, founder.service.clone()))
        };
        needs.into_iter().filter_map(with_founder).collect()
    }

    fn gate(&self, me: &UnitId, unit: &Unit) -> Option<String> {
        match &unit.placement {
            Some(placement) if self.is_preview => placement.dependencies().next().map(|id| format!("waiting for {id}")),
            Some(placement) if unit.has_unapplied_inputs() => placement.dependencies().find_map(|id| self.awaited(id)),
            Some(_) => None,
            None if me.service.is_claim() => {
                let claimed = ClusterRef::claimed_by(&self.project.name, &me.service.stage);
                let is_removed = self.project.stage(&me.service.stage).is_none();
                let needs_it = |(id, other): &(&UnitId, &Unit)| {
                    let is_there = other.record.spec.cluster.kubeconfig_secret.as_deref() == claimed.secret();
                    *id != me
                        && !other.inventory().is_empty()
                        && (is_there || (is_removed && id.service.stage == me.service.stage))
                };
                self.units
                    .iter()
                    .find(needs_it)
                    .map(|(id, _)| format!("keeping the cluster until {} is gone", id.service))
            }
            None if me.departed.is_some() => self
                .project
                .placements
                .contains_key(&me.service)
                .then(|| self.awaited(&me.service))
                .flatten()
                .map(|why| format!("on its new cluster: {why}")),
            None => self.awaited_dependent(&me.service),
        }
    }

    fn awaited_dependent(&self, me: &ServiceId) -> Option<String> {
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

    fn has_dependency_to_go(&self, unit: &Unit) -> bool {
        let mut names = unit.record.spec.depends_on.iter().filter_map(|name| name.split_once('/'));
        names.any(|(stage, service)| {
            let dependency = self.units.get(&UnitId::current(&ServiceId::new(stage, service)));
            dependency.is_some_and(|dependency| dependency.placement.is_none())
        })
    }

    /// `None` once the dependency runs what Git asks for, and is healthy.
    fn awaited(&self, id: &ServiceId) -> Option<String> {
        let Some(unit) = self.units.get(&UnitId::current(id)).filter(|unit| unit.placement.is_some()) else {
            return Some(format!("waiting for {id}, which is not in its stage"));
        };
        let is_current = (self.is_passive)(id) || unit.runs_what_git_asks();
        match unit.record.status.sync {
            _ if unit.outcome.is_some() && is_current && unit.health.is_good() => None,
            SyncState::Failed | SyncState::Held | SyncState::Unreachable if unit.outcome.is_some() => Some(format!(
                "waiting for {id}, which is {}",
                unit.record.status.sync.to_string().to_lowercase().replace("failed", "failing")
            )),
            _ if unit.health.is_good() => Some(format!("waiting for {id} to be synced")),
            _ => Some(format!("waiting for {id} to be healthy")),
        }
    }
}
