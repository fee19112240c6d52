//! A service's live objects, each with what it owns, its health and its events.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use towpath_config::HealthRule;
use towpath_core::object::Object;
use towpath_core::pod::selector_of;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_core::wording::count;
use towpath_crds::{HealthState, InventoryEntry, Role};
use towpath_kube::{Cluster, Lookup, Query, Resource};
use towpath_plan::{Health, assess, explain};

pub const MAX_OBJECTS: usize = 300;
const READS_AT_ONCE: usize = 16;
const MAX_CHILDREN: usize = 100;
const MAX_EVENTS: usize = 5;
/// The tree's depth is limited because owner references can form a cycle.
const MAX_DEPTH: usize = 4;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct LiveObject {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// Absent for what a controller made.
    pub role: Option<Role>,
    pub health: HealthState,
    /// The cause of any trouble.
    pub message: String,
    /// Such as its ready replicas, its restarts and its images.
    pub facts: Vec<String>,
    pub created: Option<String>,
    /// The five newest.
    pub events: Vec<ObjectEvent>,
    /// The hundred least well.
    pub children: Vec<LiveObject>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ObjectEvent {
    pub time: String,
    pub warning: bool,
    pub reason: String,
    pub message: String,
    pub count: i64,
}

/// Where to look for what `owner` has made: each as a kind, a namespace and a label selector.
fn where_children_are(owner: &Value) -> Vec<(&'static str, String, String)> {
    let kind = owner.group_kind();
    let kinds: &[&str] = match kind.pair() {
        ("apps", "Deployment") => &["ReplicaSet", "Pod"],
        ("batch", "CronJob") => &["Job", "Pod"],
        ("", "Pod") => &[],
        _ if kind.is_workload() => &["Pod"],
        _ if kind.is_built_in() || kind.is_infrastructure() || owner.namespace().is_empty() => &[],
        _ => &["Deployment", "StatefulSet", "ReplicaSet", "Job", "Pod"],
    };
    let labels = if kind.is_built_in() { selector_of(owner) } else { String::new() };
    kinds.iter().map(|kind| (*kind, owner.namespace().to_owned(), labels.clone())).collect()
}

fn resource_of(kind: &str) -> Resource {
    let api_version = match kind {
        "Pod" => "v1",
        "Job" => "batch/v1",
        _ => "apps/v1",
    };
    Resource::known(api_version, kind, &format!("{}s", kind.to_lowercase()), true)
}

fn facts(object: &Value) -> Vec<String> {
    let number = |pointer| object.number(pointer).unwrap_or(0);
    let images = |pointer| object.items(pointer).iter().map(|container| container.text("/image").to_owned());
    let ready = |ready, wanted| format!("{}/{} ready", number(ready), number(wanted));
    let facts: Vec<String> = match object.group_kind().pair() {
        ("apps", "ReplicaSet") => vec![ready("/status/readyReplicas", "/spec/replicas")],
        ("apps", "Deployment" | "StatefulSet") => {
            let ready = ready("/status/readyReplicas", "/spec/replicas");
            std::iter::once(ready).chain(images("/spec/template/spec/containers")).collect()
        }
        ("apps", "DaemonSet") => vec![ready("/status/numberReady", "/status/desiredNumberScheduled")],
        ("", "Pod") => {
            let containers = object.items("/status/containerStatuses").iter();
            let restarts: i64 = containers.filter_map(|container| container.number("/restartCount")).sum();
            let restarts = if restarts > 0 { count(restarts as usize, "restart") } else { String::new() };
            vec![object.text("/status/phase").to_owned(), restarts]
        }
        ("", "Service") => {
            let ports = object.items("/spec/ports").iter().filter_map(|port| port.number("/port"));
            std::iter::once(object.text("/spec/type").to_owned())
                .chain(ports.map(|port| format!("port {port}")))
                .collect()
        }
        ("batch", "CronJob") => vec![object.text("/spec/schedule").to_owned()],
        _ => Vec::new(),
    };
    facts.into_iter().filter(|fact| !fact.is_empty()).collect()
}

struct Found<'a> {
    rules: &'a [HealthRule],
    redactor: Redactor,
    /// By UID.
    made: BTreeMap<String, Value>,
    /// By the UID of their object.
    events: HashMap<String, Vec<ObjectEvent>>,
}

impl Found<'_> {
    fn note_event(&mut self, event: &Value) {
        let times = ["/series/lastObservedTime", "/lastTimestamp", "/eventTime", "/metadata/creationTimestamp"];
        let Some(events) = self.events.get_mut(event.text("/involvedObject/uid")) else { return };
        events.push(ObjectEvent {
            time: times.iter().map(|field| event.text(field)).find(|time| !time.is_empty()).unwrap_or("").to_owned(),
            warning: event.text("/type") == "Warning",
            reason: event.text("/reason").to_owned(),
            message: self.redactor.excerpt(event.text("/message")),
            count: event.number("/series/count").or(event.number("/count")).unwrap_or(1),
        });
    }

    fn node(&self, object: &Value, health: Health, depth: usize) -> LiveObject {
        let is_owned = |child: &&Value| {
            depth < MAX_DEPTH
                && child.items("/metadata/ownerReferences").iter().any(|owner| owner["uid"] == object.uid())
        };
        let is_retired = |child: &&Value| {
            child["kind"] == "ReplicaSet" && child["spec"]["replicas"] == 0 && child["status"]["replicas"] == 0
        };
        let children = self.made.values().filter(is_owned).filter(|child| !is_retired(child));
        let mut children: Vec<_> =
            children.map(|child| self.node(child, assess(child, self.rules), depth + 1)).collect();
        children.sort_by(|one, other| other.health.cmp(&one.health).then(one.name.cmp(&other.name)));
        children.truncate(MAX_CHILDREN);
        let mut events = self.events.get(object.uid()).cloned().unwrap_or_default();
        events.sort_by(|one, other| one.time.cmp(&other.time));
        LiveObject {
            kind: object.text("/kind").to_owned(),
            namespace: object.namespace().to_owned(),
            name: object.name().to_owned(),
            role: None,
            health: health.state,
            message: self.redactor.excerpt(&health.message),
            facts: facts(object).iter().map(|fact| self.redactor.text(fact)).collect(),
            created: object.at("/metadata/creationTimestamp").as_str().map(str::to_owned),
            events: events.into_iter().rev().take(MAX_EVENTS).collect(),
            children,
        }
    }
}

async fn look_up(cluster: &Cluster, entry: &InventoryEntry, rules: &[HealthRule]) -> Result<Option<(Value, Health)>> {
    let discovery = cluster.discovery();
    let id = entry.id();
    let Lookup::Served(resource) = discovery.find(&entry.api_version, &id.kind) else { return Ok(None) };
    let Some(object) = cluster.objects(resource.clone()).get(&id.namespace, &id.name).await? else { return Ok(None) };
    let health = explain(cluster, resource, &id, assess(&object, rules)).await;
    Ok(Some((object, health)))
}

fn absent(entry: &InventoryEntry) -> LiveObject {
    let (health, message) = if entry.spent || entry.role == Role::Hook {
        (HealthState::Unknown, "it is not there, as is usual once it has run")
    } else {
        (HealthState::Missing, "it does not exist")
    };
    let kind = entry.kind.clone();
    let namespace = entry.namespace.clone();
    let name = entry.name.clone();
    LiveObject { kind, namespace, name, health, message: message.to_owned(), ..LiveObject::default() }
}

/// Returns the objects with the least healthy first. The problems say which Pods or events could not be listed.
pub async fn read(
    cluster: &Cluster,
    inventory: &[InventoryEntry],
    rules: &[HealthRule],
) -> Result<(Vec<LiveObject>, Vec<Problem>)> {
    let mut entries: Vec<&InventoryEntry> = inventory.iter().collect();
    // Secrets are read whatever else is left out, since they say what to mask.
    entries.sort_by_cached_key(|entry| (!entry.id().kind.is_secret(), !entry.id().kind.is_workload()));
    entries.truncate(MAX_OBJECTS);
    let reads: Vec<_> = entries.iter().map(|entry| look_up(cluster, entry, rules)).collect();
    let live: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
    let objects: Vec<&Value> = live.iter().flatten().map(|(object, _)| object).collect();

    let redactor = Redactor::of(objects.iter().copied());
    let (mut found, mut problems) =
        (Found { rules, redactor, made: BTreeMap::new(), events: HashMap::new() }, Vec::new());
    let places: BTreeSet<_> = objects.iter().flat_map(|object| where_children_are(object)).collect();
    for (kind, namespace, labels) in places {
        match cluster.objects(resource_of(kind)).list(&Query::within(&namespace).labelled(labels)).await {
            Ok(listed) => found.made.extend(listed.into_iter().map(|object| (object.uid().to_owned(), object))),
            Err(problem) => problems.push(problem),
        }
    }
    found.events = objects
        .iter()
        .copied()
        .chain(found.made.values())
        .map(|object| (object.uid().to_owned(), Vec::new()))
        .collect();
    let namespaces: BTreeSet<&str> =
        objects.iter().map(|object| object.namespace()).filter(|name| !name.is_empty()).collect();
    for namespace in namespaces {
        let events = Resource::events();
        let query = Query::within(namespace);
        let listed = cluster.list_each(&events, &query, |event| found.note_event(&event)).await;
        problems.extend(listed.err().map(|error| error.while_trying(format_args!("list the events of {namespace}"))));
    }

    let root = |(entry, live): (&&InventoryEntry, &Option<(Value, Health)>)| {
        let node =
            live.as_ref().map_or_else(|| absent(entry), |(object, health)| found.node(object, health.clone(), 0));
        LiveObject { role: Some(entry.role), ..node }
    };
    let mut roots: Vec<LiveObject> = entries.iter().zip(&live).map(root).collect();
    roots.sort_by_key(|root| (std::cmp::Reverse(root.health), root.children.is_empty()));
    Ok((roots, problems))
}
