//! The `confirm` command, which releases a hold on a destructive step.

use std::sync::Arc;

use clap::Args;
use serde_json::json;

use super::args::{Global, OptionalServer, Repository, ScopeFlags};
use super::output::{self, PLAIN, paint};
use super::runner::Runner;
use super::{Exit, Outcome};
use towpath_controllers as controllers;
use towpath_core::object::{Object, PROJECT_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_engine::status::records_by_project;
use towpath_engine::{self as engine, control};
use towpath_kube::{Cluster, Holder, Lease, Scope};
use towpath_server::api::holds::{ConfirmHold, saved_plan_of};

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
    #[command(flatten)]
    through: OptionalServer,
    #[command(flatten)]
    runner: Runner,
}

impl Confirm {
    pub async fn run(self, global: &Global) -> Outcome {
        if let Some(client) = self.through.connect(&self.project).await? {
            let hold = client.call(&ConfirmHold { project: client.project.clone(), id: self.id.clone() }).await?;
            return Ok(self.report(global, Some(&client.project), &hold.reason, true));
        }
        let home = global.home().await?;
        if let Some((project, reason)) = self.confirm_recorded(&home).await? {
            return Ok(self.report(global, Some(&project), &reason, Lease::is_served(&home, &project).await?));
        }
        // Someone who may not see TerraformStates can still confirm other holds.
        let saved_plan = controllers::confirm(&home, &self.id).await;
        if let Ok(Some(state)) = &saved_plan {
            let project = state.label(PROJECT_LABEL);
            let reason = saved_plan_of(state);
            let is_served = Lease::of_controllers(&home, Holder::Command(String::new())).is_held_by_a_server().await?;
            return Ok(self.report(global, project, &reason, is_served));
        }
        let unknown = || {
            Problem::new(format!("there is no hold {}", self.id)).hint(
                "an id changes with what it would destroy; `towpath status` and `towpath plan` show the current ones",
            )
        };
        let (project, reason) =
            self.confirm_planned(global).await?.ok_or_else(|| saved_plan.err().unwrap_or_else(unknown))?;
        Ok(self.report(global, Some(&project), &reason, Lease::is_served(&home, &project).await?))
    }

    fn report(&self, global: &Global, project: Option<&str>, reason: &str, is_served: bool) -> Exit {
        let next = if is_served { "The server goes ahead now." } else { "Run `towpath sync` to carry it out." };
        if global.is_json() {
            output::json(&json!({"project": project, "id": self.id, "reason": reason}));
        } else {
            output::line(format!("Confirmed: {}.\n{next}", paint(PLAIN, reason)));
        }
        Exit::Success
    }

    /// Confirms a hold that a sync has recorded. Returns its project and its reason, or `None` if no record has it.
    async fn confirm_recorded(&self, home: &Cluster) -> Result<Option<(String, String)>> {
        for (project, records) in records_by_project(home, self.project.as_deref()).await? {
            let holds =
                records.iter().flat_map(|record| record.status.holds.iter().map(|hold| (record.spec.id(), hold)));
            if let Some(reason) = control::confirm(home, &project, &self.id, holds.collect()).await? {
                return Ok(Some((project, reason)));
            }
        }
        Ok(None)
    }

    /// Confirms a hold that only a fresh plan shows. Returns its project and its reason, or `None` if the plan lacks it.
    async fn confirm_planned(&self, global: &Global) -> Result<Option<(String, String)>, Vec<Problem>> {
        let filter = ScopeFlags::to_project(self.project.clone());
        let (context, project) = match global.prepare(&self.repository, &filter, &self.runner, Arc::new(|_| ())).await {
            Err(_) if self.repository.repo == "." => return Ok(None),
            prepared => prepared?,
        };
        let services = engine::plan(context.clone(), project.clone(), Scope::default()).await?;
        let holds: Vec<_> =
            services.iter().flat_map(|service| service.holds.iter().map(|hold| (service.id(), hold))).collect();
        if holds.iter().any(|(_, hold)| hold.id == self.id && hold.steps.is_empty()) {
            let problem = Problem::new(format!("the Terraform plan of hold {} is not saved yet", self.id));
            return Err(problem
                .hint("sync or push the change, which saves the plan and destroys nothing; then confirm")
                .into());
        }
        if holds.iter().any(|(_, hold)| hold.id == self.id) && Lease::is_served(&context.home, &project.name).await? {
            return Err(Problem::new(format!("the server has not met hold {} yet", self.id))
                .hint("push the change first, then confirm")
                .into());
        }
        Ok(control::confirm(&context.home, &project.name, &self.id, holds)
            .await?
            .map(|reason| (project.name.clone(), reason)))
    }
}
