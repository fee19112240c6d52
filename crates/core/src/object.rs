//! Kubernetes objects as JSON, and what identifies them.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub const PROJECT_LABEL: &str = "towpath.dev/project";
pub const STAGE_LABEL: &str = "towpath.dev/stage";
pub const SERVICE_LABEL: &str = "towpath.dev/service";
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// A kind is only meaningful with its group: anyone may define a `Namespace`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKind {
    pub group: String,
    pub kind: String,
}

impl GroupKind {
    pub fn new(api_version: &str, kind: &str) -> Self {
        Self { group: api_version.rsplit_once('/').map_or("", |(group, _)| group).to_owned(), kind: kind.to_owned() }
    }

    pub fn pair(&self) -> (&str, &str) {
        (&self.group, &self.kind)
    }

    pub fn is_namespace(&self) -> bool {
        self.pair() == ("", "Namespace")
    }

    pub fn is_secret(&self) -> bool {
        self.pair() == ("", "Secret")
    }

    pub fn is_job(&self) -> bool {
        self.pair() == ("batch", "Job")
    }

    pub fn is_stateful_set(&self) -> bool {
        self.pair() == ("apps", "StatefulSet")
    }

    pub fn is_volume_claim(&self) -> bool {
        self.pair() == ("", "PersistentVolumeClaim")
    }

    pub fn is_definition(&self) -> bool {
        self.pair() == ("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    /// Returns whether Towpath's controllers act on this kind.
    pub fn is_infrastructure(&self) -> bool {
        self.group == "towpath.dev" && self.kind != "StagedService"
    }

    pub fn is_terraform_state(&self) -> bool {
        self.pair() == ("towpath.dev", "TerraformState")
    }

    pub fn is_workflow_run(&self) -> bool {
        self.pair() == ("towpath.dev", "WorkflowRun")
    }

    /// Returns whether an object of this kind runs Pods, or is a Pod.
    pub fn is_workload(&self) -> bool {
        matches!(
            self.pair(),
            ("", "Pod" | "ReplicationController")
                | ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
                | ("batch", "Job" | "CronJob")
        )
    }

    pub fn is_built_in(&self) -> bool {
        let custom = ["gateway.networking.k8s.io", "snapshot.storage.k8s.io", "autoscaling.k8s.io"];
        !self.group.contains('.') || (self.group.ends_with(".k8s.io") && !custom.contains(&self.group.as_str()))
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_built_in() { f.write_str(&self.kind) } else { write!(f, "{}.{}", self.kind, self.group) }
    }
}

/// An object's identity on one cluster. It leaves out the version, which is only a view of the object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId {
    pub kind: GroupKind,
    /// The namespace is empty for a cluster-scoped object.
    pub namespace: String,
    pub name: String,
}

impl ObjectId {
    pub fn new(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        Self { kind: GroupKind::new(api_version, kind), namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn namespace(name: &str) -> Self {
        Self::new("v1", "Namespace", "", name)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind, self.name),
        }
    }
}

/// One service in one stage. The stage's own objects go under an empty service name, and the project's under an empty
/// stage name too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceId {
    pub stage: String,
    pub service: String,
}

impl ServiceId {
    /// A stage's claim on a cluster is reconciled as if it were a service of this name.
    pub const CLAIM: &str = "cluster-claim";

    /// Returns the id under which the project's own objects, its cluster classes, are reconciled.
    pub fn of_pools() -> Self {
        Self::new("", "")
    }

    pub fn is_claim(&self) -> bool {
        self.service == Self::CLAIM
    }

    pub fn new(stage: &str, service: &str) -> Self {
        Self { stage: stage.to_owned(), service: service.to_owned() }
    }

    /// Returns whether this id stands for a stage's own objects, and not for a service.
    pub fn is_stage(&self) -> bool {
        self.service.is_empty()
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.stage.as_str(), self.service.as_str()) {
            ("", "") => f.write_str("cluster-classes"),
            (stage, "") => write!(f, "stage {stage}"),
            (stage, service) => write!(f, "{stage}/{service}"),
        }
    }
}

/// Reads and edits a Kubernetes object by JSON pointer. A field that is absent or of another type reads as empty.
pub trait Object {
    fn at(&self, pointer: &str) -> &Value;
    fn set_metadata(&mut self, section: &str, key: &str, value: &str);
    fn remove(&mut self, pointer: &str) -> Option<Value>;
    fn set(&mut self, pointer: &str, value: Value);

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or("")
    }

    /// Returns a string as it is, and any other value as JSON.
    fn to_text(&self) -> String {
        let value = self.at("");
        value.as_str().map_or_else(|| value.to_string(), str::to_owned)
    }

    fn number(&self, pointer: &str) -> Option<i64> {
        self.at(pointer).as_i64()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn entries(&self, pointer: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.at(pointer).as_object().into_iter().flatten()
    }

    fn api_version(&self) -> &str {
        self.text("/apiVersion")
    }

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    fn generation(&self) -> i64 {
        self.number("/metadata/generation").unwrap_or(0)
    }

    /// Deserializes the value at `pointer`. It returns the default if the value is absent or does not fit the type.
    fn part<T: DeserializeOwned + Default>(&self, pointer: &str) -> T {
        T::deserialize(self.at(pointer)).unwrap_or_default()
    }

    /// Returns a Secret's decoded values, from both `data` and `stringData`.
    fn secret_data(&self) -> BTreeMap<String, Vec<u8>> {
        let encoded = self.entries("/data").filter_map(|(key, value)| Some((key.clone(), decoded(value.as_str()?)?)));
        let plain = self.entries("/stringData").filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())));
        encoded.chain(plain).collect()
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn resource_version(&self) -> &str {
        self.text("/metadata/resourceVersion")
    }

    fn is_terminating(&self) -> bool {
        self.at("/metadata/deletionTimestamp").is_string()
    }

    fn created_at(&self) -> Option<DateTime<Utc>> {
        self.text("/metadata/creationTimestamp").parse().ok()
    }

    fn has_finalizer(&self, name: &str) -> bool {
        self.items("/metadata/finalizers").iter().any(|finalizer| finalizer == name)
    }

    fn condition(&self, name: &str) -> Option<&Value> {
        self.items("/status/conditions").iter().find(|condition| condition["type"] == name)
    }

    /// Returns the first condition's message. This suits Towpath's own kinds, whose only condition is `Ready`.
    fn ready_message(&self) -> &str {
        self.text("/status/conditions/0/message")
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.at("/metadata/annotations")[key].as_str()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.at("/metadata/labels")[key].as_str()
    }

    fn group_kind(&self) -> GroupKind {
        GroupKind::new(self.api_version(), self.text("/kind"))
    }

    fn id(&self) -> ObjectId {
        ObjectId::new(self.api_version(), self.text("/kind"), self.namespace(), self.name())
    }
}

impl Object for Value {
    fn at(&self, pointer: &str) -> &Value {
        // `Value::pointer` allocates for each segment, and this is the hottest reader.
        if pointer.contains('~') {
            return self.pointer(pointer).unwrap_or(&Value::Null);
        }
        pointer.split('/').skip(1).fold(self, |value, segment| match value {
            Value::Array(items) => segment.parse().ok().and_then(|i: usize| items.get(i)).unwrap_or(&Value::Null),
            _ => &value[segment],
        })
    }

    fn set_metadata(&mut self, section: &str, key: &str, value: &str) {
        self.set(&format!("/metadata/{section}/{}", escape_segment(key)), value.into());
    }

    fn remove(&mut self, pointer: &str) -> Option<Value> {
        let (parent, last) = pointer.rsplit_once('/')?;
        self.pointer_mut(parent)?.as_object_mut()?.remove(&unescape_segment(last))
    }

    /// Sets a field, and creates any missing maps above it. A path through a scalar or past the end of a list changes
    /// nothing.
    fn set(&mut self, pointer: &str, value: Value) {
        let mut target = self;
        for segment in pointer.split('/').skip(1) {
            if target.is_null() {
                *target = Value::Object(Map::new());
            }
            let next = match target {
                Value::Object(map) => Some(map.entry(unescape_segment(segment)).or_insert(Value::Null)),
                Value::Array(items) => segment.parse().ok().and_then(|i: usize| items.get_mut(i)),
                _ => None,
            };
            let Some(next) = next else { return };
            target = next;
        }
        *target = value;
    }
}

pub fn secret<K: AsRef<str>>(
    namespace: &str,
    name: &str,
    data: impl IntoIterator<Item = (K, impl AsRef<[u8]>)>,
) -> Value {
    serde_json::json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name}, "data": encoded(data)})
}

/// Encodes the values in base64, as a Secret's `data` holds them.
pub fn encoded<K: AsRef<str>>(data: impl IntoIterator<Item = (K, impl AsRef<[u8]>)>) -> Value {
    data.into_iter().map(|(key, value)| (key.as_ref().to_owned(), Value::from(STANDARD.encode(value)))).collect()
}

/// Decodes one value of a Secret's `data`. The server accepts line breaks there, as `base64` prints them.
pub fn decoded(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text).or_else(|_| STANDARD.decode(text.split_ascii_whitespace().collect::<String>())).ok()
}

pub fn decoded_text(text: &str) -> Option<String> {
    String::from_utf8(decoded(text)?).ok()
}

/// Escapes a key for use as one segment of a JSON pointer.
pub fn escape_segment(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

pub fn unescape_segment(segment: &str) -> String {
    segment.replace("~1", "/").replace("~0", "~")
}

/// Visits every string in a value, except the keys of maps.
pub fn each_string<'a>(value: &'a Value, visit: &mut impl FnMut(&'a str)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => {
            for item in items {
                each_string(item, visit);
            }
        }
        Value::Object(map) => {
            for item in map.values() {
                each_string(item, visit);
            }
        }
        _ => {}
    }
}

/// Returns the kind that a CustomResourceDefinition defines, and whether that kind is namespaced.
pub fn defined_kind(definition: &Value) -> Option<(GroupKind, bool)> {
    if !definition.group_kind().is_definition() {
        return None;
    }
    let group = definition.text("/spec/group").to_owned();
    let kind = definition.text("/spec/names/kind").to_owned();
    let is_namespaced = definition.text("/spec/scope") != "Cluster";
    Some((GroupKind { group, kind }, is_namespaced))
}
