//! Collects what `towpath status` shows about pools, and about Terraform states that belong to no service.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{pool, state};
use towpath_core::object::{Object, PROJECT_LABEL};
use towpath_core::problem::Result;
use towpath_crds::{ClassStatus, ClusterClassSpec, Phase, TerraformStatus};
use towpath_kube::{Cluster, Query, Resource};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub pools: Vec<PoolStatus>,
    /// The states that belong to no project, without the healthy members of pools.
    pub terraform_states: Vec<StateStatus>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolStatus {
    pub namespace: String,
    pub name: String,
    pub available: u32,
    pub minimum_available: u32,
    pub assigned: u32,
    pub existing: u32,
    pub maximum: u32,
    pub waiting: u32,
    pub message: String,
}

#[derive(Serialize)]
pub struct StateStatus {
    pub namespace: String,
    pub name: String,
    pub status: Phase,
    pub resources: u64,
    pub message: String,
}

impl PoolStatus {
    pub fn of(class: &Value) -> Self {
        let ClassStatus { available, minimum_available, assigned, existing, waiting, .. } = class.part("/status");
        let (namespace, name) = super::name_of(class);
        let maximum = class.part::<ClusterClassSpec>("/spec").maximum;
        Self {
            namespace,
            name,
            available,
            minimum_available,
            assigned,
            existing,
            maximum,
            waiting,
            message: class.ready_message().to_owned(),
        }
    }
}

pub async fn overview(home: &Cluster) -> Result<Overview> {
    let classes = home.objects(Resource::cluster_classes());
    let states = home.objects(Resource::terraform_states());
    let all = Query::default();
    let (classes, states) = tokio::try_join!(classes.list(&all), states.list(&all))?;
    let state = |state: &Value| {
        let TerraformStatus { status, resources, hold, .. } = state.part("/status");
        let is_healthy_member = pool::is_member(state) && status != Phase::Failed && hold.is_none();
        if state.label(PROJECT_LABEL).is_some() || is_healthy_member {
            return None;
        }
        let (namespace, name) = super::name_of(state);
        Some(StateStatus { namespace, name, status, resources, message: state.ready_message().to_owned() })
    };
    let mut terraform_states: Vec<StateStatus> = states.iter().filter_map(state).collect();
    match left_behind(home, &classes, &states).await {
        Ok(left) => terraform_states.extend(left),
        // Someone who may not read the state stores is still shown the rest.
        Err(problem) if !problem.is_transient => tracing::debug!("{problem}"),
        Err(problem) => return Err(problem),
    }
    Ok(Overview { pools: classes.iter().map(PoolStatus::of).collect(), terraform_states })
}

/// The infrastructure that has outlived its TerraformState, its class or its claim.
async fn left_behind(home: &Cluster, classes: &[Value], states: &[Value]) -> Result<Vec<StateStatus>> {
    let claims = home.objects(Resource::cluster_claims()).list(&Query::default()).await?;
    let describe = |state: &Value, resources: u64, message: String| {
        let (namespace, name) = super::name_of(state);
        StateStatus { namespace, name, status: Phase::Completed, resources, message }
    };
    let mut left = Vec::new();
    for member in states.iter().filter(|state| pool::is_member(state) && !state.is_terminating()) {
        if let Some(message) = what_it_lacks(member, classes, &claims) {
            left.push(describe(member, member.part("/status/resources"), message));
        }
    }
    for kept in state::kept_states(home, states).await?.iter().filter(|kept| kept.resources > 0) {
        let remedy = match super::service_of(&kept.object) {
            Some((project, service)) => format!("{service} of project {project} takes them up while it is in Git"),
            None => "create it again to take them up".to_owned(),
        };
        left.push(describe(&kept.object, kept.resources, format!("it was deleted, and its resources stay; {remedy}")));
    }
    Ok(left)
}

/// Returns a message if this member's claim is gone, or if it has no claim and its class is gone.
fn what_it_lacks(member: &Value, classes: &[Value], claims: &[Value]) -> Option<String> {
    if let Some(uid) = member.annotation(pool::CLAIM_ANNOTATION) {
        let pool::Claimant { namespace, name, .. } = pool::Claimant::of(member)?;
        let message = format!(
            "its claim {namespace}/{name} is gone; create that again, or remove this member's annotation {} to destroy it",
            pool::CLAIMANT_ANNOTATION
        );
        return claims.iter().all(|claim| claim.uid() != uid).then_some(message);
    }
    let name = member.annotation(pool::CLASS_ANNOTATION)?;
    let has_class = classes.iter().any(|class| class.namespace() == member.namespace() && class.name() == name);
    (!has_class).then(|| format!("its class {name} is gone; create that again, or delete this member to destroy it"))
}
