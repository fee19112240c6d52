//! What a plan says about one object, and the order in which changes are carried out.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use towpath_core::object::{GroupKind, ObjectId};
use towpath_core::problem::Problem;
use towpath_crds::events::Verb;
use towpath_crds::{Hold, InventoryEntry};
use towpath_kube::Resource;
use towpath_render::Phase;

#[derive(Clone)]
pub struct Change {
    pub id: ObjectId,
    /// What users are told. It is `None` where they would see no difference, though there may still be work to do.
    pub verb: Option<Verb>,
    pub work: Work,
    /// The object's inventory entry, without the fields that only a successful apply can fill in.
    pub entry: InventoryEntry,
    pub wave: i64,
    /// A unified diff with secrets masked. Only a plan that is made for display has one.
    pub diff: String,
    pub note: Option<String>,
    /// The holds that nobody has confirmed. While there is one, the work is not done.
    pub holds: Vec<Hold>,
    /// The objects with data that deleting this one would delete too.
    pub(super) takes_along: Vec<ObjectId>,
    pub(super) before: Option<Value>,
    pub(super) after: Option<Value>,
}

#[derive(Clone)]
pub enum Work {
    /// The object is as Git declares it.
    None,
    Apply {
        resource: Resource,
        object: Value,
        /// The hash of the declared object, which the inventory keeps once the apply has succeeded.
        sent: String,
        /// A merge patch that goes first, such as one that makes an earlier tool's fields Towpath's.
        preparation: Option<Value>,
        /// The UID of the live object that has to be deleted first.
        replaces: Option<String>,
    },
    Hook(Phase),
    /// The object of the same name is still being deleted.
    AwaitDeletion,
    /// The object cannot be applied, because the cluster does not serve an API that it needs.
    Impossible(Problem),
    /// The object has drifted, but someone keeps changing it back, so its repair is put off.
    BackOff,
    /// The object is declared here, but is left to another service that owns it.
    LeaveToOwner,

    /// The object is deleted, provided that it still has this UID.
    Delete {
        resource: Resource,
        uid: String,
    },
    /// The object stays in the cluster, but loses Towpath's labels and leaves the inventory.
    Release {
        resource: Resource,
    },
    /// The object is gone or belongs to someone else, so it only leaves the inventory.
    Forget,
    /// The object has left Git, but stays in the cluster and in the inventory for now. The change's `note` says why.
    KeepForNow,
    /// It is unknown whether the object can be deleted. It is kept, and the service reports the problem.
    Undecided(Problem),
}

impl Change {
    pub(super) fn new(entry: InventoryEntry, work: Work) -> Self {
        Self {
            id: entry.id(),
            verb: None,
            work,
            entry,
            wave: 0,
            diff: String::new(),
            note: None,
            holds: Vec::new(),
            takes_along: Vec::new(),
            before: None,
            after: None,
        }
    }

    pub(super) fn with_note(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    /// Cancels this delete for as long as the object `other` stays.
    pub(super) fn keep_while_it_stays(&mut self, other: &ObjectId) {
        self.verb = None;
        self.work = Work::KeepForNow;
        self.note = Some(format!("{} stays while {other} does", self.id));
    }

    pub fn is_removal(&self) -> bool {
        matches!(
            self.work,
            Work::Delete { .. } | Work::Release { .. } | Work::Forget | Work::KeepForNow | Work::Undecided(_)
        )
    }

    /// Returns the key that changes are sorted by: phase, wave and tier. Changes with equal keys may run at once.
    ///
    /// The phases are: applying prerequisites, pre-hooks, applying the waves, removals in reverse order, removing
    /// prerequisites, and post-hooks.
    pub fn order(&self) -> (u8, i64, i8) {
        let tier = tier(&self.id.kind);
        match self.work {
            Work::Hook(Phase::Pre) => (1, 0, 0),
            Work::Hook(Phase::Post) => (5, 0, 0),
            _ if self.is_removal() && is_prerequisite(&self.id.kind) => (4, 0, 0),
            _ if self.is_removal() => (3, self.wave.saturating_neg(), -tier),
            _ if is_prerequisite(&self.id.kind) => (0, 0, 0),
            _ => (2, self.wave, tier),
        }
    }
}

/// Namespaces and custom resource definitions must exist before other objects can, and deleting one deletes those.
pub fn is_prerequisite(kind: &GroupKind) -> bool {
    kind.is_namespace() || kind.is_definition()
}

/// Orders kinds within a wave. What a Pod needs comes before the Pod, and what intercepts requests comes after what
/// serves them.
pub fn tier(kind: &GroupKind) -> i8 {
    match kind.pair() {
        ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => 5,
        _ if !kind.is_built_in() => 4,
        _ if kind.is_workload() => 3,
        ("autoscaling", _) => 4,
        ("rbac.authorization.k8s.io", "RoleBinding" | "ClusterRoleBinding") | ("", "PersistentVolumeClaim") => 2,
        _ => 1,
    }
}

pub(super) fn serialize_visible<S: Serializer>(changes: &[Change], serializer: S) -> Result<S::Ok, S::Error> {
    let visible = changes.iter().filter(|change| change.verb.is_some()).map(|change| {
        json!({
            "action": change.verb,
            "apiVersion": change.entry.api_version,
            "kind": change.entry.kind,
            "namespace": change.id.namespace,
            "name": change.id.name,
            "diff": change.diff,
            "note": change.note,
            "heldBy": change.holds.iter().map(|hold| &hold.id).collect::<Vec<_>>(),
        })
    });
    visible.collect::<Vec<_>>().serialize(serializer)
}
