//! The `stage add`, `stage remove` and `project update` commands, which change the shipyard in one commit.

use std::path::{Path, PathBuf};

use base64::Engine;
use clap::{ArgGroup, Subcommand};

use super::args::{Global, Repository, ScopeFlags, Server, SigningKey};
use super::{Exit, Outcome, output};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_delivery::authoring::{Place, StageChange, Updated};
use towpath_git::{Author, Origin};
use towpath_io::files::read_at_most;
use towpath_io::threads::blocking;
use towpath_server::api::projects::UpdateProject;

const MAX_SHIPYARD_BYTES: u64 = 16 << 20;

/// Add a stage or remove one, in one commit
#[derive(Subcommand)]
#[command(after_help = "Examples:\n  towpath stage add chaos --after dev\n  towpath stage remove chaos")]
pub enum Stage {
    /// Add a stage to the shipyard, and make its folder
    #[command(after_help = "Example:\n  towpath stage add chaos --after dev --like hardening")]
    #[command(group = ArgGroup::new("place").required(true))]
    Add {
        /// The stage's name
        name: String,
        #[command(flatten)]
        repository: Repository,
        #[command(flatten)]
        key: SigningKey,
        /// Put it between this stage and those that follow it
        #[arg(long, group = "place", value_name = "STAGE")]
        after: Option<String>,
        /// Put it in parallel to this stage, with the same triggers and sequences
        #[arg(long, group = "place", value_name = "STAGE")]
        beside: Option<String>,
        /// Copy this stage's sequences, config and versions
        #[arg(long, value_name = "STAGE")]
        like: Option<String>,
        /// Run it on the cluster whose kubeconfig is in this Secret in towpath-system
        #[arg(long, value_name = "SECRET")]
        cluster: Option<String>,
        /// Fail unless the repository is this project's
        #[arg(long, value_name = "NAME")]
        project: Option<String>,
    },
    /// Take a stage out of the shipyard, and delete its folder; a sync then deletes what runs there
    #[command(after_help = "Example:\n  towpath stage remove chaos")]
    Remove {
        /// The stage's name
        name: String,
        #[command(flatten)]
        repository: Repository,
        #[command(flatten)]
        key: SigningKey,
        /// Fail unless the repository is this project's
        #[arg(long, value_name = "NAME")]
        project: Option<String>,
    },
}

/// Change the project as a whole
#[derive(Subcommand)]
#[command(after_help = "Example:\n  towpath project update --shipyard new-shipyard.yaml")]
pub enum Project {
    /// Take a new shipyard, and make and delete the stages' folders to match, in one commit
    #[command(after_help = "Example:\n  towpath project update --shipyard new-shipyard.yaml")]
    Update {
        #[command(flatten)]
        repository: Repository,
        #[command(flatten)]
        key: SigningKey,
        /// The new shipyard
        #[arg(long, value_name = "FILE")]
        shipyard: PathBuf,
        #[command(flatten)]
        server: Server,
    },
}

impl Stage {
    pub async fn run(self, global: &Global) -> Outcome {
        let (change, repository, key, project) = match self {
            Self::Add { name, repository, key, after, beside, like, cluster, project } => {
                let place = after.map_or_else(|| Place::Beside(beside.unwrap_or_default()), Place::After);
                (StageChange::Add { name, place, like, cluster }, repository, key, project)
            }
            Self::Remove { name, repository, key, project } => (StageChange::Remove(name), repository, key, project),
        };
        repository.load(&ScopeFlags::to_project(project)).await?;
        commit(change, key.bind(repository.origin()), global).await
    }
}

impl Project {
    pub async fn run(self, global: &Global) -> Outcome {
        let Self::Update { repository, key, shipyard, server } = self;
        let text = blocking(move || read(&shipyard)).await??;
        if !server.should_use_server(&repository) {
            return commit(StageChange::Shipyard(text), key.bind(server.origin(&repository).await?), global).await;
        }
        let client = server.connect().await?;
        let request = UpdateProject {
            project: client.project.clone(),
            shipyard: base64::engine::general_purpose::STANDARD.encode(text),
        };
        Ok(print(&client.call(&request).await?, false, global))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_SHIPYARD_BYTES).map_err(|cause| {
        Problem::new(format!("cannot read {}: {cause}", path.display())).hint("name a shipyard with --shipyard")
    })
}

async fn commit(change: StageChange, origin: Origin, global: &Global) -> Outcome {
    let is_local = origin.folder().is_some();
    Ok(print(&blocking(move || change.commit(&origin, &Author::of_user())).await??, is_local, global))
}

fn print(updated: &Updated, is_local: bool, global: &Global) -> Exit {
    if global.is_json() {
        output::json(updated);
        return Exit::Success;
    }
    for warning in &updated.warnings {
        output::problem(warning);
    }
    for stage in &updated.added {
        output::line(format!("Added stage {stage}."));
    }
    for stage in &updated.removed {
        output::line(format!("Removed stage {stage}, and its folder."));
    }
    let start = match updated.first_stages.as_slice() {
        [] => "No `delivery` sequence starts at a new tag".to_owned(),
        first => format!("A new tag starts in {}", list(first, 20)),
    };
    output::line(format!("The stages are {}. {start}.", list(&updated.stages, 20)));
    if !updated.changed {
        output::line("Nothing changed.");
        return Exit::Success;
    }
    output::line(match &updated.commit {
        None => "The files are written. This folder is no Git repository, so nothing is committed.".to_owned(),
        Some(commit) if is_local => {
            format!("Committed as {commit:.10}. See its effect with `towpath plan`, then push it.")
        }
        Some(commit) => format!("Pushed as {commit:.10}."),
    });
    Exit::Success
}
