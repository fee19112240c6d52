//! Finds the tasks of a shipyard that nothing in the repository can run, since those fail a delivery.

use super::OWN_TASKS;
use super::unreachable::unreachable_sequences;
use crate::{Placement, Project, Remediation, Task, View, Workflow};
use towpath_core::problem::{Location, Problem, Severity};
use towpath_core::wording::list;
use towpath_core::yaml::Node;
use towpath_git::CONFIG_FOLDER;

/// Returns one problem for each such task, naming the services among `at_head` for which it would fail, and one for
/// each sequence whose tasks never run because it cannot start.
pub fn unrunnable_tasks(project: &Project, at_head: &[&Placement]) -> Vec<Problem> {
    let mut problems = unreachable_sequences(project, at_head);
    for (stage, sequence) in project.shipyard.sequences() {
        for (index, task) in sequence.tasks.iter().enumerate() {
            let is_own = task.name != "get-action" && OWN_TASKS.contains(&task.name.as_str());
            if is_own || project.executors.iter().flatten().any(|name| *name == task.name) {
                continue;
            }
            let services: Vec<&str> = at_head
                .iter()
                .filter(|placement| placement.id.stage == stage && !is_declared(project, placement, task))
                .map(|placement| placement.id.service.as_str())
                .collect();
            if services.is_empty() {
                continue;
            }
            let problem = describe(project, &task.name, stage, &services);
            problems.push(match locate_in_sequence(project, stage, &sequence.name, "tasks", index) {
                Some(location) => problem.at(location),
                None => problem,
            });
        }
    }
    problems
}

/// Returns whether the repository says how to run the task. A file that cannot be read counts, since it has a problem
/// of its own.
fn is_declared(project: &Project, placement: &Placement, task: &Task) -> bool {
    if task.name == "get-action" {
        return !matches!(Remediation::file(&project.snapshot, &placement.id, None), Ok(None));
    }
    if placement.inputs.is_err() {
        return true;
    }
    let mut names = Workflow::names(&project.snapshot, &placement.id, None);
    if let Some(service) = placement.targets() {
        if task.properties.as_ref().is_some_and(|properties| properties.get("target").is_some()) {
            return true;
        }
        for target in service.bundle.targets() {
            names.extend(target.strip_prefix("one-offs/").map(str::to_owned));
        }
    }
    names.contains(&task.name) || (task.name == "action" && names.iter().any(|name| name.starts_with("action-")))
}

fn describe(project: &Project, task: &str, stage: &str, services: &[&str]) -> Problem {
    let services = list(services, 5);
    let file = if task == "get-action" { "remediation.yaml".to_owned() } else { format!("workflows/{task}.yaml") };
    let hint = format!(
        "add {file}, list `{task}` under `executors` in project.yaml if an outside executor answers it, or remove it"
    );
    let message = format!("nothing can run the task `{task}` in {stage} for {services}, so it will fail");
    // Only a server knows which executors have polled it, and only for `test` does the list overrule that.
    if task == "test" && project.executors.is_some() {
        return Problem::new(message).hint(hint);
    }
    let message = format!("{message} unless an outside executor polls for it");
    Problem { severity: Severity::Warning, ..Problem::new(message).hint(hint) }
}

/// Finds the line of one item in a sequence's list `key`.
pub(super) fn locate_in_sequence(
    project: &Project,
    stage: &str,
    sequence: &str,
    key: &str,
    index: usize,
) -> Option<Location> {
    fn named<'a>(nodes: &'a [Node], name: &str) -> Option<&'a Node> {
        nodes.iter().find(|node| node.get("name").and_then(Node::as_typed) == Some(name))
    }
    let source = View::new(&project.snapshot, None).yaml_file(CONFIG_FOLDER, "shipyard").ok()??;
    let file = source.text().ok()?;
    let root = file.document().ok()??;
    let stage = named(root.get("spec")?.list("stages"), stage)?;
    let sequence = named(stage.list("sequences"), sequence)?;
    Some(file.locate(sequence.list(key).get(index)?))
}
