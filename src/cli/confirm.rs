use std::sync::Arc;

use clap::Args;
use serde_json::json;

use super::args::{Global, Narrow, Repository};
use super::output::{self, PLAIN, paint};
use super::{Exit, Outcome};
use crate::cluster::{Cluster, Lease, Scope};
use crate::engine::status::records_by_project;
use crate::engine::{self, control};
use crate::problem::{Problem, Result};

/// Let a held step go ahead
#[derive(Args)]
#[command(
    after_help = "REPO is read only for a hold that `plan` has shown and no sync has met yet.\n\nExample:\n  towpath confirm 3fa9c1d20b"
)]
pub struct Confirm {
    /// The hold's id, from plan, sync or status
    id: String,
    #[command(flatten)]
    repository: Repository,
    /// Only this project
    #[arg(long, value_name = "NAME")]
    project: Option<String>,
}

impl Confirm {
    pub async fn run(self, global: &Global) -> Outcome {
        let home = global.home().await?;
        let confirmed = match self.among_records(&home).await? {
            None => self.in_plan(global).await?,
            found => found,
        };
        let unknown = || {
            Problem::new(format!("there is no hold {}", self.id)).hint(
                "an id changes with what it would destroy; `towpath status` and `towpath plan` show the current ones",
            )
        };
        let (project, reason) = confirmed.ok_or_else(unknown)?;
        if global.is_json() {
            output::json(&json!({"project": project, "id": self.id, "reason": reason}));
        } else {
            let next = if Lease::is_served(&home, &project).await? {
                "The server goes ahead now."
            } else {
                "Run `towpath sync` to carry it out."
            };
            output::line(format!("Confirmed: {}.\n{next}", paint(PLAIN, reason)));
        }
        Ok(Exit::Success)
    }

    async fn among_records(&self, home: &Cluster) -> Result<Option<(String, String)>> {
        for (project, records) in records_by_project(home, self.project.as_deref()).await? {
            let holds =
                records.iter().flat_map(|record| record.status.holds.iter().map(|hold| (record.spec.id(), hold)));
            if let Some(reason) = control::confirm(home, &project, &self.id, holds.collect()).await? {
                return Ok(Some((project, reason)));
            }
        }
        Ok(None)
    }

    async fn in_plan(&self, global: &Global) -> Result<Option<(String, String)>, Vec<Problem>> {
        let narrow = Narrow { project: self.project.clone(), ..Narrow::default() };
        let (context, project) = match global.prepare(&self.repository, &narrow, Arc::new(|_| ())).await {
            Err(_) if self.repository.repo == "." => return Ok(None),
            prepared => prepared?,
        };
        let plan = engine::plan(context.clone(), project, Scope::default()).await?;
        let holds: Vec<_> =
            plan.services.iter().flat_map(|service| service.holds.iter().map(|hold| (service.id(), hold))).collect();
        if holds.iter().any(|(_, hold)| hold.id == self.id) && Lease::is_served(&context.home, &plan.project).await? {
            return Err(Problem::new(format!("the server has not met hold {} yet", self.id))
                .hint("push the change first, then confirm")
                .into());
        }
        Ok(control::confirm(&context.home, &plan.project, &self.id, holds)
            .await?
            .map(|reason| (plan.project.clone(), reason)))
    }
}
