//! The one way to an operation: it finds the project, checks the permission, and notes the action.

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
use super::{Answer, Api, Caller, Operation, Permission, Refusal};
use towpath_core::problem::Problem;
use towpath_core::wording::suggest;
use towpath_delivery::history::{Event, EventKind};
use towpath_delivery::workflows::as_variable;
use towpath_engine::Readiness;
use towpath_io::metrics;
use towpath_kube::Holder;

/// Long enough for clocks that differ.
const FORWARDING: Duration = Duration::from_secs(120);
/// The fields of an operation that say what an action was about. No other is kept, since any may hold a secret.
const TELLING: [&str; 11] =
    ["type", "action", "state", "approved", "workflow", "sequence", "name", "role", "id", "keptnContext", "reason"];

/// A project as this server has it.
#[derive(Clone)]
pub struct Hosted {
    pub api: Arc<Api>,
    pub readiness: watch::Receiver<Readiness>,
    pub webhook_secret: Option<String>,
}

impl Hosted {
    pub fn name(&self) -> Option<String> {
        let source = &self.api.delivery.settings.source;
        source.name.clone().or_else(|| Some(source.project()?.name.clone()))
    }

    /// A holder that is frozen takes requests and never answers.
    async fn change_of_holder(&self, before: &Readiness) -> Refusal {
        let mut readiness = self.readiness.clone();
        let _ = readiness.wait_for(|now| now != before).await;
        let problem = Problem::new("the replica that held the project gave no answer, and has been replaced");
        problem.hint("see in `towpath history --events` whether it was done, or else try again").transient().into()
    }
}

pub struct Hub {
    pub identities: Identities,
    pub http: reqwest::Client,
    pub projects: watch::Sender<Vec<Hosted>>,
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

    pub fn visible_to(&self, caller: &Caller) -> Vec<Hosted> {
        let is_visible =
            |hosted: &&Hosted| caller.grants.iter().any(|grant| grant.is_for(&hosted.name().unwrap_or_default()));
        self.projects.borrow().iter().filter(is_visible).cloned().collect()
    }

    /// With the caller as that project knows them. One who may not see a project cannot tell whether it exists.
    pub fn find(&self, name: &str, caller: Caller) -> Answer<(Hosted, Caller)> {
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
                if let Some(problem) = self.why_unserved(name, &caller) {
                    return Err(Refusal::new(404, problem));
                }
                let problem =
                    Problem::new(format!("this server has no project `{name:.100}` that {} may see", caller.name));
                let known: Vec<String> = self.visible_to(&caller).iter().filter_map(Hosted::name).collect();
                Err(Refusal::new(
                    404,
                    problem.hint(suggest(name, known.iter().map(String::as_str), "projects for you")),
                ))
            }
        }
    }

    fn why_unserved(&self, name: &str, caller: &Caller) -> Option<Problem> {
        let may_see = caller.grants.iter().any(|grant| grant.is_for(name));
        self.broken.borrow().get(name).filter(|_| may_see).cloned()
    }

    /// On a task of its own, a caller that hangs up cannot stop it halfway.
    pub async fn call<O: Operation>(self: &Arc<Self>, operation: O, identity: Identity) -> Answer<O::Output> {
        let (hub, started) = (self.clone(), Instant::now());
        let done = tokio::spawn(async move { hub.carry_out(operation, identity).await }).await;
        let answer =
            done.map_err(|error| Refusal::new(500, Problem::new(error.to_string()).hint("please report this")))?;
        metrics::time_request(
            &O::schema_name(),
            answer.as_ref().map_or_else(|refusal| refusal.code, |_| O::route().success),
            started.elapsed(),
        );
        answer
    }

    async fn carry_out<O: Operation>(
        &self,
        operation: O,
        Identity { caller, proof, .. }: Identity,
    ) -> Answer<O::Output> {
        if proof == Proof::TokenCopy && !O::route().is_allowed_in_outage {
            return Err(not_allowed_in_outage().into());
        }
        let unnamed = match self.projects.borrow().as_slice() {
            [only] if only.name().is_none() => Some(only.api.clone()),
            _ => None,
        };
        if let Some(api) = unnamed {
            api.delivery.settings.source.refresh().await;
        }
        if let Some(output) = operation.answer_for_server(self, &caller) {
            return Ok(output);
        }
        let (route, mut fields) = (O::route(), json!(operation));
        // Keptn's routes name the project in their own ways.
        let name =
            [&fields["project"], &fields["data"]["project"], &fields["name"]].into_iter().find_map(Value::as_str);
        let (hosted, caller) = self.find(name.unwrap_or(""), caller)?;
        match fields["stage"].as_str().filter(|stage| !stage.is_empty()) {
            stage if route.checks_stages || (stage.is_none() && route.permission == Permission::View) => {
                caller.require_somewhere(route.permission)?
            }
            stage => caller.require(route.permission, stage)?,
        }
        let readiness = hosted.readiness.borrow().clone();
        if proof != Proof::Forwarded
            && let Some(server) = self.holder_of(&readiness)
        {
            fields.get_mut("project").into_iter().for_each(|name| *name = json!(hosted.name()));
            let token = Some(self.identities.sign(&Claim::Forwarded(caller.clone()), FORWARDING)?);
            let hint = "that is the replica that holds the project; if this lasts, check its --peer-url";
            let remote = Remote { http: self.http.clone(), server, token, user: String::new(), hint };
            let answer = tokio::select! {
                answer = remote.call::<O>(fields.clone()) => answer,
                refusal = hosted.change_of_holder(&readiness) => Err(refusal),
            };
            match answer {
                // Much can be read from the repository and the database while the holder is being replaced.
                Err(refusal) if refusal.code == 503 && route.method == Method::GET => {}
                Err(refusal) if refusal.code == 401 => {
                    let problem = Problem::new("the replica that holds the project does not accept this one's word");
                    return Err(Refusal::new(
                        422,
                        problem.hint("give every replica the same TOWPATH_TOKEN and the same release"),
                    ));
                }
                answer => return answer,
            }
        }
        let action = route.is_action.then(|| action(&O::schema_name(), &fields, &caller));
        drop(fields);
        let output = operation.run(&hosted.api, caller).await?;
        if let Some(event) = action {
            hosted.api.record(event).await;
        }
        Ok(output)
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

fn action(operation: &str, fields: &Value, caller: &Caller) -> Event {
    let text = |key: &str| {
        Some(format!(
            "{:.200}",
            as_variable(fields.get(key).or(fields["data"].get(key)).filter(|value| !value.is_null())?)
        ))
    };
    let details: Vec<String> = TELLING.iter().filter_map(|key| Some(format!("{key}={}", text(key)?))).collect();
    let message = format!("{}: {operation} {}", caller.name, details.join(" ")).trim_end().to_owned();
    Event {
        actor: Some(caller.name.clone()),
        stage: text("stage"),
        service: text("service"),
        version: text("version"),
        ..Event::new(EventKind::Action, message)
    }
}
