//! Runs one project on a server. Each project has its own repository, engine and delivery, so none can starve another.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use crate::api::Api;
use crate::api::database_health::DatabaseHealth;
use crate::api::home::Home;
use crate::api::hub::HostedProject;
use towpath_controllers::workflow;
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};
use towpath_core::sources::AllowedSource;
use towpath_crds::events::Event;
use towpath_crds::{HealthState, SyncState};
use towpath_delivery as delivery;
use towpath_delivery::history::Database;
use towpath_delivery::review::PullRequestBot;
use towpath_delivery::{Delivery, Prometheus};
use towpath_engine as engine;
use towpath_engine::{Readiness, ServeOptions, Source};
use towpath_forge as forge;
use towpath_forge::{Forge, OpenPulls};
use towpath_git::{Login, Origin};
use towpath_io::threads::blocking;
use towpath_kube::Scope;
use towpath_kube::tenant::Tenant;
use towpath_render::{Keys, Renderer};
use towpath_terraform as terraform;

pub struct ProjectSettings {
    /// If this is `None`, the name is read from the repository.
    pub name: Option<String>,
    pub repository: String,
    pub revision: Option<String>,
    pub interval: Option<Duration>,
    pub scope: Scope,
    pub login: Option<Login>,
    pub keys: Keys,
    pub allowed_signers: Option<PathBuf>,
    pub signing_key: Option<PathBuf>,
    pub forge: Option<forge::Settings>,
    pub webhook_secret: Option<String>,
    pub prometheus_url: Option<String>,
    pub sources: Vec<AllowedSource>,
    pub tenant: Option<Arc<Tenant>>,
    /// A hash of the other settings. The project restarts when it changes.
    pub fingerprint: Digest,
}

/// The settings and connections that all projects of a server share.
pub struct Shared {
    pub data: PathBuf,
    /// The server's identity, which stays the same across restarts on one data folder.
    pub identity: String,
    pub database: Database,
    pub home: Arc<Home>,
    pub interval: Duration,
    pub retention: Duration,
    pub prometheus: Option<Prometheus>,
    pub terraform: terraform::Settings,
    pub workflows: workflow::Settings,
}

pub struct RunningProject {
    pub hosted: HostedProject,
    pub fingerprint: Digest,
    pub is_its_turn: watch::Sender<bool>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl RunningProject {
    /// Starts the project. Problems that no retry can fix, such as an unreadable kubeconfig, are sent to `fatal`.
    pub async fn start(
        shared: &Shared,
        settings: ProjectSettings,
        database_health: Arc<DatabaseHealth>,
        fatal: mpsc::UnboundedSender<Problem>,
    ) -> Result<Self> {
        let name = &settings.name;
        let scope = &settings.scope;
        let tenant = &settings.tenant;
        let cache = shared.data.join("cache");
        let cache = if settings.fingerprint == Digest::default() {
            cache
        } else {
            cache.join("projects").join(name.as_deref().unwrap_or(""))
        };
        let mut origin = Origin::new(&settings.repository, settings.revision.as_deref(), &cache);
        let interval = settings.interval.unwrap_or(shared.interval);
        if let Some(folder) = origin.folder() {
            if !tokio::fs::metadata(folder).await.is_ok_and(|found| found.is_dir()) {
                return Err(Problem::new(format!("there is no folder {origin}")).hint("name a folder or a Git URL"));
            } else if settings.forge.is_some() {
                return Err(
                    Problem::new("a folder has no pull requests").hint("name the repository's URL, or no forge")
                );
            }
        }
        if let Some(file) = &settings.allowed_signers {
            origin = origin.requiring(file);
        }
        if let Some(file) = &settings.signing_key {
            origin = origin.signing_with(file);
        }
        let mut pulls = None;
        if let Some(forge) = settings.forge {
            let forge = Forge::connect(forge).await?;
            origin = origin.borrowing(forge.lender());
            pulls = Some(OpenPulls::new(forge, interval));
        }
        if let Some(login) = settings.login {
            origin = origin.signing_in(login);
        }
        if tenant.is_some() {
            origin = origin.without_machine_credentials();
        }
        let source = Source::follow(origin.clone(), name.clone(), interval);
        let renderer = Renderer::new(&cache, &shared.terraform.image)
            .for_tenant(tenant.clone())
            .with_keys(settings.keys)
            .with_git_environment(blocking(move || origin.git_environment()).await?);
        let renderer = Arc::new(renderer);
        let prometheus = match settings.prometheus_url {
            Some(url) => Some(Prometheus { url, token: None }),
            // The server's Prometheus has every project's metrics, so a project with bounds must not use it.
            None if tenant.is_some() => None,
            None => shared.prometheus.clone(),
        };
        let delivery = Delivery::new(delivery::Settings {
            source: source.clone(),
            database: shared.database.clone(),
            pulls: pulls.clone(),
            scope: scope.clone(),
            prometheus,
            retention: shared.retention,
        });
        let api = Arc::new(Api::new(
            delivery.clone(),
            renderer.clone(),
            settings.sources,
            shared.home.clone(),
            database_health,
        ));
        let held_api = api.clone();
        let observer = delivery.clone();
        let progress_tracker = delivery.progress_tracker.clone();
        let database = shared.database.clone();
        let bot = Arc::new(PullRequestBot {
            source: source.clone(),
            database,
            progress_tracker,
            scope: scope.clone(),
            pulls,
        });
        let (sender, readiness) = watch::channel(Readiness::Unready("starting"));
        let is_its_turn = watch::Sender::new(true);
        let stop = CancellationToken::new();
        let span = name.as_ref().map_or_else(Span::none, |project| tracing::info_span!("serve", project));
        let options = ServeOptions {
            home: shared.terraform.home.clone(),
            identity: shared.identity.clone(),
            allow_exec_plugins: shared.workflows.allow_exec_plugins,
            listener: Arc::new({
                let span = span.clone();
                move |event| {
                    span.in_scope(|| log(&event));
                    observer.observe(event);
                }
            }),
            companion: Box::new(move |context, first| {
                let delivering = delivery.clone().run(context.clone(), first.clone());
                let bot = bot.clone();
                let api = held_api.clone();
                Box::pin(async move {
                    tokio::select! {
                        never = api.hold(context.clone(), &first.name) => match never {},
                        _ = async { tokio::join!(delivering, bot.run(context, first.clone())) } => {}
                    }
                })
            }),
            terraform: terraform::Settings {
                previews: Arc::new(Semaphore::new(shared.terraform.max_runs)),
                ..shared.terraform.clone()
            },
            workflows: workflow::Settings {
                places: Arc::new(Semaphore::new(shared.workflows.max_runs)),
                ..shared.workflows.clone()
            },
            is_its_turn: is_its_turn.subscribe(),
            tenant: tenant.clone(),
            scope: scope.clone(),
            source,
            renderer,
        };
        let serve = engine::serve(options, sender, stop.clone()).instrument(span);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            if let Err(problem) = serve.await {
                let _ = fatal.send(problem);
            }
        }));
        let hosted = HostedProject { api, readiness, webhook_secret: settings.webhook_secret };
        Ok(Self { hosted, fingerprint: settings.fingerprint, is_its_turn, stop, task })
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// Stops the project and releases its Lease. Nothing is deleted from the cluster.
    pub async fn stop(self) {
        self.stop.cancel();
        let _ = self.task.await;
    }
}

fn log(event: &Event) {
    match event {
        Event::Changed { service, verb, object, is_repair } => {
            let cause = if *is_repair { " to repair drift" } else { "" };
            tracing::info!(stage = %service.stage, service = %service.service, "{} {object}{cause}", verb.done());
        }
        Event::State { service, sync, health, message } => {
            let stage = &service.stage;
            let service = &service.service;
            let message =
                if message.is_empty() { "in sync and healthy" } else { message }.replace(char::is_control, " ");
            match (sync, health) {
                (SyncState::Failed | SyncState::Unreachable, _) => {
                    tracing::error!(%stage, %service, %sync, %health, "{message}")
                }
                (SyncState::Held | SyncState::Drifted, _) | (_, HealthState::Degraded) => {
                    tracing::warn!(%stage, %service, %sync, %health, "{message}")
                }
                (SyncState::Syncing, _) | (SyncState::Synced, HealthState::Progressing) => {
                    tracing::debug!(%stage, %service, %sync, %health, "{message}")
                }
                _ => tracing::info!(%stage, %service, %sync, %health, "{message}"),
            }
        }
        Event::Held { .. } | Event::Stepped(_) | Event::Progress { .. } => {}
    }
}
