//! Trades a token for a session, and ends it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Redirect, Response};
use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::fields::Fields;
use super::visit::Visit;
use super::{Console, guard, templates};

/// Anyone may send this form.
const LARGEST_FORM: usize = 8 << 10;

impl Console {
    async fn form(&self, code: u16, fields: &Fields) -> Response {
        let (next, has_provider) = (guard::local(fields.get("next")), self.hub.provider.borrow().is_some());
        let query = serde_urlencoded::to_string([("next", next.unwrap_or("/"))]).unwrap_or_default();
        let sign_on = has_provider.then(|| format!("/oidc/start?{query}"));
        let data = json!({"next": next, "name": fields.get("name"), "refused": code == 401, "signOn": sign_on});
        templates::respond(code, "sign-in.html", data).await
    }

    /// Takes a browser to `next`, with a session for a token that is known to be good.
    pub fn arrive(&self, token: &str, user: &str, next: Option<&str>, headers: &HeaderMap) -> Response {
        match self.sessions.begin(token, user, headers) {
            Ok(cookie) => ([("set-cookie", cookie)], Redirect::to(guard::local(next).unwrap_or("/"))).into_response(),
            Err(problem) => (StatusCode::INTERNAL_SERVER_ERROR, problem.to_string()).into_response(),
        }
    }
}

pub async fn show(State(console): State<Arc<Console>>, request: Request) -> Response {
    console.form(200, &Fields::read(request, 0).await.unwrap_or_default()).await
}

pub async fn submit(State(console): State<Arc<Console>>, headers: HeaderMap, request: Request) -> Response {
    let fields = Fields::read(request, LARGEST_FORM).await.unwrap_or_default();
    let (token, name) = (fields.text("token"), format!("{:.100}", fields.text("name")));
    match console.hub.identities.identify(&token, &name).await {
        Ok(Some(_)) => console.arrive(&token, &name, fields.get("next"), &headers),
        Ok(None) => console.form(401, &fields).await,
        Err(problem) => templates::refuse(problem.into()).await,
    }
}

pub async fn leave(State(console): State<Arc<Console>>, headers: HeaderMap, visit: Visit) -> Response {
    ([("set-cookie", console.sessions.end(&visit.session, &headers))], Redirect::to("/sign-in")).into_response()
}
