//! Runs a task for which the repository has a workflow or a one-off. The workflow's result becomes the task's.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Stop, TaskWorker};
use crate::history::{Run, Task, TaskKind, Verdict, WorkflowRecord};
use crate::machine::{End, Outcome, Report};
use crate::workflows::{Launch, as_variable, has_targets, new_record, property_variables};
use towpath_config::{Project, Remediation, Version};
use towpath_core::object::Object;
use towpath_core::problem::Problem;
use towpath_crds::RunPhase;
use towpath_io::threads::blocking;

/// Returns the commit to read the service's files from, or `None` if the stage follows the head of the branch.
pub(super) fn commit_of(project: &Project, run: &Run) -> Option<String> {
    let follows_head =
        project.placements.get(&run.service_id()).is_some_and(|placement| placement.version.name == Version::HEAD);
    if follows_head { None } else { run.commit.clone() }
}

/// Whether the repository says how to run a task.
///
/// A file that cannot be read counts too, so that a mistake in it fails the gate instead of skipping it.
pub fn is_declared(project: &Project, run: &Run, task: &Task) -> bool {
    match task.kind() {
        TaskKind::GetAction => !matches!(
            Remediation::file(&project.snapshot, &run.service_id(), commit_of(project, run).as_deref()),
            Ok(None)
        ),
        TaskKind::Deployment | TaskKind::Evaluation | TaskKind::Release | TaskKind::Rollback | TaskKind::Approval => {
            false
        }
        TaskKind::Test | TaskKind::Action | TaskKind::Custom => {
            let record = record(project, run, task);
            (task.property("target").is_some() && has_targets(project, &record)) || Launch::exists(project, &record)
        }
    }
}

/// Returns the environment variables that the task's workflow gets.
fn variables(run: &Run, task: &Task, data: &Value) -> BTreeMap<String, String> {
    let mut properties = match task.kind() {
        // The action's data is passed in variables of its own.
        TaskKind::Action => serde_json::Map::new(),
        _ => data[&task.name].as_object().cloned().unwrap_or_default(),
    };
    properties.retain(|name, _| !["start", "end", "outputs"].contains(&name.as_str()));
    properties.extend(task.properties.clone());
    let mut variables = property_variables(&properties);
    let addresses: Vec<&str> = data.items("/deployment/deploymentURIsLocal").iter().filter_map(Value::as_str).collect();
    let address =
        addresses.iter().find(|address| address.starts_with(&format!("http://{}.", run.service))).or(addresses.first());
    let facts = [
        ("TASK", json!(task.name)),
        ("RUN", json!(run.id)),
        ("SERVICE_URL", if run.has_deployed() { json!(address) } else { Value::Null }),
        ("PROBLEM", data["problem"]["problemTitle"].clone()),
        ("ACTION", data["action"]["action"].clone()),
        ("ACTION_NAME", data["action"]["name"].clone()),
        ("ACTION_VALUE", data["action"]["value"].clone()),
    ];
    for (name, value) in facts {
        if !value.is_null() {
            variables.insert(format!("TOWPATH_{name}"), as_variable(&value));
        }
    }
    variables
}

/// Builds the record of the task's workflow. A one-off that the task names as its `target` comes first, then the
/// workflow for a remediation's action, and then the workflow with the task's name.
fn record(project: &Project, run: &Run, task: &Task) -> WorkflowRecord {
    let data = Value::from(run.data.clone());
    let mut record = WorkflowRecord {
        id: task.id.replace('-', "").chars().take(10).collect(),
        workflow: task.name.clone(),
        version: run.version.clone(),
        commit: commit_of(project, run),
        actor: run.cause.actor.clone(),
        run: Some(run.id.clone()),
        task: Some(task.id.clone()),
        variables: variables(run, task, &data),
        ..new_record(&run.service_id())
    };
    if let Some(target) = task.property("target")
        && has_targets(project, &record)
    {
        record.workflow = target;
    } else if task.kind() == TaskKind::Action {
        let workflow = format!("action-{}", data.text("/action/action"));
        let for_action = WorkflowRecord { workflow, ..record.clone() };
        if Launch::exists(project, &for_action) {
            return for_action;
        }
    }
    record
}

impl TaskWorker {
    pub(super) async fn run_workflow(&self) -> Result<Outcome, Stop> {
        let project = self.project()?;
        let run = self.run.clone();
        let task = self.task.clone();
        let recorder = &self.shared.recorder;
        let wanted = blocking(move || record(&project, &run, &task)).await?;
        let mut changes = recorder.record_changes.subscribe();
        recorder.start(&wanted).await?;
        self.report(Report::Workflow(wanted.id.clone()));
        let mut last_note = String::new();
        let status = loop {
            changes.mark_unchanged();
            let gone = || Problem::new("the record of its workflow is gone").transient();
            let status = self.shared.history.workflow(&wanted.id).await?.ok_or_else(gone)?.status;
            if status.phase.has_ended() {
                break status;
            }
            if last_note != status.explanation() {
                status.explanation().clone_into(&mut last_note);
                self.note(last_note.clone());
            }
            let _ = changes.changed().await;
        };
        let last_attempts = || status.steps.iter().filter_map(|step| step.attempts.last());
        let outputs: BTreeMap<&String, &String> = last_attempts().flat_map(|attempt| &attempt.outputs).collect();
        let says = |word: &str| {
            last_attempts().any(|attempt| attempt.outputs.get("result").is_some_and(|result| result.trim() == word))
        };
        let (result, message) = match status.phase {
            RunPhase::Succeeded if says("warning") => (Verdict::Warning, "a step has put out result=warning"),
            RunPhase::Succeeded => (Verdict::Pass, status.message.as_str()),
            _ => (Verdict::Fail, status.message.as_str()),
        };
        let data = json!({"start": status.started_at, "end": status.finished_at, "outputs": outputs});
        Ok(Outcome { data, ..Outcome::new(End::With(result), format!("{message} (`towpath logs {}`)", wanted.id)) })
    }
}
