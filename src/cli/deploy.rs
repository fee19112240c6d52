//! The `deploy` and `rollback` commands, which start delivery runs on a server.

use clap::Args;

use super::args::{Global, Server};
use super::{Exit, Outcome, output, runs};
use towpath_delivery::history::{Run, RunState, Verdict};
use towpath_server::api::deliveries::{self, Started};

/// Start a version's delivery by hand
#[derive(Args)]
#[command(
    after_help = "Examples:\n  towpath deploy carts 1.4.2 --wait\n  towpath deploy carts 1.4.3 --stage production --only --reason hotfix"
)]
pub struct Deploy {
    /// The service to deliver
    service: String,
    /// A version that has been published
    version: String,
    /// Start here [default: where a new tag starts]
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Go on to no other stage
    #[arg(long, requires = "stage")]
    only: bool,
    /// The sequence to run [default: delivery]
    #[arg(long, value_name = "NAME")]
    sequence: Option<String>,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Show the tasks as they run, through all stages, and exit 1 unless every sequence passes or warns
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    server: Server,
}

/// Return a stage to the last other version that passed there, whatever freeze or approval it has
#[derive(Args)]
#[command(after_help = "Example:\n  towpath rollback carts --stage production --reason 'checkout is down'")]
pub struct Rollback {
    /// The service to roll back
    service: String,
    /// The stage to roll it back in
    #[arg(long, value_name = "NAME")]
    stage: String,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Wait until that version is healthy, and not only until it is committed or proposed
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    server: Server,
}

impl Deploy {
    pub async fn run(self, global: &Global) -> Outcome {
        let client = self.server.connect().await?;
        let Self { service, version, stage, only, sequence, reason, wait, .. } = self;
        let project = client.project.clone();
        let mut started =
            client.call(&deliveries::Deploy { project, service, version, stage, sequence, only, reason }).await?;
        if wait {
            started.runs = runs::follow(&client, &started.context, |run| !run.is_open()).await?;
        }
        Ok(report(&started, global))
    }
}

impl Rollback {
    pub async fn run(self, global: &Global) -> Outcome {
        let client = self.server.connect().await?;
        let Self { service, stage, reason, wait, .. } = self;
        let mut started = client
            .call(&deliveries::RollBack { project: client.project.clone(), service, stage, from: None, reason })
            .await?;
        for run in &started.aborted {
            output::stderr_line(runs::one_line(run));
        }
        let own: Vec<String> = started.runs.iter().map(|run| run.id.clone()).collect();
        let is_under_way = |run: &Run| run.has_gone_back() || run.state == RunState::WaitingForMerge;
        let is_enough = |run: &Run| !own.contains(&run.id) || !run.is_open() || (!wait && is_under_way(run));
        started.runs = runs::follow(&client, &started.context, is_enough).await?;
        started.runs.retain(|run| own.contains(&run.id));
        Ok(report(&started, global))
    }
}

fn report(started: &Started, global: &Global) -> Exit {
    if global.is_json() {
        output::json(started);
    } else {
        for run in &started.runs {
            output::line(runs::one_line(run));
        }
    }
    Exit::failure_if(
        started.runs.iter().any(|run| !run.is_open() && run.result.is_none_or(|result| result == Verdict::Fail)),
    )
}
