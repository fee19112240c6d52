//! The `suspend` and `resume` commands, which stop and restart reconciliation.

use chrono::{DateTime, Utc};
use clap::Args;
use serde_json::json;

use super::args::{Global, OptionalServer, ScopeFlags};
use super::output::{self, PLAIN, YELLOW, paint};
use super::{Exit, Outcome};
use towpath_core::problem::Problem;
use towpath_engine::control::{self, parse_end, parse_reason};
use towpath_kube::Suspension;
use towpath_server::api::holds;

/// Stop changing a service, a stage or the whole project, drift included
#[derive(Args)]
#[command(
    after_help = "Example:\n  towpath suspend --stage production --service carts --reason 'scaled by hand' --until 2h"
)]
pub struct Suspend {
    #[command(flatten)]
    filter: ScopeFlags,
    /// Why, for whoever finds it suspended
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    reason: String,
    /// When it ends by itself: a duration such as 2h, or a time such as 2030-01-31T18:00:00+01:00
    #[arg(long, visible_alias = "for", value_name = "WHEN", value_parser = parse_end)]
    until: Option<DateTime<Utc>>,
    #[command(flatten)]
    through: OptionalServer,
}

impl Suspend {
    pub async fn run(self, global: &Global) -> Outcome {
        let suspension = Suspension { scope: self.filter.scope(), reason: self.reason, until: self.until };
        let project = match self.through.connect(&self.filter.project).await? {
            Some(client) => {
                let project = client.project.clone();
                let reason = suspension.reason.clone();
                let ScopeFlags { stage, service, .. } = self.filter;
                let until = self.until.map(|end| end.to_rfc3339());
                client.call(&holds::Suspend { project, stage, service, reason, until }).await?;
                client.project
            }
            None => {
                let home = global.home().await?;
                let (project, _) =
                    control::choose_project(&home, self.filter.project.as_deref(), &suspension.scope).await?;
                control::suspend(&home, &project, &suspension).await?;
                project
            }
        };
        if global.is_json() {
            output::json(&json!({"project": project, "suspension": suspension}));
        } else {
            output::line(paint(PLAIN, format!("In project {project}, {suspension}")));
        }
        Ok(Exit::Success)
    }
}

/// Lift the suspensions of a service, a stage or the whole project
#[derive(Args)]
#[command(after_help = "Example:\n  towpath resume --stage production --service carts")]
pub struct Resume {
    #[command(flatten)]
    filter: ScopeFlags,
    #[command(flatten)]
    through: OptionalServer,
}

impl Resume {
    pub async fn run(self, global: &Global) -> Outcome {
        let (project, (lifted, remaining)) = match self.through.connect(&self.filter.project).await? {
            Some(client) => {
                let ScopeFlags { stage, service, .. } = self.filter;
                let answer = client.call(&holds::Resume { project: client.project.clone(), stage, service }).await?;
                (client.project, (answer.resumed, answer.still_suspended))
            }
            None => {
                let home = global.home().await?;
                let scope = self.filter.scope();
                let (project, _) = control::choose_project(&home, self.filter.project.as_deref(), &scope).await?;
                let suspensions = control::resume(&home, &project, &scope).await?;
                (project, suspensions)
            }
        };
        if global.is_json() {
            output::json(&json!({"project": project, "resumed": lifted, "stillSuspended": remaining}));
        } else {
            for suspension in &lifted {
                output::line(paint(PLAIN, format!("Resumed {}.", suspension.scope)));
            }
            for suspension in &remaining {
                output::line(paint(YELLOW, format!("Still, {suspension}")));
            }
            if lifted.is_empty() && remaining.is_empty() {
                output::line("Nothing there was suspended.");
            } else if lifted.is_empty()
                && let Some(wider) = remaining.first()
            {
                let flags = [
                    ("project", Some(&project)),
                    ("stage", wider.scope.stage.as_ref()),
                    ("service", wider.scope.service.as_ref()),
                ];
                let flags = flags.into_iter().filter_map(|(flag, value)| Some(format!(" --{flag} {}", value?)));
                let hint = format!("lift the wider suspension with `towpath resume{}`", flags.collect::<String>());
                output::problem(&Problem::new("nothing was resumed").hint(hint));
            }
        }
        Ok(Exit::failure_if(lifted.is_empty() && !remaining.is_empty()))
    }
}
