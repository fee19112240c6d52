//! The Keptn-compatible operations, which Keptn's executors and scripts call.

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::deliveries::{Affected, ControlRuns};
use super::projects::UpdateProject;
use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_core::object::Object;
use towpath_core::problem::Problem;
use towpath_delivery::authoring::Updated;
use towpath_delivery::cloudevents::{CloudEvent, Meaning, task_of};
use towpath_delivery::{Control, DeliveryState};

const MAX_SOURCE_LENGTH: usize = 200;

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

    fn target(&self) -> Target<'_> {
        Target::project(self.0.data["project"].as_str().unwrap_or(""))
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
            Meaning::Invalidation => {
                let was_found = api.history(&project.name).await?.invalidate(&event.triggeredid).await?;
                if !was_found {
                    let problem = Problem::new("no evaluation has that id");
                    return Err(problem.hint("set `triggeredid` to the id of its task").into());
                }
                event.shkeptncontext
            }
            Meaning::Answer { task, answer } => {
                let is_approval = task == "approval";
                let permission = if is_approval { Permission::Approve } else { Permission::Deploy };
                caller.require_somewhere(permission)?;
                let id = event.triggeredid.clone();
                let find = move |state: &mut DeliveryState| {
                    Ok(state.open_runs().find(|run| run.tasks.iter().any(|task| task.id == id)).cloned())
                };
                let mut decider = if is_approval { Some(caller.as_decider()) } else { None };
                if let Some(run) = api.delivery.ask(find).await? {
                    caller.require(permission, Some(&run.stage))?;
                    if is_approval && !answer.is_failure() {
                        decider = Some(api.check_approver(&caller, &run.service_id(), &run.version).await?);
                    }
                }
                let executor = format!("{:.MAX_SOURCE_LENGTH$}", event.source);
                let source = if executor.is_empty() {
                    caller.name
                } else if is_approval {
                    format!("{} through {executor}", caller.name)
                } else {
                    executor
                };
                if let Some(decider) = &mut decider {
                    decider.approver.name.clone_from(&source);
                }
                let answer = move |state: &mut DeliveryState| {
                    state.answer(&event.triggeredid, (&task, &event.shkeptncontext), &source, decider.as_ref(), answer)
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

    fn target(&self) -> Target<'_> {
        Target::stage(self.project.as_deref().unwrap_or(""), self.stage.as_deref())
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<OpenTasks> {
        let unknown =
            || Refusal::new(400, Problem::new("that is no task's type").hint("write sh.keptn.event.TASK.triggered"));
        let task = task_of(&self.event_type).ok_or_else(unknown)?.to_owned();
        let list = move |state: &mut DeliveryState| {
            let fits = |wanted: &Option<String>, found: &str| {
                wanted.as_deref().is_none_or(|wanted| wanted.is_empty() || wanted == found)
            };
            let project = state.project().name.clone();
            if !fits(&self.project, &project) {
                return Ok(Vec::new());
            }
            state.note_executor(&task);
            let runs =
                state.open_runs().filter(|run| fits(&self.stage, &run.stage) && fits(&self.service, &run.service));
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

    fn target(&self) -> Target<'_> {
        Target::project(&self.name)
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

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Affected> {
        let id = Some(self.keptn_context);
        let stage = self.stage.filter(|stage| !stage.is_empty());
        ControlRuns { project: self.project, action: self.state, id, stage, service: None, version: None, reason: None }
            .run(api, caller)
            .await
    }
}
