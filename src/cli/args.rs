//! The flags that commands share.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use url::Url;

use super::environment::{cache_folder, state_folder, variable};
use super::runner::Runner;
use towpath_config::Project;
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};
use towpath_crds::events::Listener;
use towpath_engine::{self as engine, Context};
use towpath_git::{Author, CONFIG_FOLDER, Origin};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, HomeOptions, Scope};
use towpath_server::client::{Client, server_url};

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// How to print results
    #[arg(short, long, global = true, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
    /// The kubeconfig file [default: $KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// Let a stage's kubeconfig Secret run exec plugins and refer to files on this machine
    #[arg(long, global = true)]
    pub allow_exec_plugins: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
    /// Only for `plan`
    Markdown,
}

impl Global {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    pub fn is_markdown(&self) -> bool {
        self.output == Format::Markdown
    }

    pub fn home_options(&self) -> HomeOptions {
        HomeOptions { kubeconfig: self.kubeconfig.clone(), context: self.context.clone() }
    }

    pub async fn home(&self) -> Result<Arc<Cluster>> {
        Cluster::home(&self.home_options()).await
    }

    /// Reads the repository and connects to the cluster, both at once. A fault of the repository is reported first.
    pub async fn prepare(
        &self,
        repository: &Repository,
        filter: &ScopeFlags,
        runner: &Runner,
        listener: Listener,
    ) -> Result<(Context, Arc<Project>), Vec<Problem>> {
        let (project, home) = tokio::join!(repository.load(filter), self.home());
        let project = project?;
        Ok((self.context(home?, runner, listener), project))
    }

    pub fn context(&self, home: Arc<Cluster>, runner: &Runner, listener: Listener) -> Context {
        let renderer = Arc::new(runner.renderer(&cache_folder()));
        let terraform = runner.terraform(self.home_options(), &cache_folder());
        let workflows = runner.workflows(&state_folder(), self.allow_exec_plugins);
        Context { home, renderer, listener, allow_exec_plugins: self.allow_exec_plugins, terraform, workflows }
    }
}

#[derive(Args)]
pub struct Repository {
    /// A folder, read as it is, or a Git URL
    #[arg(value_name = "REPO", default_value = ".")]
    pub repo: String,
    /// Read this commit or branch instead
    #[arg(long, value_name = "REV")]
    pub rev: Option<String>,
    #[command(flatten)]
    signers: Signers,
}

#[derive(Args)]
pub struct Signers {
    /// Accept only a head and tags that are SSH-signed by a key in this file, which has Git's allowed-signers format
    #[arg(long, env = "TOWPATH_ALLOWED_SIGNERS", value_name = "FILE")]
    pub allowed_signers: Option<PathBuf>,
}

impl Signers {
    pub fn bind(&self, origin: Origin) -> Origin {
        match &self.allowed_signers {
            Some(file) => origin.requiring(file),
            None => origin,
        }
    }
}

#[derive(Args)]
pub struct SigningKey {
    /// Sign commits and tags with this SSH key, which must be among the allowed signers
    #[arg(long, env = "TOWPATH_SIGNING_KEY", requires = "allowed_signers", value_name = "FILE")]
    pub signing_key: Option<PathBuf>,
}

impl SigningKey {
    pub fn bind(&self, origin: Origin) -> Origin {
        match &self.signing_key {
            Some(file) => origin.signing_with(file),
            None => origin,
        }
    }
}

impl Repository {
    pub fn origin(&self) -> Origin {
        self.signers.bind(Origin::new(&self.repo, self.rev.as_deref(), &cache_folder()))
    }

    pub async fn load(&self, filter: &ScopeFlags) -> Result<Arc<Project>, Vec<Problem>> {
        filter.accept(engine::load(&self.origin()).await?)
    }
}

#[derive(Args, Default)]
pub struct ScopeFlags {
    /// Only this project
    #[arg(long, value_name = "NAME")]
    pub project: Option<String>,
    /// Only this stage
    #[arg(long, value_name = "NAME")]
    pub stage: Option<String>,
    /// Only this service
    #[arg(long, value_name = "NAME")]
    pub service: Option<String>,
}

impl ScopeFlags {
    pub fn to_project(project: Option<String>) -> Self {
        Self { project, ..Self::default() }
    }

    /// Returns the project, unless `--project` names another one.
    pub fn accept(&self, project: Arc<Project>) -> Result<Arc<Project>, Vec<Problem>> {
        match self.project.as_ref().filter(|name| **name != project.name) {
            Some(name) => Err(Problem::new(format!("the repository's project is {}, not {name}", project.name))
                .hint("check --project")
                .into()),
            None => Ok(project),
        }
    }

    pub fn scope(&self) -> Scope {
        Scope { stage: self.stage.clone(), service: self.service.clone() }
    }
}

#[derive(Args)]
pub struct Paging {
    /// How many to show, up to 500
    #[arg(long, default_value = "20", value_name = "N")]
    pub limit: u32,
    /// Go on from where the page before ended
    #[arg(long, value_name = "NUMBER")]
    pub before: Option<i64>,
}

#[derive(Args)]
pub struct Server {
    /// The URL of `towpath serve`; its token comes from $TOWPATH_TOKEN, or from `towpath login` [default: $TOWPATH_SERVER]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// The project [default: $TOWPATH_PROJECT, else the only one]
    #[arg(long, value_name = "NAME")]
    pub project: Option<String>,
}

/// For a command that goes to the cluster unless it is told otherwise.
#[derive(Args)]
pub struct OptionalServer {
    /// Ask this server, with your token and role, in place of the cluster; its history then names you
    #[arg(long, value_name = "URL")]
    server: Option<String>,
}

impl OptionalServer {
    pub async fn connect(&self, project: &Option<String>) -> Result<Option<Client>, Vec<Problem>> {
        match &self.server {
            Some(url) => Server { server: Some(url.clone()), project: project.clone() }.connect().await.map(Some),
            None => Ok(None),
        }
    }
}

impl Server {
    pub fn url(&self) -> Result<Url> {
        let none = || {
            Problem::new("this command needs a server")
                .hint("name the URL of `towpath serve` with --server or TOWPATH_SERVER")
        };
        server_url(&self.server.clone().or_else(|| variable("TOWPATH_SERVER")).ok_or_else(none)?)
    }

    /// Where `towpath login` keeps its token for this server.
    pub fn login_file(&self) -> Result<PathBuf> {
        Ok(state_folder().join("logins").join(Digest::of(self.url()?.as_str()).short(16)))
    }

    /// Returns a client for requests that concern no particular project.
    pub async fn client(&self) -> Result<Client> {
        let token = variable("TOWPATH_TOKEN").or(tokio::fs::read_to_string(self.login_file()?).await.ok());
        Client::new(self.url()?, token, blocking(Author::of_user).await?.name).await
    }

    pub async fn connect(&self) -> Result<Client, Vec<Problem>> {
        self.client().await?.of_project(self.project.clone().or_else(|| variable("TOWPATH_PROJECT"))).await
    }

    pub fn is_named(&self) -> bool {
        self.server.is_some() || variable("TOWPATH_SERVER").is_some()
    }

    /// Decides whether a command that also works on a repository should use the server. Inside the config repository,
    /// `TOWPATH_SERVER` is ignored, and only `--server` counts.
    pub fn should_use_server(&self, repository: &Repository) -> bool {
        let has_shipyard =
            ["yaml", "yml"].iter().any(|ending| PathBuf::from(format!("{CONFIG_FOLDER}/shipyard.{ending}")).exists());
        self.server.is_some() || (variable("TOWPATH_SERVER").is_some() && repository.repo == "." && !has_shipyard)
    }

    /// The repository, which must be the project's if one is named.
    pub async fn origin(&self, repository: &Repository) -> Result<Origin, Vec<Problem>> {
        if self.project.is_some() {
            repository.load(&ScopeFlags::to_project(self.project.clone())).await?;
        }
        Ok(repository.origin())
    }
}
