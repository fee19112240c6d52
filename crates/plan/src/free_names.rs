//! Finds out from one list request which names are free, so that a sync of many new services need not get each object.
//!
//! The list goes stale, so an apply that relies on it carries a precondition that no existing object meets.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::sync::OnceCell;

use towpath_core::object::{Object, ObjectId};
use towpath_io::threads::lock;
use towpath_kube::{ApiError, Cluster, Query, Resource};

/// For fewer questions than this, listing a full namespace could cost more than it saves.
const QUESTIONS_BEFORE_A_LIST: usize = 32;
const PAUSE_THAT_ENDS_A_BURST: Duration = Duration::from_secs(5);
/// No object has this resource version, since even etcd's first write gets a later one. An apply that creates an
/// object does not check the version.
const VERSION_OF_NO_OBJECT: &str = "1";

/// Tracks the current burst of questions for each kind and namespace.
#[derive(Default)]
pub struct FreeNames(Mutex<HashMap<(Resource, String), Burst>>);

struct Burst {
    questions: usize,
    last_asked: Instant,
    /// The names that are in use. The cell holds `None` if there is no list that can be relied on.
    taken: Arc<OnceCell<Option<HashSet<String>>>>,
}

impl FreeNames {
    /// Returns whether the list lacks the object's name. The answer is also false when there is no list.
    pub async fn is_free(&self, cluster: &Cluster, resource: &Resource, id: &ObjectId) -> bool {
        let place = || (resource.clone(), id.namespace.clone());
        let taken = {
            let mut bursts = lock(&self.0);
            let now = Instant::now();
            let fresh = || Burst { questions: 0, last_asked: now, taken: Arc::default() };
            let burst = bursts.entry(place()).or_insert_with(fresh);
            if now - burst.last_asked > PAUSE_THAT_ENDS_A_BURST {
                *burst = fresh();
            }
            burst.questions += 1;
            burst.last_asked = now;
            if burst.questions <= QUESTIONS_BEFORE_A_LIST {
                return false;
            }
            burst.taken.clone()
        };
        let list = || async {
            let names = names_in(cluster, resource, &id.namespace).await;
            // Time spent waiting for a slow list does not count as a pause.
            lock(&self.0).entry(place()).and_modify(|burst| burst.last_asked = Instant::now());
            names
        };
        taken.get_or_init(list).await.as_ref().is_some_and(|taken| !taken.contains(&id.name))
    }
}

async fn names_in(cluster: &Cluster, resource: &Resource, namespace: &str) -> Option<HashSet<String>> {
    // An aggregated API server has its own storage, and may ignore the precondition.
    if cluster.is_aggregated(&resource.api_version).await.ok()? {
        return None;
    }
    let query = Query { metadata_only: true, ..Query::within(namespace) };
    let mut names = HashSet::new();
    cluster.list_each(resource, &query, |object| _ = names.insert(object.name().to_owned())).await.ok()?;
    Some(names)
}

/// Adds a precondition with which an apply can create the object, but cannot update it.
pub fn make_create_only(object: &mut Value) {
    object.set("/metadata/resourceVersion", VERSION_OF_NO_OBJECT.into());
}

/// Whether a create-only apply was refused for its precondition: either the name was taken meanwhile, or the server
/// does not accept such an apply.
pub fn is_create_only_conflict(object: &Value, error: &ApiError) -> bool {
    object.resource_version() == VERSION_OF_NO_OBJECT && (error.is(409) || error.message.contains("resourceVersion"))
}
