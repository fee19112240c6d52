//! A project's named tokens. Only a hash of each is kept.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{History, Time};
use crate::problem::Result;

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

    pub async fn set_token(&self, name: &str, token: Option<&StoredToken>) -> Result<()> {
        self.set_fact("token", name, token).await
    }
}
