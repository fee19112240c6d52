//! A project's named tokens. Only a hash of each is kept.

use std::fmt;

use chrono::TimeDelta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, Row};

use super::store::{decode, encode};
use super::{History, Time};
use towpath_core::problem::Result;

/// How long before a token expires people are warned.
const WARNING_PERIOD: TimeDelta = TimeDelta::weeks(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Reads
    Viewer,
    /// Also publishes, deploys, rolls back, suspends and runs workflows
    Deployer,
    /// Reads, approves, rejects and confirms holds
    Approver,
    /// Does all of that, changes the shipyard and makes tokens
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Viewer => "viewer",
            Self::Deployer => "deployer",
            Self::Approver => "approver",
            Self::Admin => "admin",
        })
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenView {
    pub name: String,
    pub role: Role,
    /// Absent for all.
    pub stages: Option<Vec<String>>,
    pub created: Time,
    pub created_by: String,
    pub expires: Option<Time>,
    /// It came from a backup, and may have been revoked since. It works again once an admin enables it.
    #[serde(default)]
    pub disabled: bool,
}

impl TokenView {
    /// Returns when the token expires, if it still works and that is within two weeks.
    pub fn expires_soon(&self, now: Time) -> Option<Time> {
        if self.disabled {
            return None;
        }
        self.expires.filter(|end| now < *end && *end <= now + WARNING_PERIOD)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredToken {
    #[serde(flatten)]
    pub view: TokenView,
    pub hash: String,
    /// Every name that its maker goes by.
    pub makers: Vec<String>,
}

impl History {
    pub async fn token(&self, name: &str) -> Result<Option<StoredToken>> {
        self.fact("token", name).await
    }

    pub async fn tokens(&self) -> Result<Vec<StoredToken>> {
        self.records(
            sqlx::query("SELECT body FROM facts WHERE project = $1 AND kind = 'token' ORDER BY name")
                .bind(&self.project),
        )
        .await
    }

    /// Updates a token, and returns false if it is gone. Unlike `set_token`, this cannot bring back a revoked token.
    pub async fn update_token(&self, token: &StoredToken) -> Result<bool> {
        let update = async {
            let sql = "UPDATE facts SET body = $1 WHERE project = $2 AND kind = 'token' AND name = $3";
            let query = sqlx::query(sql).bind(encode(token)?).bind(&self.project).bind(&token.view.name);
            query.execute(&self.database.pool).await
        };
        Ok(self.database.attempt(update).await?.rows_affected() > 0)
    }

    pub async fn set_token(&self, name: &str, token: Option<&StoredToken>) -> Result<()> {
        self.set_fact("token", name, token).await
    }
}

/// Disables the tokens of every project, and returns how many there are.
pub(super) async fn disable_all(connection: &mut AnyConnection) -> sqlx::Result<usize> {
    let rows =
        sqlx::query("SELECT project, name, body FROM facts WHERE kind = 'token'").fetch_all(&mut *connection).await?;
    for row in &rows {
        let mut token: StoredToken = decode(row)?;
        token.view.disabled = true;
        sqlx::query("UPDATE facts SET body = $1 WHERE project = $2 AND kind = 'token' AND name = $3")
            .bind(encode(&token)?)
            .bind(row.try_get::<String, _>("project")?)
            .bind(row.try_get::<String, _>("name")?)
            .execute(&mut *connection)
            .await?;
    }
    Ok(rows.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_of_the_first_release_stays_as_it_is_and_a_warning_covers_the_last_two_weeks() {
        let stored = r#"{"name": "ci", "role": "deployer", "stages": null, "created": "2026-01-01T00:00:00Z",
            "createdBy": "admin", "expires": null, "hash": "00", "makers": ["admin"]}"#;
        let mut view = serde_json::from_str::<StoredToken>(stored).unwrap().view;
        let now = view.created;
        assert!(!view.disabled && view.expires.is_none() && view.expires_soon(now).is_none());
        for (days, is_soon) in [(15, false), (14, true), (1, true), (0, false), (-1, false)] {
            view.expires = Some(now + TimeDelta::days(days));
            assert_eq!(view.expires_soon(now).is_some(), is_soon, "{days}");
        }
    }
}
