//! The record of each run of a workflow, which outlives its WorkflowRun.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::any::AnyRow;

use super::store::{decode, encode};
use super::{History, Time};
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_crds::WorkflowStatus;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkflowRecord {
    pub id: String,
    /// Larger for later ones.
    pub number: i64,
    /// The workflow, the one-off, or the script targets that it runs.
    pub workflow: String,
    pub stage: String,
    pub service: String,
    pub version: String,
    /// The version's commit. Absent where the stage follows the head.
    pub commit: Option<String>,
    pub actor: String,
    /// The run of a sequence that it is a task of.
    pub run: Option<String>,
    /// That task.
    pub task: Option<String>,
    /// What its steps get from the task and its properties.
    pub variables: BTreeMap<String, String>,
    pub created: Time,
    pub workflow_hash: Option<String>,
    /// The name of its WorkflowRun, once that has been made.
    pub object: Option<String>,
    /// Whether a service declares it, as it does for its script targets.
    pub is_declared: bool,
    pub cancelled_by: Option<String>,
    pub status: WorkflowStatus,
}

impl WorkflowRecord {
    pub fn service_id(&self) -> ServiceId {
        ServiceId::new(&self.stage, &self.service)
    }
}

#[derive(Default)]
pub struct WorkflowFilter {
    pub id: Option<String>,
    pub run: Option<String>,
    pub stage: Option<String>,
    pub service: Option<String>,
    pub only_open: bool,
}

/// What saving a workflow record does when one with the same id exists.
#[derive(Clone, Copy)]
pub enum IfExists {
    Keep,
    /// The stored record is updated, unless it has ended.
    UpdateIfOpen,
}

impl History {
    pub async fn save_workflow(&self, record: &WorkflowRecord, if_exists: IfExists) -> Result<()> {
        let sql = match if_exists {
            IfExists::UpdateIfOpen => {
                "INSERT INTO workflows VALUES ($1, $2, $3, $4, $5, $6, $7, NULL, $8) ON CONFLICT (project, id)
                DO UPDATE SET finished = excluded.finished, body = excluded.body WHERE workflows.finished IS NULL"
            }
            IfExists::Keep => {
                "INSERT INTO workflows VALUES ($1, $2, $3, $4, $5, $6, $7, NULL, $8) ON CONFLICT DO NOTHING"
            }
        };
        let query = sqlx::query(sql)
            .bind(&self.project)
            .bind(&record.id)
            .bind(record.number)
            .bind(&record.stage)
            .bind(&record.service);
        let query = query
            .bind(record.run.as_deref().unwrap_or(""))
            .bind(record.status.finished_at.map(|time| time.timestamp_millis()));
        self.database.attempt(async { query.bind(encode(record)?).execute(&self.database.pool).await }).await.map(drop)
    }

    pub async fn cancel_workflow(&self, id: &str, by: &str) -> Result<()> {
        let sql = "UPDATE workflows SET cancelled_by = $3
                   WHERE project = $1 AND id = $2 AND finished IS NULL AND cancelled_by IS NULL";
        self.database.execute(sqlx::query(sql).bind(&self.project).bind(id).bind(by)).await.map(drop)
    }

    /// Returns a page of records, newest first.
    pub async fn workflows(
        &self,
        filter: &WorkflowFilter,
        before: Option<i64>,
        limit: u32,
    ) -> Result<Vec<WorkflowRecord>> {
        let WorkflowFilter { id, run, stage, service, only_open } = filter;
        let columns = [("id", id), ("run", run), ("stage", stage), ("service", service)];
        let read = |row: &AnyRow| Ok(WorkflowRecord { cancelled_by: row.try_get("cancelled_by")?, ..decode(row)? });
        self.newest("body, cancelled_by FROM workflows", &columns, *only_open, (before, limit), read).await
    }

    pub async fn workflow(&self, id: &str) -> Result<Option<WorkflowRecord>> {
        let filter = WorkflowFilter { id: Some(id.to_owned()), ..WorkflowFilter::default() };
        Ok(self.workflows(&filter, None, 1).await?.pop())
    }

    pub async fn count_open_workflows(&self) -> Result<i64> {
        let query =
            sqlx::query("SELECT COUNT(*) FROM workflows WHERE project = $1 AND finished IS NULL").bind(&self.project);
        self.database.attempt(async { query.fetch_one(&self.database.pool).await?.try_get(0) }).await
    }

    /// Returns a batch of the records that ended before `cutoff`.
    pub async fn old_workflows(&self, cutoff: Time) -> Result<Vec<WorkflowRecord>> {
        let query = sqlx::query("SELECT body FROM workflows WHERE project = $1 AND finished < $2 LIMIT 200");
        self.records(query.bind(&self.project).bind(cutoff.timestamp_millis())).await
    }

    pub async fn forget_workflow(&self, id: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM workflows WHERE project = $1 AND id = $2").bind(&self.project).bind(id);
        self.database.execute(query).await.map(drop)
    }
}
