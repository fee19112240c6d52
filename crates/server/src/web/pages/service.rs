//! One service: how it stands in each stage, and one of its versions, its objects, its plan and a comparison.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{no_such_page, objections};
use crate::api::board::{Board, GetBoard};
use crate::api::objects::GetObjects;
use crate::api::plans::{CompareStages, GetPlan};
use crate::api::projects::ListVersions;
use crate::api::records::{LONGEST_PAGE, ListRuns};
use crate::api::{Answer, Permission, Refusal};
use crate::web::visit::{Page, Visit};
use towpath_config::Version;
use towpath_core::problem::Problem;
use towpath_delivery::history::Run;

const VERSIONS_A_PAGE: usize = 20;
/// Stands in an address for a stage's own objects, whose service has no name.
const STAGE_ITSELF: &str = "-";

fn service_named(name: String) -> String {
    if name == STAGE_ITSELF { String::new() } else { name }
}

pub async fn show(visit: &Visit) -> Answer<Page> {
    let (project, service) = (visit.project(), service_named(visit.fields.text("service")));
    let board = visit
        .call(GetBoard { project: project.clone(), service: Some(service.clone()), ..GetBoard::default() })
        .await?;
    if board.rows.is_empty() {
        let problem = Problem::new(format!("the project has no service `{service:.100}`"));
        return Err(Refusal::new(404, problem.hint("if it was removed, the history still has its runs")));
    }
    let (placed, chosen) = (stages_with_it(&board), visit.fields.optional("stage"));
    let usual = placed.iter().min_by_key(|stage| !visit.may(Permission::View, stage));
    let stage = chosen.clone().or(usual.cloned()).unwrap_or_default();
    let tab = visit.fields.get("tab").unwrap_or(if service.is_empty() { "objects" } else { "versions" });
    let content = match tab {
        "versions" => versions(visit, &service).await?,
        "objects" => visit.part(GetObjects { project, stage: stage.clone(), service: service.clone() }).await,
        "plan" if placed.is_empty() => json!({}),
        "plan" => visit.part(GetPlan { project, stage: chosen, service: Some(service.clone()), hold: None }).await,
        "compare" => {
            let mut stages: Vec<&String> =
                board.stages.iter().filter(|stage| !stage.removed && !stage.preview).map(|stage| &stage.name).collect();
            if stages.iter().any(|stage| visit.may(Permission::View, stage)) {
                stages.retain(|stage| visit.may(Permission::View, stage));
            }
            let side =
                |name, default: Option<&&String>| visit.fields.optional(name).or(default.map(|name| (*name).clone()));
            let (from, to) =
                (side("from", stages.first()).unwrap_or_default(), side("to", stages.last()).unwrap_or_default());
            let query = CompareStages { project, from: from.clone(), to: to.clone(), service: Some(service.clone()) };
            json!({"from": from, "to": to, "comparison": visit.part(query).await})
        }
        _ => return Err(no_such_page()),
    };
    let objections = objections::on_board(visit, &board).await;
    let mut data =
        json!({"service": service, "board": board, "placed": placed, "tab": tab, "stage": stage, "content": content});
    data["objections"] = json!(objections);
    Ok(Page::new("service.html", data))
}

fn stages_with_it(board: &Board) -> Vec<String> {
    let has_it =
        |stage: &String| board.rows.iter().any(|row| row.cells.get(stage).is_some_and(|cell| cell.status.is_some()));
    board.stages.iter().map(|stage| stage.name.clone()).filter(has_it).collect()
}

async fn versions(visit: &Visit, service: &str) -> Answer<Value> {
    let (project, service) = (visit.project(), service.to_owned());
    let runs = ListRuns {
        project: project.clone(),
        service: Some(service.clone()),
        limit: Some(LONGEST_PAGE),
        ..ListRuns::default()
    };
    let (runs, versions) = tokio::join!(visit.call(runs), visit.call(ListVersions { project, service }));
    let (runs, problems) = runs.map_or_else(|refusal| (Vec::new(), refusal.problems), |page| (page.runs, Vec::new()));
    // One that has left the repository has none, and may still be running.
    let versions = versions.map(|listed| listed.versions).unwrap_or_default();
    let pages = versions.len().div_ceil(VERSIONS_A_PAGE).max(1);
    let page = visit.fields.typed("page")?.unwrap_or(1).clamp(1, pages);
    let shown = versions.iter().skip((page - 1) * VERSIONS_A_PAGE).take(VERSIONS_A_PAGE);
    let row = |version: &Version| json!({"version": version, "runs": last_runs(&runs, &version.name)});
    Ok(json!({"versions": shown.map(row).collect::<Value>(), "page": page, "pages": pages, "problems": problems}))
}

/// By stage. `runs` is newest first.
fn last_runs<'a>(runs: &'a [Run], version: &str) -> BTreeMap<&'a str, &'a Run> {
    runs.iter().rev().filter(|run| run.version == version).map(|run| (run.stage.as_str(), run)).collect()
}
