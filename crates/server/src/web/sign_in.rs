//! The sign-in form, which exchanges a token for a session, and signing out.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Redirect, Response};
use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::fields::Fields;
use super::page_request::PageRequest;
use super::session::Sessions;
use super::{Console, guard, templates};
use crate::api::Refusal;

/// Anyone may send this form. Its `next` may hold an action's fields, encoded twice.
const MAX_FORM_BYTES: usize = 64 << 10;

impl Console {
    async fn form(&self, code: u16, fields: &Fields) -> Response {
        let next = guard::local(fields.get("next"));
        let has_provider = self.hub.provider.borrow().is_some();
        let query = serde_urlencoded::to_string([("next", next.unwrap_or("/"))]).unwrap_or_default();
        let sign_on = if has_provider { Some(format!("/oidc/start?{query}")) } else { None };
        let data = json!({"next": next, "name": fields.get("name"), "refused": code == 401, "signOn": sign_on});
        templates::respond(code, "sign-in.html", data).await
    }

    /// Takes a browser to `next`, with a session for a token that is known to be good.
    pub fn start_session(&self, token: &str, user: &str, next: Option<&str>, headers: &HeaderMap) -> Response {
        match self.sessions().and_then(|sessions| sessions.begin(token, user, headers)) {
            Ok(cookie) => ([("set-cookie", cookie)], Redirect::to(guard::local(next).unwrap_or("/"))).into_response(),
            Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem.to_string()).into_response(),
        }
    }
}

pub async fn show(State(console): State<Arc<Console>>, request: Request) -> Response {
    console.form(200, &Fields::read(request, 0).await.unwrap_or_default()).await
}

pub async fn submit(State(console): State<Arc<Console>>, headers: HeaderMap, request: Request) -> Response {
    let fields = Fields::read(request, MAX_FORM_BYTES).await.unwrap_or_default();
    let token = fields.text("token");
    let name = format!("{:.100}", fields.text("name"));
    match console.hub.identities.identify(&token, &name).await {
        Ok(Some(_)) => console.start_session(&token, &name, fields.get("next"), &headers),
        Ok(None) => console.form(401, &fields).await,
        Err(problem) => templates::refuse(Refusal::of_token(problem)).await,
    }
}

pub async fn leave(State(console): State<Arc<Console>>, headers: HeaderMap, request: PageRequest) -> Response {
    let page = match console.sign_outs.add(&request.session.csrf, request.session.expires).await {
        Ok(()) => Redirect::to("/sign-in").into_response(),
        Err(problem) => {
            let outcome = "this browser is signed out, but a copy of its cookie may work until the session expires";
            templates::refuse(problem.about(outcome).into()).await
        }
    };
    ([("set-cookie", Sessions::removal(&headers))], page).into_response()
}
