//! Each page gathers what its template shows.

pub mod actions;
pub mod board;
pub mod history;
pub mod infrastructure;
mod objections;
pub mod run;
pub mod service;
pub mod shipyard;

use serde_json::json;

use super::links;
use super::visit::{Page, Visit};
use crate::api::projects::ListProjects;
use crate::api::{Answer, Refusal};
use towpath_core::problem::Problem;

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
