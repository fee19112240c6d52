//! Keeps one project's clusters equal to Git. `plan`, `sync` and `serve` run the same scheduler in different modes.
//!
//! Start with `scheduler/mod.rs`, which decides what each service does next. A service goes through two tasks:
//!
//! 1. `declare.rs` works out which objects Git declares for it, and renders it if necessary.
//! 2. `reconcile/mod.rs` asks the `plan` crate what has to change, and has `sync/mod.rs` carry that out.
//!
//! To learn why an object was or was not pruned, read `prune.rs` in the `plan` crate. What that file knows about other
//! services comes from `service_context.rs` and `index.rs` here, and `sync/prune.rs` sends the deletes.

mod announcements;
pub mod compare;
pub mod control;
mod declare;
pub mod doctor;
mod drift_backoff;
mod earlier_output;
mod environments;
mod fallback;
mod head_declarations;
pub mod images;
mod index;
mod moved_tags;
pub mod offline;
mod once;
mod outputs;
mod prefetch;
pub mod previews;
mod progress_tracker;
mod project_rename;
mod queue;
mod reconcile;
mod replacements;
mod scheduler;
mod serve;
mod service_context;
mod source;
pub mod status;
mod status_watch;
pub mod sync;
mod targets;
pub mod tree;
mod unit;

use std::sync::Arc;

use serde_json::{Value, json};

pub use environments::Environments;
pub use once::{Planner, Report, Selection, SyncOptions, check_scope, plan, sync};
pub use progress_tracker::ProgressTracker;
pub use serve::{Readiness, ServeOptions, serve};
pub use source::{Source, load, load_for_checking};
pub use status_watch::{StatusSnapshot, StatusWatch};
pub use targets::{connect, is_unclaimed};

use towpath_config::Project;
use towpath_core::problem::Result;
use towpath_crds::events::Listener;
use towpath_git::{Ancestry, Commit};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, ProjectState, Record, install, install_all};
use towpath_render::Renderer;

/// The connections and settings that every run of the engine needs.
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
    /// The project as the repository has it.
    loaded: Arc<Project>,
    /// The project to apply. It equals `loaded`, except that a service whose tag has moved stays at its applied commit.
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
        let applied: Option<Commit> = project_state.fact(ProjectState::APPLIED);
        let mut abandoned = project_state.fact(ProjectState::ABANDONED);
        blocking(move || {
            let snapshot = &project.snapshot;
            let mut last_applied = None;
            if let Some(head) = &snapshot.head
                && let Some(applied) = applied
            {
                let ancestry = snapshot.descent(&head.id, &applied.id);
                if ancestry.is_known_not_to_descend() {
                    abandoned = Some(applied.clone());
                }
                last_applied = Some((applied, ancestry));
            }
            let location = snapshot.location();
            Self { loaded, project, location, last_applied, abandoned }
        })
        .await
    }

    fn head(&self) -> &str {
        self.project.snapshot.head_id().unwrap_or("")
    }

    fn is_rewound(&self) -> bool {
        self.last_applied.as_ref().is_some_and(|(_, descent)| descent.is_known_not_to_descend())
    }

    /// Records in the project state that this revision is being applied. It writes only the facts that have changed.
    async fn announce(&self, home: &Cluster, project_state: &ProjectState) -> Result<()> {
        let rules = Some(&*self.project.health_rules).filter(|rules| !rules.is_empty());
        let stages: Vec<&str> = self.project.stages.iter().map(|stage| stage.name.as_str()).collect();
        let mut facts = vec![
            (ProjectState::STAGES, json!(stages)),
            (ProjectState::HEALTH_RULES, json!(rules)),
            (ProjectState::PROBLEM, Value::Null),
        ];
        if let Some(head) = &self.project.snapshot.head {
            facts.push((ProjectState::APPLIED, json!(head)));
        }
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
