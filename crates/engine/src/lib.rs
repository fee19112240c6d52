//! Keeps one project reconciled. `plan`, `sync` and `serve` are the same scheduler with different ends.
//!
//! Start with `scheduler/mod.rs`, and then read `step/mod.rs`, which handles one service.

mod announcements;
pub mod compare;
pub mod control;
mod declare;
pub mod doctor;
mod earlier_output;
mod environments;
mod fallback;
mod fights;
mod foresight;
mod head_start;
pub mod images;
mod index;
mod moved_tags;
pub mod offline;
mod once;
mod outputs;
pub mod previews;
mod project_rename;
mod queue;
mod replacements;
mod scheduler;
mod serve;
mod service_context;
mod source;
mod standings;
pub mod status;
mod status_watch;
mod step;
pub mod sync;
mod targets;
pub mod tree;
mod unit;

use std::sync::Arc;

use serde_json::{Value, json};

pub use environments::Environments;
pub use once::{Planner, Report, Selection, SyncOptions, check_scope, plan, sync};
pub use serve::{Readiness, ServeOptions, serve};
pub use source::{Source, load, load_for_checking};
pub use standings::ProgressTracker;
pub use status_watch::{Reading, StatusWatch};
pub use targets::{connect, is_unclaimed};

use towpath_config::Project;
use towpath_core::problem::Result;
use towpath_crds::events::Listener;
use towpath_git::{Ancestry, Commit};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, ProjectState, Record, install, install_all};
use towpath_render::Renderer;

/// What every run needs.
#[derive(Clone)]
pub struct Context {
    pub home: Arc<Cluster>,
    pub renderer: Arc<Renderer>,
    pub listener: Listener,
    pub allow_exec_plugins: bool,
    pub terraform: towpath_terraform::Settings,
    pub workflows: towpath_controllers::workflow::Settings,
}

/// The definitions for Terraform and pools are installed only for a project that uses them.
async fn install_for(home: &Cluster, project: &Project) -> Result<()> {
    if project.has_infrastructure() { install_all(home).await } else { install(home).await }
}

/// A project as loaded, and how its commit stands to the last one applied.
#[derive(Clone)]
struct Revision {
    /// As the repository has it.
    loaded: Arc<Project>,
    /// The same, but a service whose tag has moved stays at the commit that was applied.
    project: Arc<Project>,
    /// A hash of where the repository is.
    location: String,
    last_applied: Option<(Commit, Ancestry)>,
    /// The tip that the latest rewind left behind.
    abandoned: Option<Commit>,
}

impl Revision {
    /// `records` must include those of the services whose tags may have moved.
    async fn new(loaded: Arc<Project>, project_state: &ProjectState, records: &[Record]) -> Result<Self> {
        let project = moved_tags::keep_applied_commits(loaded.clone(), records).await?;
        let (applied, abandoned): (Option<Commit>, _) =
            (project_state.fact(ProjectState::APPLIED), project_state.fact(ProjectState::ABANDONED));
        blocking(move || {
            let snapshot = &project.snapshot;
            let last_applied = snapshot.head.as_ref().zip(applied).map(|(head, applied)| {
                let descent = snapshot.descent(&head.id, &applied.id);
                (applied, descent)
            });
            let just_abandoned = last_applied.clone().filter(|(_, descent)| descent.is_known_not_to_descend());
            let location = snapshot.location();
            Self {
                loaded,
                project,
                location,
                last_applied,
                abandoned: just_abandoned.map(|(commit, _)| commit).or(abandoned),
            }
        })
        .await
    }

    fn head(&self) -> &str {
        self.project.snapshot.head_id().unwrap_or("")
    }

    fn is_rewound(&self) -> bool {
        self.last_applied.as_ref().is_some_and(|(_, descent)| descent.is_known_not_to_descend())
    }

    /// Records that this revision is being applied. It writes nothing if that is known.
    async fn announce(&self, home: &Cluster, project_state: &ProjectState) -> Result<()> {
        let rules = Some(&*self.project.health_rules).filter(|rules| !rules.is_empty());
        let stages: Vec<&str> = self.project.stages.iter().map(|stage| stage.name.as_str()).collect();
        let mut facts = vec![
            (ProjectState::STAGES, json!(stages)),
            (ProjectState::HEALTH_RULES, json!(rules)),
            (ProjectState::PROBLEM, Value::Null),
        ];
        facts.extend(self.project.snapshot.head.as_ref().map(|head| (ProjectState::APPLIED, json!(head))));
        facts.push((ProjectState::REPOSITORY, json!(self.location)));
        facts.push((ProjectState::ABANDONED, json!(self.abandoned)));
        facts.retain(|(key, fact)| !project_state.has(key, fact));
        if facts.is_empty() {
            return Ok(());
        }
        ProjectState::write(
            home,
            &self.project.name,
            facts.into_iter().map(|(key, fact)| (key.to_owned(), fact)).collect(),
        )
        .await
    }
}
