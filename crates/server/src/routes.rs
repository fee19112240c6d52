//! Gives each API operation its HTTP route, and authenticates every request before it reaches one.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response, sse};
use axum::routing::{MethodFilter, get, on};
use axum::{Extension, Json, Router, middleware};
use futures::StreamExt;
use tokio::sync::Semaphore;

use super::requests;
use crate::api::identity::Identity;
use crate::api::records::STREAM_PATH;
use crate::api::{EXPIRY_HEADER, Hub, Operation, Refusal, USER_HEADER, Visitor, each_operation};
use towpath_core::problem::Problem;
use towpath_delivery::history;
use towpath_delivery::history::format_time;

/// Only this many requests with large bodies run at once, which limits the memory that they hold.
const MAX_CONCURRENT_UPLOADS: usize = 4;

pub fn api(hub: Arc<Hub>) -> Router {
    let mut routes = Routes(Router::new().route(STREAM_PATH, get(stream_events)));
    each_operation(&mut routes);
    let unknown = |code| {
        async move || Refusal::new(code, Problem::new("there is no such operation").hint("see /api/v1/openapi.json"))
    };
    let guarded = routes.0.fallback(unknown(404)).method_not_allowed_fallback(unknown(405));
    guarded.layer(middleware::from_fn_with_state(hub.clone(), authenticate)).with_state(hub)
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Json(self)).into_response()
    }
}

async fn authenticate(State(hub): State<Arc<Hub>>, mut request: Request, next: Next) -> Response {
    match identity_of(&hub, request.headers()).await {
        Ok(Some(identity)) => {
            let expiry = identity.expires_soon.and_then(|end| HeaderValue::from_str(&format_time(end)).ok());
            request.extensions_mut().insert(identity);
            let mut response = next.run(request).await;
            if let Some(expiry) = expiry {
                response.headers_mut().insert(EXPIRY_HEADER, expiry);
            }
            response
        }
        Ok(None) => {
            let hint = "run `towpath login`, or set TOWPATH_TOKEN; the admin's is in the file `token` in the server's data folder unless it was given one";
            (
                [("www-authenticate", "Bearer")],
                Refusal::new(401, Problem::new("the request has no valid token").hint(hint)),
            )
                .into_response()
        }
        Err(problem) => Refusal::of_token(problem).into_response(),
    }
}

async fn identity_of(hub: &Hub, headers: &HeaderMap) -> Result<Option<Identity>, Problem> {
    let header = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    let bearer = header("authorization").and_then(|value| {
        let (scheme, token) = value.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") { Some(token.to_owned()) } else { None }
    });
    for token in [bearer, header("x-token")].into_iter().flatten() {
        if let Some(identity) = hub.identities.identify(&token, &header(USER_HEADER).unwrap_or_default()).await? {
            return Ok(Some(identity));
        }
    }
    Ok(None)
}

struct Routes(Router<Arc<Hub>>);

impl Visitor for Routes {
    fn visit<O: Operation>(&mut self) {
        let route = O::route();
        let max_at_once = if route.is_upload() { MAX_CONCURRENT_UPLOADS } else { Semaphore::MAX_PERMITS };
        let permits = Arc::new(Semaphore::new(max_at_once));
        let success = StatusCode::from_u16(route.success).unwrap_or_default();
        let handle =
            async move |State(hub): State<Arc<Hub>>, Extension(identity): Extension<Identity>, request: Request| {
                // The role is checked before the body is read. A GET has no body, and some need no role.
                if O::route().method != Method::GET {
                    identity.caller.require_somewhere(O::route().permission)?;
                }
                let _permit = permits.acquire_owned().await;
                let output = hub.call(requests::read::<O>(request).await?, identity).await?;
                Ok::<_, Refusal>((success, Json(output)))
            };
        let filter = MethodFilter::try_from(route.method).unwrap_or(MethodFilter::GET);
        self.0 = std::mem::take(&mut self.0)
            .route(route.path, on(filter, handle).layer(DefaultBodyLimit::max(route.max_body_bytes)));
    }
}

async fn stream_events(
    State(hub): State<Arc<Hub>>,
    Extension(identity): Extension<Identity>,
    Path(project): Path<String>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let after = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let (hosted, _) = hub.find(&project, identity.caller)?;
    let pages = hosted.api.follow_events(&project, after).await?;
    // The token is checked again after each page is read, so the stream ends once it is revoked or has lost its role.
    let as_visible = move |mut page: Vec<history::Event>| {
        let hub = hub.clone();
        let headers = headers.clone();
        let project = project.clone();
        async move {
            let identity = identity_of(&hub, &headers).await.ok()??;
            let (_, caller) = hub.find(&project, identity.caller).ok()?;
            for event in &mut page {
                caller.conceal_event(event);
            }
            Some(page)
        }
    };
    let pages = pages.then(as_visible).take_while(|page| std::future::ready(page.is_some()));
    let events = pages.flat_map(|page| futures::stream::iter(page.unwrap_or_default())).map(|event| {
        let data = serde_json::to_string(&event).unwrap_or_default();
        Ok::<_, Infallible>(sse::Event::default().id(event.number.to_string()).data(data))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
