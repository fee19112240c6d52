//! Keptn's `remediation.yaml`: the actions to try for each kind of problem.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::folders::layers;
use super::{SourceFile, View};
use towpath_core::object::{Object, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::UnknownKeys;
use towpath_git::Snapshot;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(dead_code, reason = "a key that no field names gets a warning")]
pub struct Remediation {
    api_version: String,
    kind: String,
    metadata: Value,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    remediations: Vec<Remedy>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Remedy {
    pub problem_type: String,
    #[serde(default)]
    pub actions_on_open: Vec<RemedyAction>,
}

#[derive(Deserialize, Serialize)]
pub struct RemedyAction {
    #[serde(default)]
    pub name: String,
    pub action: String,
    #[serde(default)]
    description: String,
    #[serde(default)]
    value: Value,
}

impl Remediation {
    /// Finds the file in the strongest layer that has one.
    pub fn file(snapshot: &Snapshot, id: &ServiceId, commit: Option<&str>) -> Result<Option<SourceFile>> {
        let view = View::of_service(snapshot, &id.service, commit);
        layers(id).iter().rev().find_map(|layer| view.yaml_file(layer, "remediation").transpose()).transpose()
    }

    /// Returns `None` if it has added an error to `problems`.
    pub fn read(source: &SourceFile, problems: &mut Vec<Problem>) -> Option<Self> {
        let file = source.text().map_err(|problem| problems.push(problem)).ok()?;
        match file.lenient_document(problems).map_err(|problem| problems.push(problem)).ok()? {
            Some(root) => file.read(&root, UnknownKeys::Warn, problems),
            None => Some(Self::default()),
        }
    }

    /// Finds the actions for a problem as Keptn does: by its root cause, else by its title, else those for `default`.
    pub fn remedy(&self, problem: &Value) -> Option<&Remedy> {
        let named =
            |name: &str| self.spec.remediations.iter().find(|remedy| remedy.problem_type == name && !name.is_empty());
        [problem.text("/rootCause"), problem.text("/problemTitle"), "default"].into_iter().find_map(named)
    }
}
