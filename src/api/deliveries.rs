//! What people ask of delivery. Each answers once the request is stored, and the work goes on behind it.

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Map;

use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, reason_or};
use crate::config::DELIVERY;
use crate::delivery::{Control, Desk, Order, TaskAnswer};
use crate::history::{Run, RunFilter, Verdict};
use crate::object::ServiceId;
use crate::problem::Problem;
use crate::threads::blocking;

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
}

impl From<Vec<Run>> for Started {
    fn from(runs: Vec<Run>) -> Self {
        Self { context: runs.first().map(|run| run.context.clone()).unwrap_or_default(), runs, aborted: Vec::new() }
    }
}

impl Api {
    /// What is refused may only be newer than the last look at the repository, so it is tried again after another.
    pub(super) async fn order(&self, order: Order, caller: &Caller) -> Answer<Started> {
        let project = self.only_project().await?;
        let first = project.shipyard.first_stages(order.sequence.as_deref().unwrap_or(DELIVERY));
        caller.require_in(Permission::Deploy, order.stage.as_deref().map_or(first, |stage| vec![stage]))?;
        let start = |order: Order| self.delivery.ask(move |desk| desk.start(order));
        match start(order.clone()).await {
            Err(problem) if !problem.is_transient => {
                self.delivery.settings.source.refresh().await;
                Ok(start(order).await?.into())
            }
            started => Ok(started?.into()),
        }
    }

    /// For a stage that asks for a separate approver.
    pub async fn refuse_own_version(&self, caller: &Caller, id: &ServiceId, version: &str) -> Answer<()> {
        let project = self.only_project().await?;
        if project.stage(&id.stage).is_none_or(|stage| !stage.separate_approver && stage.problems.is_empty()) {
            return Ok(());
        }
        let (tag, service, version) =
            (format!("{}-{version}", id.service), Some(id.service.clone()), Some(version.to_owned()));
        let runs = self
            .history(&project.name)
            .await?
            .runs(&RunFilter { service, version, ..RunFilter::default() }, None, 500)
            .await?;
        let mut publishers: Vec<String> = runs
            .into_iter()
            .filter(|run| run.cause.reason == format!("tag {tag}"))
            .map(|run| run.cause.actor)
            .collect();
        publishers.extend(
            blocking(move || project.snapshot.tag(&tag))
                .await??
                .into_iter()
                .flat_map(|tag| [tag.maker, tag.maker_email]),
        );
        if publishers.iter().any(|name| Caller::is_admins_name(name)) {
            publishers.push(Caller::ADMIN.to_owned());
        }
        let problem = if caller.identities.is_empty() {
            Problem::new(format!("stage {} needs an approver who is known by name", id.stage))
                .hint("run `towpath login`, or use a named token")
        } else if caller
            .identities
            .iter()
            .any(|own| publishers.iter().any(|publisher| publisher.to_lowercase() == own.to_lowercase()))
        {
            Problem::new(format!("stage {} needs an approver other than the version's publisher", id.stage))
                .hint("ask someone else")
        } else {
            return Ok(());
        };
        Err(Refusal::new(403, problem))
    }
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

    async fn run(self, api: &Api, caller: Caller) -> Answer<Started> {
        api.project(&self.project).await?;
        let (Self { service, version, stage, sequence, only, reason, .. }, actor) = (self, caller.name.clone());
        let (version, reason) = (Some(version), reason_or(reason, "deploy")?);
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

    async fn run(self, api: &Api, caller: Caller) -> Answer<Started> {
        api.project(&self.project).await?;
        let reason = reason_or(self.reason, "rollback")?;
        api.delivery.settings.source.refresh().await;
        let (run, aborted) = api
            .delivery
            .ask(move |desk| desk.roll_back(&self.service, &self.stage, self.from.as_deref(), caller.name, reason))
            .await?;
        Ok(Started { aborted, ..vec![run].into() })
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

    async fn run(self, api: &Api, caller: Caller) -> Answer<Affected> {
        api.project(&self.project).await?;
        let (result, message) =
            (if self.approved { Verdict::Pass } else { Verdict::Fail }, reason_or(self.reason, "")?);
        let id = ServiceId::new(&self.stage, &self.service);
        if self.approved {
            api.refuse_own_version(&caller, &id, &self.version).await?;
        }
        let answer = move || TaskAnswer::Finished { result, message: message.clone(), data: Map::new() };
        Ok(Affected {
            runs: api.delivery.ask(move |desk| desk.decide(&id, &self.version, &caller.name, answer)).await?,
        })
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

    async fn run(self, api: &Api, caller: Caller) -> Answer<Affected> {
        api.project(&self.project).await?;
        if self.id.is_none() && self.service.is_none() {
            return Err(Problem::new("it names no run").hint("give `id` or `service`").into());
        }
        let by =
            format!("{}: {}", caller.name, reason_or(self.reason.clone(), "")?).trim_end_matches([':', ' ']).to_owned();
        let action = self.action;
        let is_meant = move |run: &Run| {
            let fits = |wanted: &Option<String>, found: &str| wanted.as_deref().is_none_or(|wanted| wanted == found);
            (fits(&self.id, &run.id) || fits(&self.id, &run.context))
                && fits(&self.service, &run.service)
                && fits(&self.version, &run.version)
                && fits(&self.stage, &run.stage)
        };
        let control = move |desk: &mut Desk| {
            let allowed = caller.require_in(
                Permission::Deploy,
                desk.open_runs().filter(|run| is_meant(run)).map(|run| run.stage.as_str()),
            );
            Ok(allowed.and_then(|()| Ok(desk.control(is_meant, action, &by)?)))
        };
        Ok(Affected { runs: api.delivery.ask(control).await?? })
    }
}
