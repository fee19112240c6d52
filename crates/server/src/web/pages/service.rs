//! The page of one service: its state in each stage, with tabs for its versions, objects, plan and a comparison.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{approval_refusals, selected_tab};
use crate::api::board::{Board, GetBoard};
use crate::api::objects::GetObjects;
use crate::api::plans::{CompareStages, GetPlan};
use crate::api::projects::ListVersions;
use crate::api::records::{ListRuns, MAX_PAGE_LENGTH};
use crate::api::{Answer, Permission, Refusal};
use crate::web::page_request::{Page, PageRequest};
use towpath_config::Version;
use towpath_core::problem::Problem;
use towpath_delivery::history::Run;

const VERSIONS_PER_PAGE: usize = 20;
/// In a URL, this name stands for a stage's own objects, whose service name is empty.
const STAGE_ITSELF: &str = "-";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Tab {
    Versions,
    Objects,
    Plan,
    Compare,
}

fn service_named(name: String) -> String {
    if name == STAGE_ITSELF { String::new() } else { name }
}

pub async fn show(request: &PageRequest) -> Answer<Page> {
    let project = request.project();
    let service = service_named(request.fields.text("service"));
    let board = request
        .call(GetBoard { project: project.clone(), service: Some(service.clone()), ..GetBoard::default() })
        .await?;
    if board.rows.is_empty() {
        let problem = Problem::new(format!("the project has no service `{service:.100}`"));
        return Err(Refusal::new(404, problem.hint("if it was removed, the history still has its runs")));
    }
    let placed = stages_with_service(&board);
    let chosen = request.fields.optional("stage");
    let usual = placed.iter().min_by_key(|stage| !request.may(Permission::View, stage));
    let stage = chosen.clone().or(usual.cloned()).unwrap_or_default();
    let default_tab = if service.is_empty() { Tab::Objects } else { Tab::Versions };
    let tab = selected_tab(request)?.unwrap_or(default_tab);
    let content = match tab {
        Tab::Versions => versions(request, &service).await?,
        Tab::Objects => request.part(GetObjects { project, stage: stage.clone(), service: service.clone() }).await,
        Tab::Plan if placed.is_empty() => json!({}),
        Tab::Plan => request.part(GetPlan { project, stage: chosen, service: Some(service.clone()), hold: None }).await,
        Tab::Compare => comparison(request, &board, &service).await,
    };
    let approval_refusals = approval_refusals::for_board(request, &board).await;
    let mut data =
        json!({"service": service, "board": board, "placed": placed, "tab": tab, "stage": stage, "content": content});
    data["objections"] = json!(approval_refusals);
    Ok(Page::new("service.html", data))
}

/// Compares two stages. By default they are the first and the last that the user may see.
async fn comparison(request: &PageRequest, board: &Board, service: &str) -> Value {
    let mut stages: Vec<&String> =
        board.stages.iter().filter(|stage| !stage.removed && !stage.preview).map(|stage| &stage.name).collect();
    if stages.iter().any(|stage| request.may(Permission::View, stage)) {
        stages.retain(|stage| request.may(Permission::View, stage));
    }
    let from = request.fields.optional("from").or(stages.first().copied().cloned()).unwrap_or_default();
    let to = request.fields.optional("to").or(stages.last().copied().cloned()).unwrap_or_default();
    let query = CompareStages {
        project: request.project(),
        from: from.clone(),
        to: to.clone(),
        service: Some(service.to_owned()),
    };
    json!({"from": from, "to": to, "comparison": request.part(query).await})
}

fn stages_with_service(board: &Board) -> Vec<String> {
    let has_it =
        |stage: &String| board.rows.iter().any(|row| row.cells.get(stage).is_some_and(|cell| cell.status.is_some()));
    board.stages.iter().map(|stage| stage.name.clone()).filter(has_it).collect()
}

async fn versions(request: &PageRequest, service: &str) -> Answer<Value> {
    let project = request.project();
    let service = service.to_owned();
    let runs = ListRuns {
        project: project.clone(),
        service: Some(service.clone()),
        limit: Some(MAX_PAGE_LENGTH),
        ..ListRuns::default()
    };
    let (runs, versions) = tokio::join!(request.call(runs), request.call(ListVersions { project, service }));
    let (runs, problems) = runs.map_or_else(|refusal| (Vec::new(), refusal.problems), |page| (page.runs, Vec::new()));
    // A service that was removed from the repository has no versions, but may still be running.
    let versions = versions.map(|listed| listed.versions).unwrap_or_default();
    let pages = versions.len().div_ceil(VERSIONS_PER_PAGE).max(1);
    let page = request.fields.typed("page")?.unwrap_or(1).clamp(1, pages);
    let shown = versions.iter().skip((page - 1) * VERSIONS_PER_PAGE).take(VERSIONS_PER_PAGE);
    let row = |version: &Version| json!({"version": version, "runs": last_runs(&runs, &version.name)});
    Ok(json!({"versions": shown.map(row).collect::<Value>(), "page": page, "pages": pages, "problems": problems}))
}

/// Returns the version's latest run in each stage. `runs` must be sorted newest first.
fn last_runs<'a>(runs: &'a [Run], version: &str) -> BTreeMap<&'a str, &'a Run> {
    runs.iter().rev().filter(|run| run.version == version).map(|run| (run.stage.as_str(), run)).collect()
}
