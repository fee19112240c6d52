//! Turns a snapshot into a typed, validated project. It reads nothing but the snapshot.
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
mod reload;
mod remediation;
mod service;
mod settings;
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

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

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

use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_git::{CONFIG_FOLDER, Snapshot, is_within};

pub struct Project {
    pub name: String,
    pub snapshot: Snapshot,
    pub shipyard: Shipyard,
    pub health_rules: Arc<[HealthRule]>,
    pub executors: Option<Vec<String>>,
    pub previews: Option<Previews>,
    pub notifications: Vec<NotificationSettings>,
    /// Set where this is not the repository's project, but one preview stage of it.
    pub preview_of: Option<PreviewOf>,
    /// In the shipyard's order.
    pub stages: Vec<Stage>,
    /// Folders under `stages/` that the shipyard does not name.
    pub stray_stages: BTreeSet<String>,
    /// The services at the head.
    pub services: BTreeSet<String>,
    /// What should run where, each stage's own objects included.
    pub placements: BTreeMap<ServiceId, Arc<Placement>>,
    pub warnings: Vec<Problem>,
}

impl Project {
    pub fn stage(&self, name: &str) -> Option<&Stage> {
        self.stages.iter().find(|stage| stage.name == name)
    }

    /// `None` where that is unknown, as in a stage whose settings do not read.
    pub fn cluster_of(&self, placement: &Placement) -> Option<ClusterRef> {
        let stage = self.stage(&placement.id.stage);
        match placement.is_infrastructure? {
            _ if stage.is_some_and(|stage| !stage.problems.is_empty()) => None,
            true => Some(ClusterRef::Home),
            false => Some(stage?.cluster.clone()),
        }
    }

    pub fn has_infrastructure(&self) -> bool {
        self.placements.values().any(|placement| placement.is_infrastructure == Some(true))
    }

    pub fn known_stage(&self, name: &str) -> Result<&Stage> {
        self.stage(name).ok_or_else(|| stage::unknown(name, &self.stages))
    }

    /// One that has left the head is still known while a stage pins it.
    pub fn known_service(&self, name: &str) -> Result<()> {
        let is_known =
            self.services.contains(name) || self.placements.keys().any(|id| id.service == name && !id.is_stage());
        is_known.then_some(()).ok_or_else(|| {
            Problem::new(format!("unknown service `{name:.100}`")).hint(suggest(
                name,
                self.services.iter().map(String::as_str),
                "services",
            ))
        })
    }

    /// Whether the two would be reconciled and delivered alike.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.snapshot.is_same_as(&other.snapshot)
            && self.placements.keys().eq(other.placements.keys())
            && self.placements.values().zip(other.placements.values()).all(|(one, other)| one.is_same_as(other))
    }

    /// For sorting in the shipyard's order, with stages that it lacks last.
    pub fn stage_rank(&self, name: &str) -> usize {
        self.stages.iter().position(|stage| stage.name == name).unwrap_or(usize::MAX)
    }

    /// What `service` would be in `stage` if it followed the head; `None` if its `stages` keep it out of there.
    pub fn at_head(&self, stage: &Stage, service: &str) -> Option<Placement> {
        placement::at_head(&self.snapshot, stage, service)
    }

    /// What `service` would be in `stage` under another pin.
    pub fn under_pin(&self, stage: &Stage, service: &str, pin: &Pin) -> Result<Option<Placement>> {
        let edits = pin.edits(&self.snapshot, &ServiceId::new(&stage.name, service))?;
        Ok(placement::pinned(&self.snapshot.edited(&edits)?, stage, service))
    }

    /// The services that have one of these files among their own, or among a stage's overrides for them.
    pub fn services_with(&self, paths: &[String]) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        for path in paths {
            if let [CONFIG_FOLDER, "services", service, _, ..] | [CONFIG_FOLDER, "stages", _, service, _, ..] =
                path.split('/').collect::<Vec<_>>()[..]
            {
                found.extend(self.services.get(service).cloned());
            }
        }
        // A shared module or a `source.path` can be anywhere, also under `.keptn`, and can hold files of any type.
        found.extend(self.services.iter().filter(|service| self.has_source_among(service, paths)).cloned());
        found
    }

    /// Whether one of these files would travel with a new tag of the service.
    pub fn has_source_among(&self, service: &str, paths: &[String]) -> bool {
        let (own, settings) = (service_folder(service), ServiceFile::read(&self.snapshot, service, None).ok());
        let elsewhere = settings.and_then(|settings| settings.source_folder().ok()?);
        let root_module = elsewhere.clone().unwrap_or_else(|| format!("{own}/terraform"));
        let modules = Module::gather(&View::new(&self.snapshot, None), &root_module).map(|module| module.folders());
        let mut folders = modules.unwrap_or_default().into_iter().chain(elsewhere).chain([own]);
        folders.any(|folder| paths.iter().any(|path| is_within(path, &folder)))
    }

    /// The stages that a version is meant for, if it names any.
    pub fn stages_of(&self, service: &str, version: &Version) -> Option<Vec<String>> {
        ServiceFile::read(&self.snapshot, service, version.commit.as_deref()).ok()?.stages
    }
}

/// For a caller that has room for one.
pub fn first_problem(problems: Vec<Problem>) -> Problem {
    let more = problems.iter().filter(|problem| problem.is_error()).count().saturating_sub(1);
    let first =
        problems.into_iter().min_by_key(|problem| problem.severity).unwrap_or_else(|| Problem::new("it failed"));
    if more == 0 { first } else { Problem { message: format!("{} (and {more} more)", first.message), ..first } }
}

#[cfg(test)]
mod tests {
    use crate::testing::{SHIPYARD, snapshot_of};

    #[test]
    fn any_file_of_a_shared_module_belongs_to_the_services_that_use_the_module() {
        let project = crate::load(snapshot_of(&[
            SHIPYARD,
            (".keptn/services/db/terraform/main.tf", "module \"m\" {\n source = \"../../../modules/m\"\n}"),
            (".keptn/services/dns/terraform/main.tf", ""),
            (".keptn/modules/m/main.tf", ""),
            (".keptn/modules/m/templates/init.tftpl", ""),
        ]))
        .unwrap();
        let services_with = |path: &str| Vec::from_iter(project.services_with(&[path.to_owned()]));

        assert_eq!(services_with(".keptn/modules/m/main.tf"), ["db"]);
        assert_eq!(services_with(".keptn/modules/m/templates/init.tftpl"), ["db"]);
        assert!(services_with(".keptn/modules/other/init.tftpl").is_empty());
    }
}
