//! Remembers the sessions that have signed out, until they would have expired.
//!
//! They are kept in a ConfigMap, which every replica reads. The database would not do, since people must be able to
//! use the console while it is away.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use chrono::Utc;
use serde_json::{Map, Value, json};

use crate::api::home::Home;
use towpath_core::digest::Digest;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_delivery::history::{Time, format_time};
use towpath_io::threads::lock;
use towpath_kube::{Cluster, Resource};

const NAME: &str = "towpath-sign-outs";

/// When each session would have expired, by a hash of its id.
type SessionExpiries = HashMap<String, Time>;

pub struct SignOuts {
    home: Arc<Home>,
    /// The sign-outs that this server has seen, for when the cluster is unreachable. It is `None` until the first read.
    known: Mutex<Option<SessionExpiries>>,
}

fn key_of(session_id: &str) -> String {
    Digest::of(session_id).short(24)
}

fn config_maps() -> Resource {
    Resource::known("v1", "ConfigMap", "configmaps", true)
}

fn entries(config_map: &Value) -> SessionExpiries {
    let entries = config_map.entries("/data");
    entries.filter_map(|(key, expires)| Some((key.clone(), expires.as_str()?.parse().ok()?))).collect()
}

async fn read(cluster: &Cluster) -> Result<SessionExpiries> {
    let found = cluster.objects(config_maps()).get(SYSTEM_NAMESPACE, NAME).await?;
    Ok(found.as_ref().map(entries).unwrap_or_default())
}

/// Adds an entry and removes the expired ones. It uses a merge patch, which never undoes another replica's entry.
async fn write(cluster: &Cluster, key: &str, expires: Time) -> Result<()> {
    let mut data = Map::new();
    for (old, end) in read(cluster).await? {
        if end < Utc::now() {
            data.insert(old, Value::Null);
        }
    }
    data.insert(key.to_owned(), format_time(expires).into());
    let metadata = json!({"name": NAME, "namespace": SYSTEM_NAMESPACE});
    let empty = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
    cluster.objects(config_maps()).create(&empty).await?;
    let patched = cluster.merge(&config_maps(), &empty.id(), &json!({"data": data})).await;
    patched.map(drop).map_err(|error| error.while_trying(format_args!("write {}", empty.id())))
}

impl SignOuts {
    pub fn new(home: Arc<Home>) -> Self {
        Self { home, known: Mutex::default() }
    }

    /// This server refuses the session from now on, even if the others cannot be told.
    pub async fn add(&self, session_id: &str, expires: Time) -> Result<()> {
        let key = key_of(session_id);
        lock(&self.known).get_or_insert_default().insert(key.clone(), expires);
        self.home.with(|cluster| write(cluster, &key, expires)).await
    }

    /// Says whether the session has signed out. It fails only if this server has never been able to read the list.
    pub async fn contains(&self, session_id: &str) -> Result<bool> {
        let stored = self.home.with(read).await;
        let mut known = lock(&self.known);
        let known = match (stored, &mut *known) {
            (Ok(stored), known) => {
                let known = known.get_or_insert_default();
                known.extend(stored);
                known
            }
            (Err(_), Some(known)) => known,
            (Err(problem), None) => return Err(problem.transient()),
        };
        known.retain(|_, expires| *expires > Utc::now());
        Ok(known.contains_key(&key_of(session_id)))
    }
}
