//! The API. Each operation is a type that implements `Operation`, which states its route, types and permission once.
//!
//! The server's routes, the command line's requests and the OpenAPI document all follow from the list of
//! these types in `operations.rs`.

mod access;
mod action_log;
pub mod alerts;
pub mod board;
pub(crate) mod database_health;
pub mod deliveries;
pub mod holds;
pub mod home;
pub mod hub;
pub mod identity;
pub mod infrastructure;
pub mod keptn;
pub mod objects;
pub mod oidc;
pub mod openapi;
mod operations;
pub mod outline;
pub mod plans;
pub mod projects;
pub mod records;
pub mod remote;
mod session_key;
pub mod shipyard;
pub mod shipyard_merge;
mod token_copy;
pub mod tokens;
pub mod workflows;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use self::action_log::ActionLog;
use self::database_health::DatabaseHealth;
use self::home::Home;
use self::token_copy::TokenCopy;
use towpath_config::Project;
use towpath_core::problem::Problem;
use towpath_core::sources::AllowedSource;
use towpath_delivery::Delivery;
use towpath_delivery::history::{Event, History};
use towpath_engine::Context;
use towpath_render::Renderer;

pub use access::{Caller, Grant, Permission};
pub use hub::Hub;
pub use operations::{Visitor, each_operation};

/// Names the person behind a shared token, for the history. The server takes their word for it.
pub const USER_HEADER: &str = "x-towpath-user";
/// In an answer, it says when the caller's token expires, during that token's last two weeks.
pub const EXPIRY_HEADER: &str = "x-towpath-token-expires";
const DEFAULT_MAX_BODY_BYTES: usize = 1 << 20;
const MAX_REASON_LENGTH: usize = 1000;
/// How long a request waits for the server to take the project, after a restart.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(5);

/// Everything that the operations of one project work with.
pub struct Api {
    pub delivery: Arc<Delivery>,
    pub renderer: Arc<Renderer>,
    pub allowed_sources: Vec<AllowedSource>,
    /// The engine's connections to the clusters, while this server holds the project. They need no database.
    context: watch::Sender<Option<Context>>,
    actions: ActionLog,
    database_health: Arc<DatabaseHealth>,
    token_copy: TokenCopy,
}

/// How an operation is reached over HTTP, and who may request it.
pub struct Route {
    pub method: Method,
    /// A name in braces is a field of the operation. The other fields go in the query of a GET, or else in the body.
    pub path: &'static str,
    pub permission: Permission,
    /// The HTTP status of a successful response.
    pub success: u16,
    pub max_body_bytes: usize,
    /// Whether the operation itself works out which stages it affects, and checks the permission there. This is also
    /// set where the stage only filters what every role may see.
    ///
    /// Otherwise the permission is checked in the stage of its `Target`. With no stage, a change needs it in every stage.
    pub checks_stages: bool,
    /// Whether the request is recorded in the history as an action.
    pub is_action: bool,
    /// Whether the operation may take minutes.
    pub is_slow: bool,
    /// Whether a named token may request the operation while the database is down.
    pub is_allowed_in_outage: bool,
}

impl Route {
    fn new(method: Method, path: &'static str, permission: Permission) -> Self {
        Self {
            is_action: method != Method::GET,
            is_slow: method != Method::GET,
            is_allowed_in_outage: method == Method::GET,
            method,
            path,
            permission,
            success: 200,
            max_body_bytes: DEFAULT_MAX_BODY_BYTES,
            checks_stages: false,
        }
    }

    fn checking_stages(self) -> Self {
        Self { checks_stages: true, ..self }
    }

    fn slow(self) -> Self {
        Self { is_slow: true, ..self }
    }

    pub fn is_upload(&self) -> bool {
        self.max_body_bytes > DEFAULT_MAX_BODY_BYTES
    }

    pub fn path_fields(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'))
    }
}

/// The project and the stage that a request names. The caller's permission is checked there.
#[derive(Debug, Default, PartialEq)]
pub struct Target<'a> {
    /// An empty name stands for the only project that the caller may see.
    project: &'a str,
    stage: Option<&'a str>,
}

impl<'a> Target<'a> {
    fn project(project: &'a str) -> Self {
        Self { project, stage: None }
    }

    /// An empty stage name counts as no stage.
    fn stage(project: &'a str, stage: Option<&'a str>) -> Self {
        Self { project, stage: stage.filter(|stage| !stage.is_empty()) }
    }
}

/// A request to the API. The doc comment of the implementing type is its description in the OpenAPI document.
pub trait Operation: Serialize + DeserializeOwned + JsonSchema + Send + 'static {
    type Output: Serialize + DeserializeOwned + JsonSchema + Send;

    fn route() -> Route;

    fn target(&self) -> Target<'_>;

    /// An operation that concerns no single project answers here, and `run` is then not called.
    fn answer_for_server(&self, _: &Hub, _: &Caller) -> Option<Self::Output> {
        None
    }

    fn run(self, api: &Api, caller: Caller) -> impl Future<Output = Answer<Self::Output>> + Send;
}

pub type Answer<T> = Result<T, Refusal>;

/// The body of every answer that is no success.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    /// The HTTP status.
    pub code: u16,
    /// The first problem, on one line.
    pub message: String,
    pub problems: Vec<Problem>,
}

impl Refusal {
    pub fn new(code: u16, problem: Problem) -> Self {
        Self { code, ..problem.into() }
    }

    /// Makes the response for a token that is refused, or that cannot be checked now.
    pub fn of_token(problem: Problem) -> Self {
        Self::new(if problem.is_transient { 503 } else { 401 }, problem)
    }
}

impl From<Vec<Problem>> for Refusal {
    fn from(problems: Vec<Problem>) -> Self {
        let first = problems.iter().min_by_key(|problem| problem.severity);
        let code = if first.is_some_and(|problem| problem.is_transient) { 503 } else { 422 };
        Self { code, message: first.map(ToString::to_string).unwrap_or_default(), problems }
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        vec![problem].into()
    }
}

/// This guard removes the engine's context from the `Api` when the server stops holding the project.
struct ContextGuard<'a>(&'a watch::Sender<Option<Context>>);

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        self.0.send_replace(None);
    }
}

impl Api {
    pub fn new(
        delivery: Arc<Delivery>,
        renderer: Arc<Renderer>,
        allowed_sources: Vec<AllowedSource>,
        home: Arc<Home>,
        database_health: Arc<DatabaseHealth>,
    ) -> Self {
        Self {
            actions: ActionLog::start(delivery.clone()),
            token_copy: TokenCopy::new(home, database_health.clone()),
            context: watch::Sender::new(None),
            database_health,
            delivery,
            renderer,
            allowed_sources,
        }
    }

    /// Runs for as long as this server holds the project.
    pub async fn hold(&self, context: Context, project: &str) -> Infallible {
        self.context.send_replace(Some(context));
        let _context_guard = ContextGuard(&self.context);
        let history = History::new(&self.delivery.settings.database, project);
        tokio::select! {
            never = self.token_copy.keep_current(history.clone()) => never,
            never = tokens::keep_warning_of_expiry(history) => never,
        }
    }

    async fn only_project(&self) -> Answer<Arc<Project>> {
        let source = &self.delivery.settings.source;
        if let Some(project) = source.project() {
            return Ok(project);
        }
        let latest = source.refresh().await;
        latest.project.ok_or_else(|| Refusal { code: 503, ..latest.problems.into() })
    }

    async fn project(&self, name: &str) -> Answer<Arc<Project>> {
        let project = self.only_project().await?;
        if project.name != name {
            let unknown = Problem::new(format!("this server has no project `{name:.100}`")).hint("check its name");
            return Err(Refusal::new(404, unknown));
        }
        Ok(project)
    }

    /// Returns the project with the engine's connections to its clusters.
    async fn project_with_context(&self, project: &str) -> Answer<(Arc<Project>, Context)> {
        let project = self.project(project).await?;
        let mut context = self.context.subscribe();
        let _ = tokio::time::timeout(TAKEOVER_TIMEOUT, context.wait_for(Option::is_some)).await;
        let Some(context) = context.borrow().clone() else {
            let problem =
                Problem::new("this server is not reconciling the project: it stands by, or lacks its cluster");
            return Err(problem.hint("see its /readyz and its log, and try again").transient().into());
        };
        Ok((project, context))
    }

    /// Records something that is already done. A failure to record it therefore does not fail the request.
    async fn record(&self, event: Event) {
        self.actions.record(event, self.database_health.timeout()).await;
    }

    /// Fetches and records a change that is already in Git. The change stands even if this server is not delivering.
    async fn announce(&self, event: Event) {
        self.delivery.settings.source.refresh().await;
        self.record(event).await;
    }

    pub async fn history(&self, project: &str) -> Answer<History> {
        let settings = &self.delivery.settings;
        // A token must be revocable while the repository is away.
        if settings.source.name.as_deref() != Some(project) {
            self.project(project).await?;
        }
        Ok(History::new(&settings.database, project))
    }
}

fn reason_or(reason: Option<String>, default: &str) -> Answer<String> {
    match reason.filter(|reason| !reason.trim().is_empty()) {
        Some(reason) if reason.chars().count() > MAX_REASON_LENGTH => {
            Err(Problem::new(format!("the reason is over {MAX_REASON_LENGTH} characters"))
                .hint("link to the rest")
                .into())
        }
        reason => Ok(reason.unwrap_or_else(|| default.to_owned())),
    }
}
