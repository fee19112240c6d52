//! Which names are free, from one list, so that a sync of many new services need not ask about each object.
//!
//! The list goes stale, so an object that is sent on its word carries a condition that no existing object meets.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::sync::OnceCell;

use towpath_core::object::{Object, ObjectId};
use towpath_io::threads::lock;
use towpath_kube::{ApiError, Cluster, Query, Resource};

/// For fewer, a list of a full namespace could cost more than it saves.
const QUESTIONS_BEFORE_A_LIST: usize = 32;
const PAUSE_THAT_ENDS_A_BURST: Duration = Duration::from_secs(5);
/// A store's first write already has a later one. An apply that creates an object does not check it.
const VERSION_OF_NO_OBJECT: &str = "1";

/// By kind and namespace.
#[derive(Default)]
pub struct Vacancies(Mutex<HashMap<(Resource, String), Burst>>);

struct Burst {
    questions: usize,
    last_asked: Instant,
    /// `None` if there is no list to go by.
    taken: Arc<OnceCell<Option<HashSet<String>>>>,
}

impl Vacancies {
    /// False also where it is not known.
    pub async fn has(&self, cluster: &Cluster, resource: &Resource, id: &ObjectId) -> bool {
        let place = || (resource.clone(), id.namespace.clone());
        let taken = {
            let (mut bursts, now) = (lock(&self.0), Instant::now());
            let fresh = || Burst { questions: 0, last_asked: now, taken: Arc::default() };
            let burst = bursts.entry(place()).or_insert_with(fresh);
            if now - burst.last_asked > PAUSE_THAT_ENDS_A_BURST {
                *burst = fresh();
            }
            (burst.questions, burst.last_asked) = (burst.questions + 1, now);
            if burst.questions <= QUESTIONS_BEFORE_A_LIST {
                return false;
            }
            burst.taken.clone()
        };
        let list = || async {
            let names = names_in(cluster, resource, &id.namespace).await;
            // Those who waited for a slow list have not paused.
            lock(&self.0).entry(place()).and_modify(|burst| burst.last_asked = Instant::now());
            names
        };
        taken.get_or_init(list).await.as_ref().is_some_and(|taken| !taken.contains(&id.name))
    }
}

async fn names_in(cluster: &Cluster, resource: &Resource, namespace: &str) -> Option<HashSet<String>> {
    // A server with a store of its own may not heed the condition.
    if cluster.is_aggregated(&resource.api_version).await.ok()? {
        return None;
    }
    let (query, mut names) = (Query { metadata_only: true, ..Query::within(namespace) }, HashSet::new());
    cluster.list_each(resource, &query, |object| _ = names.insert(object.name().to_owned())).await.ok()?;
    Some(names)
}

/// Makes an apply that can only create.
pub fn only_if_vacant(object: &mut Value) {
    object.set("/metadata/resourceVersion", VERSION_OF_NO_OBJECT.into());
}

/// Whether such an apply was refused for its condition: the name was taken meanwhile, or the server takes no such apply.
pub fn was_not_vacant(object: &Value, error: &ApiError) -> bool {
    object.resource_version() == VERSION_OF_NO_OBJECT && (error.is(409) || error.message.contains("resourceVersion"))
}
