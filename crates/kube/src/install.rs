//! What Towpath needs in its own cluster: a namespace, the definitions, and the key for its hashes.

use std::time::Duration;

use serde_json::{Value, json};

use super::{ApiError, Cluster, Resource};
use towpath_core::digest::{HashKey, random_hex};
use towpath_core::object::{Object, ObjectId, defined_kind};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{self as resources, REVISION, REVISION_ANNOTATION, SYSTEM_NAMESPACE};

pub const KEY_SECRET: &str = "towpath-hash-key";

/// Installs the namespace and the StagedService definition, which reconciling needs. It writes only what is missing or
/// older.
pub async fn install(home: &Cluster) -> Result<()> {
    install_some(home, 1).await
}

/// Like `install`, and also installs the custom resource definitions that the controllers need.
pub async fn install_all(home: &Cluster) -> Result<()> {
    install_some(home, usize::MAX).await
}

async fn install_some(home: &Cluster, definitions: usize) -> Result<()> {
    let failed = |error: ApiError| {
        let hint =
            format!("ask an administrator to create the namespace {SYSTEM_NAMESPACE} and to apply `towpath crds`");
        let problem = error.while_trying("install Towpath's records");
        if error.is(403) { problem.hint(hint) } else { problem }
    };
    home.ensure_namespace(SYSTEM_NAMESPACE).await.map_err(failed)?;
    for definition in resources::definitions().into_iter().take(definitions) {
        let is_served = || defined_kind(&definition).is_some_and(|(kind, _)| home.discovery().serves(&kind));
        let revision = |live: Value| live.annotation(REVISION_ANNOTATION).and_then(|text| text.parse::<u32>().ok());
        match home.get(&Resource::definitions(), &definition.id()).await.map(|live| live.and_then(revision)) {
            Ok(Some(revision)) if revision >= REVISION => {}
            Err(error) if error.is(403) && is_served() => {}
            _ => {
                home.apply(&Resource::definitions(), &definition, false).await.map_err(failed)?;
            }
        }
        home.discover_until(is_served).await.map_err(failed)?;
    }
    Ok(())
}

/// Reads the hash key. It returns `None` if there is none yet, or if the user may not read it.
pub async fn stored_hash_key(home: &Cluster) -> Result<Option<HashKey>> {
    let id = Resource::secrets().id(SYSTEM_NAMESPACE, KEY_SECRET);
    match home.get(&Resource::secrets(), &id).await {
        Err(error) if !error.is(403) => Err(error.while_trying(format_args!("read {id}"))),
        found => found
            .ok()
            .flatten()
            .and_then(|secret| secret.at("/data/key").as_str().map(|key| HashKey::new(key.as_bytes())))
            .transpose(),
    }
}

/// Reads the hash key, and creates it first if there is none.
pub async fn hash_key(home: &Cluster) -> Result<HashKey> {
    if let Some(key) = stored_hash_key(home).await? {
        return Ok(key);
    }
    let metadata = json!({"name": KEY_SECRET, "namespace": SYSTEM_NAMESPACE});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true, "stringData": {"key": random_hex(32)?}});
    match home.create(&Resource::secrets(), &secret, false).await {
        Err(error) if !error.is(409) => Err(error.while_trying(format_args!("create {}", secret.id()))),
        _ => stored_hash_key(home).await?.ok_or_else(|| {
            Problem::new(format!("cannot read `key` from {}", secret.id()))
                .hint("grant `get` on it; if it is empty, delete it")
        }),
    }
}

impl Cluster {
    /// Creates a Namespace that is missing, without owning it.
    pub async fn ensure_namespace(&self, name: &str) -> Result<(), ApiError> {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        match self.get(&Resource::namespaces(), &ObjectId::namespace(name)).await {
            Ok(None) => match self.create(&Resource::namespaces(), &namespace, false).await {
                Err(error) if !error.is(409) => Err(error),
                _ => Ok(()),
            },
            Err(error) if !error.is(403) => Err(error),
            _ => Ok(()),
        }
    }

    /// A new definition takes a moment to be served. If it never is, its first use says so.
    pub async fn discover_until(&self, is_served: impl Fn() -> bool) -> Result<(), ApiError> {
        for attempt in 0..30 {
            if is_served() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(20) * attempt).await;
            self.discover().await?;
        }
        Ok(())
    }
}
