//! The console's pages. Each one calls the API and hands the results to its template.

pub mod actions;
mod approval_refusals;
pub mod board;
pub mod history;
pub mod infrastructure;
pub mod run;
pub mod service;
pub mod shipyard;

use serde::de::DeserializeOwned;
use serde_json::json;

use super::links;
use super::page_request::{Page, PageRequest};
use crate::api::projects::ListProjects;
use crate::api::{Answer, Refusal};
use towpath_core::problem::Problem;

pub async fn projects(request: &PageRequest) -> Answer<Page> {
    Ok(match request.call(ListProjects {}).await?.projects.as_slice() {
        [only] => Page::Redirect(links::path(only, &[])),
        projects => Page::new("projects.html", json!({"projects": projects})),
    })
}

pub async fn unknown(_: &PageRequest) -> Answer<Page> {
    Err(no_such_page())
}

/// Reads the field `tab` as one of a page's tabs. An unknown tab is an unknown page.
fn selected_tab<Tab: DeserializeOwned>(request: &PageRequest) -> Answer<Option<Tab>> {
    let Some(name) = request.fields.get("tab") else { return Ok(None) };
    serde_json::from_value(name.into()).map(Some).map_err(|_| no_such_page())
}

fn no_such_page() -> Refusal {
    Refusal::new(404, Problem::new("there is no such page").hint("check the address, or start from the board"))
}
