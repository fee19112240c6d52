//! The operations that show what a sync or another version would change, and how two stages differ.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::infrastructure::held_state;
use super::{Answer, Api, Caller, Operation, Permission, Route, Target};
use towpath_config::{Pin, Project, Version};
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_core::wording::list;
use towpath_delivery::DeliveryState;
use towpath_delivery::history::Run;
use towpath_delivery::review::{Proposal, Review, Reviewer, Trust};
use towpath_engine::compare::{self, ServiceDifference};
use towpath_engine::status::HoldSummary;
use towpath_engine::{Context, Planner, Selection};
use towpath_git::Edits;
use towpath_io::threads::blocking;
use towpath_kube::Scope;
use towpath_plan::{Change, ServicePlan};
use towpath_terraform::ResourceChange;

const MAX_SERVICES: usize = 100;
/// A plan can wait for Terraform.
const TIMEOUT: Duration = Duration::from_secs(180);

/// Secrets are masked.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct PlanView {
    /// Such as `2 to update, 1 hold`. Empty if nothing changes.
    pub summary: String,
    pub services: Vec<ServicePlanView>,
    /// How many services were left out, beyond 100.
    pub more: usize,
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServicePlanView {
    pub stage: String,
    pub service: String,
    pub live_version: String,
    pub version: String,
    pub changes: Vec<ChangeView>,
    /// What Terraform would do.
    pub resources: Vec<ChangeView>,
    /// One that is only expected has no id yet.
    pub holds: Vec<HoldSummary>,
    pub notes: Vec<String>,
    pub problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChangeView {
    pub action: String,
    pub object: String,
    pub diff: String,
    pub note: Option<String>,
    pub held_by: Vec<String>,
}

impl From<&ServicePlan> for ServicePlanView {
    fn from(plan: &ServicePlan) -> Self {
        let change = |(verb, change): (towpath_crds::events::Verb, &Change)| ChangeView {
            action: verb.to_string(),
            object: change.id.to_string(),
            diff: change.diff.clone(),
            note: change.note.clone(),
            held_by: change.holds.iter().map(|hold| hold.id.clone()).collect(),
        };
        let resource = |change: &ResourceChange| ChangeView {
            action: change.action.to_string(),
            object: change.address.clone(),
            diff: change.details.join("\n"),
            note: None,
            held_by: Vec::new(),
        };
        Self {
            stage: plan.stage.clone(),
            service: plan.service.clone(),
            live_version: plan.live_version.clone(),
            version: plan.version.clone(),
            changes: plan.visible().map(change).collect(),
            resources: plan.resources.iter().map(resource).collect(),
            holds: plan
                .holds
                .iter()
                .map(|hold| HoldSummary { id: hold.id.clone(), reason: hold.reason.clone() })
                .collect(),
            notes: plan.all_notes().into_iter().cloned().collect(),
            problems: plan.problems.clone(),
        }
    }
}

impl From<Review> for PlanView {
    fn from(review: Review) -> Self {
        Self {
            summary: review.totals().to_string(),
            services: review.services.iter().take(MAX_SERVICES).map(ServicePlanView::from).collect(),
            more: review.services.len().saturating_sub(MAX_SERVICES),
            problems: review.problems,
        }
    }
}

async fn with_timeout<T>(work: impl Future<Output = T>) -> Answer<T> {
    let late = Problem::new("the plan took over 3 minutes").hint("run `towpath plan`, which waits longer").transient();
    Ok(tokio::time::timeout(TIMEOUT, work).await.map_err(|_| late)?)
}

/// Plans what committing these edits would do.
pub(super) async fn plan_edits(context: Context, project: Arc<Project>, edits: Edits) -> Answer<PlanView> {
    let proposal = blocking(move || Proposal::of_edits(project, &edits)).await??;
    let reviewer = Reviewer::online(context, Scope::default(), Trust::Allowed);
    Ok(with_timeout(reviewer.review(&proposal)).await?.into())
}

/// Show where the clusters differ from Git, and what a sync would do about it once nothing is suspended.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetPlan {
    pub project: String,
    pub stage: Option<String>,
    pub service: Option<String>,
    /// Only the services that this hold is in the way of.
    pub hold: Option<String>,
}

impl Operation for GetPlan {
    type Output = PlanView;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/plan", Permission::View).slow()
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<PlanView> {
        let (project, context) = api.project_with_context(&self.project).await?;
        let scope = Scope { stage: self.stage, service: self.service };
        let home = context.home.clone();
        let mut planner = Planner::new(context, &project.name).await?;
        planner.check_scope(&project, &scope)?;
        planner.ignore_suspensions();
        let mut focus = Selection::from(scope);
        if let Some(hold) = self.hold {
            let statuses = api.delivery.statuses.read().await.services;
            let held = statuses.iter().filter(|status| status.holds.iter().any(|found| found.id == hold));
            let held: BTreeSet<ServiceId> = held.map(|status| status.id()).collect();
            // A caller who may not see the hold is refused, because an empty plan would suggest that the hold is gone.
            caller.require_in(Permission::View, held.iter().map(|id| id.stage.as_str()))?;
            if held.is_empty() && caller.require(Permission::View, None).is_err() {
                held_state(&home, &project.name, &hold, &caller, Permission::View).await?;
            }
            focus.only = Some(held);
        }
        let plans = with_timeout(planner.plan(project.clone(), focus)).await??;
        let (shown, hidden): (Vec<ServicePlan>, Vec<ServicePlan>) =
            plans.into_iter().partition(|plan| caller.require(Permission::View, Some(&plan.stage)).is_ok());
        let mut view = PlanView::from(Review::of_plan(&project, shown));
        view.problems.extend(hidden_stages_warning(&hidden, &caller));
        Ok(view)
    }
}

/// Warns of the stages that a plan leaves out. It names all of them, since the caller may not know which ones differ.
fn hidden_stages_warning(hidden: &[ServicePlan], caller: &Caller) -> Option<Problem> {
    let stages: BTreeSet<&str> =
        hidden.iter().map(|plan| if plan.stage.is_empty() { "the pools" } else { plan.stage.as_str() }).collect();
    if stages.is_empty() {
        return None;
    }
    let stages = list(&Vec::from_iter(stages), 20);
    let warning = Problem::warning(format!("this plan leaves out {stages}, where {} has no role", caller.name));
    Some(warning.hint("ask an admin of the project for the role viewer there"))
}

/// Show what a version would change in a stage once it is live, or what a rollback would. It changes nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreviewMove {
    pub project: String,
    pub service: String,
    pub stage: String,
    /// With none, it is about a rollback.
    pub version: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MovePreview {
    /// The version that goes, if the stage has one.
    pub from: Option<String>,
    pub to: String,
    /// The runs that a rollback would abort.
    pub aborted: Vec<Run>,
    pub plan: PlanView,
}

impl Operation for PreviewMove {
    type Output = MovePreview;

    fn route() -> Route {
        Route::new(
            Method::GET,
            "/api/v1/projects/{project}/stages/{stage}/services/{service}/preview",
            Permission::View,
        )
        .slow()
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, Some(&self.stage))
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<MovePreview> {
        let (project, context) = api.project_with_context(&self.project).await?;
        let id = ServiceId::new(&self.stage, &self.service);
        project.known_stage(&id.stage)?;
        let live = project.placements.get(&id).map(|placement| placement.version.name.clone());
        let decide = move |state: &mut DeliveryState| match self.version {
            Some(name) => {
                let version = state.version(&self.service, &name)?;
                // Delivery does not change the pin of a stage that follows the branch.
                let version = if live.as_deref() == Some(Version::HEAD) { Version::head() } else { version };
                Ok((live, Pin { version: Some(version), ..Pin::default() }, Vec::new()))
            }
            None => state.foresee_rollback(&self.service, &self.stage).map(|(bad, pin, runs)| (Some(bad), pin, runs)),
        };
        let (from, pin, mut aborted) = api.delivery.ask(decide).await?;
        caller.conceal_runs(&mut aborted);
        let to = pin.summary();
        let base = project.clone();
        let edits = blocking(move || pin.edits(&base.snapshot, &id)).await??;
        Ok(MovePreview { from, to, aborted, plan: plan_edits(context, project, edits).await? })
    }
}

/// Show the versions and the objects that differ between two stages, as Git declares them.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CompareStages {
    pub project: String,
    pub from: String,
    pub to: String,
    pub service: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StageComparison {
    pub services: Vec<ServiceDifference>,
    /// Of the services that do not render, which are left out.
    pub problems: Vec<Problem>,
}

impl Operation for CompareStages {
    type Output = StageComparison;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/comparison", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<StageComparison> {
        caller.require_in(Permission::View, [&*self.from, &self.to])?;
        let project = api.project(&self.project).await?;
        let (services, renders) =
            compare::stages(&api.renderer, &project, [&self.from, &self.to], self.service).await?;
        let problems = renders.into_iter().filter_map(|(_, rendered)| rendered.err()).flatten().collect();
        Ok(StageComparison { services, problems })
    }
}
