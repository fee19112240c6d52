use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use super::args::{self, Global, Narrow};
use super::{Exit, Outcome};
use crate::digest::Digest;
use crate::engine::ServeOptions;
use crate::events::Event;
use crate::git::Origin;
use crate::problem::Problem;
use crate::render::Renderer;
use crate::resources::{HealthState, SyncState};
use crate::server::{self, DataFolder};

/// Keep the cluster equal to the repository, and repair drift, until stopped
#[derive(Args)]
#[command(after_help = "Example:\n  towpath serve https://git.example.com/shop/config.git --interval 10s")]
pub struct Serve {
    /// A folder to watch, or a Git URL to poll
    #[arg(value_name = "REPO")]
    repo: String,
    /// Follow this branch, or stay at this commit
    #[arg(long, value_name = "REV")]
    rev: Option<String>,
    #[command(flatten)]
    narrow: Narrow,
    /// Where to serve /healthz and /readyz
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDR")]
    listen: String,
    /// Holds the server's identity and caches [default: a folder for REPO under ~/.local/state/towpath]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// How often to ask the repository for news
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_interval)]
    interval: Duration,
    /// How to log; `-o json` also means JSON
    #[arg(long, value_enum, default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sensible = (Duration::from_millis(100)..=Duration::from_secs(24 * 3600)).contains(&interval);
    is_sensible.then_some(interval).ok_or_else(|| "it must be between 100ms and 24h".to_owned())
}

impl Serve {
    pub async fn run(self, global: &Global, stop: CancellationToken) -> Outcome {
        start_logging(self.log_format == LogFormat::Json || global.is_json());
        let place = std::fs::canonicalize(&self.repo)
            .map_or_else(|_| crate::redact::url(&self.repo), |path| path.display().to_string());
        let data = self
            .data_dir
            .unwrap_or_else(|| args::user_folder("XDG_STATE_HOME", ".local/state").join(Digest::of(place).short(12)));
        let origin = Origin::new(&self.repo, self.rev.as_deref(), &data.join("cache"));
        if origin.folder().is_some_and(|folder| !folder.is_dir()) {
            return Err(Problem::new(format!("there is no folder {origin}")).hint("name a folder or a Git URL").into());
        }
        let folder = DataFolder::open(&data)?;
        let options = ServeOptions {
            origin,
            interval: self.interval,
            home: global.home_options(),
            scope: self.narrow.scope(),
            project: self.narrow.project,
            identity: folder.identity.clone(),
            allow_exec_plugins: global.allow_exec_plugins,
            renderer: Arc::new(Renderer::new(&data.join("cache"))),
            listener: Arc::new(log),
        };
        server::run(&self.listen, options, stop).await?;
        Ok(Exit::Success)
    }
}

fn start_logging(as_json: bool) {
    let filter = EnvFilter::try_from_env("TOWPATH_LOG").unwrap_or_else(|_| "towpath=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).with_target(false);
    match as_json {
        true => logs.json().flatten_event(true).init(),
        false => logs.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init(),
    }
}

fn log(event: Event) {
    match event {
        Event::Changed { service, verb, object, is_repair } => {
            let cause = if is_repair { " to repair drift" } else { "" };
            tracing::info!(stage = %service.stage, service = %service.service, "{} {object}{cause}", verb.done());
        }
        Event::State { service, sync, health, message } => {
            let (stage, service) = (service.stage, service.service);
            let message =
                if message.is_empty() { "in sync and healthy" } else { &message }.replace(char::is_control, " ");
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
        Event::Progress { .. } => {}
    }
}
