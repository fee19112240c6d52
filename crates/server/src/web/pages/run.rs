//! One run among those of its delivery, with its evaluations and its logs; and one workflow's log in full.

use futures::future::join_all;
use serde_json::{Value, json};

use super::objections;
use crate::api::Answer;
use crate::api::outline::GetCommit;
use crate::api::records::{GetRun, LONGEST_PAGE, ListRuns};
use crate::api::workflows::{GetWorkflow, ListWorkflows, ReadLog};
use crate::web::chart::Chart;
use crate::web::visit::{Page, Visit};
use towpath_delivery::history::{Evaluation, Run, WorkflowRecord};

const EARLIER_EVALUATIONS: usize = 9;
/// Of each step, on a run's page.
const LAST_LINES: usize = 200;
const MAX_LOG_PAGES: usize = 8;

pub async fn show(visit: &Visit) -> Answer<Page> {
    let run = visit.call(GetRun { project: visit.project(), id: visit.fields.text("id") }).await?;
    let of_its_lane = ListRuns {
        project: visit.project(),
        stage: Some(run.stage.clone()),
        service: Some(run.service.clone()),
        before: Some(run.number),
        ..ListRuns::default()
    };
    let (timeline, earlier, workflows) =
        tokio::try_join!(timeline(visit, &run), visit.call(of_its_lane), workflows(visit, &run))?;
    let logs = join_all(workflows.iter().map(|workflow| log(visit, workflow, LAST_LINES))).await;
    let commit = visit.call(GetCommit { project: visit.project(), id: run.commit.clone().unwrap_or_default() }).await;
    let evaluations: Vec<Value> = evaluations_of(&run).map(|own| charted(own, &earlier.runs)).collect();
    let objections = objections::to_run(visit, &run).await;
    let mut data =
        json!({"run": run, "timeline": timeline, "evaluations": evaluations, "logs": logs, "commit": commit.ok()});
    data["objections"] = json!(objections);
    Ok(Page::new("run.html", data))
}

/// The runs that share its trigger, oldest first.
pub async fn timeline(visit: &Visit, run: &Run) -> Answer<Vec<Run>> {
    let (project, context) = (visit.project(), Some(run.context.clone()));
    let runs = visit.call(ListRuns { project, context, limit: Some(LONGEST_PAGE), ..ListRuns::default() }).await?.runs;
    Ok(runs.into_iter().rev().collect())
}

/// Those of its tasks, and the script targets that its version ran in the stage meanwhile. Oldest first.
async fn workflows(visit: &Visit, run: &Run) -> Answer<Vec<WorkflowRecord>> {
    let all = || ListWorkflows { project: visit.project(), ..ListWorkflows::default() };
    let of_tasks = ListWorkflows { run: Some(run.id.clone()), ..all() };
    let of_lane = ListWorkflows { stage: Some(run.stage.clone()), service: Some(run.service.clone()), ..all() };
    let (of_tasks, of_lane) = tokio::try_join!(visit.call(of_tasks), visit.call(of_lane))?;
    let is_meanwhile = |record: &WorkflowRecord| {
        let has_begun = record.created.timestamp() >= run.created.timestamp();
        record.is_declared
            && record.version == run.version
            && has_begun
            && run.finished.is_none_or(|end| record.created <= end)
    };
    let mut records = of_tasks.workflows;
    records.extend(of_lane.workflows.into_iter().filter(|record| record.run.is_none() && is_meanwhile(record)));
    records.sort_by_key(|record| record.number);
    Ok(records)
}

fn evaluations_of(run: &Run) -> impl DoubleEndedIterator<Item = (&Run, &Evaluation)> {
    run.tasks.iter().filter_map(move |task| Some((run, task.evaluation.as_ref()?)))
}

/// `earlier` is newest first.
fn charted(own: (&Run, &Evaluation), earlier: &[Run]) -> Value {
    let earlier = earlier.iter().flat_map(|run| evaluations_of(run).rev()).take(EARLIER_EVALUATIONS);
    let mut series: Vec<_> = std::iter::once(own).chain(earlier).collect();
    series.reverse();
    let charts: Vec<Chart> = own.1.objectives.iter().map(|objective| Chart::of(objective, &series)).collect();
    json!({"evaluation": own.1, "charts": charts})
}

async fn log(visit: &Visit, workflow: &WorkflowRecord, last_lines: usize) -> Value {
    let (mut parts, mut problems, mut after) = (Vec::new(), Vec::new(), None);
    for _ in 0..MAX_LOG_PAGES {
        match visit.call(ReadLog { project: visit.project(), id: workflow.id.clone(), after: after.take() }).await {
            Ok(page) => {
                parts.extend(page.parts);
                after = page.has_more.then_some(page.next);
            }
            Err(refusal) => problems = refusal.problems,
        }
        if after.is_none() {
            break;
        }
    }
    let parts = parts.iter().map(|part| {
        let skipped = part.lines.len().saturating_sub(last_lines);
        json!({"step": part.step, "attempt": part.attempt, "skipped": skipped, "text": part.lines[skipped..].join("\n")})
    });
    json!({"workflow": workflow, "parts": parts.collect::<Value>(), "problems": problems, "hasMore": after.is_some()})
}

pub async fn workflow(visit: &Visit) -> Answer<Page> {
    let workflow = visit.call(GetWorkflow { project: visit.project(), id: visit.fields.text("id") }).await?;
    Ok(Page::new("workflow.html", json!({"log": log(visit, &workflow, usize::MAX).await})))
}
