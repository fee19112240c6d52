//! The operations that control reconciling: confirming a hold, suspending and resuming.

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::infrastructure::held_state;
use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_core::object::Object;
use towpath_core::problem::Problem;
use towpath_crds::CONFIRM_ANNOTATION;
use towpath_delivery::history::{Event, EventKind};
use towpath_engine::control;
use towpath_engine::status::HoldSummary;
use towpath_kube::{Records, Resource, Scope, Suspension};

fn event(kind: EventKind, message: String, scope: &Scope, caller: &Caller) -> Event {
    let Scope { stage, service } = scope.clone();
    Event { stage, service, actor: Some(caller.name.clone()), ..Event::new(kind, message) }
}

/// These operations record events of their own, and work while the database is down.
fn route(path: &'static str, permission: Permission) -> Route {
    Route { is_action: false, is_allowed_in_outage: true, ..Route::new(Method::POST, path, permission) }
}

/// Describes the saved plan that is applied when a TerraformState's hold is confirmed.
pub fn saved_plan_of(state: &Value) -> String {
    format!("the saved plan of {}, which {}", state.id(), state.text("/status/hold/reason"))
}

/// Let a held step go ahead, or a saved Terraform plan.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfirmHold {
    pub project: String,
    pub id: String,
}

impl Operation for ConfirmHold {
    type Output = HoldSummary;

    fn route() -> Route {
        route("/api/v1/projects/{project}/confirmations", Permission::Approve).checking_stages()
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<HoldSummary> {
        let Self { project, id } = &self;
        let home = api.project_with_context(&self.project).await?.1.home;
        let records = Records(&home).list(Some(project)).await?;
        let holds = records.iter().flat_map(|record| record.status.holds.iter().map(|hold| (record.spec.id(), hold)));
        let holds: Vec<_> = holds.filter(|(_, hold)| hold.id == *id).collect();
        caller.require_in(Permission::Approve, holds.iter().map(|(service, _)| service.stage.as_str()))?;
        let reason = match control::confirm(&home, project, id, holds).await? {
            Some(reason) => reason,
            None => {
                let state = held_state(&home, project, id, &caller, Permission::Approve).await?.ok_or_else(|| {
                    let problem = Problem::new(format!("there is no hold {id:.100}"));
                    Refusal::new(404, problem.hint("an id changes with what it would destroy, so look again"))
                })?;
                home.objects(Resource::terraform_states()).annotate(&state, CONFIRM_ANNOTATION, Some(id)).await?;
                saved_plan_of(&state)
            }
        };
        let message = format!("{} confirmed {id}: {reason}", caller.name);
        api.record(event(EventKind::HoldConfirmed, message, &Scope::default(), &caller)).await;
        Ok(HoldSummary { id: id.clone(), reason })
    }
}

/// Stop changing a service, a stage or the whole project, drift included.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Suspend {
    pub project: String,
    pub stage: Option<String>,
    pub service: Option<String>,
    pub reason: String,
    /// When it ends by itself: a duration such as `2h`, or an RFC 3339 time.
    pub until: Option<String>,
}

impl Operation for Suspend {
    type Output = Suspension;

    fn route() -> Route {
        route("/api/v1/projects/{project}/suspensions", Permission::Deploy)
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Suspension> {
        let home = api.project_with_context(&self.project).await?.1.home;
        let scope = Scope { stage: self.stage, service: self.service };
        let invalid =
            |what: &str, why: &str| Problem::new(format!("the {what} is unfit: {why}")).hint("mend it and try again");
        let reason = control::parse_reason(&self.reason).map_err(|why| invalid("reason", why))?;
        let until = self.until.as_deref().map(control::parse_end).transpose().map_err(|why| invalid("end", why))?;
        control::choose_project(&home, Some(&self.project), &scope).await?;
        let suspension = Suspension { scope, reason, until };
        control::suspend(&home, &self.project, &suspension).await?;
        api.record(event(EventKind::Suspended, format!("{}: {suspension}", caller.name), &suspension.scope, &caller))
            .await;
        Ok(suspension)
    }
}

/// Lift the suspensions of a service, a stage or the whole project.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    pub project: String,
    pub stage: Option<String>,
    pub service: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resumed {
    pub resumed: Vec<Suspension>,
    /// The wider ones, which still cover a part of it.
    pub still_suspended: Vec<Suspension>,
}

impl Operation for Resume {
    type Output = Resumed;

    fn route() -> Route {
        route("/api/v1/projects/{project}/resumptions", Permission::Deploy)
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Resumed> {
        let home = api.project_with_context(&self.project).await?.1.home;
        let scope = Scope { stage: self.stage, service: self.service };
        let (resumed, still_suspended) = control::resume(&home, &self.project, &scope).await?;
        if resumed.is_empty()
            && let Some(wider) = still_suspended.first()
        {
            return Err(Problem::new(wider.to_string()).hint(format!("resume {}", wider.scope)).into());
        }
        for Suspension { scope, .. } in &resumed {
            api.record(event(EventKind::Resumed, format!("{} resumed {scope}", caller.name), scope, &caller)).await;
        }
        Ok(Resumed { resumed, still_suspended })
    }
}
