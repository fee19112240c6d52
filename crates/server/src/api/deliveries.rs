//! The operations that deploy, roll back, approve and control runs. Each answers as soon as its request is stored.

mod approvers;

use chrono::Utc;
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Map;

use super::{Answer, Api, Caller, Operation, Permission, Route, Target, reason_or};
use towpath_config::{DELIVERY, Project};
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_delivery::history::{Run, RunState, Task, Verdict, format_time};
use towpath_delivery::{Control, DeliveryState, Order, TaskAnswer};
use towpath_kube::Suspension;

const ASK_SOMEONE_ELSE_HINT: &str = "ask someone who has that role to do it";

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Started {
    /// Lists the runs that follow, with `GET runs?context=`.
    pub context: String,
    pub runs: Vec<Run>,
    /// Those that were in a rollback's way.
    pub aborted: Vec<Run>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Affected {
    pub runs: Vec<Run>,
    /// After an approval: why the version does not move yet.
    #[serde(default)]
    pub notes: Vec<String>,
}

impl From<Vec<Run>> for Started {
    fn from(runs: Vec<Run>) -> Self {
        Self { context: runs.first().map(|run| run.context.clone()).unwrap_or_default(), runs, aborted: Vec::new() }
    }
}

impl Api {
    /// Starts runs. A refused order is tried again after a fetch, since it may name something that was just pushed.
    pub(super) async fn order(&self, order: Order, caller: &Caller) -> Answer<Started> {
        let project = self.only_project().await?;
        let first = project.shipyard.first_stages(order.sequence.as_deref().unwrap_or(DELIVERY));
        let stages = match &order.stage {
            Some(stage) => vec![stage.as_str()],
            None => first,
        };
        caller.require_in(Permission::Deploy, stages)?;
        let order = Order { permitted: caller.stages_with(Permission::Deploy), ..order };
        let start = || {
            let order = order.clone();
            let caller = caller.clone();
            self.delivery.ask(move |state| {
                let way_out = "ask someone who has that role, or keep it to your own stage with --stage and --only";
                match caller.require_for(&state.impacts_of_order(&order)?, way_out) {
                    Ok(()) => state.start(order).map(Ok),
                    Err(refusal) => Ok(Err(refusal)),
                }
            })
        };
        let mut runs = match start().await {
            Err(problem) if !problem.is_transient => {
                self.delivery.settings.source.refresh().await;
                start().await??
            }
            started => started??,
        };
        caller.conceal_runs(&mut runs);
        Ok(runs.into())
    }
}

/// Says what keeps a run that was just approved from going on.
fn obstacles(run: &Run, project: &Project, suspensions: &[Suspension]) -> Vec<String> {
    let mut found = Vec::new();
    if run.state == RunState::WaitingForApproval && run.running_task().is_some_and(|task| task.first_approver.is_some())
    {
        found.push(
            "Nothing will happen yet: the version's publisher is not authenticated, so it needs a second approver."
                .to_owned(),
        );
    }
    if let Some(by) = &run.paused_by {
        let resume = format!("towpath sequence resume {}", run.id);
        found.push(format!("Nothing will happen yet: the run is paused by {by}. `{resume}` lets it go on."));
    }
    let will_deploy = |task: &Task| matches!(task.name.as_str(), "deployment" | "release") && task.finished.is_none();
    if !run.is_open() || !run.tasks.iter().any(will_deploy) {
        return found;
    }
    if let Some((end, reason)) = project.stage(&run.stage).and_then(|stage| stage.freeze(Utc::now())) {
        let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        found.push(format!(
            "Nothing will be deployed yet: {} is frozen until {}{reason}.",
            run.stage,
            format_time(end)
        ));
    }
    if let Some(suspension) = suspensions.iter().find(|suspension| suspension.scope.covers(&run.service_id())) {
        found.push(format!("Nothing will be applied yet: {suspension}."));
    }
    found
}

/// Start a sequence for a version. One that repeats an open run joins it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Deploy {
    pub project: String,
    pub service: String,
    pub version: String,
    /// By default, each stage where the sequence has no trigger.
    pub stage: Option<String>,
    /// By default, `delivery`.
    pub sequence: Option<String>,
    /// Trigger nothing in other stages.
    #[serde(default)]
    pub only: bool,
    pub reason: Option<String>,
}

impl Operation for Deploy {
    type Output = Started;

    fn route() -> Route {
        Route {
            success: 202,
            ..Route::new(Method::POST, "/api/v1/projects/{project}/deliveries", Permission::Deploy).checking_stages()
        }
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Started> {
        api.project(&self.project).await?;
        let Self { service, version, stage, sequence, only, reason, .. } = self;
        let actor = caller.name.clone();
        let version = Some(version);
        let reason = reason_or(reason, "deploy")?;
        api.order(Order { service, version, stage, sequence, only, actor, reason, ..Order::default() }, &caller).await
    }
}

/// Return a stage to the last other version that passed there, or drop its candidate.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RollBack {
    pub project: String,
    pub service: String,
    pub stage: String,
    /// Refuse unless this is the version that would be taken out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    pub reason: Option<String>,
}

impl Operation for RollBack {
    type Output = Started;

    fn route() -> Route {
        Route { success: 202, ..Route::new(Method::POST, "/api/v1/projects/{project}/rollbacks", Permission::Deploy) }
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, Some(&self.stage))
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Started> {
        api.project(&self.project).await?;
        let reason = reason_or(self.reason, "rollback")?;
        api.delivery.settings.source.refresh().await;
        let requester = caller.clone();
        let roll_back = move |state: &mut DeliveryState| {
            let impacts = state.impacts_of_rollback(&self.service, &self.stage)?;
            if let Err(refusal) = requester.require_for(&impacts, ASK_SOMEONE_ELSE_HINT) {
                return Ok(Err(refusal));
            }
            state.roll_back(&self.service, &self.stage, self.from.as_deref(), requester.name, reason).map(Ok)
        };
        let (run, aborted) = api.delivery.ask(roll_back).await??;
        let mut started = Started { aborted, ..vec![run].into() };
        caller.conceal_runs(&mut started.runs);
        caller.conceal_runs(&mut started.aborted);
        Ok(started)
    }
}

/// Approve or reject a version that waits in a stage.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Decide {
    pub project: String,
    pub service: String,
    pub version: String,
    pub stage: String,
    pub approved: bool,
    pub reason: Option<String>,
}

impl Operation for Decide {
    type Output = Affected;

    fn route() -> Route {
        Route::new(Method::POST, "/api/v1/projects/{project}/approvals", Permission::Approve)
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, Some(&self.stage))
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Affected> {
        api.project(&self.project).await?;
        let result = if self.approved { Verdict::Pass } else { Verdict::Fail };
        let message = reason_or(self.reason, "")?;
        let id = ServiceId::new(&self.stage, &self.service);
        let decider =
            if self.approved { api.check_approver(&caller, &id, &self.version).await? } else { caller.as_decider() };
        let suspensions = api.delivery.statuses.read().await.suspensions;
        let answer = move || TaskAnswer::Finished { result, message: message.clone(), data: Map::new() };
        let decide = move |state: &mut DeliveryState| {
            let runs = state.decide(&id, &self.version, &decider, answer)?;
            let mut notes = Vec::new();
            if self.approved {
                // Where the approval was a run's last task, it is the runs that follow which have to wait.
                let is_next = |other: &&Run| runs.iter().any(|run| other.triggered_by.as_ref() == Some(&run.id));
                for run in runs.iter().chain(state.open_runs().filter(is_next)) {
                    notes.extend(obstacles(run, state.project(), &suspensions));
                }
                notes.dedup();
            }
            Ok(Affected { runs, notes })
        };
        let mut affected = api.delivery.ask(decide).await?;
        caller.conceal_runs(&mut affected.runs);
        Ok(affected)
    }
}

/// Pause, resume or abort the open runs that match. It needs `id` or `service`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ControlRuns {
    pub project: String,
    pub action: Control,
    /// Of a run, or of a context.
    pub id: Option<String>,
    pub service: Option<String>,
    pub version: Option<String>,
    pub stage: Option<String>,
    pub reason: Option<String>,
}

impl Operation for ControlRuns {
    type Output = Affected;

    fn route() -> Route {
        Route::new(Method::POST, "/api/v1/projects/{project}/control", Permission::Deploy).checking_stages()
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Affected> {
        api.project(&self.project).await?;
        if self.id.is_none() && self.service.is_none() {
            return Err(Problem::new("it names no run").hint("give `id` or `service`").into());
        }
        let by =
            format!("{}: {}", caller.name, reason_or(self.reason.clone(), "")?).trim_end_matches([':', ' ']).to_owned();
        let action = self.action;
        let is_selected = move |run: &Run| {
            let fits = |wanted: &Option<String>, found: &str| wanted.as_deref().is_none_or(|wanted| wanted == found);
            (fits(&self.id, &run.id) || fits(&self.id, &run.context))
                && fits(&self.service, &run.service)
                && fits(&self.version, &run.version)
                && fits(&self.stage, &run.stage)
        };
        let requester = caller.clone();
        let control = move |state: &mut DeliveryState| -> Answer<Vec<Run>> {
            for run in state.open_runs().filter(|run| is_selected(run)) {
                requester.require(Permission::Deploy, Some(&run.stage))?;
                if action == Control::Abort {
                    requester.require_for(&state.impacts_of_abort(run), ASK_SOMEONE_ELSE_HINT)?;
                }
            }
            Ok(state.control(is_selected, action, &by)?)
        };
        let mut runs = api.delivery.ask(move |state| Ok(control(state))).await??;
        caller.conceal_runs(&mut runs);
        Ok(Affected { runs, notes: Vec::new() })
    }
}
