//! Stores which pull requests are being followed, and how far each destination's notifications have come.

use std::collections::BTreeSet;

use sqlx::Row;

use super::History;
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;

impl History {
    pub async fn followed_pulls(&self) -> Result<BTreeSet<u64>> {
        let query = sqlx::query("SELECT name FROM facts WHERE project = $1 AND kind = 'pull'").bind(&self.project);
        let rows = self.database.attempt(query.fetch_all(&self.database.pool)).await?;
        Ok(rows.iter().filter_map(|row| row.try_get::<String, _>("name").ok()?.parse().ok()).collect())
    }

    pub async fn services_of_pull(&self, number: u64) -> Result<BTreeSet<ServiceId>> {
        let pairs: Vec<(String, String)> = self.fact("pull", &number.to_string()).await?.unwrap_or_default();
        Ok(pairs.iter().map(|(stage, service)| ServiceId::new(stage, service)).collect())
    }

    /// Records the services that a pull request changes. `None` forgets the pull request.
    pub async fn follow_pull(&self, number: u64, services: Option<&BTreeSet<ServiceId>>) -> Result<()> {
        let pairs = services.map(|ids| ids.iter().map(|id| (&id.stage, &id.service)).collect::<Vec<_>>());
        self.set_fact("pull", &number.to_string(), pairs).await
    }

    /// Returns the number of the last event that a destination is done with.
    pub async fn notified(&self, destination: &str) -> Result<Option<i64>> {
        self.fact("notified", destination).await
    }

    pub async fn set_notified(&self, destination: &str, number: Option<i64>) -> Result<()> {
        self.set_fact("notified", destination, number).await
    }
}
