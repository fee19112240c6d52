//! One service in one stage: its version, what it depends on, and the inputs of its render.

mod builder;
mod source;

use std::sync::Arc;

pub use builder::{at_head, component, pinned};

use super::folders::{stage_file, stage_folder};
use super::view::{View, child};
use super::{Inputs, Source, SourceFile, Stage, Version};
use towpath_core::digest::Digest;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_git::Snapshot;

#[derive(Clone)]
pub struct Placement {
    pub id: ServiceId,
    pub version: Version,
    pub depends_on: Vec<(ServiceId, Location)>,
    pub inputs: Result<Arc<Inputs>, Vec<Problem>>,
    pub warnings: Vec<Problem>,
    /// This says that the version's tag has moved or is deleted, and that the stage keeps its recorded commit.
    pub tag_warning: Option<String>,
    /// This says whether the service belongs on Towpath's own cluster. It is `None` if the source is unknown.
    pub is_infrastructure: Option<bool>,
    /// If `inputs` is an error, these files of the service are used to guess what it would declare.
    files_of_failed_inputs: Vec<SourceFile>,
}

impl Placement {
    pub(super) fn new(id: ServiceId, inputs: Result<Arc<Inputs>, Vec<Problem>>) -> Self {
        Self {
            is_infrastructure: inputs.as_ref().ok().map(|inputs| inputs.source.is_infrastructure()),
            id,
            version: Version::default(),
            depends_on: Vec::new(),
            inputs,
            warnings: Vec::new(),
            tag_warning: None,
            files_of_failed_inputs: Vec::new(),
        }
    }

    pub(super) fn fail(&mut self, problem: Problem) {
        match &mut self.inputs {
            Err(problems) => problems.push(problem),
            Ok(inputs) => {
                self.files_of_failed_inputs = inputs.files().cloned().collect();
                self.inputs = Err(vec![problem]);
            }
        }
    }

    /// Guesses whether a service that does not render would declare an object of this name. A name that SOPS has
    /// encrypted could be any name.
    pub fn may_declare(&self, name: &str) -> bool {
        let is_from_release =
            |inputs: &Inputs| matches!(&inputs.source, Source::Helm(chart) if name.starts_with(&chart.release));
        self.inputs.as_deref().is_ok_and(is_from_release) || self.sets("name", name) || self.sets("name", "ENC")
    }

    /// Returns whether any of the service's files, valid or not, contains `key: value`.
    pub fn sets(&self, key: &str, value: &str) -> bool {
        let mut files = self.inputs.iter().flat_map(|inputs| inputs.files()).chain(&self.files_of_failed_inputs);
        files.any(|file| {
            let text = String::from_utf8_lossy(&file.blob.bytes);
            text.match_indices(value).any(|(at, _)| {
                text[..at].trim_end_matches([' ', '"', '\'', ':']).ends_with(key)
                    && !text[at + value.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '-')
            })
        })
    }

    /// Returns whether the two placements would be reconciled alike.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.version == other.version
            && self.tag_warning == other.tag_warning
            && self.digest() == other.digest()
            && self.inputs.as_ref().err() == other.inputs.as_ref().err()
            && self.candidate_digest() == other.candidate_digest()
            && self.dependencies().eq(other.dependencies())
    }

    pub fn digest(&self) -> Option<Digest> {
        self.inputs.as_ref().ok().map(|inputs| inputs.digest)
    }

    fn candidate_digest(&self) -> Option<Digest> {
        Some(self.inputs.as_ref().ok()?.candidate.as_ref()?.digest())
    }

    pub fn dependencies(&self) -> impl Iterator<Item = &ServiceId> {
        self.depends_on.iter().map(|(id, _)| id)
    }
}

/// Makes the placement of the objects that belong to the stage itself, such as its quota.
pub fn of_stage(snapshot: &Snapshot, stage: &Stage) -> Placement {
    Placement::new(ServiceId::new(&stage.name, ""), stage_inputs(snapshot, stage))
}

fn stage_inputs(snapshot: &Snapshot, stage: &Stage) -> Result<Arc<Inputs>, Vec<Problem>> {
    if !stage.problems.is_empty() {
        return Err(stage.problems.clone());
    }
    let manifests = View::new(snapshot, None).documents(&child(&stage_folder(&stage.name), "manifests"))?;
    let cap_values = if stage.owns_cap_values_config_map { stage.cap_values.clone() } else { Default::default() };
    let source = Source::Stage { quota: stage.quota.clone(), cap_values, settings_file: stage_file(&stage.name) };
    Ok(Arc::new(Inputs::new(stage.namespace.clone(), source, vec![manifests], Vec::new())))
}
