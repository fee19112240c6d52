//! Checks everything that Towpath needs around it.

mod permissions;
mod programs;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;

use super::{connect, is_unclaimed, load, offline};
use towpath_config::{ClusterRef, Placement, Project, Workflow};
use towpath_controllers::workflow;
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::wording::count;
use towpath_crds::ExecutorKind;
use towpath_git::Origin;
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Scope};
use towpath_render::{Rendered, Renderer};
use towpath_terraform::Settings;

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    /// What was found, if all is well.
    pub detail: Option<String>,
    pub problem: Option<Problem>,
}

impl Check {
    fn new(name: impl Into<String>, result: Result<String>) -> Self {
        let name = name.into();
        let result = result.map_err(|problem| {
            let message = problem.message.trim_start_matches(&format!("{name}: ")).to_owned();
            Problem { message, ..problem }
        });
        Self { name, detail: result.clone().ok(), problem: result.err() }
    }
}

pub async fn examine(
    renderer: &Renderer,
    origin: &Origin,
    terraform: &Settings,
    workflows: &workflow::Settings,
) -> Vec<Check> {
    let project = load(origin).await.map_err(|problems| {
        let unexplained = || Problem::new("it does not load").hint("run `towpath validate`");
        problems.into_iter().find(Problem::is_error).unwrap_or_else(unexplained)
    });
    let mut checks = programs::check(renderer, project.as_deref().ok(), terraform).await;
    let summary =
        |project: Arc<Project>| format!("{origin}: project {}, {}", project.name, count(project.stages.len(), "stage"));
    checks.push(Check::new("repository", project.clone().map(summary)));

    let home = Cluster::home(&terraform.home).await;
    checks.push(Check::new("cluster", describe(&home)));
    let Ok(home) = home else { return checks };
    let granted = permissions::check(&home, permissions::for_records(&home)).await;
    checks.push(Check::new("permissions for Towpath's records", granted));

    let Ok(project) = project else { return checks };
    let needed = permissions::for_controllers(&project, terraform);
    if !needed.is_empty() {
        checks.push(Check::new("permissions for the controllers", permissions::check(&home, needed).await));
    }
    let read = project.clone();
    let usual = workflows.executor;
    let with_tekton = blocking(move || clusters_with_tekton(&read, usual)).await.unwrap_or_default();
    for (name, objects) in objects_by_cluster(renderer, &project).await {
        let cluster = connect(&home, &name, workflows.allow_exec_plugins).await;
        if name != ClusterRef::Home {
            checks.push(Check::new(name.to_string(), describe(&cluster)));
        }
        if let Ok(cluster) = cluster {
            let granted = permissions::check(&cluster, permissions::for_objects(&cluster, &objects)).await;
            checks.push(Check::new(format!("permissions for the services on {name}"), granted));
            if with_tekton.contains(&name) {
                let found = workflow::require_tekton(&cluster.discovery()).map(|()| "it is installed".to_owned());
                checks.push(Check::new(format!("Tekton on {name}"), found));
            }
        }
    }
    checks
}

fn describe(cluster: &Result<Arc<Cluster>>) -> Result<String> {
    match cluster {
        Ok(cluster) => Ok(format!("Kubernetes {} at {}", cluster.discovery().version, cluster.url)),
        // That is how every claimed cluster stands before the first sync.
        Err(problem) if is_unclaimed(problem) => Err(Problem { severity: Severity::Warning, ..problem.clone() }),
        Err(problem) => Err(problem.clone()),
    }
}

/// Those of the stages that have a workflow for it. This blocks.
fn clusters_with_tekton(project: &Project, usual: ExecutorKind) -> BTreeSet<ClusterRef> {
    let is_for_tekton = |placement: &&Arc<Placement>| {
        let snapshot = &project.snapshot;
        let id = &placement.id;
        let commit = placement.version.commit.as_deref();
        let read = |task: String| Workflow::read(&Workflow::file(snapshot, id, commit, &task).ok()??).ok();
        let mut workflows = Workflow::names(snapshot, id, commit).into_iter().filter_map(read);
        workflows.any(|workflow| workflow.spec.executor.unwrap_or(usual) == ExecutorKind::Tekton)
    };
    let services = project.placements.values().filter(|placement| !placement.id.is_stage()).filter(is_for_tekton);
    services.filter_map(|placement| Some(project.stage(&placement.id.stage)?.cluster.clone())).collect()
}

async fn objects_by_cluster(renderer: &Renderer, project: &Project) -> BTreeMap<ClusterRef, BTreeSet<ObjectId>> {
    let mut clusters: BTreeMap<ClusterRef, BTreeSet<ObjectId>> = BTreeMap::new();
    for (placement, rendered) in offline::render(renderer, project, &Scope::default()).await {
        let of_its_stage = || Some(project.stage(&placement.id.stage)?.cluster.clone());
        if let Some(cluster) = project.cluster_of(&placement).or_else(of_its_stage) {
            let ids = rendered.iter().flat_map(Rendered::all).map(|object| object.value.id());
            clusters.entry(cluster).or_default().extend(ids);
        }
    }
    clusters
}
