//! What a plan says about one object.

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
    /// `None` where people would see no difference, though there may be work.
    pub verb: Option<Verb>,
    pub work: Work,
    /// The object's inventory entry, less what only a successful apply can tell.
    pub entry: InventoryEntry,
    pub wave: i64,
    /// A unified diff, secrets masked. Only previews have one.
    pub diff: String,
    pub note: Option<String>,
    /// Those that nobody has confirmed. With any, the work is not done.
    pub holds: Vec<Hold>,
    /// The objects with data that deleting this one would delete too.
    pub(super) takes_along: Vec<ObjectId>,
    pub(super) before: Option<Value>,
    pub(super) after: Option<Value>,
}

#[derive(Clone)]
pub enum Work {
    None,
    Apply {
        resource: Resource,
        object: Value,
        sent: String,
        /// A merge patch that goes first, such as one that makes an earlier tool's fields Towpath's.
        preparation: Option<Value>,
        /// The UID of the live object that has to be deleted first.
        replaces: Option<String>,
    },
    Hook(Phase),
    /// The object of the same name is still being deleted.
    AwaitDeletion,
    /// It needs a kind that the cluster lacks.
    Impossible(Problem),
    /// It has drifted, but someone keeps changing it.
    Rest,
    /// Another service owns it.
    Cede,

    Delete {
        resource: Resource,
        uid: String,
    },
    Release {
        resource: Resource,
    },
    /// It is gone, or someone else's: it only leaves the inventory.
    Forget,
    /// It stays in the inventory for now, and `note` says why.
    Linger,
    /// Whether it can be deleted is unknown.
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

    pub(super) fn noting(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    /// Calls a delete off for as long as `other` stays.
    pub(super) fn stay_for(&mut self, other: &ObjectId) {
        (self.verb, self.work, self.note) = (None, Work::Linger, Some(format!("{} stays while {other} does", self.id)));
    }

    pub fn is_removal(&self) -> bool {
        matches!(
            self.work,
            Work::Delete { .. } | Work::Release { .. } | Work::Forget | Work::Linger | Work::Undecided(_)
        )
    }

    /// Foundations, pre-hooks, the waves, removals in reverse, post-hooks. Equal changes may run at once.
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

pub fn is_prerequisite(kind: &GroupKind) -> bool {
    kind.is_namespace() || kind.is_definition()
}

/// What a Pod needs comes before the Pod, and what intercepts requests comes after what serves it.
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
