//! The engine for one preview stage. It runs under the project's Lease, beside the project's own.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::scheduler::{Message, Mode, Scheduler};
use super::serve::forward_project_state;
use super::{Context, Revision, Selection, connect, install_for};
use towpath_config::Project;
use towpath_core::object::{Object, PROJECT_LABEL, STAGE_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_kube::{ProjectState, Record, Records, Resource, hash_key};

/// One attempt to remove a preview ends after this time, so that a finalizer that nothing clears gets reported.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(300);

async fn records_of(context: &Context, project: &Project) -> Result<Vec<Record>> {
    let mut query = Records::query(Some(&project.name));
    let stage = project.preview_of.as_ref().map(|of| &of.stage);
    query.labels.extend(stage.map(|stage| format!(",{STAGE_LABEL}={stage}")));
    Records(&context.home).find(&query).await
}

/// Whatever commits came before, a preview just follows.
fn revision(project: Arc<Project>) -> Revision {
    Revision { loaded: project.clone(), project, location: String::new(), last_applied: None, abandoned: None }
}

async fn scheduler(context: &Context, mode: Mode, project: Arc<Project>) -> Result<Scheduler> {
    let home = &context.home;
    let (key, project_state, records) =
        tokio::try_join!(hash_key(home), ProjectState::read(home, &project.name), records_of(context, &project))?;
    Ok(Scheduler::new(context.clone(), mode, Selection::default(), key, revision(project), project_state, records))
}

/// The preview's end would take all that is in there along.
async fn refuse_others_namespace(context: &Context, project: &Project) -> Result<()> {
    let Some(stage) = project.stages.first().filter(|stage| !stage.cluster.is_claimed()) else { return Ok(()) };
    let cluster = connect(&context.home, &stage.cluster, context.allow_exec_plugins).await?;
    match cluster.objects(Resource::namespaces()).get("", &stage.namespace).await? {
        Some(found)
            if found.label(PROJECT_LABEL) != Some(&project.name) && records_of(context, project).await?.is_empty() =>
        {
            Err(Problem::new(format!("{} is there already, and a preview needs one of its own", found.id()))
                .hint("delete it"))
        }
        _ => Ok(()),
    }
}

/// Ends only on a failure, or when nobody sends projects any more.
pub async fn keep(context: &Context, mut projects: watch::Receiver<Arc<Project>>) -> Result<()> {
    let first = projects.borrow_and_update().clone();
    install_for(&context.home, &first).await?;
    refuse_others_namespace(context, &first).await?;
    let mut scheduler = scheduler(context, Mode::Serve, first.clone()).await?;
    let sender = scheduler.sender();
    let forward_projects = async {
        while projects.changed().await.is_ok() {
            let _ = sender.send(Message::Revision(revision(projects.borrow_and_update().clone())));
        }
    };
    tokio::select! {
        ended = scheduler.run() => ended,
        () = forward_projects => Ok(()),
        () = forward_project_state(&context.home, &first.name, &sender) => Ok(()),
    }
}

/// `ended` is the preview with no stage. It fails while anything is left.
pub async fn remove(context: &Context, ended: Arc<Project>) -> Result<()> {
    let mut scheduler = scheduler(context, Mode::Sync { awaits_health: false }, ended.clone()).await?;
    tokio::time::timeout(REMOVAL_TIMEOUT, scheduler.run()).await.unwrap_or(Ok(()))?;
    match records_of(context, &ended).await?.first() {
        Some(left) => Err(Problem::new(format!("{} is not gone yet: {}", left.spec.id(), left.status.message))
            .hint("if that lasts, see `towpath status`")),
        None => Ok(()),
    }
}
