//! Each page gathers what its template shows.

pub mod actions;
pub mod board;
pub mod history;
pub mod infrastructure;
pub mod run;
pub mod service;
pub mod shipyard;

use std::collections::BTreeMap;

use serde_json::json;

use super::links;
use super::visit::{Page, Visit};
use crate::api::board::Board;
use crate::api::projects::ListProjects;
use crate::api::{Answer, Refusal};
use crate::history::{Run, RunState};
use crate::object::ServiceId;
use crate::problem::Problem;

/// Stands in an address for a stage's own objects, whose service has no name.
const STAGE_ITSELF: &str = "-";

fn service_named(name: String) -> String {
    if name == STAGE_ITSELF { String::new() } else { name }
}

/// Why the visitor cannot approve a run in spite of their role, by its id.
type Objections = BTreeMap<String, String>;

async fn objections_on(visit: &Visit, board: &Board) -> Objections {
    let mut objections = Objections::new();
    for matter in &board.attention.approvals {
        if let Some(run) = &matter.run
            && let Some(why) = visit.objection(&ServiceId::new(&matter.stage, &matter.service), &run.version).await
        {
            objections.insert(run.id.clone(), why);
        }
    }
    objections
}

async fn objections_to(visit: &Visit, run: &Run) -> Objections {
    if run.state != RunState::WaitingForApproval {
        return Objections::new();
    }
    visit.objection(&run.lane(), &run.version).await.map(|why| (run.id.clone(), why)).into_iter().collect()
}

pub async fn projects(visit: &Visit) -> Answer<Page> {
    Ok(match visit.call(ListProjects {}).await?.projects.as_slice() {
        [only] => Page::Redirect(links::path(only, &[])),
        projects => Page::new("projects.html", json!({"projects": projects})),
    })
}

pub async fn unknown(_: &Visit) -> Answer<Page> {
    Err(no_such_page())
}

fn no_such_page() -> Refusal {
    Refusal::new(404, Problem::new("there is no such page").hint("check the address, or start from the board"))
}
