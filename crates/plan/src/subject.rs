//! What a plan for one service starts from.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::holds::Shared;
use super::outgoing::sent_hash;
use super::{DroppedSecret, Summarizer, action_name, is_prerequisite};
use towpath_core::object::{GroupKind, Object, ObjectId, ServiceId, defined_kind};
use towpath_crds::{Hold, InventoryEntry, Status};
use towpath_kube::{Record, Scope};
use towpath_render::{Action, KnownOutputs, Phase, Rendered};

/// What Git asks of a service, less the objects.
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
    /// `None` for a service that is being removed.
    pub wanted: Option<(&'a Desired, &'a Rendered)>,
    pub service_context: &'a ServiceContext,
    /// For the objects that it drops or shares: the services of its stage that declare each at the branch head.
    pub at_head: &'a BTreeMap<ObjectId, BTreeSet<String>>,
    /// Objects that someone else keeps changing, and that are left alone for now.
    pub resting: &'a HashSet<ObjectId>,
    /// A preview has diffs, and asks the server about every new object too.
    pub is_preview: bool,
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

/// What one service cannot know by itself.
#[derive(Clone, Default, PartialEq)]
pub struct ServiceContext {
    /// The other services on its cluster that declare one of its objects, present or past.
    pub rivals: BTreeMap<ObjectId, Vec<OtherDeclarer>>,
    /// Whether others are still being rendered, so that `rivals` may be incomplete.
    pub is_unsettled: bool,
    /// For an object that it drops: a service that does not render, and that may be about to declare it.
    pub doubts: BTreeMap<ObjectId, ServiceId>,
    /// If it drops anything: the UIDs of all objects that the project's services drop.
    pub dropped_uids: Arc<HashSet<String>>,
    /// If it generates a Secret: the generated Secrets on its cluster that have left Git.
    pub dropped_secrets: Vec<DroppedSecret>,
    /// It is being removed, and a service that was added with that removal has never been applied.
    pub replacement: Option<Replacement>,
    /// For a Namespace or definition that it drops: another service's object that would go along.
    pub occupants: BTreeMap<ObjectId, (ServiceId, ObjectId)>,
    /// What it needs that another service is about to apply.
    pub coming: BTreeMap<Prerequisite, ServiceId>,
    /// Those of its objects that an autoscaler in Git scales, whichever service declares that.
    pub autoscaled: BTreeSet<ObjectId>,
    /// Those of its Jobs that have run and removed themselves under any service, each with the hash of what ran.
    pub spent_jobs: BTreeMap<ObjectId, String>,
    /// What nothing may be taken from.
    pub suspended: Vec<Scope>,
    /// Why its changes must wait for `dependsOn`.
    pub gate: Option<String>,
    /// It is being removed, and so is a service that it depended on.
    pub has_dependency_to_go: bool,
    /// Its stage left the shipyard together with its folder.
    pub is_stage_removed: bool,
    /// It is in a preview, whose data nobody has to be asked about.
    pub is_disposable: bool,
    pub holds: SharedHolds,
    /// The steps that someone has confirmed.
    pub confirmed: Arc<BTreeSet<String>>,
}

impl ServiceContext {
    pub fn unconfirmed(&self, hold: Hold) -> Option<Hold> {
        (!self.is_disposable && !hold.steps.iter().all(|step| self.confirmed.contains(step))).then_some(hold)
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
    /// It is a stage that only asks for its Namespace to exist.
    pub gives_way: bool,
}

/// What must exist before other objects can.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Prerequisite {
    Namespace(String),
    Kind(GroupKind),
}

impl Prerequisite {
    /// Those that a render declares otherwise than they were last applied.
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

    pub fn under(id: &ObjectId) -> [Self; 2] {
        [Self::Namespace(id.namespace.clone()), Self::Kind(id.kind.clone())]
    }
}

/// The holds that span services, as far as they concern this one.
#[derive(Clone, Default, PartialEq)]
pub struct SharedHolds {
    pub stray_stage: Option<Arc<Shared>>,
    pub mass_prune: Option<Arc<Shared>>,
    pub rewind: Option<Arc<Shared>>,
    pub relocation: Option<Arc<Shared>>,
    /// The project ran under another name until now.
    pub project_rename: Option<Hold>,
}
