//! Starts workflows and keeps a record of each run. The workflow controller turns a WorkflowRun into Pods.

mod launch;
mod recorder;

use std::collections::BTreeMap;

use chrono::Utc;
use serde_json::{Map, Value};

use crate::history::WorkflowRecord;
use towpath_config::{Project, Version};
use towpath_core::digest::random_hex;
use towpath_core::object::{Object, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::variable_name;

pub use launch::{Launch, has_targets};
pub use recorder::WorkflowRunRecorder;

const MAX_PROPERTIES_BYTES: usize = 64 << 10;

pub fn new_record(id: &ServiceId) -> WorkflowRecord {
    let created = Utc::now();
    let stage = id.stage.clone();
    let service = id.service.clone();
    WorkflowRecord { number: created.timestamp_micros(), created, stage, service, ..WorkflowRecord::default() }
}

/// Formats a value for an environment variable. Text stays as it is, and anything else becomes JSON.
pub fn as_variable(value: &Value) -> String {
    value.to_text().replace('\0', " ")
}

pub fn property_variables(properties: &Map<String, Value>) -> BTreeMap<String, String> {
    properties
        .iter()
        .map(|(name, value)| (variable_name(&format!("TOWPATH_PROPERTY_{name:.100}")), as_variable(value)))
        .collect()
}

/// Builds the record of a run that a person requests, by default for the version that the stage runs. This blocks.
pub fn by_hand(
    project: &Project,
    id: &ServiceId,
    name: &str,
    version: Option<&str>,
    properties: &Map<String, Value>,
) -> Result<WorkflowRecord> {
    project.known_stage(&id.stage)?;
    project.known_service(&id.service)?;
    let version = match (version, project.placements.get(id)) {
        (Some(Version::HEAD), _) => Version::head(),
        (Some(name), _) => Version::tagged(&project.snapshot, &id.service, name)?,
        (None, Some(placement)) => placement.version.clone(),
        (None, None) => {
            return Err(Problem::new(format!("{} is not in stage {}", id.service, id.stage)).hint("name a version"));
        }
    };
    let mut variables = property_variables(properties);
    if variables.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_PROPERTIES_BYTES {
        return Err(Problem::new(format!("the properties are over the limit of {} KiB", MAX_PROPERTIES_BYTES >> 10))
            .hint("send less"));
    }
    variables.insert("TOWPATH_TASK".to_owned(), name.to_owned());
    Ok(WorkflowRecord {
        id: random_hex(5)?,
        workflow: name.to_owned(),
        version: version.name,
        commit: version.commit,
        variables,
        ..new_record(id)
    })
}
