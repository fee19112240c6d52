//! Runs the engine as a server. Whatever goes wrong, it starts again from what Git and the cluster say.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::scheduler::{Message, Mode, Scheduler};
use super::source::{Latest, Source};
use super::{Context, Revision, announcements, fallback, install_for, moved_tags, project_rename};
use towpath_config::Project;
use towpath_controllers::workflow;
use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::events::Listener;
use towpath_kube::tenant::Tenant;
use towpath_kube::{
    Attempt, Cluster, Holder, HomeOptions, Lease, ProjectState, Record, Records, Scope, WatchEvent, hash_key,
};
use towpath_render::Renderer;

pub struct ServeOptions {
    pub source: Source,
    pub home: HomeOptions,
    /// `None` for a trusted project.
    pub tenant: Option<Arc<Tenant>>,
    /// False while another server, which stands by, should have the project.
    pub is_its_turn: watch::Receiver<bool>,
    pub scope: Scope,
    /// The same across restarts on one data folder.
    pub identity: String,
    pub allow_exec_plugins: bool,
    pub terraform: towpath_terraform::Settings,
    pub workflows: workflow::Settings,
    pub renderer: Arc<Renderer>,
    pub listener: Listener,
    /// Runs for as long as this server holds the project. It is given the project as the server first saw it.
    pub companion: Box<dyn Fn(Context, Arc<Project>) -> BoxFuture<'static, ()> + Send + Sync>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Readiness {
    /// The text says why the server is not ready. Anyone may read it, so it quotes no file or server.
    Unready(&'static str),
    StandingBy {
        project: String,
        holder: Holder,
    },
    Reconciling {
        project: String,
    },
}

impl std::fmt::Display for Readiness {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unready(why) => f.write_str(why),
            Self::StandingBy { project, holder } => write!(f, "standing by: {holder} holds project {project}"),
            Self::Reconciling { project } => write!(f, "reconciling project {project}"),
        }
    }
}

/// How long a server waits after giving a project up, so that the other server gets the Lease.
const HANDOVER: Duration = Duration::from_secs(3);

/// How often the project state is read beside its watch, which can stall without any sign of it.
const PROJECT_STATE_POLL_INTERVAL: Duration = Duration::from_secs(5);

/// What a new state of the repository is compared with.
enum Baseline<'a> {
    /// At the start: all of the project's records.
    Records(&'a [Record]),
    InForce(&'a Revision),
}

struct Server {
    options: ServeOptions,
    latest: watch::Receiver<Latest>,
    readiness: watch::Sender<Readiness>,
    lease: Option<Lease>,
}

/// Returns when `stop` is cancelled, or if the cluster's settings are unusable from the start.
pub async fn serve(options: ServeOptions, readiness: watch::Sender<Readiness>, stop: CancellationToken) -> Result<()> {
    let latest = options.source.latest.clone();
    let _log = AbortOnDropHandle::new(tokio::spawn(log_repository(latest.clone())));
    let mut server = Server { options, latest, readiness, lease: None };
    let ended = stop.run_until_cancelled(server.run()).await;

    if let Some(lease) = server.lease {
        lease.release().await;
    }
    ended.map_or(Ok(()), Err)
}

async fn log_repository(mut latest: watch::Receiver<Latest>) {
    let mut warned = BTreeSet::new();
    while latest.changed().await.is_ok() {
        let Latest { project, problems } = latest.borrow_and_update().clone();
        for problem in problems.iter() {
            tracing::error!("{problem}");
        }
        if problems.is_empty()
            && let Some(project) = project
        {
            let commit = project.snapshot.head_id().unwrap_or("none");
            tracing::info!(project = %project.name, commit = %format!("{commit:.10}"), "read the repository");
            let before = std::mem::replace(&mut warned, project.warnings.iter().cloned().collect());
            for warning in warned.difference(&before) {
                tracing::warn!("{warning}");
            }
        }
    }
}

impl Server {
    async fn run(&mut self) -> Problem {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
        let mut has_connected = false;
        loop {
            let started = tokio::time::Instant::now();
            let problem = match Cluster::home(&self.options.home).await {
                Ok(home) => {
                    has_connected = true;
                    let Err(problem) = self.serve_project(home).await else {
                        self.readiness.send_replace(Readiness::Unready("handing over"));
                        if let Some(lease) = self.lease.take() {
                            lease.release().await;
                        }
                        tokio::time::sleep(HANDOVER).await;
                        continue;
                    };
                    problem
                }
                Err(problem) if !has_connected && !problem.is_transient => return problem,
                Err(problem) => problem,
            };
            if started.elapsed() > Duration::from_secs(30) {
                backoff.reset();
            }
            let delay = backoff.next_delay();
            tracing::error!(retry_in = %humantime::format_duration(delay), "{problem}");
            self.readiness.send_replace(Readiness::Unready("not reconciling; the log says why"));
            tokio::time::sleep(delay).await;
        }
    }

    async fn first_project(&mut self, home: &Cluster) -> Result<Arc<Project>> {
        loop {
            let Latest { project, problems } = self.latest.borrow_and_update().clone();
            match project {
                Some(project) => return Ok(project),
                None => {
                    let why = if problems.is_empty() {
                        "reading the repository"
                    } else {
                        "the repository does not load; the log says why"
                    };
                    self.readiness.send_replace(Readiness::Unready(why));
                    if !problems.is_empty() {
                        fallback::start_from_last_applied(&self.options.source, home).await?;
                    }
                }
            }
            self.latest.changed().await.map_err(|_| Problem::new("the repository is no longer followed"))?;
        }
    }

    /// Returns without a failure when it is another server's turn.
    async fn serve_project(&mut self, home: Arc<Cluster>) -> Result<()> {
        let mut first = self.first_project(&home).await?;
        let name = first.name.clone();
        install_for(&home, &first).await?;
        // A server that cannot reconcile must leave the Lease to one that can.
        fallback::catch_up_with_last_applied(&self.options.source, &home, &name).await?;
        let lease = self.lease.insert(Lease::new(&home, &name, Holder::Server(self.options.identity.clone())));
        while let Attempt::HeldBy { holder, .. } = lease.try_take().await? {
            let standing_by = Readiness::StandingBy { project: name.clone(), holder };
            if self.readiness.send_replace(standing_by.clone()) != standing_by {
                tracing::info!("{standing_by}");
            }
            // What arrives meanwhile is the other server's to deliver.
            first = self.options.source.project().unwrap_or(first);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let ServeOptions { renderer, listener, allow_exec_plugins, scope, tenant, .. } = &self.options;
        let home = home.under(lease, tenant.clone());
        let mut turn = self.options.is_its_turn.clone();
        let (listener, announce) = announcements::beside(listener.clone(), &home, &name);
        let context = Context {
            home: home.clone(),
            renderer: renderer.clone(),
            listener,
            allow_exec_plugins: *allow_exec_plugins,
            terraform: self.options.terraform.clone(),
            workflows: self.options.workflows.clone(),
        };
        // On tasks of their own, since a large project keeps them busy for longer than the Lease can wait.
        let mut tasks = JoinSet::new();
        let reconcile = async {
            // The last holder may have gone further while this server stood by.
            fallback::catch_up_with_last_applied(&self.options.source, &home, &name).await?;
            let mut latest = self.latest.clone();
            let records = Records(&home);
            let (key, project_state, records) =
                tokio::try_join!(hash_key(&home), ProjectState::read(&home, &name), records.list(Some(&name)))?;
            let revision = publish(&home, &name, &mut latest, Baseline::Records(&records))
                .await?
                .ok_or_else(|| Problem::new("the repository is not loaded"))?;
            let rename = project_rename::track(&home, &revision.project, &project_state, &records).await?;
            let uids = records.iter().map(|record| record.uid.clone()).collect();
            let companion = (self.options.companion)(context.clone(), first);
            let mut scheduler = Scheduler::new(
                context,
                Mode::Serve,
                scope.clone().into(),
                key,
                revision.clone(),
                project_state,
                records,
            )
            .with_project_rename(rename);
            let sender = scheduler.sender();
            tracing::info!(project = %name, repository = %self.options.source.origin, cluster = %home.url, "reconciling");
            self.readiness.send_replace(Readiness::Reconciling { project: name.clone() });
            tasks.spawn(async move { scheduler.run().await }.in_current_span());
            tasks.spawn(companion.map(Ok).in_current_span());
            tokio::select! {
                Some(ended) = tasks.join_next() => ended.map_err(|error| Problem::new(error.to_string()).hint("please report this"))?,
                () = announce => Ok(()),
                never = workflow::follow(&home, &self.options.workflows, workflow::ControllerScope::Project(name.clone())) => match never {},
                ended = forward_revisions(&home, revision, latest, &sender) => ended,
                () = forward_project_state(&home, &name, &sender) => Ok(()),
                () = forward_deletions(&home, &name, uids, &sender) => Ok(()),
            }
        };
        let ended = tokio::select! {
            ended = reconcile => Err(ended.err().unwrap_or_else(|| Problem::new("the engine stopped"))),
            lost = lease.keep() => Err(lost),
            Ok(()) = async { turn.wait_for(|is_its_turn| !is_its_turn).await.map(drop) } => Ok(()),
        };
        tasks.shutdown().await;
        ended
    }
}

/// Writes the repository's state to the project state, where `status` finds it. Returns the revision if it is new.
async fn publish(
    home: &Cluster,
    name: &str,
    latest: &mut watch::Receiver<Latest>,
    baseline: Baseline<'_>,
) -> Result<Option<Revision>> {
    let Latest { project, problems } = latest.borrow_and_update().clone();
    let project_state = ProjectState::read(home, name).await?;
    let revision = match (project, baseline) {
        (Some(project), Baseline::Records(records)) => Some(Revision::new(project, &project_state, records).await?),
        (Some(project), Baseline::InForce(current)) if !Arc::ptr_eq(&project, &current.loaded) => {
            let records = moved_tags::records_of_changed_pins(home, &project, &current.project).await?;
            Some(Revision::new(project, &project_state, &records).await?)
        }
        _ => None,
    };
    if let Some(revision) = &revision {
        revision.announce(home, &project_state).await?;
    }
    let problem = json!(problems.first().map(ToString::to_string));
    if (revision.is_some() && !problem.is_null())
        || (revision.is_none() && !project_state.has(ProjectState::PROBLEM, &problem))
    {
        ProjectState::write(home, name, vec![(ProjectState::PROBLEM.to_owned(), problem)]).await?;
    }
    Ok(revision)
}

async fn forward_revisions(
    home: &Cluster,
    mut current: Revision,
    mut latest: watch::Receiver<Latest>,
    sender: &mpsc::UnboundedSender<Message>,
) -> Result<()> {
    let name = current.project.name.clone();
    while latest.changed().await.is_ok() {
        if let Some(revision) = publish(home, &name, &mut latest, Baseline::InForce(&current)).await? {
            current = revision.clone();
            let _ = sender.send(Message::Revision(revision));
        }
    }
    Ok(())
}

pub(super) async fn forward_project_state(home: &Cluster, project: &str, sender: &mpsc::UnboundedSender<Message>) {
    let events = AtomicUsize::new(0);
    let forward = |seen| {
        let project_state = match seen {
            WatchEvent::Present(object) => ProjectState::of_object(&object),
            WatchEvent::Gone(_) => ProjectState::default(),
            _ => return,
        };
        events.fetch_add(1, Ordering::Relaxed);
        let _ = sender.send(Message::ProjectState(project_state));
    };
    let poll = async {
        loop {
            tokio::time::sleep(PROJECT_STATE_POLL_INTERVAL).await;
            let events_before = events.load(Ordering::Relaxed);
            // If the watch has spoken meanwhile, this answer may be the older one.
            if let Ok(project_state) = ProjectState::read(home, project).await
                && events.load(Ordering::Relaxed) == events_before
            {
                let _ = sender.send(Message::ProjectState(project_state));
            }
        }
    };
    let resource = ProjectState::resource();
    let query = ProjectState::query(project);
    tokio::select! {
        () = home.follow(&resource, &query, None, forward) => {}
        () = poll => {}
    }
}

async fn forward_deletions(
    home: &Cluster,
    project: &str,
    mut known: HashSet<String>,
    sender: &mpsc::UnboundedSender<Message>,
) {
    let mut unseen = HashSet::new();
    let forward = |seen| match seen {
        WatchEvent::Listing => unseen.extend(known.drain()),
        WatchEvent::Present(record) => {
            unseen.remove(record.uid());
            known.insert(record.uid().to_owned());
        }
        WatchEvent::Listed { .. } => {
            for uid in unseen.drain() {
                let _ = sender.send(Message::RecordDeleted(uid));
            }
        }
        WatchEvent::Gone(record) => {
            known.remove(record.uid());
            let _ = sender.send(Message::RecordDeleted(record.uid().to_owned()));
        }
        WatchEvent::Interrupted => {}
    };
    home.follow(&Records::resource(), &Records::query(Some(project)), None, forward).await
}
