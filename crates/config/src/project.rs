//! The loaded project, and the questions that other crates ask of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{
    ClusterRef, HealthRule, Module, NotificationSettings, Pin, Placement, PreviewOf, Previews, ServiceFile, Shipyard,
    Stage, Version, View, placement, service_folder, stage,
};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_git::{CONFIG_FOLDER, Snapshot, is_within};

/// Everything that one commit of a repository says about a project.
pub struct Project {
    pub name: String,
    pub snapshot: Snapshot,
    pub shipyard: Shipyard,
    pub health_rules: Arc<[HealthRule]>,
    pub executors: Option<Vec<String>>,
    pub previews: Option<Previews>,
    pub notifications: Vec<NotificationSettings>,
    /// This is set if the value describes one preview stage, and not the repository's whole project.
    pub preview_of: Option<PreviewOf>,
    /// The stages are in the shipyard's order.
    pub stages: Vec<Stage>,
    /// These folders under `stages/` belong to no stage of the shipyard.
    pub stray_stages: BTreeSet<String>,
    /// These services have a folder at the head of the branch.
    pub services: BTreeSet<String>,
    /// This says what should run where. It also has an entry for each stage's own objects.
    pub placements: BTreeMap<ServiceId, Arc<Placement>>,
    pub warnings: Vec<Problem>,
}

impl Project {
    pub fn stage(&self, name: &str) -> Option<&Stage> {
        self.stages.iter().find(|stage| stage.name == name)
    }

    /// Returns the cluster that a placement belongs on, or `None` if its source or its stage's settings cannot be read.
    pub fn cluster_of(&self, placement: &Placement) -> Option<ClusterRef> {
        let stage = self.stage(&placement.id.stage);
        let is_infrastructure = placement.is_infrastructure?;
        if stage.is_some_and(|stage| !stage.problems.is_empty()) {
            return None;
        }
        if is_infrastructure { Some(ClusterRef::Home) } else { Some(stage?.cluster.clone()) }
    }

    pub fn has_infrastructure(&self) -> bool {
        self.placements.values().any(|placement| placement.is_infrastructure == Some(true))
    }

    pub fn known_stage(&self, name: &str) -> Result<&Stage> {
        self.stage(name).ok_or_else(|| stage::unknown(name, &self.stages))
    }

    /// Fails for an unknown service. A service that was removed from the head is still known while a stage pins it.
    pub fn known_service(&self, name: &str) -> Result<()> {
        if self.services.contains(name) || self.placements.keys().any(|id| id.service == name && !id.is_stage()) {
            return Ok(());
        }
        let hint = suggest(name, self.services.iter().map(String::as_str), "services");
        Err(Problem::new(format!("unknown service `{name:.100}`")).hint(hint))
    }

    /// Returns whether the two projects would be reconciled and delivered alike.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.snapshot.is_same_as(&other.snapshot)
            && self.placements.keys().eq(other.placements.keys())
            && self.placements.values().zip(other.placements.values()).all(|(one, other)| one.is_same_as(other))
    }

    /// Returns a key that sorts stages in the shipyard's order, with unknown stages last.
    pub fn stage_rank(&self, name: &str) -> usize {
        self.stages.iter().position(|stage| stage.name == name).unwrap_or(usize::MAX)
    }

    /// Returns what `service` would be in `stage` if it followed the head, or `None` if the service's `stages` setting
    /// keeps it out of that stage.
    pub fn at_head(&self, stage: &Stage, service: &str) -> Option<Placement> {
        placement::at_head(&self.snapshot, stage, service)
    }

    /// Returns what `service` would be in `stage` under another pin.
    pub fn under_pin(&self, stage: &Stage, service: &str, pin: &Pin) -> Result<Option<Placement>> {
        let edits = pin.edits(&self.snapshot, &ServiceId::new(&stage.name, service))?;
        Ok(placement::pinned(&self.snapshot.edited(&edits)?, stage, service))
    }

    /// Returns the services that have one of these files in their source, or in a stage's overrides for them.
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

    /// Returns whether one of these files would be part of a new version of the service.
    pub fn has_source_among(&self, service: &str, paths: &[String]) -> bool {
        let own_folder = service_folder(service);
        let settings = ServiceFile::read(&self.snapshot, service, None).ok();
        let source_folder = settings.and_then(|settings| settings.source_folder().ok()?);
        let root_module = source_folder.clone().unwrap_or_else(|| format!("{own_folder}/terraform"));

        let module = Module::gather(&View::new(&self.snapshot, None), &root_module);
        let mut folders = module.map(|module| module.folders()).unwrap_or_default();
        folders.extend(source_folder);
        folders.insert(own_folder);
        folders.iter().any(|folder| paths.iter().any(|path| is_within(path, folder)))
    }

    /// Returns the stages that a version is meant for, if its settings name any.
    pub fn stages_of(&self, service: &str, version: &Version) -> Option<Vec<String>> {
        ServiceFile::read(&self.snapshot, service, version.commit.as_deref()).ok()?.stages
    }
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
