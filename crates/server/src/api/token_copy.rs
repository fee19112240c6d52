//! A copy of a project's named tokens in the cluster, so that their holders can stop Towpath while the database is away.
//!
//! The database has the last word whenever it answers. Like the database, the copy holds only a hash of each token.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::home::Home;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_delivery::history::{History, StoredToken};
use towpath_kube::{Cluster, Resource};

const KEY: &str = "tokens";
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct TokenCopy {
    home: Arc<Home>,
    /// Held from reading the tokens until writing them, so that a slow refresh cannot bring a revoked token back.
    writing: Mutex<()>,
}

fn secret_name(project: &str) -> String {
    format!("towpath-tokens.{project}")
}

async fn read(cluster: &Cluster, project: &str) -> Result<Vec<StoredToken>> {
    let secret = cluster.objects(Resource::secrets()).get(SYSTEM_NAMESPACE, &secret_name(project)).await?;
    let bytes = secret.and_then(|secret| secret.secret_data().remove(KEY)).unwrap_or_default();
    Ok(serde_json::from_slice(&bytes).unwrap_or_default())
}

async fn write(cluster: &Cluster, project: &str, tokens: Value) -> Result<()> {
    if json!(read(cluster, project).await?) == tokens {
        return Ok(());
    }
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": secret_name(project), "namespace": SYSTEM_NAMESPACE},
        "data": {KEY: STANDARD.encode(tokens.to_string())},
    });
    let applied = cluster.apply(&Resource::secrets(), &secret, false).await;
    applied.map(drop).map_err(|error| error.while_trying(format_args!("write {}", secret.id())))
}

pub async fn find(home: &Home, project: &str, name: &str) -> Result<Option<StoredToken>> {
    let tokens = home.with(|cluster| read(cluster, project)).await?;
    Ok(tokens.into_iter().find(|token| token.view.name == name))
}

impl TokenCopy {
    pub fn new(home: Arc<Home>) -> Self {
        Self { home, writing: Mutex::default() }
    }

    /// Makes the copy equal to the database.
    pub async fn refresh(&self, history: &History) -> Result<()> {
        // Waiting for a database that is away must not hold up `remove`.
        history.tokens().await?;
        let _writing = self.writing.lock().await;
        let tokens = json!(history.tokens().await?);
        self.home.with(|cluster| write(cluster, history.project(), tokens)).await
    }

    pub async fn remove(&self, project: &str, name: &str) -> Result<()> {
        let _writing = self.writing.lock().await;
        let mut tokens = self.home.with(|cluster| read(cluster, project)).await?;
        tokens.retain(|token| token.view.name != name);
        self.home.with(|cluster| write(cluster, project, json!(tokens))).await
    }

    /// Runs on the server that holds the project. It catches up with an upgrade, a restore or a write that failed.
    pub async fn keep_current(&self, history: History) -> Infallible {
        loop {
            let pause = match self.refresh(&history).await {
                Ok(()) => REFRESH_INTERVAL,
                Err(problem) => {
                    tracing::debug!("the cluster's copy of the tokens may be old: {problem}");
                    RETRY_INTERVAL
                }
            };
            tokio::time::sleep(pause).await;
        }
    }
}
