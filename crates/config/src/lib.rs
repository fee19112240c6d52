//! Turns a snapshot of a Git repository into a typed, validated [`Project`]. It reads nothing but the snapshot.
//!
//! A project has stages and services. A [`Placement`] is one service in one stage, with the [`Inputs`] that rendering
//! it reads. A stage's [`Pin`] says which version of the service that is. Settings come from layers: the folders of the
//! whole project, of the service and of the stage, of which the most specific wins.
//!
//! A problem reaches no further than it must: a bad shipyard stops the project, a bad `stage.yaml` its stage, and
//! anything else one service in one stage.
//!
//! Start with `load.rs`, and then read `placement/builder.rs`.

mod bundle;
mod chart;
mod criterion;
pub mod definitions;
mod dependencies;
pub mod encrypted;
mod folders;
mod helmignore;
mod infrastructure;
mod inputs;
mod kustomization;
mod load;
mod module;
mod moved_tags;
mod names;
mod outputs;
pub mod packing;
mod pin;
mod placement;
mod preview;
mod project;
mod reload;
mod remediation;
mod service;
mod settings;
mod settings_file;
mod shipyard;
mod slo;
mod stage;
mod targets;
mod task_files;
#[cfg(test)]
mod testing;
pub mod triggers;
mod units;
mod unread;
mod values;
mod version;
mod view;
mod window;
pub mod workflow;

pub use bundle::{REQUIRED_TARGETS, TargetBundle, full_image_name, starts_like_a_script};
pub use chart::{Chart, RemoteChart, chart_name};
pub use criterion::Criterion;
pub use folders::{SOURCE_FOLDERS, base_folder, service_folder, stage_folder, staged_folder, stages_folder, yaml_stem};
pub use infrastructure::{Pools, TerraformService, check_durations};
pub use inputs::{Candidate, Inputs, Patch, Source, SourceFile};
pub use kustomization::Kustomization;
pub use load::{load, load_for_checking, project_name_at};
pub use module::Module;
pub use names::{check_chart_name, check_label, check_service, to_label};
pub use outputs::{OutputUses, references};
pub use pin::Pin;
pub use placement::Placement;
pub use preview::{PreviewLimits, PreviewOf, Previews, preview_stage};
pub use project::Project;
pub use reload::Reloader;
pub use remediation::Remediation;
pub use service::unknown_service;
pub use settings::{
    HealthRule, NotificationFormat, NotificationSettings, ProjectFile, Promotion, ServiceFile, StageFile,
    StagedServiceFile, Topic,
};
pub use shipyard::{DELIVERY, Sequence, Shipyard, Task, Trigger};
pub use slo::{Comparison, Objective, Slo};
pub use stage::{ClusterRef, Stage};
pub use targets::{TargetService, facts};
pub use task_files::task_file_problems;
pub use units::parse_duration;
pub use unread::unread_files;
pub use version::Version;
pub use view::{View, is_document, join};
pub use window::Window;
pub use workflow::{Workflow, WorkflowFile};

use towpath_core::problem::Problem;

/// Picks the most severe problem for a caller that can report only one, and says how many other errors there are.
pub fn first_problem(problems: Vec<Problem>) -> Problem {
    let errors = problems.iter().filter(|problem| problem.is_error()).count();
    let most_severe = problems.into_iter().min_by_key(|problem| problem.severity);
    let mut first = most_severe.unwrap_or_else(|| Problem::new("it failed"));
    if errors > 1 {
        first.message = format!("{} (and {} more)", first.message, errors - 1);
    }
    first
}
