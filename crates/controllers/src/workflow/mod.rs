//! The controller of WorkflowRuns. A run with a project's label is looked after by whoever holds that project, and any
//! other by whoever runs the controllers.

mod container;
mod executor;
pub mod logs;
mod pod_state;
mod pods;
mod progress;
mod reconciler;
mod step_inputs;
mod tekton;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::{Semaphore, mpsc};

pub use tekton::require_tekton;

use super::name_of;
use towpath_config::parse_duration;
use towpath_core::object::{Object, PROJECT_LABEL};
use towpath_core::problem::Result;
use towpath_crds::{CLEANUP_FINALIZER, ExecutorKind, RUN_ID_LABEL, RunTarget, WorkflowRunSpec};
use towpath_io::log_store::LogStore;
use towpath_io::workers::run_one_task_per_key;
use towpath_kube::{Cluster, Query, Resource, WatchEvent};

/// This label is on every object that is created for a run.
const RUN_LABEL: &str = "towpath.dev/workflow-run";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How long a run gets after its timeout to archive its logs and clean up.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// The operator's settings for workflows.
#[derive(Clone)]
pub struct Settings {
    pub executor: ExecutorKind,
    /// The image of a step that names none.
    pub image: String,
    pub logs: LogStore,
    /// Has one permit for each run that may go on at a time. Runs get them in the order in which they asked.
    pub places: Arc<Semaphore>,
    pub max_runs: usize,
    pub allow_exec_plugins: bool,
}

pub enum ControllerScope {
    /// The runs that carry no project's label.
    Loose,
    Project(String),
    /// The runs that a project's services declare, without those that a server keeps records of.
    Declared(String),
    /// The run that a command attends to, by its id.
    Attended(String),
}

impl ControllerScope {
    pub fn query(&self) -> Query {
        Query::default().labelled(match self {
            Self::Loose => format!("!{PROJECT_LABEL}"),
            Self::Project(name) => format!("{PROJECT_LABEL}={name}"),
            Self::Declared(name) => format!("{PROJECT_LABEL}={name},!{RUN_ID_LABEL}"),
            Self::Attended(id) => format!("{RUN_ID_LABEL}={id}"),
        })
    }
}

pub async fn follow(home: &Arc<Cluster>, settings: &Settings, scope: ControllerScope) -> Infallible {
    let (sender, mut names) = mpsc::unbounded_channel();
    let kind = Resource::workflow_runs();
    let query = scope.query();
    let tell = |event| {
        let run = match event {
            WatchEvent::Present(run)
                if !reconciler::is_at_rest(&run) || run.is_terminating() || run.has_finalizer(CLEANUP_FINALIZER) =>
            {
                run
            }
            WatchEvent::Gone(run) => run,
            _ => return,
        };
        let _ = sender.send(name_of(&run));
    };
    let is_attendant = matches!(scope, ControllerScope::Attended(_));
    let work = run_one_task_per_key(&mut names, |name, changed| {
        reconciler::RunReconciler::new(home, settings, name, is_attendant).run(changed)
    });
    tokio::join!(work, home.follow(&kind, &query, None, tell)).0
}

/// How long a run can last, with all that follows its steps.
pub fn max_run_duration(spec: &WorkflowRunSpec) -> Duration {
    timeout_of(spec) + CLEANUP_TIMEOUT
}

fn timeout_of(spec: &WorkflowRunSpec) -> Duration {
    spec.timeout.as_deref().and_then(|text| parse_duration(text).ok()).unwrap_or(DEFAULT_TIMEOUT)
}

/// One run, with the cluster and the namespace in which its steps take place.
struct RunContext<'a> {
    home: &'a Cluster,
    cluster: &'a Cluster,
    settings: &'a Settings,
    run: &'a Value,
    spec: &'a WorkflowRunSpec,
    target: RunTarget,
    prefix: String,
}

impl RunContext<'_> {
    fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.prefix)
    }

    /// Creates an object unless it is there. It goes in the steps' namespace unless it names another.
    async fn create(&self, cluster: &Cluster, resource: Resource, name: &str, mut object: Value) -> Result<()> {
        object["apiVersion"] = resource.api_version.clone().into();
        object["kind"] = resource.kind.clone().into();
        if object.namespace().is_empty() {
            object.set("/metadata/namespace", self.target.namespace.clone().into());
        }
        object.set("/metadata/name", name.into());
        object.set_metadata("labels", RUN_LABEL, &self.prefix);
        let Err(problem) = cluster.objects(resource).create(&object).await else { return Ok(()) };
        if problem.message.contains("exceeded quota") {
            // A quota has room again when other Pods end.
            return Err(problem.hint("wait, or raise the quota").transient());
        }
        if problem.is_transient {
            return Err(problem);
        }
        Err(problem.hint("mend the workflow, or what the namespace allows"))
    }

    fn query(&self, namespace: &str) -> Query {
        Query::within(namespace).labelled(format!("{RUN_LABEL}={}", self.prefix))
    }

    async fn list_created(&self, resource: Resource) -> Result<Vec<Value>> {
        self.cluster.objects(resource).list(&self.query(&self.target.namespace)).await
    }

    /// Deletes what was made of one kind, and tells whether all of it is gone.
    async fn remove(&self, cluster: &Cluster, resource: Resource, namespace: &str) -> Result<bool> {
        let query = Query { metadata_only: true, ..self.query(namespace) };
        let objects = cluster.objects(resource);
        let mut is_gone = true;
        for object in objects.list(&query).await? {
            is_gone = false;
            if !object.is_terminating() {
                objects.delete(&object).await?;
            }
        }
        Ok(is_gone || objects.list(&query).await?.is_empty())
    }
}
