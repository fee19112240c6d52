//! The routes by which a person signs in at the OIDC provider, for the console and for the command line.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::api::identity::{Claim, Person};
use crate::api::oidc::{Destination, Pending, Provider, challenge_of};
use crate::api::{Answer, Hub, Refusal};
use crate::web::{Console, cookies};
use towpath_core::object::Object;
use towpath_core::problem::Problem;

const COOKIE: &str = "towpath_sign_on";
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(600);
const CODE_LIFETIME: Duration = Duration::from_secs(60);
/// A change to a person's groups takes effect after this long at most.
const PASS_LIFETIME: Duration = Duration::from_secs(12 * 3600);

struct SignOn {
    hub: Arc<Hub>,
    console: Arc<Console>,
}

pub fn routes(hub: Arc<Hub>, console: Arc<Console>) -> Router {
    let routes = Router::new()
        .route("/oidc/start", get(start))
        .route("/oidc/callback", get(callback))
        .route("/oidc/token", post(token));
    routes.layer(DefaultBodyLimit::max(16 << 10)).with_state(Arc::new(SignOn { hub, console }))
}

fn query(uri: &Uri) -> BTreeMap<String, String> {
    url::form_urlencoded::parse(uri.query().unwrap_or("").as_bytes()).into_owned().collect()
}

fn refused(cause: &str) -> Refusal {
    Refusal::new(401, Problem::new(format!("the sign-in failed: {cause:.200}")).hint("start it again"))
}

impl SignOn {
    fn provider(&self) -> Answer<Provider> {
        let none = || {
            Refusal::new(
                404,
                Problem::new("this server has no OIDC provider").hint("use a token, or have its operator set `oidc`"),
            )
        };
        self.hub.provider.borrow().clone().ok_or_else(none)
    }

    /// `query` is what the provider sent the browser back with.
    async fn finish(&self, pending: &Pending, query: &BTreeMap<String, String>) -> Answer<Person> {
        let code =
            query.get("code").ok_or_else(|| refused(query.get("error").map_or("there is no code", String::as_str)))?;
        let mut person = self.provider()?.finish(&self.hub.http, pending, code).await?;
        self.hub.identities.drop_unbound_groups(&mut person);
        tracing::info!(person = self.hub.identities.caller_for(person.clone()).name, "signed in");
        Ok(person)
    }
}

/// A refusal that is sent as plain text, because a browser shows it.
struct Failure(Refusal);

impl<T: Into<Refusal>> From<T> for Failure {
    fn from(refusal: T) -> Self {
        Self(refusal.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, [("x-content-type-options", "nosniff")], self.0.message + "\n").into_response()
    }
}

async fn start(State(sign_on): State<Arc<SignOn>>, uri: Uri) -> Result<Response, Failure> {
    let mut query = query(&uri);
    let provider = sign_on.provider()?;
    let hub = &sign_on.hub;
    // The cookie must be set at the address that the provider sends the browser back to, and not at a port-forward.
    if !query.contains_key("direct") {
        let public = provider.redirect.trim_end_matches("/callback");
        return Ok(Redirect::to(&format!("{public}/start?direct&{}", uri.query().unwrap_or(""))).into_response());
    }
    let port = query.get("port").and_then(|port| port.parse().ok());
    let destination = if let Some(port) = port
        && let Some(challenge) = query.remove("challenge")
    {
        Destination::CommandLine { port, challenge: format!("{challenge:.100}") }
    } else {
        Destination::Page(format!("{:.1000}", query.remove("next").unwrap_or_default()))
    };
    let (address, pending) = provider.begin(&hub.http, destination).await?;
    let sealed = hub.identities.sign(&Claim::Pending(pending), SIGN_IN_TIMEOUT)?;
    let secure = provider.redirect.starts_with("https:");
    let cookie = format!(
        "{COOKIE}={sealed}; Path=/oidc; Max-Age={}; HttpOnly; SameSite=Lax{}",
        SIGN_IN_TIMEOUT.as_secs(),
        if secure { "; Secure" } else { "" }
    );
    Ok(([("set-cookie", cookie)], Redirect::to(address.as_str())).into_response())
}

async fn callback(State(sign_on): State<Arc<SignOn>>, uri: Uri, headers: HeaderMap) -> Result<Response, Failure> {
    let query = query(&uri);
    let hub = &sign_on.hub;
    let own = cookies(&headers, COOKIE).into_iter().find_map(|sealed| hub.identities.verify(sealed));
    let pending = match own {
        Some(Claim::Pending(pending)) if query.get("state") == Some(&pending.state) => pending,
        _ => return Err(refused("it was begun in another browser, or too long ago").into()),
    };
    let person = sign_on.finish(&pending, &query).await;
    if let Err(refusal) = &person {
        tracing::warn!("{}", refusal.message.replace(char::is_control, " "));
    }
    Ok(match pending.destination {
        Destination::Page(next) => {
            let pass = hub.identities.sign(&Claim::SignedIn(person?), PASS_LIFETIME)?;
            sign_on.console.start_session(&pass, "", Some(&next), &headers)
        }
        Destination::CommandLine { port, challenge } => {
            let (key, value) = match person {
                Ok(person) => ("code", hub.identities.sign(&Claim::Code(person, challenge), CODE_LIFETIME)?),
                Err(refusal) => ("refusal", refusal.message),
            };
            let value: String = url::form_urlencoded::byte_serialize(value.as_bytes()).collect();
            Redirect::to(&format!("http://127.0.0.1:{port}/?{key}={value}")).into_response()
        }
    })
}

async fn token(State(sign_on): State<Arc<SignOn>>, Json(body): Json<Value>) -> Answer<Json<Value>> {
    let identities = &sign_on.hub.identities;
    match identities.verify(body.text("/code")) {
        Some(Claim::Code(person, challenge)) if challenge == challenge_of(body.text("/verifier")) => {
            Ok(Json(json!({"token": identities.sign(&Claim::SignedIn(person), PASS_LIFETIME)?})))
        }
        _ => Err(refused("its code is old, or another command's")),
    }
}
