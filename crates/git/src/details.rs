//! Describes a commit for people to read.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Snapshot;
use super::history::changed_paths;
use towpath_core::problem::Result;

const MAX_MESSAGE_LENGTH: usize = 20_000;
const MAX_FILES: usize = 500;

/// It has no diff, since nothing here knows which lines are secret.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CommitDetails {
    pub id: String,
    pub author: String,
    pub time: DateTime<Utc>,
    pub message: String,
    /// The first 500.
    pub files: Vec<String>,
}

impl Snapshot {
    pub fn describe(&self, id: &str) -> Result<Option<CommitDetails>> {
        let (Some(id), Some(repository)) = (self.commit(id), self.reopen()?) else { return Ok(None) };
        let commit = repository.find_commit(id.parse()?)?;
        let parent = commit.parent(0).ok().map(|parent| parent.id());
        let mut files = changed_paths(&repository, parent, commit.id(), &self.store.prefix)?;
        files.truncate(MAX_FILES);
        let author = String::from_utf8_lossy(commit.author().name_bytes()).into_owned();
        let message = format!("{:.MAX_MESSAGE_LENGTH$}", String::from_utf8_lossy(commit.message_bytes()));
        let time = DateTime::from_timestamp(commit.time().seconds(), 0).unwrap_or_default();
        Ok(Some(CommitDetails { id, author, time, message, files }))
    }
}
