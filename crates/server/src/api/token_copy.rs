//! A copy of a project's named tokens in the cluster, so that their holders can stop Towpath while the database is down.
//!
//! The database decides which tokens exist, with one exception: a revocation is written to the copy first, and counts
//! from then on. It is applied to the database as soon as the database answers. Like the database, the copy holds only
//! a hash of each token.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::sync::{Mutex, Notify};

use super::database_health::DatabaseHealth;
use super::home::Home;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_delivery::history::{History, StoredToken, TokenView};
use towpath_kube::{Cluster, Resource};

const TOKENS_KEY: &str = "tokens";
const REVOKED_KEY: &str = "revoked";
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The contents of a project's Secret.
#[derive(Clone, Default)]
pub struct CopiedTokens {
    valid: Vec<StoredToken>,
    /// These tokens are revoked, although the database may still have them.
    revoked: Vec<StoredToken>,
    /// A write fails if the Secret has changed since this version, so that it cannot undo another replica's revocation.
    resource_version: Option<String>,
}

impl CopiedTokens {
    pub fn find(&self, name: &str) -> Option<&StoredToken> {
        self.valid.iter().find(|token| token.view.name == name)
    }

    /// Revocations go by hash, so a new token may take the name of a revoked one.
    pub fn is_revoked(&self, hash: &str) -> bool {
        self.revoked.iter().any(|token| token.hash == hash)
    }

    /// Marks a token as revoked and returns it. Returns `None` if the copy does not know the name.
    fn revoke(&mut self, name: &str) -> Option<TokenView> {
        if let Some(index) = self.valid.iter().position(|token| token.view.name == name) {
            self.revoked.push(self.valid.remove(index));
        }
        let token = self.revoked.iter().rfind(|token| token.view.name == name)?;
        Some(token.view.clone())
    }

    /// Returns what the copy should hold, given the database's tokens. Its `revoked` are those to delete there.
    ///
    /// A revocation is forgotten only when the database is seen to lack the token.
    fn updated_from(&self, in_database: Vec<StoredToken>) -> Self {
        let (revoked, valid) = in_database.into_iter().partition(|token| self.is_revoked(&token.hash));
        Self { valid, revoked, resource_version: self.resource_version.clone() }
    }

    fn secret_data(&self) -> Value {
        let encode = |tokens: &[StoredToken]| STANDARD.encode(json!(tokens).to_string());
        json!({TOKENS_KEY: encode(&self.valid), REVOKED_KEY: encode(&self.revoked)})
    }

    fn from_secret(secret: &Value) -> Self {
        let mut data = secret.secret_data();
        let mut decode = |key: &str| serde_json::from_slice(&data.remove(key).unwrap_or_default()).unwrap_or_default();
        Self {
            valid: decode(TOKENS_KEY),
            revoked: decode(REVOKED_KEY),
            resource_version: secret["metadata"]["resourceVersion"].as_str().map(str::to_owned),
        }
    }
}

fn secret_name(project: &str) -> String {
    format!("towpath-tokens.{project}")
}

pub async fn read(home: &Home, project: &str) -> Result<CopiedTokens> {
    home.with(|cluster| read_secret(cluster, project)).await
}

async fn read_secret(cluster: &Cluster, project: &str) -> Result<CopiedTokens> {
    let secret = cluster.objects(Resource::secrets()).get(SYSTEM_NAMESPACE, &secret_name(project)).await?;
    Ok(secret.as_ref().map(CopiedTokens::from_secret).unwrap_or_default())
}

async fn write_secret(cluster: &Cluster, project: &str, before: &CopiedTokens, after: &CopiedTokens) -> Result<()> {
    let data = after.secret_data();
    if data == before.secret_data() {
        return Ok(());
    }
    let mut secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": secret_name(project), "namespace": SYSTEM_NAMESPACE},
        "data": data,
    });
    if let Some(version) = &before.resource_version {
        secret["metadata"]["resourceVersion"] = json!(version);
    }
    let applied = cluster.apply(&Resource::secrets(), &secret, false).await;
    applied.map(drop).map_err(|error| error.while_trying(format_args!("write {}", secret.id())))
}

/// Writes the copy of one project's tokens.
pub struct TokenCopy {
    home: Arc<Home>,
    database_health: Arc<DatabaseHealth>,
    /// This is held from reading the tokens until writing them, so that a slow refresh cannot undo a revocation.
    writing: Mutex<()>,
    refresh_requested: Notify,
}

impl TokenCopy {
    pub fn new(home: Arc<Home>, database_health: Arc<DatabaseHealth>) -> Self {
        Self { home, database_health, writing: Mutex::default(), refresh_requested: Notify::new() }
    }

    /// Applies the copy's revocations to the database, and then makes the copy equal to the database.
    pub async fn refresh(&self, history: &History) -> Result<()> {
        // This query comes before the lock, because waiting for a database that is down must not delay `revoke`.
        self.database_health.query(history.tokens()).await?;
        let _writing = self.writing.lock().await;
        let before = read(&self.home, history.project()).await?;
        let after = before.updated_from(self.database_health.query(history.tokens()).await?);
        for token in &after.revoked {
            self.database_health.query(history.set_token(&token.view.name, None)).await?;
        }
        self.home.with(|cluster| write_secret(cluster, history.project(), &before, &after)).await
    }

    /// Has `keep_current` refresh the copy now, and go on trying until the database answers.
    pub fn request_refresh(&self) {
        self.refresh_requested.notify_one();
    }

    /// Records a revocation in the cluster and returns the token. Returns `None` if the copy does not know the name.
    pub async fn revoke(&self, project: &str, name: &str) -> Result<Option<TokenView>> {
        let _writing = self.writing.lock().await;
        let before = read(&self.home, project).await?;
        let mut after = before.clone();
        let revoked = after.revoke(name);
        self.home.with(|cluster| write_secret(cluster, project, &before, &after)).await?;
        Ok(revoked)
    }

    /// Runs on the server that holds the project. It catches up after an upgrade, a restore, an outage or a failed write.
    pub async fn keep_current(&self, history: History) -> Infallible {
        loop {
            let pause = match self.refresh(&history).await {
                Ok(()) => REFRESH_INTERVAL,
                Err(problem) => {
                    tracing::debug!("the cluster's copy of the tokens may be old: {problem}");
                    RETRY_INTERVAL
                }
            };
            let _ = tokio::time::timeout(pause, self.refresh_requested.notified()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::tokens::tests::stored_token;

    #[test]
    fn a_revocation_lasts_until_the_database_has_lost_the_token() {
        let in_database = vec![stored_token("ci", "01"), stored_token("leaked", "02")];
        let mut copy = CopiedTokens::default().updated_from(in_database.clone());
        assert!(copy.revoke("unknown").is_none());
        assert!(copy.revoke("leaked").is_some());
        assert!(copy.revoke("leaked").is_some(), "the command may be repeated");

        let after_restart = CopiedTokens::from_secret(&json!({"data": copy.secret_data()}));
        let after_outage = after_restart.updated_from(in_database);
        assert!(after_outage.is_revoked("02"));
        assert!(after_outage.find("leaked").is_none());
        assert!(after_outage.find("ci").is_some());

        let with_name_reused = after_outage.updated_from(vec![stored_token("leaked", "03")]);
        assert!(with_name_reused.revoked.is_empty());
        assert!(with_name_reused.find("leaked").is_some());
    }

    #[test]
    fn a_secret_without_revocations_is_read() {
        let tokens = STANDARD.encode(json!([stored_token("ci", "01")]).to_string());
        assert!(CopiedTokens::from_secret(&json!({"data": {"tokens": tokens}})).find("ci").is_some());
    }
}
