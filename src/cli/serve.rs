//! The `serve` command, which turns its flags into the server's settings and starts the server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::args::{Global, ScopeFlags, Signers, SigningKey};
use super::forge::ForgeFlags;
use super::runner::Runner;
use super::{Exit, Outcome, environment, logging};
use towpath_core::digest::Digest;
use towpath_core::problem::Problem;
use towpath_core::redact;
use towpath_core::sources::AllowedSource;
use towpath_delivery::Prometheus;
use towpath_delivery::history::Database;
use towpath_render::Keys;
use towpath_server::api::home::Home;
use towpath_server::{self as server, DataFolder, ProjectSettings, Shared, parse_interval};
use towpath_terraform as terraform;

/// Keep the cluster equal to the repository, repair drift and deliver new versions, until stopped
#[derive(Args)]
#[command(after_help = "Example:\n  towpath serve https://git.example.com/shop/config.git --interval 10s")]
pub struct Serve {
    /// A folder to watch, or a Git URL to poll. With none and no --config, it only looks after Terraform states, pools and WorkflowRuns
    #[arg(value_name = "REPO")]
    repo: Option<String>,
    /// A file of projects, their bounds, and people's roles; it is read again whenever it changes
    #[arg(long, env = "TOWPATH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where people reach this server, for the way back from the OIDC provider
    #[arg(long, env = "TOWPATH_PUBLIC_URL", value_name = "URL")]
    public_url: Option<Url>,
    /// Where other replicas reach this one, so that they share the projects and pass requests on
    #[arg(long, env = "TOWPATH_PEER_URL", value_name = "URL", requires = "database_url")]
    peer_url: Option<Url>,
    /// Follow this branch, or stay at this commit
    #[arg(long, value_name = "REV")]
    rev: Option<String>,
    #[command(flatten)]
    filter: ScopeFlags,
    /// Where to serve the console, the API, /webhook, /healthz and /readyz
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDR")]
    listen: String,
    /// Holds the server's identity, token, history and caches [default: a folder for REPO under ~/.local/state/towpath]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// How often to ask the repository for news
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_interval)]
    interval: Duration,
    /// Keep the history in Postgres [default: SQLite in the data folder]
    #[arg(long, env = "TOWPATH_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// How long to keep runs and events
    #[arg(long, default_value = "365d", value_name = "DURATION", value_parser = parse_retention)]
    retention: Duration,
    /// Where evaluations get their data unless the repository says; a bearer token comes from $TOWPATH_PROMETHEUS_TOKEN
    #[arg(long, env = "TOWPATH_PROMETHEUS_URL", hide_env_values = true, value_name = "URL")]
    prometheus_url: Option<String>,
    /// Let the API publish from Git repositories at or below this URL; may be repeated
    #[arg(long, value_name = "URL")]
    allow_source: Vec<AllowedSource>,
    /// How to log; `-o json` also means JSON
    #[arg(long, value_enum, default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
    #[command(flatten)]
    signers: Signers,
    #[command(flatten)]
    key: SigningKey,
    #[command(flatten)]
    forge: ForgeFlags,
    #[command(flatten)]
    runner: Runner,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn parse_retention(text: &str) -> Result<Duration, String> {
    let retention = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sensible = (Duration::from_secs(1)..=Duration::from_secs(100 * 366 * 24 * 3600)).contains(&retention);
    if !is_sensible {
        return Err("it must be between 1s and 100 years".to_owned());
    }
    Ok(retention)
}

impl Serve {
    /// Returns the first given flag that applies only to the project of REPO, and not to those of a config file.
    fn flag_of_a_repository(&self) -> Option<&'static str> {
        let flags = [
            ("--project", self.filter.project.is_some()),
            ("--stage", self.filter.stage.is_some()),
            ("--service", self.filter.service.is_some()),
            ("--rev", self.rev.is_some()),
            ("--forge (or TOWPATH_FORGE)", self.forge.names_one()),
            ("--allow-source", !self.allow_source.is_empty()),
            ("--allowed-signers", self.signers.allowed_signers.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    pub async fn run(self, global: &Global, stop: CancellationToken) -> Outcome {
        logging::for_a_server(self.log_format == LogFormat::Json || global.is_json());
        if self.repo.is_none()
            && let Some(flag) = self.flag_of_a_repository()
        {
            let problem = Problem::new(format!("{flag} is for the project of REPO alone"));
            return Err(problem.hint("name a REPO, or drop it; a config file has settings for each project").into());
        }
        let repo =
            self.repo.clone().or(self.config.as_ref().map(|path| path.display().to_string())).unwrap_or_default();
        let place = std::fs::canonicalize(&repo).map_or_else(|_| redact::url(&repo), |path| path.display().to_string());
        let data = self.data_dir.unwrap_or_else(|| environment::state_folder().join(Digest::of(place).short(12)));
        let terraform = terraform::Settings {
            interval: self.interval,
            ..self.runner.terraform(global.home_options(), &data.join("cache"))
        };
        let workflows = self.runner.workflows(&data, global.allow_exec_plugins);
        let folder = DataFolder::open(&data)?;
        if self.repo.is_none() && self.config.is_none() {
            global.home().await?;
            tracing::info!("with no REPO only the controllers run; `towpath serve .` reconciles this folder too");
            server::run_controllers(&self.listen, terraform, workflows, folder.identity()?, stop).await?;
            return Ok(Exit::Success);
        }
        let token = match environment::variable("TOWPATH_TOKEN") {
            Some(token) => token,
            None => {
                folder.token().inspect(|_| tracing::info!("the admin token is in {}", data.join("token").display()))?
            }
        };
        let database = match self.database_url.filter(|url| !url.is_empty()) {
            Some(url) => Database::at(&url).await?,
            None => Database::in_folder(&data).await?,
        };
        let prometheus = self
            .prometheus_url
            .filter(|url| !url.is_empty())
            .map(|url| Prometheus { url, token: environment::variable("TOWPATH_PROMETHEUS_TOKEN") });
        let project = match self.repo {
            None => None,
            Some(repository) => Some(ProjectSettings {
                forge: self.forge.settings(Some(&repository).filter(|url| url.contains(':')).map(String::as_str))?,
                scope: self.filter.scope(),
                name: self.filter.project,
                revision: self.rev,
                webhook_secret: environment::variable("TOWPATH_WEBHOOK_SECRET"),
                sources: self.allow_source,
                interval: None,
                login: None,
                keys: Keys::Ambient,
                allowed_signers: self.signers.allowed_signers,
                signing_key: self.key.signing_key,
                prometheus_url: None,
                tenant: None,
                fingerprint: Digest::default(),
                repository,
            }),
        };
        let Self { listen, config, public_url, peer_url, interval, retention, .. } = self;
        let options = server::Options { listen, admin_token: token, project, config, public_url, peer_url };
        let identity = folder.identity()?;
        let home = Arc::new(Home::new(global.home_options()));
        let shared = Shared { data, identity, database, home, interval, retention, prometheus, terraform, workflows };
        server::run(options, shared, stop).await?;
        Ok(Exit::Success)
    }
}
