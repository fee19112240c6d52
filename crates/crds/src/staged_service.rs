//! The record of one service in one stage.

use std::collections::BTreeMap;
use std::fmt;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use towpath_core::object::{ObjectId, ServiceId};

/// One service in one stage: what Git asks for, what was applied, and how it is doing.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "towpath.dev", version = "v1alpha1", kind = "StagedService", namespaced, shortname = "tss")]
#[kube(status = "Status", category = "towpath", doc = "Towpath's record of one service in one stage.")]
#[kube(printcolumn = r#"{"name": "Version", "type": "string", "jsonPath": ".status.version"}"#)]
#[kube(printcolumn = r#"{"name": "Sync", "type": "string", "jsonPath": ".status.sync"}"#)]
#[kube(printcolumn = r#"{"name": "Health", "type": "string", "jsonPath": ".status.health"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message"}"#)]
#[serde(rename_all = "camelCase")]
pub struct StagedServiceSpec {
    pub project: String,
    pub stage: String,
    /// Empty for the stage's own objects.
    #[serde(default)]
    pub service: String,
    /// The version that Git asks for.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    #[serde(default)]
    pub cluster: ClusterRecord,
    /// Set on the record of what a service left behind when it moved to another cluster.
    #[serde(default, skip_serializing_if = "is_false")]
    pub departed: bool,
    /// As `stage/service`. A removed service outlasts those that depend on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<String>,
}

impl StagedServiceSpec {
    pub fn id(&self) -> ServiceId {
        ServiceId::new(&self.stage, &self.service)
    }
}

/// The cluster that the inventory is on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterRecord {
    /// Absent for the cluster that holds this record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubeconfig_secret: Option<String>,
    /// The UID of its kube-system Namespace.
    pub uid: String,
    /// How often the service has changed clusters, so that confirming one move confirms no later one.
    pub moves: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[serde(default)]
    pub sync: SyncState,
    #[serde(default)]
    pub health: HealthState,
    /// Why anything is not well.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The version last applied in full.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// That version's commit.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub commit: String,
    /// The branch head when it was applied.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub head: String,
    /// A keyed hash of everything that the applied render depends on. Absent while the inventory is incomplete.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub render_key: String,
    /// The same hash, with only those of the cluster's APIs that the chart asks about. Absent if it asks about none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub narrow_render_key: String,
    /// A keyed hash of the files and values last applied in full.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub inputs: String,
    /// The same for some that came before, newest first. After a rewind, going back to one of them is a downgrade.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_inputs: Vec<String>,
    /// Whether a chart is past its install.
    #[serde(default, skip_serializing_if = "is_false")]
    pub upgraded: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inventory: Vec<InventoryEntry>,
    /// Each action, and the keyed hash of the inputs that it last succeeded with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub actions: BTreeMap<String, String>,
    /// The UID of the hook object whose failure was reported, which the next attempt replaces.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub failed_hook: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<Hold>,
    /// Some steps of a mass prune that stood when this service added objects, which must not make it look small.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mass_prune: Vec<String>,
    /// The services, as `stage/service`, that were being removed when this one was added. They keep their objects until
    /// this one has been applied. `*` stands for every removed service of the stage.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<String>,
    /// What people should know whatever the health is: why an object stays that Git no longer has, or that a tag has moved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The whole status, where it is too large to be stored as it is. The fields beside this one are then a summary.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compressed: Option<CompressedStatus>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// A status as JSON, compressed with gzip and encoded as base64.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CompressedStatus {
    /// The start of the text, which is usually all of it.
    pub text: String,
    /// The names of the ConfigMaps that hold the rest, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub continued_in: Vec<String>,
}

impl Status {
    /// Returns whether all that is left of the service is Secrets that are kept for volume claims.
    pub fn has_only_kept_secrets(&self) -> bool {
        !self.inventory.is_empty() && self.inventory.iter().all(InventoryEntry::is_kept_for_claims)
    }

    /// Returns the objects whose health makes up the service's health.
    pub fn applied(&self) -> Vec<&InventoryEntry> {
        self.inventory.iter().filter(|entry| entry.role.is_object() && !entry.uid.is_empty()).collect()
    }

    /// Returns whether the service neither waits to give an object up nor has left one to another service.
    pub fn has_only_its_own(&self) -> bool {
        self.inventory.iter().all(|entry| matches!(entry.role, Role::Object | Role::Hook))
    }

    pub fn remember_inputs(&mut self, inputs: String) {
        if !inputs.is_empty() && inputs != self.inputs && !self.earlier_inputs.contains(&inputs) {
            self.earlier_inputs.insert(0, inputs);
            self.earlier_inputs.truncate(10);
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SyncState {
    Synced,
    #[default]
    Syncing,
    Waiting,
    Held,
    Drifted,
    Suspended,
    Unreachable,
    Failed,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum HealthState {
    Healthy,
    Suspended,
    #[default]
    Unknown,
    Progressing,
    Missing,
    Degraded,
}

impl fmt::Display for SyncState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl fmt::Display for HealthState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InventoryEntry {
    pub api_version: String,
    pub kind: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "Role::is_object")]
    pub role: Role,
    /// Whether it was there before Towpath.
    #[serde(default, skip_serializing_if = "is_false")]
    pub adopted: bool,
    /// Whether it is a Secret with a value that a chart generated, which Git could not bring back.
    #[serde(default, skip_serializing_if = "is_false")]
    pub generated: bool,
    /// For a generated Secret that has left Git: the volume claims of its namespace whose data it may unlock.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept_for_claims: Vec<String>,
    /// For a Job: the `ttlSecondsAfterFinished` that it gets once it has succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_to_live: Option<i64>,
    /// Whether that Job has succeeded, so that its absence is no drift.
    #[serde(default, skip_serializing_if = "is_false")]
    pub spent: bool,
    /// Absent until an apply has succeeded, as are the two hashes.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uid: String,
    /// A keyed hash of the object as rendered.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub sent: String,
    /// A keyed hash of the live fields that Towpath owns.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub live: String,
}

impl InventoryEntry {
    pub fn is_kept_for_claims(&self) -> bool {
        self.role == Role::Leftover && !self.kept_for_claims.is_empty()
    }

    /// Whether it is a Secret whose values may exist nowhere else, such as a generated password.
    /// An adopted Secret counts, since its chart may have generated the values under Helm and only repeats them now.
    pub fn is_generated_secret(&self) -> bool {
        self.id().kind.is_secret() && (self.generated || self.adopted || self.role == Role::Hook)
    }

    /// Returns whether a hook left this object for others to use, such as a password, and it is not just the hook's
    /// Job.
    pub fn is_made_by_a_hook(&self) -> bool {
        self.role == Role::Hook && !self.id().kind.is_workload() && !self.id().kind.is_workflow_run()
    }

    pub fn id(&self) -> ObjectId {
        ObjectId::new(&self.api_version, &self.kind, &self.namespace, &self.name)
    }
}

/// Object: kept equal to Git. Hook: made by an action. Ceded: declared here, and owned elsewhere.
/// Leftover: no longer declared, and not yet deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    #[default]
    Object,
    Hook,
    Ceded,
    Leftover,
}

impl Role {
    pub fn is_object(&self) -> bool {
        *self == Self::Object
    }
}

/// Something that could lose data, and waits for `towpath confirm`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    pub id: String,
    pub reason: String,
    /// A hash of each thing that it would destroy. A confirmation covers these and nothing else.
    #[serde(default)]
    pub steps: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: String,
}

fn is_false(value: &bool) -> bool {
    !value
}
