//! The history page, with its tabs for runs, workflows and events, and the page of one commit.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::selected_tab;
use crate::api::Answer;
use crate::api::outline::GetCommit;
use crate::api::records::{ListEvents, ListRuns};
use crate::api::workflows::ListWorkflows;
use crate::web::page_request::{Page, PageRequest};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Tab {
    #[default]
    Runs,
    Workflows,
    Events,
}

pub async fn show(request: &PageRequest) -> Answer<Page> {
    let project = request.project();
    let fields = &request.fields;
    let [stage, service, version] = ["stage", "service", "version"].map(|name| fields.optional(name));
    let open = fields.get("open").is_some();
    let before = fields.typed("before")?;
    let tab: Tab = selected_tab(request)?.unwrap_or_default();
    let content = match tab {
        Tab::Runs => {
            json!(
                request.call(ListRuns { project, stage, service, version, open, before, ..Default::default() }).await?
            )
        }
        Tab::Workflows => {
            json!(request.call(ListWorkflows { project, stage, service, open, before, ..Default::default() }).await?)
        }
        Tab::Events => json!(request.call(ListEvents { project, before, limit: None }).await?),
    };
    Ok(Page::new("history.html", json!({"tab": tab, "content": content})))
}

pub async fn commit(request: &PageRequest) -> Answer<Page> {
    let commit = request.call(GetCommit { project: request.project(), id: request.fields.text("id") }).await?;
    Ok(Page::new("commit.html", json!({"commit": commit})))
}
