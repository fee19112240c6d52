//! Dispatches every operation: finds its project, checks the permission, runs or forwards it, and records the action.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;
use url::Url;

use super::identity::{Claim, Identities, Identity, Proof, not_allowed_in_outage};
use super::oidc::Provider;
use super::remote::Remote;
use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route};
use towpath_core::problem::Problem;
use towpath_core::wording::suggest;
use towpath_delivery::history::{Event, EventKind};
use towpath_delivery::workflows::as_variable;
use towpath_engine::Readiness;
use towpath_io::metrics;
use towpath_kube::Holder;

/// The pass of a forwarded request is valid for this long, which allows for replicas whose clocks differ.
const FORWARDED_PASS_LIFETIME: Duration = Duration::from_secs(120);
/// These fields of an operation are recorded in the history. No other field is, since any other may hold a secret.
const RECORDED_FIELDS: [&str; 11] =
    ["type", "action", "state", "approved", "workflow", "sequence", "name", "role", "id", "keptnContext", "reason"];

/// A project that this server serves, whether it holds the project or stands by for it.
#[derive(Clone)]
pub struct HostedProject {
    pub api: Arc<Api>,
    pub readiness: watch::Receiver<Readiness>,
    pub webhook_secret: Option<String>,
}

impl HostedProject {
    pub fn name(&self) -> Option<String> {
        let source = &self.api.delivery.settings.source;
        source.name.clone().or_else(|| Some(source.project()?.name.clone()))
    }

    /// Waits until another replica takes the project over. A frozen holder accepts requests and never answers them.
    async fn change_of_holder(&self, before: &Readiness) -> Refusal {
        let mut readiness = self.readiness.clone();
        let _ = readiness.wait_for(|now| now != before).await;
        let problem = Problem::new("the replica that held the project gave no answer, and has been replaced");
        problem.hint("see in `towpath history --events` whether it was done, or else try again").transient().into()
    }
}

/// The state that all requests share: the projects, the other replicas, and the means to identify callers.
pub struct Hub {
    pub identities: Identities,
    pub http: reqwest::Client,
    pub projects: watch::Sender<Vec<HostedProject>>,
    /// The projects whose entries are broken, each with what its users may be told.
    pub broken: watch::Sender<BTreeMap<String, Problem>>,
    pub provider: watch::Sender<Option<Provider>>,
    /// The other replicas, by their identities.
    pub peers: watch::Sender<BTreeMap<String, Url>>,
}

impl Hub {
    pub fn new(identities: Identities, http: reqwest::Client) -> Self {
        Self {
            identities,
            http,
            projects: Default::default(),
            broken: Default::default(),
            provider: Default::default(),
            peers: Default::default(),
        }
    }

    pub fn visible_to(&self, caller: &Caller) -> Vec<HostedProject> {
        let is_visible = |hosted: &&HostedProject| {
            caller.grants.iter().any(|grant| grant.is_for(&hosted.name().unwrap_or_default()))
        };
        self.projects.borrow().iter().filter(is_visible).cloned().collect()
    }

    /// Finds a project, and returns it with the caller reduced to their grants for that project.
    ///
    /// A caller who may not see a project cannot tell from the refusal whether it exists.
    pub fn find(&self, name: &str, caller: Caller) -> Answer<(HostedProject, Caller)> {
        let mut visible = self.visible_to(&caller);
        visible.retain(|hosted| name.is_empty() || hosted.name().is_none_or(|own| own == name));
        visible.sort_by_key(|hosted| hosted.name().is_none());
        match visible.first() {
            Some(hosted) if visible.len() == 1 || !name.is_empty() => {
                Ok((hosted.clone(), caller.within(&hosted.name().unwrap_or_default())))
            }
            Some(_) => {
                Err(Refusal::new(400, Problem::new("this server has several projects").hint("name one as `project`")))
            }
            None => {
                if let Some(problem) = self.config_problem(name, &caller) {
                    return Err(Refusal::new(404, problem));
                }
                let problem =
                    Problem::new(format!("this server has no project `{name:.100}` that {} may see", caller.name));
                let known: Vec<String> = self.visible_to(&caller).iter().filter_map(HostedProject::name).collect();
                Err(Refusal::new(
                    404,
                    problem.hint(suggest(name, known.iter().map(String::as_str), "projects for you")),
                ))
            }
        }
    }

    fn config_problem(&self, name: &str, caller: &Caller) -> Option<Problem> {
        if !caller.grants.iter().any(|grant| grant.is_for(name)) {
            return None;
        }
        self.broken.borrow().get(name).cloned()
    }

    /// Runs an operation on a task of its own, so that a caller who disconnects cannot stop it halfway.
    pub async fn call<O: Operation>(self: &Arc<Self>, operation: O, identity: Identity) -> Answer<O::Output> {
        let hub = self.clone();
        let started = Instant::now();
        let done = tokio::spawn(async move { hub.dispatch(operation, identity).await }).await;
        let answer =
            done.map_err(|error| Refusal::new(500, Problem::new(error.to_string()).hint("please report this")))?;
        let status = match &answer {
            Ok(_) => O::route().success,
            Err(refusal) => refusal.code,
        };
        metrics::time_request(&O::schema_name(), status, started.elapsed());
        answer
    }

    async fn dispatch<O: Operation>(
        &self,
        operation: O,
        Identity { caller, proof, .. }: Identity,
    ) -> Answer<O::Output> {
        if proof == Proof::TokenCopy && !O::route().is_allowed_in_outage {
            return Err(not_allowed_in_outage().into());
        }
        self.learn_name_of_only_project().await;
        if let Some(output) = operation.answer_for_server(self, &caller) {
            return Ok(output);
        }
        let route = O::route();
        let target = operation.target();
        let (hosted, caller) = self.find(target.project, caller)?;
        check_permission(&caller, &route, target.stage)?;

        let readiness = hosted.readiness.borrow().clone();
        if proof != Proof::Forwarded
            && let Some(holder) = self.holder_of(&readiness)
        {
            let mut fields = json!(operation);
            if let Some(project) = fields.get_mut("project") {
                *project = json!(hosted.name());
            }
            let remote = self.remote_on_behalf_of(&caller, holder)?;
            let answer = tokio::select! {
                answer = remote.call::<O>(fields) => answer,
                refusal = hosted.change_of_holder(&readiness) => Err(refusal),
            };
            match answer {
                // While the holder is being replaced, this replica can answer many reads from Git and the database.
                Err(refusal) if refusal.code == 503 && route.method == Method::GET => {}
                Err(refusal) if refusal.code == 401 => return Err(rejected_by_holder()),
                answer => return answer,
            }
        }

        let event =
            if route.is_action { Some(action_event(&O::schema_name(), &json!(operation), &caller)) } else { None };
        let output = operation.run(&hosted.api, caller).await?;
        if let Some(event) = event {
            hosted.api.record(event).await;
        }
        Ok(output)
    }

    /// A project from the command line has no name until its repository has loaded, so this fetches it if need be.
    async fn learn_name_of_only_project(&self) {
        let api = match self.projects.borrow().as_slice() {
            [only] if only.name().is_none() => only.api.clone(),
            _ => return,
        };
        api.delivery.settings.source.refresh().await;
    }

    /// Makes a client for another replica, with a signed pass that carries the caller's name and grants.
    fn remote_on_behalf_of(&self, caller: &Caller, server: Url) -> Answer<Remote> {
        let token = Some(self.identities.sign(&Claim::Forwarded(caller.clone()), FORWARDED_PASS_LIFETIME)?);
        let hint = "that is the replica that holds the project; if this lasts, check its --peer-url";
        Ok(Remote { http: self.http.clone(), server, token, user: String::new(), hint })
    }

    fn holder_of(&self, readiness: &Readiness) -> Option<Url> {
        match readiness {
            Readiness::StandingBy { holder: Holder::Server(identity), .. } => {
                self.peers.borrow().get(identity).cloned()
            }
            _ => None,
        }
    }
}

fn check_permission(caller: &Caller, route: &Route, stage: Option<&str>) -> Answer<()> {
    let reads_whole_project = stage.is_none() && route.permission == Permission::View;
    if route.checks_stages || reads_whole_project {
        caller.require_somewhere(route.permission)
    } else {
        caller.require(route.permission, stage)
    }
}

fn rejected_by_holder() -> Refusal {
    let problem = Problem::new("the replica that holds the project does not accept this one's word");
    Refusal::new(422, problem.hint("give every replica the same TOWPATH_TOKEN and the same release"))
}

/// Describes a request for the history.
fn action_event(operation: &str, fields: &Value, caller: &Caller) -> Event {
    let text = |key: &str| {
        // Keptn's events keep their fields under `data`.
        let value = fields.get(key).or(fields["data"].get(key))?;
        if value.is_null() { None } else { Some(format!("{:.200}", as_variable(value))) }
    };
    let details: Vec<String> = RECORDED_FIELDS.iter().filter_map(|key| Some(format!("{key}={}", text(key)?))).collect();
    let message = format!("{}: {operation} {}", caller.name, details.join(" ")).trim_end().to_owned();
    Event {
        actor: Some(caller.name.clone()),
        stage: text("stage"),
        service: text("service"),
        version: text("version"),
        ..Event::new(EventKind::Action, message)
    }
}
