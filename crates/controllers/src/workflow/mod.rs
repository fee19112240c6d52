//! The controller of WorkflowRuns. A run with a project's label is looked after by whoever holds that project, and any
//! other by whoever runs the controllers.

mod container;
mod executor;
mod life;
pub mod logs;
mod pod_state;
mod pods;
mod progress;
mod supplies;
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
use towpath_io::workers::one_for_each;
use towpath_kube::{Cluster, Query, Resource, WatchEvent};

/// On all that is made for a run.
const RUN_LABEL: &str = "towpath.dev/workflow-run";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// After a run's timeout, for its logs and its cleaning up.
const OVERTIME: Duration = Duration::from_secs(10 * 60);

/// The operator's choices.
#[derive(Clone)]
pub struct Settings {
    pub executor: ExecutorKind,
    /// For a step that names none.
    pub image: String,
    pub logs: LogStore,
    /// One for each run that may go on at a time. The first to ask is the first to get one.
    pub places: Arc<Semaphore>,
    pub most_runs: usize,
    pub allow_exec_plugins: bool,
}

pub enum ControllerScope {
    /// Those that carry no project's label.
    Loose,
    Project(String),
    /// Those that a project's services declare, without those that a server keeps records of.
    Declared(String),
    /// One that a command attends to, by its id.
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

pub async fn follow(home: &Arc<Cluster>, settings: &Settings, share: ControllerScope) -> Infallible {
    let ((sender, mut names), kind, query) = (mpsc::unbounded_channel(), Resource::workflow_runs(), share.query());
    let tell = |seen| match seen {
        WatchEvent::Present(run)
            if !life::is_at_rest(&run) || run.is_terminating() || run.has_finalizer(CLEANUP_FINALIZER) =>
        {
            _ = sender.send(name_of(&run))
        }
        WatchEvent::Gone(run) => _ = sender.send(name_of(&run)),
        _ => {}
    };
    let is_attendant = matches!(share, ControllerScope::Attended(_));
    let work = one_for_each(&mut names, |name, news| life::Life::new(home, settings, name, is_attendant).run(news));
    tokio::join!(work, home.follow(&kind, &query, None, tell)).0
}

/// How long a run can last, with all that follows its steps.
pub fn longest_life(spec: &WorkflowRunSpec) -> Duration {
    timeout_of(spec) + OVERTIME
}

fn timeout_of(spec: &WorkflowRunSpec) -> Duration {
    spec.timeout.as_deref().and_then(|text| parse_duration(text).ok()).unwrap_or(DEFAULT_TIMEOUT)
}

/// One run, and where its steps are.
struct Site<'a> {
    home: &'a Cluster,
    cluster: &'a Cluster,
    settings: &'a Settings,
    run: &'a Value,
    spec: &'a WorkflowRunSpec,
    target: RunTarget,
    prefix: String,
}

impl Site<'_> {
    fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.prefix)
    }

    /// Creates an object unless it is there. It goes in the steps' namespace unless it names another.
    async fn make(&self, cluster: &Cluster, resource: Resource, name: &str, mut object: Value) -> Result<()> {
        (object["apiVersion"], object["kind"]) = (resource.api_version.clone().into(), resource.kind.clone().into());
        if object.namespace().is_empty() {
            object.set("/metadata/namespace", self.target.namespace.clone().into());
        }
        object.set("/metadata/name", name.into());
        object.set_metadata("labels", RUN_LABEL, &self.prefix);
        cluster.objects(resource).create(&object).await.map(drop).map_err(|problem| match problem.is_transient {
            // A quota has room again when other Pods end.
            _ if problem.message.contains("exceeded quota") => problem.hint("wait, or raise the quota").transient(),
            true => problem,
            false => problem.hint("mend the workflow, or what the namespace allows"),
        })
    }

    fn query(&self, namespace: &str) -> Query {
        Query::within(namespace).labelled(format!("{RUN_LABEL}={}", self.prefix))
    }

    async fn made(&self, resource: Resource) -> Result<Vec<Value>> {
        self.cluster.objects(resource).list(&self.query(&self.target.namespace)).await
    }

    /// Deletes what was made of one kind, and tells whether all of it is gone.
    async fn remove(&self, cluster: &Cluster, resource: Resource, namespace: &str) -> Result<bool> {
        let query = Query { metadata_only: true, ..self.query(namespace) };
        let (objects, mut is_gone) = (cluster.objects(resource), true);
        for object in objects.list(&query).await? {
            is_gone = false;
            if !object.is_terminating() {
                objects.delete(&object).await?;
            }
        }
        Ok(is_gone || objects.list(&query).await?.is_empty())
    }
}
