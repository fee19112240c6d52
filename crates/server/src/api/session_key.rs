//! The random key that signs sessions and passes. It is a Secret in the cluster, so that all replicas share it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use super::home::Home;
use towpath_core::digest::random_hex;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_io::threads::lock;
use towpath_kube::{Cluster, Resource};

const SECRET: &str = "towpath-session-key";
const KEY_BYTES: usize = 32;
/// An operator replaces the key by deleting its Secret, and every replica has the new one after this long.
const RELOAD_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct SessionKey {
    home: Arc<Home>,
    /// The key that was last read. It stays in use while the cluster is unreachable.
    key: Mutex<Result<String>>,
}

impl SessionKey {
    pub fn new(home: Arc<Home>) -> Self {
        Self { home, key: Mutex::new(Err(unavailable())) }
    }

    pub fn get(&self) -> Result<String> {
        lock(&self.key).clone()
    }

    /// Reads the key, and makes it if there is none.
    pub async fn load(&self) -> Result<()> {
        let key = self.home.with(read_or_create).await?;
        *lock(&self.key) = Ok(key);
        Ok(())
    }

    pub async fn keep_loading(&self) -> Infallible {
        let mut log = ReloadLog::default();
        loop {
            let has_key = self.get().is_ok();
            tokio::time::sleep(if has_key { RELOAD_INTERVAL } else { RETRY_INTERVAL }).await;
            if let Some(warning) = log.warning_for(self.load().await, has_key) {
                tracing::warn!("{warning}");
            }
        }
    }
}

/// Decides which failed reloads are logged: the first one, and the first one after each success.
#[derive(Default)]
struct ReloadLog {
    is_failing: bool,
}

impl ReloadLog {
    fn warning_for(&mut self, reload: Result<()>, has_key: bool) -> Option<String> {
        let was_failing = self.is_failing;
        self.is_failing = reload.is_err();
        let problem = reload.err()?;
        if was_failing {
            None
        } else if has_key {
            Some(format!("cannot reload the session key, so the old key and its sessions stay valid: {problem}"))
        } else {
            Some(format!("nobody can sign in yet: {problem}"))
        }
    }
}

/// This problem leaves out the cause, since the caller may be anyone.
fn unavailable() -> Problem {
    Problem::new("this server has not read its session key from the cluster yet")
        .hint("try again, or use a token with the API; the server's log says why")
        .transient()
}

async fn read_or_create(cluster: &Cluster) -> Result<String> {
    let secrets = cluster.objects(Resource::secrets());
    let mut secret = secrets.get(SYSTEM_NAMESPACE, SECRET).await?;
    if secret.is_none() {
        let ensured = cluster.ensure_namespace(SYSTEM_NAMESPACE).await;
        ensured.map_err(|error| error.while_trying(format_args!("create the namespace {SYSTEM_NAMESPACE}")))?;
        let fresh = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": SECRET, "namespace": SYSTEM_NAMESPACE},
            "immutable": true,
            "stringData": {"key": random_hex(KEY_BYTES)?},
        });
        // Another replica may be faster, and then its key counts.
        secrets.create(&fresh).await?;
        secret = secrets.get(SYSTEM_NAMESPACE, SECRET).await?;
    }
    match secret.and_then(|secret| secret.secret_data().remove("key")) {
        Some(key) if key.len() >= KEY_BYTES => Ok(hex::encode(key)),
        _ => Err(Problem::new(format!(
            "the Secret {SYSTEM_NAMESPACE}/{SECRET} has no `key` of {KEY_BYTES} bytes or more"
        ))
        .hint("delete it, and Towpath makes a new one")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_failed_reload_after_each_success_is_logged() {
        let failure = || Err(Problem::new("no key"));
        let mut log = ReloadLog::default();
        assert!(log.warning_for(failure(), false).unwrap().contains("nobody can sign in yet"));
        assert_eq!(log.warning_for(failure(), false), None);
        assert_eq!(log.warning_for(Ok(()), false), None);
        assert!(log.warning_for(failure(), true).unwrap().contains("the old key and its sessions stay valid"));
        assert_eq!(log.warning_for(failure(), true), None);
    }
}
