//! The operations that show pools, claims and Terraform states. A trusted project also sees those of no project.

use std::collections::BTreeMap;

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_controllers::{self as controllers, PoolStatus};
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{Phase, TerraformStatus};
use towpath_engine::status::HoldSummary;
use towpath_kube::{Cluster, Query, Resource};

async fn objects_of(home: &Cluster, resource: Resource, project: &str) -> Result<Vec<Value>> {
    let mut objects = home.objects(resource).list(&Query::default()).await?;
    objects.retain(|object| object.label(PROJECT_LABEL).map_or(home.tenant().is_none(), |owner| owner == project));
    Ok(objects)
}

/// Finds the state whose saved plan has this hold, and requires the permission in that state's stage.
pub(super) async fn held_state(
    home: &Cluster,
    project: &str,
    hold: &str,
    caller: &Caller,
    permission: Permission,
) -> Answer<Option<Value>> {
    let mut states = objects_of(home, Resource::terraform_states(), project).await?;
    states.retain(|state| state.at("/status/hold/id") == hold);
    for state in &states {
        caller.require(permission, state.label(STAGE_LABEL))?;
    }
    Ok(states.into_iter().next())
}

/// Show the pools, claims and Terraform states of a project. A trusted one also has those that belong to none.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetInfrastructure {
    pub project: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Infrastructure {
    pub pools: Vec<PoolStatus>,
    /// Oldest first.
    pub claims: Vec<ClaimView>,
    /// Those that are held or have failed come first.
    pub states: Vec<StateView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ClaimView {
    pub namespace: String,
    pub name: String,
    pub created: String,
    pub lifetime: Option<String>,
    /// Such as `Bound`.
    pub state: String,
    pub ready: bool,
    pub member: Option<String>,
    pub message: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StateView {
    pub namespace: String,
    pub name: String,
    pub created: String,
    pub stage: Option<String>,
    pub service: Option<String>,
    pub status: Phase,
    pub message: String,
    pub resources: u64,
    pub errors: Vec<String>,
    /// Those that are not sensitive.
    pub outputs: BTreeMap<String, String>,
    pub hold: Option<HoldSummary>,
    /// What the saved plan does, which that hold is about.
    pub plan: Vec<String>,
    /// The id of a lock that keeps runs from starting.
    pub lock: Option<String>,
}

fn claim_view(claim: &Value) -> ClaimView {
    let text = |pointer| claim.text(pointer).to_owned();
    let optional = |pointer| claim.at(pointer).as_str().map(str::to_owned);
    ClaimView {
        namespace: text("/metadata/namespace"),
        name: text("/metadata/name"),
        created: text("/metadata/creationTimestamp"),
        lifetime: optional("/spec/lifetime"),
        state: text("/status/conditions/0/reason"),
        ready: claim.text("/status/conditions/0/status") == "True",
        member: optional("/status/terraformState/name"),
        message: text("/status/conditions/0/message"),
    }
}

fn state_view(state: &Value) -> StateView {
    let TerraformStatus { status, resources, errors, outputs, hold, plan, lock, .. } = state.part("/status");
    StateView {
        namespace: state.namespace().to_owned(),
        name: state.name().to_owned(),
        created: state.text("/metadata/creationTimestamp").to_owned(),
        stage: state.label(STAGE_LABEL).map(str::to_owned),
        service: state.label(SERVICE_LABEL).map(str::to_owned),
        message: state.text("/status/conditions/0/message").to_owned(),
        hold: hold.map(|hold| HoldSummary { id: hold.id, reason: hold.reason }),
        lock: lock.map(|lock| lock.id),
        status,
        resources,
        errors,
        outputs,
        plan,
    }
}

impl Operation for GetInfrastructure {
    type Output = Infrastructure;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/infrastructure", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Infrastructure> {
        let home = api.project_with_context(&self.project).await?.1.home;
        let (classes, claims, states) = tokio::try_join!(
            objects_of(&home, Resource::cluster_classes(), &self.project),
            objects_of(&home, Resource::cluster_claims(), &self.project),
            objects_of(&home, Resource::terraform_states(), &self.project)
        )?;
        // The message of a claim or a pool can quote Terraform's errors.
        let visible_claim = |claim: &Value| {
            let mut view = claim_view(claim);
            caller.conceal_message(claim.label(STAGE_LABEL).unwrap_or(""), &mut view.message);
            view
        };
        let mut claims: Vec<_> = claims.iter().map(visible_claim).collect();
        let mut pools: Vec<_> = classes.iter().map(PoolStatus::of).collect();
        for pool in &mut pools {
            caller.conceal_message("", &mut pool.message);
        }
        let mut states: Vec<_> = states.iter().map(state_view).collect();
        states.retain(|state: &StateView| caller.require(Permission::View, state.stage.as_deref()).is_ok());
        claims.sort_by(|one, other| one.created.cmp(&other.created));
        states.sort_by_key(|state| (state.hold.is_none(), state.status != Phase::Failed, state.service.is_none()));
        Ok(Infrastructure { pools, claims, states })
    }
}

/// Read the log of a Terraform state's run: the one under way, or else the last that had something to say.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReadTerraformLog {
    pub project: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TerraformLog {
    pub state: StateView,
    /// Empty before the first run.
    pub log: String,
}

impl Operation for ReadTerraformLog {
    type Output = TerraformLog;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/infrastructure/{namespace}/{name}/log", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<TerraformLog> {
        let Self { project, namespace, name } = &self;
        let home = api.project_with_context(&self.project).await?.1.home;
        let states = objects_of(&home, Resource::terraform_states(), project).await?;
        let state =
            states.iter().find(|state| state.namespace() == namespace && state.name() == name).ok_or_else(|| {
                let problem = Problem::new(format!("there is no TerraformState {namespace:.100}/{name:.100}"));
                Refusal::new(404, problem.hint("it may have been destroyed"))
            })?;
        caller.require(Permission::View, state.label(STAGE_LABEL))?;
        let log = controllers::shown_run(&home, state).await?.map(|run| run.log().text).unwrap_or_default();
        Ok(TerraformLog { state: state_view(state), log })
    }
}
