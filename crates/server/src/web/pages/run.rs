//! The page of one run, with its related runs, evaluations and logs, and the page of one workflow's whole log.

use futures::future::join_all;
use serde_json::{Value, json};

use super::approval_refusals;
use crate::api::Answer;
use crate::api::outline::GetCommit;
use crate::api::records::{GetRun, ListRuns, MAX_PAGE_LENGTH};
use crate::api::workflows::{GetWorkflow, ListWorkflows, ReadLog};
use crate::web::chart::Chart;
use crate::web::page_request::{Page, PageRequest};
use towpath_delivery::history::{Evaluation, Run, WorkflowRecord};

const EARLIER_EVALUATIONS: usize = 9;
/// A run's page shows this many of each step's last lines.
const LAST_LINES: usize = 200;
const MAX_LOG_PAGES: usize = 8;

pub async fn show(request: &PageRequest) -> Answer<Page> {
    let run = request.call(GetRun { project: request.project(), id: request.fields.text("id") }).await?;
    let earlier_in_stage = ListRuns {
        project: request.project(),
        stage: Some(run.stage.clone()),
        service: Some(run.service.clone()),
        before: Some(run.number),
        ..ListRuns::default()
    };
    let (timeline, earlier, workflows) =
        tokio::try_join!(timeline(request, &run), request.call(earlier_in_stage), workflows(request, &run))?;
    let logs = join_all(workflows.iter().map(|workflow| log(request, workflow, LAST_LINES))).await;
    let commit =
        request.call(GetCommit { project: request.project(), id: run.commit.clone().unwrap_or_default() }).await;
    let evaluations: Vec<Value> = evaluations_of(&run).map(|own| charted(own, &earlier.runs)).collect();
    let approval_refusals = approval_refusals::for_run(request, &run).await;
    let mut data =
        json!({"run": run, "timeline": timeline, "evaluations": evaluations, "logs": logs, "commit": commit.ok()});
    data["objections"] = json!(approval_refusals);
    Ok(Page::new("run.html", data))
}

/// Returns the runs that have the same context as this one, oldest first.
pub async fn timeline(request: &PageRequest, run: &Run) -> Answer<Vec<Run>> {
    let project = request.project();
    let context = Some(run.context.clone());
    let runs =
        request.call(ListRuns { project, context, limit: Some(MAX_PAGE_LENGTH), ..ListRuns::default() }).await?.runs;
    Ok(runs.into_iter().rev().collect())
}

/// Returns the workflows of the run's tasks, and the script targets that its version ran meanwhile, oldest first.
async fn workflows(request: &PageRequest, run: &Run) -> Answer<Vec<WorkflowRecord>> {
    let all = || ListWorkflows { project: request.project(), ..ListWorkflows::default() };
    let of_tasks = ListWorkflows { run: Some(run.id.clone()), ..all() };
    let of_service = ListWorkflows { stage: Some(run.stage.clone()), service: Some(run.service.clone()), ..all() };
    let (of_tasks, of_service) = tokio::try_join!(request.call(of_tasks), request.call(of_service))?;
    let is_meanwhile = |record: &WorkflowRecord| {
        let has_begun = record.created.timestamp() >= run.created.timestamp();
        record.is_declared
            && record.version == run.version
            && has_begun
            && run.finished.is_none_or(|end| record.created <= end)
    };
    let mut records = of_tasks.workflows;
    records.extend(of_service.workflows.into_iter().filter(|record| record.run.is_none() && is_meanwhile(record)));
    records.sort_by_key(|record| record.number);
    Ok(records)
}

fn evaluations_of(run: &Run) -> impl DoubleEndedIterator<Item = (&Run, &Evaluation)> {
    run.tasks.iter().filter_map(move |task| Some((run, task.evaluation.as_ref()?)))
}

/// Charts each objective of an evaluation against earlier evaluations. `earlier` must be sorted newest first.
fn charted(own: (&Run, &Evaluation), earlier: &[Run]) -> Value {
    let earlier = earlier.iter().flat_map(|run| evaluations_of(run).rev()).take(EARLIER_EVALUATIONS);
    let mut series: Vec<_> = std::iter::once(own).chain(earlier).collect();
    series.reverse();
    let charts: Vec<Chart> = own.1.objectives.iter().map(|objective| Chart::of(objective, &series)).collect();
    json!({"evaluation": own.1, "charts": charts})
}

async fn log(request: &PageRequest, workflow: &WorkflowRecord, last_lines: usize) -> Value {
    let mut parts = Vec::new();
    let mut problems = Vec::new();
    let mut after = None;
    for _ in 0..MAX_LOG_PAGES {
        match request.call(ReadLog { project: request.project(), id: workflow.id.clone(), after: after.take() }).await {
            Ok(page) => {
                parts.extend(page.parts);
                after = if page.has_more { Some(page.next) } else { None };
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

pub async fn workflow(request: &PageRequest) -> Answer<Page> {
    let workflow = request.call(GetWorkflow { project: request.project(), id: request.fields.text("id") }).await?;
    Ok(Page::new("workflow.html", json!({"log": log(request, &workflow, usize::MAX).await})))
}
