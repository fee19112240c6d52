//! The `approve`, `reject` and `sequence` commands, which control delivery runs through a server.

use clap::{ArgGroup, Args, Subcommand};

use super::args::{Global, Server};
use super::{Exit, Outcome, output, runs};
use towpath_delivery::Control;
use towpath_delivery::history::RunState;
use towpath_server::api::deliveries::{Affected, ControlRuns, Decide};

#[derive(Args)]
pub struct Decision {
    /// The service that waits
    service: String,
    /// The version that waits
    version: String,
    /// The stage where it waits
    #[arg(long, value_name = "NAME")]
    stage: String,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    server: Server,
}

/// Pause, resume or abort runs
#[derive(Subcommand)]
#[command(
    after_help = "Examples:\n  towpath sequence pause --service carts\n  towpath sequence resume --service carts"
)]
pub enum Sequence {
    /// Let the running task end, and start no other
    #[command(after_help = "Example:\n  towpath sequence pause --service carts --stage hardening")]
    Pause(Choice),
    /// Go on after a pause
    #[command(after_help = "Example:\n  towpath sequence resume 3f9a1c07be")]
    Resume(Choice),
    /// End it where it is; it triggers nothing, and what it has pinned stays
    #[command(after_help = "Example:\n  towpath sequence abort 3f9a1c07be --reason 'wrong build'")]
    Abort(Choice),
}

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true).multiple(true))]
pub struct Choice {
    /// A run's id, from `towpath history`, or a context's
    #[arg(group = "which")]
    id: Option<String>,
    /// The open runs of this service
    #[arg(long, group = "which", value_name = "NAME")]
    service: Option<String>,
    /// Only those of this version
    #[arg(long, value_name = "VERSION")]
    version: Option<String>,
    /// Only those in this stage
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    server: Server,
}

impl Decision {
    pub async fn run(self, approved: bool, global: &Global) -> Outcome {
        let client = self.server.connect().await?;
        let Self { service, version, stage, reason, .. } = self;
        let affected =
            client.call(&Decide { project: client.project.clone(), service, version, stage, approved, reason }).await?;
        report(if approved { "Approved" } else { "Rejected" }, &affected, global);
        Ok(Exit::failure_if(affected.runs.iter().any(|run| run.state == RunState::Aborted)))
    }
}

impl Sequence {
    pub async fn run(self, global: &Global) -> Outcome {
        let (action, done, choice) = match self {
            Self::Pause(choice) => (Control::Pause, "Paused", choice),
            Self::Resume(choice) => (Control::Resume, "Resumed", choice),
            Self::Abort(choice) => (Control::Abort, "Aborted", choice),
        };
        let client = choice.server.connect().await?;
        let Choice { id, service, version, stage, reason, .. } = choice;
        let request = ControlRuns { project: client.project.clone(), action, id, service, version, stage, reason };
        Ok(report(done, &client.call(&request).await?, global))
    }
}

fn report(done: &str, affected: &Affected, global: &Global) -> Exit {
    if global.is_json() {
        output::json(affected);
        return Exit::Success;
    }
    for run in &affected.runs {
        output::line(format!("{done} {}", runs::one_line(run)));
    }
    for note in &affected.notes {
        output::line(output::paint(output::YELLOW, note));
    }
    Exit::Success
}
