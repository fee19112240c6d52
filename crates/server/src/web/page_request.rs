//! A request for a page by someone who is signed in. Pages reach the API only through it.

use std::sync::{Arc, OnceLock};

use axum::RequestExt;
use axum::extract::{FromRequest, RawPathParams, Request};
use axum::response::{IntoResponse, Redirect, Response};
use http::{HeaderMap, Method};
use serde_json::{Value, json};

use super::fields::{Fields, malformed};
use super::session::Session;
use super::{Console, guard, links, templates};
use crate::api::hub::HostedProject;
use crate::api::identity::Identity;
use crate::api::outline::{GetOutline, Outline};
use crate::api::{Answer, Caller, Operation, Permission};
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_core::signing::are_equal;

/// This is enough for a shipyard of 1 MiB after URL encoding.
const MAX_FORM_BYTES: usize = 3 << 20;
/// This limit is low because the form is read before the sender has signed in.
const MAX_ACTION_FORM_BYTES: usize = 32 << 10;
/// The fields that select an action's target come first, because an OIDC sign-in keeps only the start of a long URL.
const ACTION_FIELDS: [&str; 9] = ["stage", "service", "version", "run", "hold", "until", "onward", "back", "reason"];

pub enum Page {
    Html { code: u16, template: &'static str, data: Value },
    Redirect(String),
}

impl Page {
    pub fn new(template: &'static str, data: Value) -> Self {
        Self::Html { code: 200, template, data }
    }
}

pub struct PageRequest {
    console: Arc<Console>,
    identity: Identity,
    pub session: Session,
    /// The path and the query.
    address: String,
    /// The fields of the query and the form, and the parameters of the route's path.
    pub fields: Fields,
    /// The project is looked up on first use, since it may learn its name only during the page's first call.
    found: OnceLock<Option<(HostedProject, Caller)>>,
}

impl FromRequest<Arc<Console>> for PageRequest {
    type Rejection = Response;

    async fn from_request(mut request: Request, console: &Arc<Console>) -> Result<Self, Response> {
        let address = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
        let (identity, session) = match signed_in(console, request.headers()).await {
            Ok(Some(found)) => found,
            Ok(None) => {
                let next = page_after_sign_in(request, address).await;
                let query = url::form_urlencoded::Serializer::new(String::new()).append_pair("next", &next).finish();
                return Err(Redirect::to(&format!("/sign-in?{query}")).into_response());
            }
            Err(problem) => return Err(templates::refuse(problem.into()).await),
        };
        let is_form = request.method() == Method::POST;
        let read = async move {
            let path = request.extract_parts::<RawPathParams>().await.map_err(malformed)?;
            let mut fields = Fields::read(request, MAX_FORM_BYTES).await?;
            fields.add_path(&path);
            Ok(fields)
        };
        match read.await {
            Ok(fields) if is_form && !are_equal(&fields.text("csrf"), &session.csrf) => {
                Err(templates::refuse(guard::forgery()).await)
            }
            Ok(fields) => {
                Ok(Self { console: console.clone(), identity, session, address, fields, found: OnceLock::new() })
            }
            Err(refusal) => Err(templates::refuse(refusal).await),
        }
    }
}

/// Returns `None` if the user has to sign in. It fails if the session cannot be checked now.
async fn signed_in(console: &Console, headers: &HeaderMap) -> Result<Option<(Identity, Session)>, Problem> {
    let Some(session) = console.sessions()?.find(headers) else { return Ok(None) };
    if console.sign_outs.contains(&session.csrf).await? {
        return Ok(None);
    }
    match console.hub.identities.identify(&session.token, &session.user).await {
        Ok(identity) => Ok(identity.map(|identity| (identity, session))),
        Err(problem) if problem.is_transient => Err(problem),
        Err(_) => Ok(None),
    }
}

/// Returns the page to show after signing in. An action's form posts the action's target, and that is carried over.
/// Without the target, the page would offer the action for the whole project.
async fn page_after_sign_in(request: Request, address: String) -> String {
    let path = request.uri().path().to_owned();
    if request.method() != Method::POST || !path.contains("/actions/") {
        return address;
    }
    let Ok(fields) = Fields::read(request, MAX_ACTION_FORM_BYTES).await else { return "/".to_owned() };
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    for name in ACTION_FIELDS {
        if let Some(value) = fields.get(name) {
            query.append_pair(name, value);
        }
    }
    format!("{path}?{}", query.finish())
}

/// Tells the templates in which stages the caller has each role.
fn roles(caller: &Caller) -> Value {
    let reach = |permission: Permission| {
        let named = caller.grants.iter().flat_map(|grant| grant.stages.iter().flatten());
        let stages: Vec<&String> =
            named.filter(|stage| caller.require(permission, Some(stage.as_str())).is_ok()).collect();
        json!({"everywhere": caller.require(permission, None).is_ok(), "stages": stages})
    };
    json!({"deployer": reach(Permission::Deploy), "approver": reach(Permission::Approve), "admin": reach(Permission::Admin)})
}

impl PageRequest {
    /// Pages get their data and make their changes only through this, so they have the API's permissions.
    pub async fn call<O: Operation>(&self, operation: O) -> Answer<O::Output> {
        self.console.hub.call(operation, self.identity.clone()).await
    }

    /// Calls an operation for one part of a page. A refusal becomes data, so that the rest of the page is still shown.
    pub async fn part<O: Operation>(&self, operation: O) -> Value {
        match self.call(operation).await {
            Ok(output) => json!(output),
            Err(refusal) => json!({"refused": refusal.code, "problems": refusal.problems}),
        }
    }

    pub fn project(&self) -> String {
        self.fields.text("project")
    }

    /// Returns the project, and the caller with only their grants for that project.
    fn found(&self) -> Option<&(HostedProject, Caller)> {
        self.found.get_or_init(|| self.console.hub.find(&self.project(), self.identity.caller.clone()).ok()).as_ref()
    }

    /// Pages use this only to choose which buttons to offer. Each operation checks the permission itself.
    pub fn may(&self, permission: Permission, stage: &str) -> bool {
        self.found().is_some_and(|(_, caller)| caller.require(permission, Some(stage)).is_ok())
    }

    /// Returns why a stage with `separateApprover` would refuse this user's approval. Like `may`, it enforces nothing.
    pub async fn approval_refusal(&self, id: &ServiceId, version: &str) -> Option<String> {
        let (hosted, caller) = self.found()?;
        let refusal = hosted.api.check_approver(caller, id, version).await.err()?;
        if refusal.code == 403 { Some(refusal.message) } else { None }
    }

    pub async fn outline(&self) -> Answer<Outline> {
        self.call(GetOutline { project: self.project() }).await
    }

    /// Returns the path of one of this project's pages.
    pub fn path(&self, segments: &[&str]) -> String {
        links::path(&self.project(), segments)
    }

    pub async fn answer(&self, page: Answer<Page>) -> Response {
        let (code, template, mut data) = match page {
            Ok(Page::Redirect(address)) => return Redirect::to(&address).into_response(),
            Ok(Page::Html { code, template, data }) => (code, template, data),
            Err(refusal) => (refusal.code, "error.html", json!({"refusal": refusal})),
        };
        if self.fields.get("project").is_some()
            && let Ok(outline) = self.outline().await
        {
            data["project"] = self.project().into();
            data["outline"] = json!(outline);
        }
        data["roles"] = json!(self.found().map(|(_, caller)| roles(caller)));
        data["user"] = json!(self.identity.caller.name);
        data["csrf"] = json!(self.session.csrf);
        data["here"] = json!(self.address);
        data["fields"] = json!(self.fields);
        templates::respond(code, template, data).await
    }
}
