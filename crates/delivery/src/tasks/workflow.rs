//! Any task that the repository has a workflow or a one-off for. That one's result is the task's.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Stop, TaskWorker};
use crate::history::{Run, Task, Verdict, WorkflowRecord};
use crate::machine::{End, Outcome, Report};
use crate::workflows::{Launch, as_variable, has_targets, new_record, property_variables};
use towpath_config::workflow::OWN_TASKS;
use towpath_config::{Project, Remediation, Version};
use towpath_core::object::Object;
use towpath_core::problem::Problem;
use towpath_crds::RunPhase;
use towpath_io::threads::blocking;

/// Where the stage follows the head, so do the service's files.
pub(super) fn commit_of(project: &Project, run: &Run) -> Option<String> {
    let follows_head =
        project.placements.get(&run.service_id()).is_some_and(|placement| placement.version.name == Version::HEAD);
    run.commit.clone().filter(|_| !follows_head)
}

/// A file that cannot be read counts too, so that a mistake in it fails the gate instead of skipping it.
pub fn is_declared(project: &Project, run: &Run, task: &Task) -> bool {
    match task.name.as_str() {
        "get-action" => !matches!(
            Remediation::file(&project.snapshot, &run.service_id(), commit_of(project, run).as_deref()),
            Ok(None)
        ),
        name if OWN_TASKS.contains(&name) => false,
        _ => {
            let record = record(project, run, task);
            (task.property("target").is_some() && has_targets(project, &record)) || Launch::exists(project, &record)
        }
    }
}

fn record(project: &Project, run: &Run, task: &Task) -> WorkflowRecord {
    let data = Value::from(run.data.clone());
    let mut properties = data[&task.name].as_object().cloned().filter(|_| task.name != "action").unwrap_or_default();
    properties.retain(|name, _| !["start", "end", "outputs"].contains(&name.as_str()));
    properties.extend(task.properties.clone());
    let mut variables = property_variables(&properties);
    let addresses: Vec<&str> = data.items("/deployment/deploymentURIsLocal").iter().filter_map(Value::as_str).collect();
    let address =
        addresses.iter().find(|address| address.starts_with(&format!("http://{}.", run.service))).or(addresses.first());
    let facts = [
        ("TASK", json!(task.name)),
        ("RUN", json!(run.id)),
        ("SERVICE_URL", json!(address.filter(|_| run.has_deployed()))),
        ("PROBLEM", data["problem"]["problemTitle"].clone()),
        ("ACTION", data["action"]["action"].clone()),
        ("ACTION_NAME", data["action"]["name"].clone()),
        ("ACTION_VALUE", data["action"]["value"].clone()),
    ];
    variables.extend(
        facts
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (format!("TOWPATH_{name}"), as_variable(&value))),
    );
    let mut record = WorkflowRecord {
        id: task.id.replace('-', "").chars().take(10).collect(),
        workflow: task.name.clone(),
        version: run.version.clone(),
        commit: commit_of(project, run),
        actor: run.cause.actor.clone(),
        run: Some(run.id.clone()),
        task: Some(task.id.clone()),
        variables,
        ..new_record(&run.service_id())
    };
    let of_action = (task.name == "action").then(|| format!("action-{}", data.text("/action/action")));
    let one_off = task.property("target").filter(|_| has_targets(project, &record));
    let special =
        of_action.filter(|name| Launch::exists(project, &WorkflowRecord { workflow: name.clone(), ..record.clone() }));
    record.workflow = one_off.or(special).unwrap_or(record.workflow);
    record
}

impl TaskWorker {
    pub(super) async fn run_workflow(&self) -> Result<Outcome, Stop> {
        let (project, run, task, recorder) =
            (self.project()?, self.run.clone(), self.task.clone(), &self.shared.recorder);
        let wanted = blocking(move || record(&project, &run, &task)).await?;
        let mut news = recorder.news.subscribe();
        recorder.start(&wanted).await?;
        self.report(Report::Workflow(wanted.id.clone()));
        let mut said = String::new();
        let status = loop {
            news.mark_unchanged();
            let gone = || Problem::new("the record of its workflow is gone").transient();
            let status = self.shared.history.workflow(&wanted.id).await?.ok_or_else(gone)?.status;
            if status.phase.has_ended() {
                break status;
            } else if said != status.explanation() {
                status.explanation().clone_into(&mut said);
                self.note(said.clone());
            }
            let _ = news.changed().await;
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
