//! Facts are small records that are found by a kind and a name, and that retention never removes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::History;
use super::store::encode;
use towpath_core::problem::Result;

pub(super) const SAVE_FACT: &str =
    "INSERT INTO facts VALUES ($1, $2, $3, $4) ON CONFLICT (project, kind, name) DO UPDATE SET body = excluded.body";

impl History {
    pub(super) async fn fact<T: DeserializeOwned>(&self, kind: &str, name: &str) -> Result<Option<T>> {
        let query = sqlx::query("SELECT body FROM facts WHERE project = $1 AND kind = $2 AND name = $3");
        // Postgres refuses a NUL, and no name holds one.
        Ok(self.records(query.bind(&self.project).bind(kind).bind(name.replace('\0', " "))).await?.pop())
    }

    /// Stores a fact, or deletes it if `fact` is `None`.
    pub(super) async fn set_fact(&self, kind: &str, name: &str, fact: Option<impl Serialize>) -> Result<()> {
        let query = |sql: &'static str| sqlx::query(sql).bind(&self.project).bind(kind).bind(name);
        let write = async {
            let query = match fact {
                Some(fact) => query(SAVE_FACT).bind(encode(&fact)?),
                None => query("DELETE FROM facts WHERE project = $1 AND kind = $2 AND name = $3"),
            };
            query.execute(&self.database.pool).await.map(drop)
        };
        self.database.attempt(write).await
    }
}
