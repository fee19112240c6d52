//! Shows runs and their tasks, and follows them as they go.

use std::collections::HashMap;
use std::time::Duration;

use anstyle::Style;

use super::output::{self, BOLD, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use super::retry;
use super::table::{self, Row};
use towpath_core::problem::Problem;
use towpath_core::wording::figure;
use towpath_delivery::history::{Evaluation, ObjectiveResult, Run, RunState, Target, Task, TaskState, Verdict};
use towpath_server::api::records::{ListRuns, MAX_PAGE_LENGTH};
use towpath_server::client::Client;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

fn verdict(result: Verdict) -> (Style, String) {
    let style = match result {
        Verdict::Pass => GREEN,
        Verdict::Warning => YELLOW,
        Verdict::Fail => RED,
    };
    (style, result.to_string())
}

pub fn state(run: &Run) -> (Style, String) {
    let (style, word) = match (run.state, run.result) {
        (RunState::TimedOut, _) => (RED, "timed out"),
        (RunState::Finished, _)
            if run.tasks.iter().all(|task| task.state == TaskState::Skipped) && !run.tasks.is_empty() =>
        {
            (DIM, "skipped")
        }
        (_, Some(result)) => return verdict(result),
        (RunState::Aborted, _) => (DIM, "aborted"),
        (RunState::WaitingForApproval, _) => (YELLOW, "needs approval"),
        (RunState::WaitingForUpstream, _) => (PLAIN, "waiting"),
        (RunState::WaitingForMerge, _) => (YELLOW, "needs merge"),
        (RunState::Finished, _) => (PLAIN, "by hand"),
        (RunState::Frozen, _) => (YELLOW, "frozen"),
        (RunState::Paused, _) => (YELLOW, "paused"),
        (RunState::Queued, _) => (PLAIN, "queued"),
        _ => (PLAIN, "running"),
    };
    (style, word.to_owned())
}

pub fn task_state(task: &Task) -> (Style, String) {
    let (style, word) = match (task.state, task.result) {
        (TaskState::TimedOut, _) => (RED, "timed out"),
        (_, Some(result)) => return verdict(result),
        (TaskState::Skipped, _) => (YELLOW, "skipped"),
        (TaskState::Aborted, _) => (DIM, "aborted"),
        (TaskState::Running, _) => (PLAIN, "running"),
        _ => (DIM, "not started"),
    };
    (style, word.to_owned())
}

pub fn one_line(run: &Run) -> String {
    let (style, word) = state(run);
    let about = format!("{} {} in {} ({} {})", run.service, run.version, run.stage, run.sequence, run.id);
    format!("{}: {}", paint(PLAIN, about), with_message(style, &word, &run.message))
}

fn with_message(style: Style, word: &str, message: &str) -> String {
    paint(style, word) + &if message.is_empty() { String::new() } else { paint(PLAIN, format!(": {message}")) }
}

pub fn evaluation_lines(evaluation: &Evaluation) -> Vec<String> {
    let row = |objective: &ObjectiveResult| {
        let name = objective.title().to_owned() + if objective.key { " (key)" } else { "" };
        let cells = [
            Some(name),
            objective.value.map(figure),
            Target::describe(&objective.pass),
            Target::describe(&objective.warning),
            objective.baseline.map(figure),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".to_owned()));
        let result = objective.result.map_or((DIM, "info".to_owned()), verdict);
        cells
            .into_iter()
            .map(|cell| (PLAIN, cell))
            .chain([result, (DIM, objective.problem.clone().unwrap_or_default())])
            .collect()
    };
    let header = table::header(&["OBJECTIVE", "VALUE", "PASS", "WARNING", "BASELINE", "RESULT", ""]);
    let rows: Vec<Row> = std::iter::once(header).chain(evaluation.objectives.iter().map(row)).collect();
    table::lines(&rows).into_iter().map(|line| format!("    {line}")).collect()
}

/// Shows each change on stderr until `is_enough` holds for all of the context's runs, and returns them, oldest first.
pub async fn follow(
    client: &Client,
    context: &str,
    is_enough: impl Fn(&Run) -> bool,
) -> Result<Vec<Run>, Vec<Problem>> {
    let mut query = ListRuns {
        project: client.project.clone(),
        context: Some(context.to_owned()),
        limit: Some(MAX_PAGE_LENGTH),
        ..ListRuns::default()
    };
    let mut shown = HashMap::new();
    let mut runs = Vec::new();
    loop {
        let page = retry::while_transient(async || client.call(&query).await).await?;
        runs.extend(page.runs);
        query.before = page.next;
        if query.before.is_some() {
            continue;
        }
        runs.reverse();
        for (key, lines) in runs.iter().flat_map(progress) {
            if shown.insert(key, lines.clone()).as_ref() != Some(&lines) {
                for line in &lines {
                    output::stderr_line(line);
                }
            }
        }
        if runs.iter().all(&is_enough) {
            return Ok(runs);
        }
        runs.clear();
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Returns the lines to show, by task or run id, for each task that has begun and for a run that waits between tasks.
fn progress(run: &Run) -> Vec<(String, Vec<String>)> {
    let line = |name: &str, (style, word): (Style, String), message: &str| {
        format!("{} {} {}", paint(BOLD, &run.stage), paint(PLAIN, name), with_message(style, &word, message))
    };
    let of_task = |task: &Task| {
        let details = task.evaluation.iter().flat_map(evaluation_lines);
        (task.id.clone(), std::iter::once(line(&task.name, task_state(task), &task.message)).chain(details).collect())
    };
    let has_news =
        |task: &&Task| task.finished.is_some() || (task.state == TaskState::Running && !task.message.is_empty());
    let mut all: Vec<(String, Vec<String>)> = run.tasks.iter().filter(has_news).map(of_task).collect();
    if run.is_open() && run.running_task().is_none() {
        all.push((run.id.clone(), vec![line(&run.sequence, state(run), &run.message)]));
    }
    all
}
