//! Checks the files that only tasks read, which no render would show to be wrong.

use std::collections::BTreeSet;

use super::workflow::{OWN_TASKS, task_of};
use super::{Project, Remediation, View, Workflow};
use towpath_core::problem::Problem;
use towpath_git::CONFIG_FOLDER;

/// Checks the workflows and the `remediation.yaml` files at the head.
pub fn task_file_problems(project: &Project) -> Vec<Problem> {
    let view = View::new(&project.snapshot, None);
    let tasks: BTreeSet<&str> =
        project.shipyard.sequences().flat_map(|(_, sequence)| &sequence.tasks).map(|task| task.name.as_str()).collect();
    let mut problems = Vec::new();
    for file in view.readable_files(CONFIG_FOLDER) {
        let names: Vec<&str> = file.path.split('/').skip(1).collect();
        let rest = match names[..] {
            ["services", _, "stages", _, ref rest @ ..] => rest,
            ["stages", _, "workflows", _] | ["stages", _, _] => &names[2..],
            ["stages", _, _, ref rest @ ..] | ["services", _, ref rest @ ..] | ["base", ref rest @ ..] => rest,
            ["workflows", ..] => &names[..],
            _ => continue,
        };
        match (rest, rest.last().and_then(|name| task_of(name))) {
            (["workflows", _], Some(task)) => {
                problems.extend(Workflow::read(&file).err().into_iter().flatten());
                problems.extend(why_unused(task, &tasks).map(|problem| problem.in_file(&file.path)));
            }
            ([_], Some("remediation")) => {
                Remediation::read(&file, &mut problems);
            }
            _ => {}
        }
    }
    problems
}

/// Warns of a workflow that was probably meant for a task but will not run for it. A workflow that no task names is
/// still good for `workflow run`, but a misspelt name would leave a gate open.
fn why_unused(name: &str, tasks: &BTreeSet<&str>) -> Option<Problem> {
    if OWN_TASKS.contains(&name) {
        return Some(
            Problem::warning(format!("no workflow runs the task `{name}`"))
                .hint("give it another name, and add that task to the shipyard"),
        );
    }
    if tasks.contains(name) {
        return None;
    }
    let near = tasks.iter().find(|task| strsim::osa_distance(task, &name.to_lowercase()) <= 1)?;
    Some(Problem::warning(format!("the shipyard has no task `{name}`")).hint(format!("did you mean `{near}`?")))
}
