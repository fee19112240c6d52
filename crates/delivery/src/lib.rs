//! Moves versions through the stages. Delivery changes a stage only by committing the stage's pin, which is the file
//! that names the version of a service. The engine then applies that commit.
//!
//! Start with `machine/mod.rs`, the pure state machine that runs sequences. Around it:
//!
//! - `state` checks requests and new tags against the project, and turns them into the machine's runs.
//! - `delivery_loop` feeds the state, saves what changed in the `history`, and starts a worker for each running task.
//! - `tasks` holds those workers: deployment, evaluation, release, rollback and workflows.

pub mod authoring;
pub mod backup;
pub mod cloudevents;
mod delivery_loop;
pub mod history;
mod machine;
mod manual_pins;
pub mod notifications;
mod observations;
mod pins;
mod prometheus;
mod pull_requests;
pub mod query;
pub mod review;
mod score;
mod state;
mod suspensions;
mod tasks;
pub mod workflows;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use self::delivery_loop::{DeliveryLoop, Request};
use self::observations::Observations;
use self::workflows::WorkflowRunRecorder;
use crate::history::Database;
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_crds::SyncState;
use towpath_crds::events::{Event, Verb};
use towpath_engine::{Context, ProgressTracker, Source, StatusWatch};
use towpath_forge::OpenPulls;
use towpath_io::threads::lock;
use towpath_kube::Scope;

pub use machine::{Control, Decider, TaskAnswer, already_approved, uuid};
pub use pins::trailer;
pub use prometheus::Prometheus;
pub use state::{DeliveryState, Impact, Order};

/// How long a request waits for the delivery loop to start after a restart.
const LOOP_START_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Settings {
    pub source: Source,
    pub database: Database,
    pub scope: Scope,
    pub prometheus: Option<Prometheus>,
    pub retention: Duration,
    /// The forge's open pull requests. Without a forge, delivery cannot promote by pull request.
    pub pulls: Option<Arc<OpenPulls>>,
}

/// Connects callers to a delivery loop that is running.
#[derive(Clone)]
struct LoopHandle {
    requests: mpsc::Sender<Request>,
    recorder: Arc<WorkflowRunRecorder>,
}

/// One project's delivery, as the server sees it. It outlives each start of the delivery loop.
pub struct Delivery {
    pub settings: Settings,
    /// How far the engine has come with each service.
    pub progress_tracker: Arc<ProgressTracker>,
    pub statuses: StatusWatch,
    observations: Observations,
    /// The services that wait at a hold. The progress tracker would miss those that are being removed.
    held: Mutex<BTreeSet<ServiceId>>,
    loop_handle: watch::Sender<Option<LoopHandle>>,
    /// This channel changes whenever new events are stored.
    pub new_events: watch::Sender<()>,
}

impl Delivery {
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            settings,
            progress_tracker: Arc::default(),
            statuses: StatusWatch::default(),
            observations: Observations::default(),
            held: Mutex::default(),
            loop_handle: watch::Sender::new(None),
            new_events: watch::Sender::new(()),
        })
    }

    /// Handles an event from the engine, without waiting.
    pub fn observe(&self, event: Event) {
        match event {
            Event::Stepped(progress) => self.progress_tracker.set(*progress),
            Event::State { service, sync: SyncState::Held, .. } => {
                lock(&self.held).insert(service);
            }
            Event::State { service, .. } | Event::Changed { service, verb: Verb::Delete, .. } => {
                lock(&self.held).remove(&service);
            }
            other => self.observations.add(other),
        }
    }

    pub fn held_services(&self) -> usize {
        lock(&self.held).len()
    }

    /// Runs delivery until the future is dropped. Dropping it stops all work, which is as safe as a crash.
    pub fn run(self: Arc<Self>, context: Context, first_project: Arc<Project>) -> impl Future<Output = ()> {
        self.progress_tracker.forget_all();
        lock(&self.held).clear();
        let delivery = self.clone();
        let home = context.home.clone();
        let project_name = first_project.name.clone();
        let watch_statuses = async move { delivery.statuses.follow(&home, &project_name).await };
        let run_loop = async move {
            let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
            loop {
                let Err(problem) = DeliveryLoop::run(&self, &context, &first_project).await;
                let delay = backoff.next_delay();
                tracing::error!(retry_in = %humantime::format_duration(delay), "deliveries wait: {problem}");
                tokio::time::sleep(delay).await;
            }
        };
        async {
            let _status_watch = AbortOnDropHandle::new(tokio::spawn(watch_statuses));
            let _ = AbortOnDropHandle::new(tokio::spawn(run_loop)).await;
        }
    }

    async fn wait_for_loop(&self) -> Result<LoopHandle> {
        let mut handles = self.loop_handle.subscribe();
        let running = handles.wait_for(|handle| handle.as_ref().is_some_and(|handle| !handle.requests.is_closed()));
        let Ok(Ok(handle)) = tokio::time::timeout(LOOP_START_TIMEOUT, running).await else {
            return Err(not_delivering());
        };
        handle.clone().ok_or_else(not_delivering)
    }

    /// Returns the running loop's recorder, which starts and cancels workflows.
    pub async fn workflow_recorder(&self) -> Result<Arc<WorkflowRunRecorder>> {
        Ok(self.wait_for_loop().await?.recorder)
    }

    /// Runs `action` on the state of all runs, and returns its result once its changes are stored.
    pub async fn ask<T: Send + 'static>(
        &self,
        action: impl FnOnce(&mut DeliveryState) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let handle = self.wait_for_loop().await?;
        let (sender, response) = oneshot::channel();
        let request: Request = Box::new(move |state| {
            let result = action(state);
            Box::new(move || {
                // The caller may have stopped waiting.
                let _ = sender.send(result);
            })
        });
        handle.requests.send(request).await.map_err(|_| not_delivering())?;
        response.await.map_err(|_| not_delivering())?
    }
}

/// The error for a component that has ended although it should run as long as the server does.
fn stopped(message: &str) -> Problem {
    Problem::new(message).hint("if this lasts, restart the server").transient()
}

/// The command that puts a version into one stage, whatever the stage runs now.
fn deploy_command(service: &str, version: &str, stage: &str) -> String {
    format!("`towpath deploy {service} {version} --stage {stage} --only`")
}

fn not_delivering() -> Problem {
    Problem::new("this server is not delivering now: it stands by, or lacks its cluster or its database")
        .hint("see its /readyz and its log, and try again")
        .transient()
}

/// Returns `None` for an empty text.
fn non_empty(text: &str) -> Option<String> {
    if text.is_empty() { None } else { Some(text.to_owned()) }
}
