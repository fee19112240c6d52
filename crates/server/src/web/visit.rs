//! One request by someone who is signed in, and the only way from a page to the API.

use std::sync::{Arc, OnceLock};

use axum::RequestExt;
use axum::extract::{FromRequest, RawPathParams, Request};
use axum::response::{IntoResponse, Redirect, Response};
use http::{HeaderMap, Method};
use serde_json::{Value, json};

use super::fields::{Fields, malformed};
use super::session::Session;
use super::{Console, guard, links, templates};
use crate::api::hub::Hosted;
use crate::api::identity::Identity;
use crate::api::outline::{GetOutline, Outline};
use crate::api::{Answer, Caller, Operation, Permission};
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_core::signing::are_equal;

/// A shipyard of 1 MiB, as a form spells it.
const LARGEST_FORM: usize = 3 << 20;
/// Anyone may send one, since it is read before they have signed in.
const MAX_ACTION_FORM: usize = 32 << 10;
/// What an action is about comes first, because a sign-in with OIDC keeps only the start of a long address.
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

pub struct Visit {
    console: Arc<Console>,
    identity: Identity,
    pub session: Session,
    /// The path and the query.
    address: String,
    /// With the names in the route's path.
    pub fields: Fields,
    /// Found at its first use, since a project may learn its name only during the page's first call.
    found: OnceLock<Option<(Hosted, Caller)>>,
}

impl FromRequest<Arc<Console>> for Visit {
    type Rejection = Response;

    async fn from_request(mut request: Request, console: &Arc<Console>) -> Result<Self, Response> {
        let address = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
        let (identity, session) = match signed_in(console, request.headers()).await {
            Ok(Some(found)) => found,
            Ok(None) => {
                let next = way_back(request, address).await;
                let query = url::form_urlencoded::Serializer::new(String::new()).append_pair("next", &next).finish();
                return Err(Redirect::to(&format!("/sign-in?{query}")).into_response());
            }
            Err(problem) => return Err(templates::refuse(problem.into()).await),
        };
        let is_form = request.method() == Method::POST;
        let read = async move {
            let path = request.extract_parts::<RawPathParams>().await.map_err(malformed)?;
            let mut fields = Fields::read(request, LARGEST_FORM).await?;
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

/// `None` if the visitor has to sign in. It fails if that cannot be told now.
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

/// The page to show after signing in. An action's form posts what it is about, and without that the page would offer
/// the action for the whole project.
async fn way_back(request: Request, address: String) -> String {
    let path = request.uri().path().to_owned();
    if request.method() != Method::POST || !path.contains("/actions/") {
        return address;
    }
    let Ok(fields) = Fields::read(request, MAX_ACTION_FORM).await else { return "/".to_owned() };
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    for name in ACTION_FIELDS {
        if let Some(value) = fields.get(name) {
            query.append_pair(name, value);
        }
    }
    format!("{path}?{}", query.finish())
}

/// Where the caller may do what each role does.
fn roles(caller: &Caller) -> Value {
    let reach = |permission: Permission| {
        let named = caller.grants.iter().flat_map(|grant| grant.stages.iter().flatten());
        let stages: Vec<&String> =
            named.filter(|stage| caller.require(permission, Some(stage.as_str())).is_ok()).collect();
        json!({"everywhere": caller.require(permission, None).is_ok(), "stages": stages})
    };
    json!({"deployer": reach(Permission::Deploy), "approver": reach(Permission::Approve), "admin": reach(Permission::Admin)})
}

impl Visit {
    /// Pages get their data and make their changes only through this, so they have the API's permissions.
    pub async fn call<O: Operation>(&self, operation: O) -> Answer<O::Output> {
        self.console.hub.call(operation, self.identity.clone()).await
    }

    /// For a part of a page, whose failure leaves the rest standing. A refusal is its `problems`.
    pub async fn part<O: Operation>(&self, operation: O) -> Value {
        match self.call(operation).await {
            Ok(output) => json!(output),
            Err(refusal) => json!({"refused": refusal.code, "problems": refusal.problems}),
        }
    }

    pub fn project(&self) -> String {
        self.fields.text("project")
    }

    /// The project, and the caller with only the grants for it.
    fn found(&self) -> Option<&(Hosted, Caller)> {
        self.found.get_or_init(|| self.console.hub.find(&self.project(), self.identity.caller.clone()).ok()).as_ref()
    }

    /// Only for choosing what to offer. The operation checks for itself.
    pub fn may(&self, permission: Permission, stage: &str) -> bool {
        self.found().is_some_and(|(_, caller)| caller.require(permission, Some(stage)).is_ok())
    }

    /// Why a stage that asks for a separate approver would refuse the visitor. Like `may`, it decides nothing.
    pub async fn objection(&self, id: &ServiceId, version: &str) -> Option<String> {
        let (hosted, caller) = self.found()?;
        let refusal = hosted.api.check_approver(caller, id, version).await.err()?;
        (refusal.code == 403).then_some(refusal.message)
    }

    pub async fn outline(&self) -> Answer<Outline> {
        self.call(GetOutline { project: self.project() }).await
    }

    /// The path of a page of this project.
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
            (data["project"], data["outline"]) = (self.project().into(), json!(outline));
        }
        data["roles"] = json!(self.found().map(|(_, caller)| roles(caller)));
        (data["user"], data["csrf"]) = (json!(self.identity.caller.name), json!(self.session.csrf));
        (data["here"], data["fields"]) = (json!(self.address), json!(self.fields));
        templates::respond(code, template, data).await
    }
}
