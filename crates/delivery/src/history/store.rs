//! Loads the records that delivery needs for one project, and saves its changes in one transaction.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, Row};

use super::facts::SAVE_FACT;
use super::{Database, Evaluation, Event, Run, StageRecord, Time};
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;

/// This many evaluations of a service in a stage stay as baselines, however old they are.
const KEPT_EVALUATIONS: i64 = 100;

// These kinds of fact are stored, so their texts never change.
const STAGE_RECORD_FACT: &str = "lane";
pub(super) const TAG_FACT: &str = "tag";
const HEAD_FACT: &str = "head";
const EXECUTOR_FACT: &str = "executor";
const BEGUN_FACT: &str = "begun";

/// One project's part of the database.
#[derive(Clone)]
pub struct History {
    pub(super) database: Database,
    pub(super) project: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SeenTag {
    pub service: String,
    /// The commit that the tag had when it was first seen, which is the version.
    pub commit: String,
    /// The commit that the tag has now, or `None` if the tag is deleted.
    pub current: Option<String>,
}

/// The records to save in one transaction. `History::load` returns this type too, with all that delivery needs.
#[derive(Default)]
pub struct Changes {
    pub runs: Vec<Run>,
    pub stage_records: Vec<(ServiceId, StageRecord)>,
    pub tags: BTreeMap<String, SeenTag>,
    /// Whether the tags from before the first start are on record.
    pub has_begun: bool,
    /// The last commit that was searched for pins that people have edited.
    pub head: Option<String>,
    /// Tasks that an outside executor has asked for.
    pub executors: BTreeSet<String>,
    pub events: Vec<Event>,
    /// Each evaluation comes with the id of its task.
    pub evaluations: Vec<(String, ServiceId, Evaluation)>,
}

impl Changes {
    /// Returns the rows for the table `facts`, each as its kind, its name and its body.
    fn facts(&self) -> sqlx::Result<Vec<(&'static str, String, String)>> {
        let mut facts = Vec::new();
        for (id, record) in &self.stage_records {
            facts.push((STAGE_RECORD_FACT, format!("{}/{}", id.stage, id.service), encode(record)?));
        }
        for (name, tag) in &self.tags {
            facts.push((TAG_FACT, name.clone(), encode(tag)?));
        }
        if let Some(head) = &self.head {
            facts.push((HEAD_FACT, String::new(), encode(head)?));
        }
        for task in &self.executors {
            facts.push((EXECUTOR_FACT, task.clone(), "true".to_owned()));
        }
        if self.has_begun {
            facts.push((BEGUN_FACT, String::new(), "true".to_owned()));
        }
        Ok(facts)
    }

    fn add_fact(&mut self, row: &AnyRow) -> sqlx::Result<()> {
        let name: String = row.try_get("name")?;
        match row.try_get::<String, _>("kind")?.as_str() {
            STAGE_RECORD_FACT => {
                if let Some((stage, service)) = name.split_once('/') {
                    self.stage_records.push((ServiceId::new(stage, service), decode(row)?));
                }
            }
            TAG_FACT => {
                self.tags.insert(name, decode(row)?);
            }
            HEAD_FACT => self.head = Some(decode(row)?),
            EXECUTOR_FACT => {
                self.executors.insert(name);
            }
            BEGUN_FACT => self.has_begun = true,
            // Tokens, bookmarks and other facts are read when they are needed.
            _ => {}
        }
        Ok(())
    }
}

pub(super) fn encode(record: &impl Serialize) -> sqlx::Result<String> {
    serde_json::to_string(record).map_err(|error| sqlx::Error::Encode(error.into()))
}

pub(super) fn decode<T: DeserializeOwned>(row: &AnyRow) -> sqlx::Result<T> {
    serde_json::from_str(&row.try_get::<String, _>("body")?).map_err(|error| sqlx::Error::Decode(error.into()))
}

impl History {
    pub fn new(database: &Database, project: &str) -> Self {
        Self { database: database.clone(), project: project.to_owned() }
    }

    pub fn project(&self) -> &str {
        &self.project
    }

    /// Loads the runs of every open context, and the newest run and event, whose numbers the next ones follow.
    pub async fn load(&self) -> Result<Changes> {
        let rows = |sql: &'static str| sqlx::query(sql).bind(&self.project).fetch_all(&self.database.pool);
        let load = async {
            let runs = rows(
                "SELECT body FROM runs WHERE project = $1
                   AND context IN (SELECT context FROM runs WHERE project = $1 AND finished IS NULL)
                 UNION SELECT body FROM runs WHERE project = $1
                   AND number = (SELECT MAX(number) FROM runs WHERE project = $1)",
            );
            let events = rows("SELECT body FROM events WHERE project = $1 ORDER BY number DESC LIMIT 1");
            let mut stored = Changes {
                runs: runs.await?.iter().map(decode).collect::<sqlx::Result<_>>()?,
                events: events.await?.iter().map(decode).collect::<sqlx::Result<_>>()?,
                ..Changes::default()
            };
            for row in rows("SELECT kind, name, body FROM facts WHERE project = $1").await? {
                stored.add_fact(&row)?;
            }
            Ok(stored)
        };
        self.database.attempt(load).await
    }

    pub async fn save(&self, changes: &Changes) -> Result<()> {
        let save = async {
            let facts = changes.facts()?;
            if facts.is_empty() && changes.runs.is_empty() && changes.events.is_empty() {
                return Ok(());
            }
            let mut transaction = self.database.begin().await?;
            for (kind, name, body) in facts {
                sqlx::query(SAVE_FACT)
                    .bind(&self.project)
                    .bind(kind)
                    .bind(name)
                    .bind(body)
                    .execute(&mut *transaction)
                    .await?;
            }
            self.save_records(&mut transaction, changes).await?;
            transaction.commit().await
        };
        self.database.attempt(save).await
    }

    async fn save_records(&self, connection: &mut AnyConnection, changes: &Changes) -> sqlx::Result<()> {
        let query = |sql: &'static str| sqlx::query(sql).bind(&self.project);
        for run in &changes.runs {
            let sql = "INSERT INTO runs VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
                       ON CONFLICT (project, number) DO UPDATE SET finished = excluded.finished, body = excluded.body";
            let keys = [&run.id, &run.context, &run.stage, &run.service, &run.version];
            let query = keys.into_iter().fold(query(sql).bind(run.number), |query, key| query.bind(key));
            query
                .bind(run.finished.map(|time| time.timestamp_millis()))
                .bind(encode(run)?)
                .execute(&mut *connection)
                .await?;
        }
        for event in &changes.events {
            let query = query("INSERT INTO events VALUES ($1, $2, $3, $4)").bind(event.number);
            query.bind(event.time.timestamp_millis()).bind(encode(event)?).execute(&mut *connection).await?;
        }
        for (task, id, evaluation) in &changes.evaluations {
            let query = query("INSERT INTO evaluations VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING");
            let query = query.bind(task).bind(&id.stage).bind(&id.service).bind(evaluation.end.timestamp_millis());
            query.bind(evaluation.result.as_str()).bind(encode(evaluation)?).execute(&mut *connection).await?;
        }
        Ok(())
    }

    /// Takes a task's evaluation out of the baselines. Returns false if it was not among them.
    pub async fn invalidate(&self, task: &str) -> Result<bool> {
        let query =
            sqlx::query("DELETE FROM evaluations WHERE project = $1 AND task = $2").bind(&self.project).bind(task);
        Ok(self.database.execute(query).await? > 0)
    }

    /// Removes what ended before `cutoff`. The newest run and event stay, so that no number is used twice.
    pub async fn prune(&self, cutoff: Time) -> Result<()> {
        let query = |sql: &'static str| sqlx::query(sql).bind(&self.project).bind(cutoff.timestamp_millis());
        for query in [
            query(
                "DELETE FROM runs WHERE project = $1 AND finished < $2
                   AND context NOT IN (SELECT context FROM runs WHERE project = $1 AND finished IS NULL)
                   AND number < (SELECT MAX(number) FROM runs WHERE project = $1)",
            ),
            query(
                "DELETE FROM events WHERE project = $1 AND happened < $2
                   AND number < (SELECT MAX(number) FROM events WHERE project = $1)",
            ),
            query(
                "DELETE FROM evaluations WHERE project = $1 AND happened < $2 AND task IN (
                   SELECT task FROM (
                     SELECT task, ROW_NUMBER() OVER (PARTITION BY stage, service ORDER BY happened DESC) AS age
                     FROM evaluations WHERE project = $1
                   ) AS ranked WHERE age > $3)",
            )
            .bind(KEPT_EVALUATIONS),
        ] {
            self.database.execute(query).await?;
        }
        Ok(())
    }
}
