//! The page of pools, claims and Terraform states, and the page of one state's log.

use serde_json::json;

use crate::api::Answer;
use crate::api::infrastructure::{GetInfrastructure, ReadTerraformLog};
use crate::web::page_request::{Page, PageRequest};

pub async fn show(request: &PageRequest) -> Answer<Page> {
    Ok(Page::new("infrastructure.html", json!(request.call(GetInfrastructure { project: request.project() }).await?)))
}

pub async fn state(request: &PageRequest) -> Answer<Page> {
    let [project, namespace, name] = ["project", "namespace", "name"].map(|name| request.fields.text(name));
    Ok(Page::new("state.html", json!(request.call(ReadTerraformLog { project, namespace, name }).await?)))
}
