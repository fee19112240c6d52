//! What is known of a project's objects on one cluster: hashes and health, from one list or watch for each kind.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::Value;
use tokio::sync::{OnceCell, watch};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::fields;
use super::free_names::FreeNames;
use super::health::{self, Health};
use towpath_config::HealthRule;
use towpath_core::digest::HashKey;
use towpath_core::object::{GroupKind, Object, ObjectId, PROJECT_LABEL, ServiceId};
use towpath_core::problem::Result;
use towpath_crds::{HealthState, InventoryEntry};
use towpath_io::threads::lock;
use towpath_kube::{Cluster, Lookup, Query, Resource, WatchEvent};

#[derive(Clone, Debug, PartialEq)]
pub struct ObjectSummary {
    pub owner: ServiceId,
    /// The hash of the fields that Towpath owns.
    pub hash: String,
    pub health: Health,
}

pub enum CacheEvent {
    Changed(ServiceId),
    /// A watch broke, which may mean that the cluster is gone.
    Interrupted,
}

type Observer = Box<dyn Fn(CacheEvent) + Send + Sync>;

/// Turns a live object into its `ObjectSummary`.
#[derive(Clone)]
pub struct Summarizer {
    pub project: String,
    pub key: HashKey,
    pub rules: Arc<[HealthRule]>,
}

pub struct ClusterCache {
    pub cluster: Arc<Cluster>,
    pub summarizer: Summarizer,
    observer: Arc<OnceLock<Observer>>,
    /// While this is false, each kind is only listed once. A watch then catches up from that list.
    is_watching: watch::Sender<bool>,
    /// The label selector of its lists and watches.
    selector: String,
    /// The cached objects by kind and namespace. The namespace is empty unless listing across the cluster is forbidden.
    kinds: Mutex<HashMap<(Resource, String), Arc<Kind>>>,
    pub(super) free_names: FreeNames,
}

#[derive(Default)]
struct Kind {
    table: Arc<Mutex<Table>>,
    watch: OnceCell<Watch>,
}

struct Watch {
    is_forbidden: bool,
    _task: Option<AbortOnDropHandle<()>>,
}

/// An object's namespace and name.
type Key = (String, String);

#[derive(Default)]
struct Table {
    /// Each object's summary and resource version.
    objects: HashMap<Key, (ObjectSummary, u64)>,
    /// The objects from before the list that is under way.
    previous: Option<HashMap<Key, (ObjectSummary, u64)>>,
    /// False until a list has succeeded, and again while the watch is broken.
    is_current: bool,
    seen_up_to: u64,
}

fn key_and_version(object: &Value) -> (Key, u64) {
    (
        (object.text("/metadata/namespace").to_owned(), object.name().to_owned()),
        object.resource_version().parse().unwrap_or(0),
    )
}

fn report(observer: &OnceLock<Observer>, notice: CacheEvent) {
    if let Some(observer) = observer.get() {
        observer(notice);
    }
}

impl Summarizer {
    pub fn hash(&self, object: &Value) -> String {
        self.key.seal(fields::owned_digest(object))
    }

    fn facts(&self, object: &Value) -> Option<ObjectSummary> {
        let owner = fields::owner(object).filter(|owner| owner.project == self.project)?.service;
        Some(ObjectSummary { owner, hash: self.hash(object), health: health::assess(object, &self.rules) })
    }
}

impl Table {
    fn handle_event(&mut self, seen: WatchEvent, summarizer: &Summarizer, notify: &dyn Fn(CacheEvent)) {
        let (object, facts) = match seen {
            WatchEvent::Present(object) => {
                let facts = summarizer.facts(&object);
                (object, facts)
            }
            WatchEvent::Gone(object) => (object, None),
            WatchEvent::Listing => {
                let known = std::mem::take(&mut self.objects);
                self.previous.get_or_insert_default().extend(known);
                self.is_current = false;
                return;
            }
            WatchEvent::Listed { version } => {
                let previous = self.previous.take().unwrap_or_default();
                let differs = |key, facts: &ObjectSummary| self.objects.get(key).is_none_or(|(now, _)| now != facts);
                let changed = previous.iter().filter(|(key, (facts, _))| differs(*key, facts));
                for (_, (summary, _)) in changed {
                    notify(CacheEvent::Changed(summary.owner.clone()));
                }
                self.is_current = true;
                self.seen_up_to = version.parse().unwrap_or(0);
                return;
            }
            WatchEvent::Interrupted => {
                self.is_current = false;
                return notify(CacheEvent::Interrupted);
            }
        };
        let (key, version) = key_and_version(&object);
        self.seen_up_to = version;
        // The answer to Towpath's own write may be ahead of the watch.
        if self.objects.get(&key).is_some_and(|(_, known)| *known > version) {
            return;
        }
        let before = match facts.clone() {
            Some(facts) => self.objects.insert(key, (facts, version)),
            None => self.objects.remove(&key),
        };
        let before = before.map(|(facts, _)| facts);
        if before != facts && self.previous.is_none() {
            for summary in [before, facts].into_iter().flatten() {
                notify(CacheEvent::Changed(summary.owner));
            }
        }
    }
}

impl ClusterCache {
    pub fn new(cluster: Arc<Cluster>, summarizer: Summarizer) -> Self {
        let selector = format!("{PROJECT_LABEL}={}", summarizer.project);
        let observer = Arc::default();
        let is_watching = watch::Sender::new(false);
        Self {
            cluster,
            summarizer,
            observer,
            is_watching,
            selector,
            kinds: Mutex::default(),
            free_names: FreeNames::default(),
        }
    }

    /// Only the first observer counts.
    pub fn report_to(&self, observer: impl Fn(CacheEvent) + Send + Sync + 'static) {
        let _ = self.observer.set(Box::new(observer));
    }

    pub fn start_watching(&self) {
        self.is_watching.send_replace(true);
    }

    /// Limits the cache to objects with one of these label values. Others count as absent until they are read by name.
    pub fn narrowed(self, label: &str, values: &[&str]) -> Self {
        Self { selector: format!("{},{label} in ({})", self.selector, values.join(",")), ..self }
    }

    async fn table(&self, resource: &Resource, namespace: &str) -> Arc<Mutex<Table>> {
        match self.table_within(resource, "").await {
            (_, true) if resource.is_namespaced => self.table_within(resource, namespace).await.0,
            (table, _) => table,
        }
    }

    /// Returns a kind's table, listing the kind on first use, and whether listing it is forbidden.
    async fn table_within(&self, resource: &Resource, namespace: &str) -> (Arc<Mutex<Table>>, bool) {
        let kind = lock(&self.kinds).entry((resource.clone(), namespace.to_owned())).or_default().clone();
        let start = || async {
            let query = Query::within(namespace).labelled(&self.selector);
            let table = kind.table.clone();
            let summarizer = self.summarizer.clone();
            let observer = self.observer.clone();
            let mut handle_event =
                move |seen| lock(&table).handle_event(seen, &summarizer, &|notice| report(&observer, notice));
            let listed = self.cluster.list_as_watch_events(resource, &query, &mut handle_event).await;
            let is_forbidden = listed.as_ref().is_err_and(|error| error.is(403));
            let cluster = self.cluster.clone();
            let resource = resource.clone();
            let mut is_watching = self.is_watching.subscribe();
            let follow = async move {
                if is_watching.wait_for(|is_watching| *is_watching).await.is_ok() {
                    cluster.follow(&resource, &query, listed.ok(), handle_event).await;
                }
            };
            Watch { is_forbidden, _task: (!is_forbidden).then(|| AbortOnDropHandle::new(tokio::spawn(follow))) }
        };
        (kind.table.clone(), kind.watch.get_or_init(start).await.is_forbidden)
    }

    /// Lists all the entries' kinds at once. Otherwise they would be listed one after another as each is first needed.
    pub fn list_ahead<'a>(self: &Arc<Self>, entries: impl Iterator<Item = &'a InventoryEntry>) -> JoinSet<()> {
        let objects = entries.filter(|entry| entry.role.is_object());
        let kinds: BTreeSet<_> = objects.map(|entry| (&entry.api_version, &entry.kind)).collect();
        let discovery = self.cluster.discovery();
        let served =
            kinds.into_iter().filter_map(|(version, kind)| discovery.exactly(version, &GroupKind::new(version, kind)));
        let list = |resource: &Resource| {
            let live = self.clone();
            let resource = resource.clone();
            async move { _ = live.table_within(&resource, "").await }
        };
        served.map(list).collect()
    }

    /// Stops watching what the cluster no longer serves.
    pub fn drop_unserved_kinds(&self) {
        let discovery = self.cluster.discovery();
        lock(&self.kinds)
            .retain(|(resource, _), _| discovery.exactly(&resource.api_version, &resource.id("", "").kind).is_some());
    }

    /// `None` if the object is absent or not this project's. Asks the server where the kind cannot be listed.
    pub async fn facts(&self, resource: &Resource, id: &ObjectId) -> Result<Option<ObjectSummary>> {
        let table = self.table(resource, &id.namespace).await;
        if let table = lock(&table)
            && table.is_current
        {
            return Ok(table.objects.get(&(id.namespace.clone(), id.name.clone())).map(|(facts, _)| facts.clone()));
        }
        Ok(self.get(resource, id).await?.and_then(|object| self.summarizer.facts(&object)))
    }

    pub async fn get(&self, resource: &Resource, id: &ObjectId) -> Result<Option<Value>> {
        self.cluster.get(resource, id).await.map_err(|error| error.while_trying(format_args!("read {id}")))
    }

    /// What is live of a declared object, at any version. `None` also where its kind is not served.
    pub async fn counterpart(&self, declared: &Value) -> Result<Option<Value>> {
        match self.cluster.discovery().find(declared.api_version(), &declared.group_kind()) {
            Lookup::Served(resource) => self.get(resource, &declared.id()).await,
            _ => Ok(None),
        }
    }

    /// Takes note of an object as the server just returned it, and makes sure that its kind is watched.
    pub async fn note(&self, resource: &Resource, object: &Value) {
        let table = self.table(resource, object.text("/metadata/namespace")).await;
        let (key, version) = key_and_version(object);
        let facts = self.summarizer.facts(object);
        let mut table = lock(&table);
        let is_news = version > table.seen_up_to && table.objects.get(&key).is_none_or(|(_, known)| *known < version);
        if is_news
            && table.is_current
            && let Some(facts) = facts
        {
            let owner = facts.owner.clone();
            // The watch will find nothing new in this object, so this is the only chance to tell its previous owner.
            let giver = table
                .objects
                .insert(key, (facts, version))
                .map(|(before, _)| before.owner)
                .filter(|before| *before != owner);
            if let Some(giver) = giver {
                report(&self.observer, CacheEvent::Changed(giver));
            }
        }
    }

    /// The first object whose owned fields differ from what was recorded.
    pub async fn drifted(&self, inventory: &[InventoryEntry]) -> Result<Option<ObjectId>> {
        let discovery = self.cluster.discovery();
        for entry in inventory.iter().filter(|entry| entry.role.is_object()) {
            let id = entry.id();
            let Some(resource) = discovery.exactly(&entry.api_version, &id.kind) else { return Ok(Some(id)) };
            if self.facts(resource, &id).await?.map_or(!entry.spent, |facts| facts.hash != entry.live) {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// The worst health among the objects. With `find_cause`, that one's Pods and events are looked at too.
    pub async fn health(&self, inventory: Vec<&InventoryEntry>, find_cause: bool) -> Result<Health> {
        let discovery = self.cluster.discovery();
        let mut worst: Option<(Health, ObjectId)> = None;
        let mut needs_polling = false;
        let mut outputs_revision = None;
        let mut lookups = if find_cause { 5 } else { 0 };
        for entry in inventory {
            let id = entry.id();
            let missing = || {
                if entry.spent { Health::healthy() } else { Health::new(HealthState::Missing, "it does not exist") }
            };
            let health = match discovery.find(&entry.api_version, &id.kind) {
                Lookup::Served(resource) => match self.facts(resource, &id).await? {
                    Some(ObjectSummary { health, .. })
                        if !health.is_good()
                            && (lookups > 0 || (find_cause && health.is_final) || id.kind.is_volume_claim()) =>
                    {
                        lookups -= i32::from(id.kind.is_workload());
                        health::explain(&self.cluster, resource, &id, health).await
                    }
                    facts => facts.map_or_else(missing, |facts| facts.health),
                },
                Lookup::Absent => missing(),
                Lookup::Unknown => Health::new(HealthState::Unknown, "the server of its kind does not answer"),
            };
            outputs_revision = outputs_revision.max(health.outputs_revision);
            needs_polling |= !health.is_good() && id.kind.is_workload();
            if let Some(resource) = discovery.exactly(&entry.api_version, &id.kind) {
                let table = self.table(resource, &id.namespace).await;
                needs_polling |= !lock(&table).is_current;
            }
            if worst.as_ref().is_none_or(|(worst, _)| (health.state, health.is_final) > (worst.state, worst.is_final)) {
                worst = Some((health, id));
            }
        }
        let worst = worst.filter(|(health, _)| health.state != HealthState::Healthy);
        let health = worst.map_or_else(Health::healthy, |(health, id)| Health {
            message: format!("{id}: {}", health.message),
            ..health
        });
        Ok(Health { needs_polling, outputs_revision, ..health })
    }
}
