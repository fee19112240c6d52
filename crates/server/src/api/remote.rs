//! Calls an operation on a server over HTTP. The command line does so, and so does a replica that forwards a request.

use std::sync::Once;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method};
use serde_json::Value;
use url::Url;

use super::{Answer, EXPIRY_HEADER, Operation, Refusal, Route, USER_HEADER};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, root_cause};
use towpath_core::redact;
use towpath_io::outbound;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Publishing renders and waits for its turn at the branch, and a plan waits for Terraform.
const SLOW_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_RESPONSE_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Remote {
    pub http: reqwest::Client,
    pub server: Url,
    pub token: Option<String>,
    pub user: String,
    /// The hint that is shown if the server cannot be reached.
    pub hint: &'static str,
}

/// Warns that the token expires soon. A command makes many requests, so this warns only once in a process.
fn warn_of_expiry(headers: &HeaderMap) {
    static WARNED: Once = Once::new();
    if let Some(end) = headers.get(EXPIRY_HEADER).and_then(|value| value.to_str().ok()) {
        WARNED.call_once(|| {
            tracing::warn!("warning: your token expires at {end:.30}; ask an admin of the project for a new one")
        });
    }
}

impl Remote {
    pub async fn call<O: Operation>(&self, fields: Value) -> Answer<O::Output> {
        let shown = redact::url(self.server.as_str());
        let away = |error: reqwest::Error| {
            let problem =
                Problem::new(format!("cannot reach the server at {shown}: {}", root_cause(&error.without_url())));
            problem.hint(self.hint).transient()
        };
        let response = self.request(O::route(), fields).send().await.map_err(away)?;
        let status = response.status();
        warn_of_expiry(response.headers());
        let body = outbound::body(response, MAX_RESPONSE_BYTES).await.map_err(away)?.unwrap_or_default();
        let is_transient = status.is_server_error();
        let strange = || {
            let problem = Problem::new(format!("{shown} answered {status}, and not as Towpath does"));
            Problem { is_transient, ..problem.hint("check --server, and any proxy on the way") }
        };
        if status.is_success() {
            return Ok(serde_json::from_slice(&body).map_err(|_| strange())?);
        }
        let mut refusal: Refusal = serde_json::from_slice(&body).map_err(|_| strange())?;
        for problem in &mut refusal.problems {
            problem.is_transient = is_transient;
        }
        Err(refusal)
    }

    fn request(&self, route: Route, fields: Value) -> reqwest::RequestBuilder {
        let mut fields = if let Value::Object(fields) = fields { fields } else { Default::default() };
        let mut url = self.server.clone();
        fields.retain(|_, value| !value.is_null());
        if let Ok(mut segments) = url.path_segments_mut() {
            let filled = |segment: &str| match segment.strip_prefix('{') {
                Some(name) => {
                    fields.remove(name.trim_end_matches('}')).map(|value| value.to_text()).unwrap_or_default()
                }
                None => segment.to_owned(),
            };
            segments.pop_if_empty().extend(route.path.split('/').skip(1).map(filled));
        }
        let deadline = if route.is_slow { SLOW_TIMEOUT } else { TIMEOUT };
        let mut request = self.http.request(route.method.clone(), url).timeout(deadline);
        if route.method == Method::GET {
            let query: Vec<_> = fields.into_iter().map(|(name, value)| (name, value.to_text())).collect();
            request = request.query(&query);
        } else {
            request = request.json(&fields);
        }
        if let Ok(user) = HeaderValue::from_bytes(self.user.as_bytes()) {
            request = request.header(USER_HEADER, user);
        }
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.trim());
        }
        request
    }
}
