//! The input of one service's plan: what Git asks for, what was applied, and what is known about other services.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::holds::SharedHold;
use super::outgoing::sent_hash;
use super::{DroppedSecret, Summarizer, action_name, is_prerequisite};
use towpath_core::object::{GroupKind, Object, ObjectId, ServiceId, defined_kind};
use towpath_crds::{Hold, InventoryEntry, Status};
use towpath_kube::{Record, Scope};
use towpath_render::{Action, KnownOutputs, Phase, Rendered};

/// What Git asks of a service, apart from the rendered objects themselves.
#[derive(Clone)]
pub struct Desired {
    pub render_key: String,
    /// The render key with only the APIs that its chart asks about. Empty if it asks about none.
    pub narrow_render_key: String,
    pub inputs: String,
    pub is_upgrade: bool,
    pub namespace: String,
    pub outputs: Arc<KnownOutputs>,
}

impl Desired {
    /// Whether a new render would give what the status records as applied in full.
    pub fn is_applied(&self, status: &Status) -> bool {
        let differs_only_in_other_apis = !status.render_key.is_empty()
            && !self.narrow_render_key.is_empty()
            && self.narrow_render_key == status.narrow_render_key;
        self.render_key == status.render_key || differs_only_in_other_apis
    }

    /// Whether Git has changed the service since it was last applied in full, or a change is still under way.
    /// Otherwise it is rendered again only because of drift, or because the cluster or a tool has changed.
    pub fn has_new_inputs(&self, status: &Status) -> bool {
        self.inputs != status.inputs || status.render_key.is_empty()
    }
}

pub struct PlanInput<'a> {
    pub id: &'a ServiceId,
    pub record: &'a Record,
    /// What Git asks for, and its render. This is `None` for a service that is being removed.
    pub wanted: Option<(&'a Desired, &'a Rendered)>,
    pub service_context: &'a ServiceContext,
    /// For each object that the service drops or shares, the services of its stage that declare it at the branch head.
    pub at_head: &'a BTreeMap<ObjectId, BTreeSet<String>>,
    /// Objects that someone else keeps changing, and that are left alone for now.
    pub backed_off: &'a HashSet<ObjectId>,
    /// Whether the plan is made only for display. It then has diffs, and sends a dry run for every new object too.
    pub is_plan_only: bool,
}

impl PlanInput<'_> {
    /// A service's `namespace` is made when it is first needed, which may be by a definition that waits for it.
    pub fn may_make_namespace(&self, name: &str) -> bool {
        self.wanted
            .is_some_and(|(wanted, rendered)| wanted.namespace == name || rendered.awaited_namespaces.contains(name))
    }

    pub fn is_repair(&self) -> bool {
        self.wanted.is_some_and(|(wanted, _)| wanted.render_key == self.record.status.render_key)
    }

    pub fn has_new_inputs(&self) -> bool {
        self.wanted.is_some_and(|(wanted, _)| wanted.has_new_inputs(&self.record.status))
    }

    /// The actions whose inputs differ from those of their last success, in order.
    pub fn due_actions(&self, phase: Phase) -> impl Iterator<Item = &Action> {
        self.wanted.into_iter().flat_map(move |(wanted, rendered)| {
            let is_done = move |action: &Action| {
                self.record.status.actions.get(&action_name(action, phase)) == Some(&wanted.inputs)
            };
            rendered
                .actions
                .iter()
                .filter(move |action| !self.is_repair() && action.runs_in(phase, wanted.is_upgrade) && !is_done(action))
        })
    }
}

/// What a service's plan needs to know about the rest of the project.
///
/// A service "drops" an object that is in its inventory, but that Git no longer declares for it.
#[derive(Clone, Default, PartialEq)]
pub struct ServiceContext {
    /// For each object that the service declares or drops, the other services on its cluster that declare it.
    pub other_declarers: BTreeMap<ObjectId, Vec<OtherDeclarer>>,
    /// Whether other services are still being rendered, so that not every declarer may be known yet.
    pub has_pending_renders: bool,
    /// For a dropped object, a service that fails to render and to which the object may have moved.
    pub possible_receivers: BTreeMap<ObjectId, ServiceId>,
    /// The UIDs of all objects that the project's services drop. It is filled only if this service drops something.
    pub dropped_uids: Arc<HashSet<String>>,
    /// The generated Secrets on the cluster that have left Git. It is filled only if this service generates a Secret.
    pub dropped_secrets: Vec<DroppedSecret>,
    /// This is set if the service is being removed, and a service that was added with that removal was never applied.
    pub replacement: Option<Replacement>,
    /// For a dropped Namespace or custom resource definition, another service's object that would be deleted with it.
    pub occupants: BTreeMap<ObjectId, (ServiceId, ObjectId)>,
    /// The prerequisites that this service needs and that another service is about to apply.
    pub pending_prerequisites: BTreeMap<Prerequisite, ServiceId>,
    /// The service's objects that an autoscaler in Git scales, whichever service declares the autoscaler.
    pub autoscaled: BTreeSet<ObjectId>,
    /// The service's Jobs that have run and removed themselves under any service, each with the hash of what ran.
    pub spent_jobs: BTreeMap<ObjectId, String>,
    /// The suspended parts of the project. No object may be taken over from a service in them.
    pub suspended: Vec<Scope>,
    /// Why the service's changes must wait for another service, usually because of `dependsOn`.
    pub wait_reason: Option<String>,
    /// Whether the service is being removed together with a service that it depended on.
    pub has_dependency_being_removed: bool,
    /// Whether the service's stage has left the shipyard, or the service is being removed from a cluster that it left.
    pub is_stage_removed: bool,
    /// Whether the service is in a preview environment, where deleting data needs no confirmation.
    pub is_preview_environment: bool,
    pub holds: SharedHolds,
    /// The steps of holds that someone has confirmed. `holds.rs` explains steps.
    pub confirmed: Arc<BTreeSet<String>>,
}

impl ServiceContext {
    /// Returns the hold if it still blocks: one of its steps is unconfirmed, and this is not a preview environment.
    pub fn unconfirmed(&self, hold: Hold) -> Option<Hold> {
        let is_lifted = self.is_preview_environment || hold.steps.iter().all(|step| self.confirmed.contains(step));
        if is_lifted { None } else { Some(hold) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Replacement {
    /// This new service is about to be tried for the first time.
    Untried(ServiceId),
    /// The new services have been tried, or will not be tried now.
    Held(Hold),
}

#[derive(Clone, Debug, PartialEq)]
pub struct OtherDeclarer {
    pub service: ServiceId,
    /// Whether its record shows the object as applied.
    pub has_applied: bool,
    /// Whether the declarer is a stage that only asks for its Namespace to exist, and so yields it to any service.
    pub only_needs_namespace: bool,
}

/// What must exist before other objects can.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Prerequisite {
    Namespace(String),
    Kind(GroupKind),
}

impl Prerequisite {
    /// Returns the prerequisites that a render declares differently from how they were last applied.
    pub fn unapplied(
        rendered: &Rendered,
        wanted: &Desired,
        inventory: &[InventoryEntry],
        summarizer: &Summarizer,
    ) -> BTreeSet<Self> {
        let applied: HashSet<&str> = inventory.iter().map(|entry| entry.sent.as_str()).collect();
        let declared = rendered.objects.iter().filter(|object| is_prerequisite(&object.value.group_kind()));
        let unapplied =
            declared.filter(|object| !applied.contains(sent_hash(object, &wanted.inputs, summarizer).as_str()));
        unapplied
            .map(|object| {
                defined_kind(&object.value)
                    .map_or_else(|| Self::Namespace(object.value.name().to_owned()), |(kind, _)| Self::Kind(kind))
            })
            .collect()
    }

    /// Returns the Namespace and the kind that must exist before this object can.
    pub fn under(id: &ObjectId) -> [Self; 2] {
        [Self::Namespace(id.namespace.clone()), Self::Kind(id.kind.clone())]
    }
}

/// The holds that span services, as far as they concern this one.
#[derive(Clone, Default, PartialEq)]
pub struct SharedHolds {
    /// The shipyard and the stages' folders disagree in a way that looks like a typo.
    pub stray_stage: Option<Arc<SharedHold>>,
    /// Most of a stage's objects would be deleted.
    pub mass_prune: Option<Arc<SharedHold>>,
    /// The branch head does not descend from the commit that was last applied.
    pub rewind: Option<Arc<SharedHold>>,
    /// The stage now points at another cluster than the one on which it runs.
    pub relocation: Option<Arc<SharedHold>>,
    /// The project ran under another name until now.
    pub project_rename: Option<Hold>,
}
