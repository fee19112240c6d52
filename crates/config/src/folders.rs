//! Names the folders and files of `.keptn`.

use towpath_core::object::ServiceId;
use towpath_git::CONFIG_FOLDER;

pub const SOURCE_FOLDERS: [&str; 6] = ["manifests", "kustomize", "helm", "service", "terraform", "targets"];

pub fn base_folder() -> String {
    format!("{CONFIG_FOLDER}/base")
}

pub fn services_folder() -> String {
    format!("{CONFIG_FOLDER}/services")
}

pub fn service_folder(service: &str) -> String {
    format!("{CONFIG_FOLDER}/services/{service}")
}

pub fn stages_folder() -> String {
    format!("{CONFIG_FOLDER}/stages")
}

pub fn stage_folder(stage: &str) -> String {
    format!("{CONFIG_FOLDER}/stages/{stage}")
}

pub fn stage_file(stage: &str) -> String {
    format!("{}/stage.yaml", stage_folder(stage))
}

/// Returns the folder that holds a stage's pin of a service, and the stage's overrides for that service.
pub fn staged_folder(id: &ServiceId) -> String {
    format!("{}/{}", stage_folder(&id.stage), id.service)
}

/// Returns the folders that a service reads in a stage, weakest first.
pub fn layers(id: &ServiceId) -> [String; 5] {
    let own = service_folder(&id.service);
    let own_for_stage = format!("{own}/stages/{}", id.stage);
    [base_folder(), own, own_for_stage, stage_folder(&id.stage), staged_folder(id)]
}

/// Returns what comes before `.yaml` or `.yml`, or `None` for any other name.
pub fn yaml_stem(name: &str) -> Option<&str> {
    name.strip_suffix(".yaml").or(name.strip_suffix(".yml"))
}
