//! Every operation that a server offers, with its route, its types and its permission, written once.
//!
//! The server's routes, the command line's requests and the OpenAPI document all follow from these.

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

/// Names the person behind a shared token, for the history. The server takes their word for it.
pub const USER_HEADER: &str = "x-towpath-user";
/// In an answer, it says when the caller's token expires, during that token's last two weeks.
pub const EXPIRY_HEADER: &str = "x-towpath-token-expires";
const USUAL_BODY: usize = 1 << 20;
const LONGEST_REASON: usize = 1000;
/// How long a request waits for the server to take the project, after a restart.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(5);

/// One project's.
pub struct Api {
    pub delivery: Arc<Delivery>,
    pub renderer: Arc<Renderer>,
    pub allowed_sources: Vec<AllowedSource>,
    /// The engine's way to the clusters, while this server holds the project. It does not depend on the database.
    context: watch::Sender<Option<Context>>,
    actions: ActionLog,
    database_health: Arc<DatabaseHealth>,
    token_copy: TokenCopy,
}

pub struct Route {
    pub method: Method,
    /// A name in braces is a field of the operation. The other fields are the query of a GET, and else the body.
    pub path: &'static str,
    pub permission: Permission,
    pub success: u16,
    pub largest_body: usize,
    /// Whether the operation finds out itself which stages it is about, and checks the permission there. Otherwise
    /// that is its field `stage`, and with none a change needs the permission in every stage. It is also set where
    /// `stage` only filters what every role may see.
    pub checks_stages: bool,
    /// Whether it goes into the history as an action.
    pub is_action: bool,
    /// Whether it may take minutes.
    pub is_slow: bool,
    /// Whether a named token may ask for it while only the cluster's copy vouches for that token.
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
            largest_body: USUAL_BODY,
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
        self.largest_body > USUAL_BODY
    }

    pub fn path_fields(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'))
    }
}

/// A request. Its type's comment is its description in the OpenAPI document.
pub trait Operation: Serialize + DeserializeOwned + JsonSchema + Send + 'static {
    type Output: Serialize + DeserializeOwned + JsonSchema + Send;

    fn route() -> Route;

    /// For one that is about no project.
    fn answer_for_server(&self, _: &Hub, _: &Caller) -> Option<Self::Output> {
        None
    }

    fn run(self, api: &Api, caller: Caller) -> impl Future<Output = Answer<Self::Output>> + Send;
}

pub trait Visitor {
    fn visit<O: Operation>(&mut self);
}

pub fn each_operation(visitor: &mut impl Visitor) {
    visitor.visit::<projects::ListProjects>();
    visitor.visit::<projects::GetProject>();
    visitor.visit::<projects::UpdateProject>();
    visitor.visit::<projects::Publish>();
    visitor.visit::<projects::ListVersions>();
    visitor.visit::<deliveries::Deploy>();
    visitor.visit::<deliveries::RollBack>();
    visitor.visit::<deliveries::Decide>();
    visitor.visit::<deliveries::ControlRuns>();
    visitor.visit::<outline::GetOutline>();
    visitor.visit::<outline::GetCommit>();
    visitor.visit::<board::GetBoard>();
    visitor.visit::<objects::GetObjects>();
    visitor.visit::<plans::GetPlan>();
    visitor.visit::<plans::PreviewMove>();
    visitor.visit::<plans::CompareStages>();
    visitor.visit::<holds::ConfirmHold>();
    visitor.visit::<holds::Suspend>();
    visitor.visit::<holds::Resume>();
    visitor.visit::<infrastructure::GetInfrastructure>();
    visitor.visit::<infrastructure::ReadTerraformLog>();
    visitor.visit::<shipyard::GetShipyard>();
    visitor.visit::<shipyard::PreviewShipyard>();
    visitor.visit::<shipyard::SaveShipyard>();
    visitor.visit::<shipyard_merge::MergeShipyard>();
    visitor.visit::<records::ListRuns>();
    visitor.visit::<records::GetRun>();
    visitor.visit::<records::ListEvents>();
    visitor.visit::<workflows::StartWorkflow>();
    visitor.visit::<workflows::ListWorkflows>();
    visitor.visit::<workflows::GetWorkflow>();
    visitor.visit::<workflows::CancelWorkflow>();
    visitor.visit::<workflows::ReadLog>();
    visitor.visit::<workflows::GetArtifacts>();
    visitor.visit::<alerts::ReceiveAlerts>();
    visitor.visit::<projects::Refresh>();
    visitor.visit::<tokens::WhoAmI>();
    visitor.visit::<tokens::CreateToken>();
    visitor.visit::<tokens::ListTokens>();
    visitor.visit::<tokens::RevokeToken>();
    visitor.visit::<tokens::EnableToken>();
    visitor.visit::<keptn::SendEvent>();
    visitor.visit::<keptn::ListOpenTasks>();
    visitor.visit::<keptn::UpdateKeptnProject>();
    visitor.visit::<keptn::ControlKeptnSequence>();
    visitor.visit::<openapi::GetOpenApi>();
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

    /// For a token that is refused, or that cannot be checked now.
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

/// Takes the context away again when the server stops holding the project.
struct Holding<'a>(&'a watch::Sender<Option<Context>>);

impl Drop for Holding<'_> {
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
        let _holding = Holding(&self.context);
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
        let unknown = Problem::new(format!("this server has no project `{name:.100}`")).hint("check its name");
        (project.name == name).then_some(project).ok_or_else(|| Refusal::new(404, unknown))
    }

    /// The project, and the means to reach its clusters.
    async fn reach(&self, project: &str) -> Answer<(Arc<Project>, Context)> {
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

    /// For what is done already, so that a failure to record it is not the caller's.
    async fn record(&self, event: Event) {
        self.actions.record(event, self.database_health.timeout()).await;
    }

    /// For a change that is in Git already, and stands whether or not this server is delivering.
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
        Some(reason) if reason.chars().count() > LONGEST_REASON => {
            Err(Problem::new(format!("the reason is over {LONGEST_REASON} characters")).hint("link to the rest").into())
        }
        reason => Ok(reason.unwrap_or_else(|| default.to_owned())),
    }
}
