//! What has happened: runs, workflows, events and commits.

use serde_json::json;

use super::no_such_page;
use crate::api::Answer;
use crate::api::outline::GetCommit;
use crate::api::records::{ListEvents, ListRuns};
use crate::api::workflows::ListWorkflows;
use crate::web::visit::{Page, Visit};

pub async fn show(visit: &Visit) -> Answer<Page> {
    let (project, fields) = (visit.project(), &visit.fields);
    let [stage, service, version] = ["stage", "service", "version"].map(|name| fields.optional(name));
    let (open, before, tab) =
        (fields.get("open").is_some(), fields.typed("before")?, fields.get("tab").unwrap_or("runs"));
    let content = match tab {
        "runs" => {
            json!(visit.call(ListRuns { project, stage, service, version, open, before, ..Default::default() }).await?)
        }
        "workflows" => {
            json!(visit.call(ListWorkflows { project, stage, service, open, before, ..Default::default() }).await?)
        }
        "events" => json!(visit.call(ListEvents { project, before, limit: None }).await?),
        _ => return Err(no_such_page()),
    };
    Ok(Page::new("history.html", json!({"tab": tab, "content": content})))
}

pub async fn commit(visit: &Visit) -> Answer<Page> {
    let commit = visit.call(GetCommit { project: visit.project(), id: visit.fields.text("id") }).await?;
    Ok(Page::new("commit.html", json!({"commit": commit})))
}
