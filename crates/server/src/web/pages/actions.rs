//! The pages of actions such as approving or suspending. A GET previews the action, and a POST performs it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{approval_refusals, no_such_page, run};
use crate::api::board::GetBoard;
use crate::api::deliveries::{ControlRuns, Decide, Deploy, RollBack, Started};
use crate::api::holds::{ConfirmHold, Resume, Suspend};
use crate::api::infrastructure::GetInfrastructure;
use crate::api::plans::{GetPlan, PreviewMove};
use crate::api::records::GetRun;
use crate::api::shipyard::SaveShipyard;
use crate::api::{Answer, Operation, Permission};
use crate::web::guard;
use crate::web::page_request::{Page, PageRequest};
use towpath_config::DELIVERY;
use towpath_delivery::Control;
use towpath_delivery::history::{Run, RunState};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Approve,
    Reject,
    Abort,
    Pause,
    Continue,
    Deploy,
    Rollback,
    Confirm,
    Suspend,
    Resume,
}

/// Tells the templates which role an action needs. They also ask about `shipyard`, which is not an `Action`.
pub fn role_for(name: String) -> String {
    let route = match serde_json::from_value::<Action>(Value::String(name)) {
        Ok(Action::Approve | Action::Reject) => Decide::route(),
        Ok(Action::Abort | Action::Pause | Action::Continue) => ControlRuns::route(),
        Ok(Action::Deploy) => Deploy::route(),
        Ok(Action::Rollback) => RollBack::route(),
        Ok(Action::Confirm) => ConfirmHold::route(),
        Ok(Action::Suspend) => Suspend::route(),
        Ok(Action::Resume) => Resume::route(),
        Err(_) => SaveShipyard::route(),
    };
    route.permission.least_role().to_string()
}

fn action(request: &PageRequest) -> Answer<Action> {
    request.fields.typed("action").ok().flatten().ok_or_else(no_such_page)
}

async fn named_run(request: &PageRequest) -> Answer<Run> {
    request.call(GetRun { project: request.project(), id: request.fields.text("run") }).await
}

pub async fn preview(request: &PageRequest) -> Answer<Page> {
    Ok(Page::new("action.html", preview_data(request).await?))
}

async fn preview_data(request: &PageRequest) -> Answer<Value> {
    let project = request.project();
    let fields = &request.fields;
    let stage = fields.optional("stage");
    let service = fields.optional("service");
    let moving =
        |service: String, stage: String, version| PreviewMove { project: request.project(), service, stage, version };
    let mut data = match action(request)? {
        Action::Approve => {
            let run = named_run(request).await?;
            let mut ahead = run.tasks.iter().filter(|task| task.started.is_none());
            let moves = ahead.any(|task| matches!(task.name.as_str(), "deployment" | "release"));
            let preview = if moves && run.state == RunState::WaitingForApproval {
                request.part(moving(run.service.clone(), run.stage.clone(), Some(run.version.clone()))).await
            } else {
                Value::Null
            };
            let timeline = run::timeline(request, &run).await?;
            let approval_refusals = approval_refusals::for_run(request, &run).await;
            json!({"move": preview, "timeline": timeline, "objections": approval_refusals, "run": run})
        }
        Action::Reject | Action::Abort | Action::Pause | Action::Continue => {
            let run = named_run(request).await?;
            let board = GetBoard { project, service: Some(run.service.clone()), ..GetBoard::default() };
            json!({"board": request.call(board).await?, "run": run})
        }
        Action::Deploy => {
            let outline = request.outline().await?;
            let deliveries = outline.stages.iter().filter_map(|stage| {
                Some((&stage.name, stage.sequences.iter().find(|sequence| sequence.name == DELIVERY)?))
            });
            let first = deliveries
                .clone()
                .min_by_key(|(name, sequence)| (!request.may(Permission::Deploy, name), sequence.triggers.len()));
            let stage = stage.or(first.map(|(name, _)| name.clone()));
            let preview = match stage.clone() {
                Some(stage) => request.part(moving(fields.text("service"), stage, Some(fields.text("version")))).await,
                None => Value::Null,
            };
            json!({"move": preview, "stage": stage, "choices": deliveries.map(|(name, _)| name).collect::<Vec<_>>()})
        }
        Action::Rollback => {
            json!({"move": request.part(moving(fields.text("service"), fields.text("stage"), None)).await})
        }
        Action::Confirm => {
            let states = request.call(GetInfrastructure { project: project.clone() }).await.map(|all| all.states);
            let mut states = states.into_iter().flatten();
            match states.find(|state| state.hold.as_ref().is_some_and(|hold| hold.id == fields.text("hold"))) {
                Some(state) => json!({"state": state}),
                None => {
                    json!({"plan": request.part(GetPlan { project, hold: Some(fields.text("hold")), ..GetPlan::default() }).await})
                }
            }
        }
        Action::Suspend => {
            json!({"board": request.call(GetBoard { project, stage, service, ..GetBoard::default() }).await?})
        }
        Action::Resume => {
            let board =
                request.call(GetBoard { project: project.clone(), limit: Some(1), ..GetBoard::default() }).await?;
            json!({"plan": request.part(GetPlan { project, stage, service, hold: None }).await, "board": board})
        }
    };
    data["back"] = back(request).into();
    Ok(data)
}

fn back(request: &PageRequest) -> String {
    guard::local(request.fields.get("back")).map_or_else(|| request.path(&[]), str::to_owned)
}

pub async fn perform(request: &PageRequest) -> Answer<Page> {
    match act(request).await {
        Ok(started) => {
            let run = started.and_then(|started| started.runs.into_iter().next());
            let mut done = request.fields.text("action");
            if action(request)? == Action::Approve && run.is_some() {
                done.push_str("-waits");
            }
            let next = run.map_or_else(|| back(request), |run| request.path(&["runs", &run.id]));
            let joint = if next.contains('?') { '&' } else { '?' };
            Ok(Page::Redirect(format!("{next}{joint}done={done}")))
        }
        Err(refusal) => {
            let mut data = preview_data(request).await?;
            data["refusal"] = json!(refusal);
            Ok(Page::Html { code: refusal.code, template: "action.html", data })
        }
    }
}

async fn act(request: &PageRequest) -> Answer<Option<Started>> {
    let project = request.project();
    let fields = &request.fields;
    let action = action(request)?;
    let [stage, service, reason] = ["stage", "service", "reason"].map(|name| fields.optional(name));
    match action {
        Action::Approve | Action::Reject => {
            let Run { service, version, stage, .. } = named_run(request).await?;
            let approved = action == Action::Approve;
            let affected = request.call(Decide { project, service, version, stage, approved, reason }).await?;
            // The run's page says what it still waits for.
            if !affected.notes.is_empty() {
                return Ok(Some(affected.runs.into()));
            }
        }
        Action::Abort | Action::Pause | Action::Continue => {
            let action = match action {
                Action::Abort => Control::Abort,
                Action::Pause => Control::Pause,
                _ => Control::Resume,
            };
            let id = Some(fields.text("run"));
            request
                .call(ControlRuns { project, action, id, service: None, version: None, stage: None, reason })
                .await?;
        }
        Action::Deploy => {
            let service = fields.text("service");
            let version = fields.text("version");
            let only = fields.get("onward").is_none();
            return request
                .call(Deploy { project, service, version, stage, sequence: None, only, reason })
                .await
                .map(Some);
        }
        Action::Rollback => {
            let service = fields.text("service");
            let stage = fields.text("stage");
            let from = Some(fields.text("from"));
            return request.call(RollBack { project, service, stage, from, reason }).await.map(Some);
        }
        Action::Confirm => {
            request.call(ConfirmHold { project, id: fields.text("hold") }).await?;
        }
        Action::Suspend => {
            let reason = fields.text("reason");
            let until = fields.optional("until");
            request.call(Suspend { project, stage, service, reason, until }).await?;
        }
        Action::Resume => {
            request.call(Resume { project, stage, service }).await?;
        }
    }
    Ok(None)
}
