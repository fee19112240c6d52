//! Queries for past runs, events, evaluations and tags.

use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::store::{TAG_FACT, decode};
use super::{Evaluation, Event, History, Run, SeenTag};
use towpath_config::Comparison;
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;

#[derive(Clone, Default)]
pub struct RunFilter {
    pub id: Option<String>,
    pub context: Option<String>,
    pub stage: Option<String>,
    pub service: Option<String>,
    pub version: Option<String>,
    pub only_open: bool,
}

impl History {
    pub(super) async fn records<T: DeserializeOwned>(&self, query: Query<'_, Any, AnyArguments>) -> Result<Vec<T>> {
        self.database.attempt(async { query.fetch_all(&self.database.pool).await?.iter().map(decode).collect() }).await
    }

    /// Returns a page of the runs whose numbers are below `before`, newest first.
    pub async fn runs(&self, filter: &RunFilter, before: Option<i64>, limit: u32) -> Result<Vec<Run>> {
        let RunFilter { id, context, stage, service, version, only_open } = filter;
        let columns = [("id", id), ("context", context), ("stage", stage), ("service", service), ("version", version)];
        self.newest("body FROM runs", &columns, *only_open, (before, limit), decode).await
    }

    /// Returns a page of rows, newest first. Each entry of `columns` that has a value must match.
    pub(super) async fn newest<T>(
        &self,
        selection: &'static str,
        columns: &[(&'static str, &Option<String>)],
        only_open: bool,
        (before, limit): (Option<i64>, u32),
        read: fn(&AnyRow) -> sqlx::Result<T>,
    ) -> Result<Vec<T>> {
        let given: Vec<(&str, &String)> =
            columns.iter().filter_map(|(column, value)| Some((*column, value.as_ref()?))).collect();
        // Postgres refuses this character, and no name holds it.
        if given.iter().any(|(_, value)| value.contains('\0')) {
            return Ok(Vec::new());
        }
        let conditions: String =
            given.iter().zip(4..).map(|((column, _), place)| format!(" AND {column} = ${place}")).collect();
        let open = if only_open { " AND finished IS NULL" } else { "" };
        let sql = format!(
            "SELECT {selection} WHERE project = $1 AND number < $2{conditions}{open} ORDER BY number DESC LIMIT $3"
        );
        let query =
            sqlx::query(AssertSqlSafe(sql)).bind(&self.project).bind(before.unwrap_or(i64::MAX)).bind(i64::from(limit));
        let query = given.into_iter().fold(query, |query, (_, value)| query.bind(value));
        self.database.attempt(async { query.fetch_all(&self.database.pool).await?.iter().map(read).collect() }).await
    }

    /// Returns a page of events, newest first.
    pub async fn events_before(&self, before: Option<i64>, limit: u32) -> Result<Vec<Event>> {
        let sql = "SELECT body FROM events WHERE project = $1 AND number < $2 ORDER BY number DESC LIMIT $3";
        self.records(sqlx::query(sql).bind(&self.project).bind(before.unwrap_or(i64::MAX)).bind(i64::from(limit))).await
    }

    /// Returns a page of events, oldest first.
    pub async fn events_after(&self, after: i64, limit: u32) -> Result<Vec<Event>> {
        let sql = "SELECT body FROM events WHERE project = $1 AND number > $2 ORDER BY number LIMIT $3";
        self.records(sqlx::query(sql).bind(&self.project).bind(after).bind(i64::from(limit))).await
    }

    /// Returns the earlier evaluations that relative criteria compare with, newest first.
    pub async fn baselines(&self, id: &ServiceId, comparison: Comparison) -> Result<Vec<Evaluation>> {
        let sql = "SELECT body FROM evaluations WHERE project = $1 AND stage = $2 AND service = $3
                     AND result IN ('pass', $4, $5) ORDER BY happened DESC LIMIT $6";
        let query = sqlx::query(sql).bind(&self.project).bind(&id.stage).bind(&id.service);
        let query = query.bind(if comparison.takes_warnings { "warning" } else { "pass" });
        self.records(query.bind(if comparison.takes_failures { "fail" } else { "pass" }).bind(comparison.count as i64))
            .await
    }

    pub async fn tag(&self, name: &str) -> Result<Option<SeenTag>> {
        self.fact(TAG_FACT, name).await
    }
}
