//! The `forget` command, which drops Towpath's records without deleting the objects that they list.

use clap::Args;
use serde_json::json;

use super::args::Global;
use super::output::{self, BOLD, PLAIN, paint};
use super::{Exit, Outcome};
use towpath_core::problem::Problem;
use towpath_crds::Role;
use towpath_engine::control;
use towpath_kube::{Record, Scope};

/// Drop the records of a stage or service, as when its cluster is gone. Its objects stay, and are no longer pruned
#[derive(Args)]
#[command(after_help = "Example:\n  towpath forget --stage old-region")]
pub struct Forget {
    /// The stage whose records to drop
    #[arg(long, value_name = "NAME")]
    stage: String,
    /// Only this service's
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// The project, if the cluster has several
    #[arg(long, value_name = "NAME")]
    project: Option<String>,
}

impl Forget {
    pub async fn run(self, global: &Global) -> Outcome {
        let home = global.home().await?;
        let scope = Scope { stage: Some(self.stage), service: self.service };
        let (project, records) = control::choose_project(&home, self.project.as_deref(), &scope).await?;
        let forgotten = control::forget(&home, records, &scope).await?;
        if control::is_any_reachable(&home, &forgotten, global.allow_exec_plugins).await {
            let warning = Problem::warning(format!(
                "the cluster of stage {} still answers, so what is abandoned there goes on running",
                scope.stage.as_deref().unwrap_or("")
            ));
            output::problem(&warning.hint("delete with kubectl what Git no longer declares"));
        }
        let abandoned = |record: &Record| {
            record
                .status
                .inventory
                .iter()
                .filter(|entry| entry.role != Role::Ceded)
                .map(|entry| entry.id().to_string())
                .collect::<Vec<_>>()
        };
        if global.is_json() {
            let describe = |record: &Record| {
                let service = &record.spec.service;
                json!({"stage": scope.stage, "service": service, "abandoned": abandoned(record)})
            };
            output::json(&json!({"project": project, "forgotten": forgotten.iter().map(describe).collect::<Vec<_>>()}));
            return Ok(Exit::Success);
        }
        for record in &forgotten {
            let place = if record.spec.departed { " on its old cluster" } else { "" };
            output::line(paint(BOLD, format!("Forgot {}{place}, and abandoned:", record.spec.id())));
            for object in abandoned(record) {
                output::line(format!("  {}", paint(PLAIN, object)));
            }
        }
        output::line("Nothing was deleted. What Git still declares is taken up again by the next sync.");
        Ok(Exit::Success)
    }
}
