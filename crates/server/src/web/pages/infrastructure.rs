//! Pools, claims and Terraform states.

use serde_json::json;

use crate::api::Answer;
use crate::api::infrastructure::{GetInfrastructure, ReadTerraformLog};
use crate::web::visit::{Page, Visit};

pub async fn show(visit: &Visit) -> Answer<Page> {
    Ok(Page::new("infrastructure.html", json!(visit.call(GetInfrastructure { project: visit.project() }).await?)))
}

pub async fn state(visit: &Visit) -> Answer<Page> {
    let [project, namespace, name] = ["project", "namespace", "name"].map(|name| visit.fields.text(name));
    Ok(Page::new("state.html", json!(visit.call(ReadTerraformLog { project, namespace, name }).await?)))
}
