//! One request by someone who is signed in, and the only way from a page to the API.

use std::sync::{Arc, OnceLock};

use axum::RequestExt;
use axum::extract::{FromRequest, RawPathParams, Request};
use axum::response::{IntoResponse, Redirect, Response};
use http::Method;
use serde_json::{Value, json};

use super::fields::{Fields, malformed};
use super::session::Session;
use super::{Console, guard, links, templates};
use crate::api::hub::Hosted;
use crate::api::identity::Identity;
use crate::api::outline::{GetOutline, Outline};
use crate::api::{Answer, Caller, Operation, Permission};
use crate::object::ServiceId;
use crate::signing::are_equal;

/// A shipyard of 1 MiB, as a form spells it.
const LARGEST_FORM: usize = 3 << 20;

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
        let session = console.sessions.find(request.headers());
        let identity = match &session {
            Some(session) => console.hub.identities.identify(&session.token, &session.user).await,
            None => Ok(None),
        };
        let identity = match identity {
            Ok(identity) => identity,
            Err(problem) => return Err(templates::refuse(problem.into()).await),
        };
        let Some((identity, session)) = identity.zip(session) else {
            let next = url::form_urlencoded::Serializer::new(String::new()).append_pair("next", &address).finish();
            return Err(Redirect::to(&format!("/sign-in?{next}")).into_response());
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
        let refusal = hosted.api.refuse_own_version(caller, id, version).await.err()?;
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
