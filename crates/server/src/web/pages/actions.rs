//! What people do. A GET shows what an action would change, and a POST of the same fields does it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{no_such_page, objections, run};
use crate::api::board::GetBoard;
use crate::api::deliveries::{ControlRuns, Decide, Deploy, RollBack, Started};
use crate::api::holds::{ConfirmHold, Resume, Suspend};
use crate::api::infrastructure::GetInfrastructure;
use crate::api::plans::{GetPlan, PreviewMove};
use crate::api::records::GetRun;
use crate::api::shipyard::SaveShipyard;
use crate::api::{Answer, Operation, Permission};
use crate::web::guard;
use crate::web::visit::{Page, Visit};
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

/// The role that an action's operation needs. The one name that is no `Action` is `shipyard`.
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

fn action(visit: &Visit) -> Answer<Action> {
    visit.fields.typed("action").ok().flatten().ok_or_else(no_such_page)
}

async fn named_run(visit: &Visit) -> Answer<Run> {
    visit.call(GetRun { project: visit.project(), id: visit.fields.text("run") }).await
}

pub async fn preview(visit: &Visit) -> Answer<Page> {
    Ok(Page::new("action.html", foresee(visit).await?))
}

async fn foresee(visit: &Visit) -> Answer<Value> {
    let (project, fields) = (visit.project(), &visit.fields);
    let (stage, service) = (fields.optional("stage"), fields.optional("service"));
    let moving =
        |service: String, stage: String, version| PreviewMove { project: visit.project(), service, stage, version };
    let mut data = match action(visit)? {
        Action::Approve => {
            let run = named_run(visit).await?;
            let mut ahead = run.tasks.iter().filter(|task| task.started.is_none());
            let moves = ahead.any(|task| matches!(task.name.as_str(), "deployment" | "release"));
            let preview = match moves && run.state == RunState::WaitingForApproval {
                true => visit.part(moving(run.service.clone(), run.stage.clone(), Some(run.version.clone()))).await,
                false => Value::Null,
            };
            let (timeline, objections) = (run::timeline(visit, &run).await?, objections::to_run(visit, &run).await);
            json!({"move": preview, "timeline": timeline, "objections": objections, "run": run})
        }
        Action::Reject | Action::Abort | Action::Pause | Action::Continue => {
            let run = named_run(visit).await?;
            let board = GetBoard { project, service: Some(run.service.clone()), ..GetBoard::default() };
            json!({"board": visit.call(board).await?, "run": run})
        }
        Action::Deploy => {
            let outline = visit.outline().await?;
            let deliveries = outline.stages.iter().filter_map(|stage| {
                Some((&stage.name, stage.sequences.iter().find(|sequence| sequence.name == DELIVERY)?))
            });
            let first = deliveries
                .clone()
                .min_by_key(|(name, sequence)| (!visit.may(Permission::Deploy, name), sequence.triggers.len()));
            let stage = stage.or(first.map(|(name, _)| name.clone()));
            let preview = match stage.clone() {
                Some(stage) => visit.part(moving(fields.text("service"), stage, Some(fields.text("version")))).await,
                None => Value::Null,
            };
            json!({"move": preview, "stage": stage, "choices": deliveries.map(|(name, _)| name).collect::<Vec<_>>()})
        }
        Action::Rollback => {
            json!({"move": visit.part(moving(fields.text("service"), fields.text("stage"), None)).await})
        }
        Action::Confirm => {
            let states = visit.call(GetInfrastructure { project: project.clone() }).await.map(|all| all.states);
            let mut states = states.into_iter().flatten();
            match states.find(|state| state.hold.as_ref().is_some_and(|hold| hold.id == fields.text("hold"))) {
                Some(state) => json!({"state": state}),
                None => {
                    json!({"plan": visit.part(GetPlan { project, hold: Some(fields.text("hold")), ..GetPlan::default() }).await})
                }
            }
        }
        Action::Suspend => {
            json!({"board": visit.call(GetBoard { project, stage, service, ..GetBoard::default() }).await?})
        }
        Action::Resume => {
            let board =
                visit.call(GetBoard { project: project.clone(), limit: Some(1), ..GetBoard::default() }).await?;
            json!({"plan": visit.part(GetPlan { project, stage, service, hold: None }).await, "board": board})
        }
    };
    data["back"] = back(visit).into();
    Ok(data)
}

fn back(visit: &Visit) -> String {
    guard::local(visit.fields.get("back")).map_or_else(|| visit.path(&[]), str::to_owned)
}

pub async fn perform(visit: &Visit) -> Answer<Page> {
    match act(visit).await {
        Ok(started) => {
            let run = started.and_then(|started| started.runs.into_iter().next());
            let mut done = visit.fields.text("action");
            if action(visit)? == Action::Approve && run.is_some() {
                done.push_str("-waits");
            }
            let next = run.map_or_else(|| back(visit), |run| visit.path(&["runs", &run.id]));
            let joint = if next.contains('?') { '&' } else { '?' };
            Ok(Page::Redirect(format!("{next}{joint}done={done}")))
        }
        Err(refusal) => {
            let mut data = foresee(visit).await?;
            data["refusal"] = json!(refusal);
            Ok(Page::Html { code: refusal.code, template: "action.html", data })
        }
    }
}

async fn act(visit: &Visit) -> Answer<Option<Started>> {
    let (project, fields, action) = (visit.project(), &visit.fields, action(visit)?);
    let [stage, service, reason] = ["stage", "service", "reason"].map(|name| fields.optional(name));
    match action {
        Action::Approve | Action::Reject => {
            let (Run { service, version, stage, .. }, approved) = (named_run(visit).await?, action == Action::Approve);
            let affected = visit.call(Decide { project, service, version, stage, approved, reason }).await?;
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
            visit.call(ControlRuns { project, action, id, service: None, version: None, stage: None, reason }).await?;
        }
        Action::Deploy => {
            let (service, version, only) =
                (fields.text("service"), fields.text("version"), fields.get("onward").is_none());
            return visit
                .call(Deploy { project, service, version, stage, sequence: None, only, reason })
                .await
                .map(Some);
        }
        Action::Rollback => {
            let (service, stage, from) = (fields.text("service"), fields.text("stage"), Some(fields.text("from")));
            return visit.call(RollBack { project, service, stage, from, reason }).await.map(Some);
        }
        Action::Confirm => _ = visit.call(ConfirmHold { project, id: fields.text("hold") }).await?,
        Action::Suspend => {
            let (reason, until) = (fields.text("reason"), fields.optional("until"));
            visit.call(Suspend { project, stage, service, reason, until }).await?;
        }
        Action::Resume => _ = visit.call(Resume { project, stage, service }).await?,
    }
    Ok(None)
}
