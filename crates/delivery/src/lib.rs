//! Moves versions through the stages. It changes a stage only by committing its pin, which the engine then applies.
//!
//! Start with `machine/mod.rs`, the pure state machine that runs sequences.

pub mod authoring;
pub mod backup;
pub mod cloudevents;
mod conductor;
mod desk;
mod hand_pins;
pub mod history;
mod machine;
pub mod notifications;
mod observations;
mod pins;
mod prometheus;
mod pull_requests;
pub mod query;
pub mod review;
mod score;
mod suspensions;
mod tasks;
pub mod workflows;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use self::conductor::{Conductor, Request};
use self::observations::Observations;
use self::workflows::Keeper;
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

pub use desk::{DeliveryState, Impact, Order};
pub use machine::{Control, Decider, TaskAnswer, already_approved, uuid};
pub use pins::trailer;
pub use prometheus::Prometheus;

/// How long a request waits for delivery to start, after a restart.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Settings {
    pub source: Source,
    pub database: Database,
    pub scope: Scope,
    pub prometheus: Option<Prometheus>,
    pub retention: Duration,
    /// With none, it cannot promote by pull request.
    pub pulls: Option<Arc<OpenPulls>>,
}

/// The way to a conductor that is running.
#[derive(Clone)]
struct Door {
    requests: mpsc::Sender<Request>,
    keeper: Arc<Keeper>,
}

pub struct Delivery {
    pub settings: Settings,
    pub standings: Arc<ProgressTracker>,
    pub statuses: StatusWatch,
    observations: Observations,
    /// The services that wait at a hold. `standings` would miss those that are being removed.
    held: Mutex<BTreeSet<ServiceId>>,
    door: watch::Sender<Option<Door>>,
    /// Changes whenever new events are stored.
    pub news: watch::Sender<()>,
}

impl Delivery {
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            settings,
            standings: Arc::default(),
            statuses: StatusWatch::default(),
            observations: Observations::default(),
            held: Mutex::default(),
            door: watch::Sender::new(None),
            news: watch::Sender::new(()),
        })
    }

    /// Takes in what the engine reports. It never waits.
    pub fn observe(&self, event: Event) {
        match event {
            Event::Stepped(standing) => self.standings.set(*standing),
            Event::State { service, sync: SyncState::Held, .. } => _ = lock(&self.held).insert(service),
            Event::State { service, .. } | Event::Changed { service, verb: Verb::Delete, .. } => {
                _ = lock(&self.held).remove(&service)
            }
            other => self.observations.add(other),
        }
    }

    pub fn held_services(&self) -> usize {
        lock(&self.held).len()
    }

    /// Never returns. Dropping it stops all work, which is as safe as a crash.
    pub fn run(self: Arc<Self>, context: Context, first: Arc<Project>) -> impl Future<Output = ()> {
        self.standings.forget_all();
        lock(&self.held).clear();
        let (delivery, home, project) = (self.clone(), context.home.clone(), first.name.clone());
        let watch = async move { delivery.statuses.follow(&home, &project).await };
        let conduct = async move {
            let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
            loop {
                let Err(problem) = Conductor::run(&self, &context, &first).await;
                let delay = backoff.next_delay();
                tracing::error!(retry_in = %humantime::format_duration(delay), "deliveries wait: {problem}");
                tokio::time::sleep(delay).await;
            }
        };
        async {
            let _watch = AbortOnDropHandle::new(tokio::spawn(watch));
            drop(AbortOnDropHandle::new(tokio::spawn(conduct)).await)
        }
    }

    async fn door(&self) -> Result<Door> {
        let mut door = self.door.subscribe();
        let open = door.wait_for(|door| door.as_ref().is_some_and(|door| !door.requests.is_closed()));
        tokio::time::timeout(PATIENCE, open).await.ok().and_then(|door| door.ok()?.clone()).ok_or_else(away)
    }

    pub async fn keeper(&self) -> Result<Arc<Keeper>> {
        Ok(self.door().await?.keeper)
    }

    /// Does something with the state of all runs, and answers once what that changed is stored.
    pub async fn ask<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut DeliveryState) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let door = self.door().await?;
        let (sender, answer) = oneshot::channel();
        let request: Request = Box::new(move |desk| {
            let result = act(desk);
            Box::new(move || _ = sender.send(result))
        });
        door.requests.send(request).await.map_err(|_| away())?;
        answer.await.map_err(|_| away())?
    }
}

/// For when a part that should run as long as the server does has ended.
fn stopped(message: &str) -> Problem {
    Problem::new(message).hint("if this lasts, restart the server").transient()
}

/// The command that puts a version into one stage, whatever is there.
fn deploy_command(service: &str, version: &str, stage: &str) -> String {
    format!("`towpath deploy {service} {version} --stage {stage} --only`")
}

fn away() -> Problem {
    let problem = Problem::new("this server is not delivering now: it stands by, or lacks its cluster or its database");
    problem.hint("see its /readyz and its log, and try again").transient()
}
