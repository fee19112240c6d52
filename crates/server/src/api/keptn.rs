//! The routes of Keptn that its executors and scripts use.

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::deliveries::{Affected, ControlRuns};
use super::projects::UpdateProject;
use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route};
use towpath_core::object::Object;
use towpath_core::problem::Problem;
use towpath_delivery::authoring::Updated;
use towpath_delivery::cloudevents::{CloudEvent, Meaning, task_of};
use towpath_delivery::{Control, DeliveryState};

const LONGEST_SOURCE: usize = 200;

/// Trigger a sequence, or answer a task, with one of Keptn's CloudEvents.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SendEvent(CloudEvent);

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EventContext {
    keptn_context: String,
}

impl Operation for SendEvent {
    type Output = EventContext;

    fn route() -> Route {
        // An approver may answer an approval, so each kind of event has its own check.
        Route::new(Method::POST, "/api/v1/event", Permission::View).checking_stages()
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<EventContext> {
        let event = self.0;
        let meaning = event.meaning(&caller.name).map_err(|problem| Refusal::new(400, problem))?;
        let project = match event.data.text("/project") {
            "" => api.only_project().await?,
            name => api.project(name).await?,
        };
        if matches!(meaning, Meaning::Invalidation) {
            caller.require(Permission::Deploy, None)?;
        }
        let keptn_context = match meaning {
            Meaning::Trigger(order) => api.order(order, &caller).await?.context,
            Meaning::Invalidation if api.history(&project.name).await?.invalidate(&event.triggeredid).await? => {
                event.shkeptncontext
            }
            Meaning::Invalidation => {
                Err(Problem::new("no evaluation has that id").hint("set `triggeredid` to the id of its task"))?
            }
            Meaning::Answer { task, answer } => {
                let permission = if task == "approval" { Permission::Approve } else { Permission::Deploy };
                caller.require_somewhere(permission)?;
                let id = event.triggeredid.clone();
                let find = move |desk: &mut DeliveryState| {
                    Ok(desk.open_runs().find(|run| run.tasks.iter().any(|task| task.id == id)).cloned())
                };
                let mut decider = (task == "approval").then(|| caller.as_decider());
                if let Some(run) = api.delivery.ask(find).await? {
                    caller.require(permission, Some(&run.stage))?;
                    if task == "approval" && !answer.is_failure() {
                        decider = Some(api.check_approver(&caller, &run.lane(), &run.version).await?);
                    }
                }
                let source = Some(format!("{:.LONGEST_SOURCE$}", event.source)).filter(|source| !source.is_empty());
                let source = match source {
                    Some(source) if task == "approval" => format!("{} through {source}", caller.name),
                    source => source.unwrap_or(caller.name),
                };
                if let Some(decider) = &mut decider {
                    decider.approver.name.clone_from(&source);
                }
                let answer = move |desk: &mut DeliveryState| {
                    desk.answer(&event.triggeredid, (&task, &event.shkeptncontext), &source, decider.as_ref(), answer)
                };
                api.delivery.ask(answer).await?
            }
        };
        Ok(EventContext { keptn_context })
    }
}

/// List the `triggered` events of the open tasks of one type. Asking for `test` tells the server that it has an executor.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListOpenTasks {
    /// `sh.keptn.event.TASK.triggered`
    event_type: String,
    project: Option<String>,
    stage: Option<String>,
    service: Option<String>,
    #[serde(rename = "eventID")]
    event_id: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OpenTasks {
    events: Vec<CloudEvent>,
    total_count: usize,
    page_size: usize,
    /// Always `0`: one page holds them all.
    next_page_key: String,
}

impl Operation for ListOpenTasks {
    type Output = OpenTasks;

    fn route() -> Route {
        Route::new(Method::GET, "/api/controlPlane/v1/event/triggered/{eventType}", Permission::Deploy)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<OpenTasks> {
        let unknown =
            || Refusal::new(400, Problem::new("that is no task's type").hint("write sh.keptn.event.TASK.triggered"));
        let task = task_of(&self.event_type).ok_or_else(unknown)?.to_owned();
        let list = move |desk: &mut DeliveryState| {
            let fits = |wanted: &Option<String>, found: &str| {
                wanted.as_deref().is_none_or(|wanted| wanted.is_empty() || wanted == found)
            };
            let project = desk.project().name.clone();
            if !fits(&self.project, &project) {
                return Ok(Vec::new());
            }
            desk.note_executor(&task);
            let runs =
                desk.open_runs().filter(|run| fits(&self.stage, &run.stage) && fits(&self.service, &run.service));
            let events = runs.filter_map(|run| CloudEvent::triggered(&project, run));
            Ok(events.filter(|event| event.kind == self.event_type && fits(&self.event_id, &event.id)).collect())
        };
        let events: Vec<CloudEvent> = api.delivery.ask(list).await?;
        Ok(OpenTasks { total_count: events.len(), page_size: events.len(), next_page_key: "0".to_owned(), events })
    }
}

/// Replace the shipyard, as Keptn's own route does. Unlike there, stages may come and go.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UpdateKeptnProject {
    name: String,
    /// In base64.
    shipyard: String,
}

impl Operation for UpdateKeptnProject {
    type Output = Updated;

    fn route() -> Route {
        Route { success: 201, ..Route::new(Method::PUT, "/api/controlPlane/v1/project", Permission::Admin) }
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Updated> {
        UpdateProject { project: self.name, shipyard: self.shipyard }.run(api, caller).await
    }
}

/// Pause, resume or abort the open runs of a context.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlKeptnSequence {
    project: String,
    keptn_context: String,
    state: Control,
    stage: Option<String>,
}

impl Operation for ControlKeptnSequence {
    type Output = Affected;

    fn route() -> Route {
        Route::new(Method::POST, "/api/controlPlane/v1/sequence/{project}/{keptnContext}/control", Permission::Deploy)
            .checking_stages()
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Affected> {
        let (id, stage) = (Some(self.keptn_context), self.stage.filter(|stage| !stage.is_empty()));
        ControlRuns { project: self.project, action: self.state, id, stage, service: None, version: None, reason: None }
            .run(api, caller)
            .await
    }
}
