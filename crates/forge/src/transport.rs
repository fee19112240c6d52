//! Sends calls to a forge: signs in, follows pages, and keeps within its rate limits.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use chrono::Utc;
use http::{HeaderMap, Method, StatusCode};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::app::App;
use super::failure::{RequestError, explanation};
use super::forge_api::{ApiRequest, escaped_path};
use super::{Credentials, Kind, Settings};
use towpath_core::object::Object;
use towpath_core::problem::{Result, root_cause};
use towpath_git as git;
use towpath_io::outbound;
use towpath_io::threads::{blocking, lock};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 32 << 20;
const MAX_PAGES: usize = 100;
const MAX_CONCURRENT_REQUESTS: usize = 4;
const MAX_ATTEMPTS: usize = 3;
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A call waits out a rate limit that ends this soon, and otherwise fails.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(65);
/// GitHub asks clients to wait this long if a rate limit names no time.
const DEFAULT_RATE_LIMIT_WAIT: Duration = Duration::from_secs(60);
/// GitHub asks clients to wait this long between two writes.
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// An App's token lives for an hour, and is renewed before that ends.
const TOKEN_RENEWAL_INTERVAL: Duration = Duration::from_secs(50 * 60);

#[derive(Clone)]
struct Page {
    body: Value,
    /// This is the query string of the next page, if there is one.
    next: Option<String>,
    etag: Option<String>,
}

enum Login {
    Token(String),
    App(Box<App>, tokio::sync::Mutex<Option<Installation>>),
}

#[derive(Clone)]
struct Installation {
    app_name: String,
    token: String,
    renew_at: Instant,
}

pub struct Transport {
    http: reqwest::Client,
    kind: Kind,
    api: String,
    repository: String,
    login: Login,
    permits: Semaphore,
    paused_until: Mutex<Instant>,
    next_write: Mutex<Instant>,
    /// This keeps the last pages of open pull requests, since GitHub does not count a request for an unchanged page.
    etag_cache: Mutex<HashMap<String, Page>>,
}

impl Transport {
    pub async fn new(Settings { kind, api, repository, credentials, .. }: Settings) -> Result<Self> {
        let login = match credentials {
            Credentials::Token(token) => Login::Token(token),
            Credentials::GitHubApp { id, key_file } => Login::App(App::load(id, &key_file).await?.into(), None.into()),
        };
        let http = blocking(|| outbound::client_trusting(git::authority().as_deref())).await??;
        let permits = Semaphore::new(MAX_CONCURRENT_REQUESTS);
        let paused_until = Mutex::new(Instant::now());
        Ok(Self {
            http,
            kind,
            api,
            repository,
            login,
            permits,
            paused_until,
            next_write: Mutex::new(Instant::now()),
            etag_cache: Mutex::default(),
        })
    }

    pub async fn token(&self) -> Result<String> {
        match &self.login {
            Login::Token(token) => Ok(token.clone()),
            Login::App(app, known) => Ok(self.installation(app, known).await?.token),
        }
    }

    pub async fn app_name(&self) -> Result<Option<String>> {
        let Login::App(app, known) = &self.login else { return Ok(None) };
        Ok(Some(self.installation(app, known).await?.app_name))
    }

    async fn installation(&self, app: &App, known: &tokio::sync::Mutex<Option<Installation>>) -> Result<Installation> {
        let mut known = known.lock().await;
        if let Some(installation) = known.as_ref().filter(|installation| Instant::now() < installation.renew_at) {
            return Ok(installation.clone());
        }
        let assertion = app.assertion()?;
        let ask = async |api_request: ApiRequest| {
            let mut answer = self.attempt(&api_request, &assertion).await;
            // Unlike a second comment, a second token does no harm.
            for _ in 1..MAX_ATTEMPTS {
                if answer.as_ref().is_err_and(|failure| failure.is_transient && failure.status.is_some()) {
                    tokio::time::sleep(RETRY_DELAY).await;
                    answer = self.attempt(&api_request, &assertion).await;
                }
            }
            answer
                .map(|page| page.body)
                .map_err(|failure| RequestError { status: None, ..failure }.while_trying("sign in as the GitHub App"))
        };
        let found = ask(ApiRequest::get(format!("repos/{}/installation", escaped_path(&self.repository)))).await?;
        let path = format!("app/installations/{}/access_tokens", found.number("/id").unwrap_or(0));
        let token = ask(ApiRequest::new(Method::POST, path, Value::Null)).await?.text("/token").to_owned();
        let app_name = found.text("/app_slug").to_owned();
        let renew_at = Instant::now() + TOKEN_RENEWAL_INTERVAL;
        Ok(known.insert(Installation { app_name, token, renew_at }).clone())
    }

    pub async fn send(&self, api_request: &ApiRequest) -> Result<Value, RequestError> {
        self.page(api_request).await.map(|page| page.body)
    }

    pub async fn pages(&self, mut api_request: ApiRequest) -> Result<Vec<Value>, RequestError> {
        let mut items = Vec::new();
        for _ in 0..MAX_PAGES {
            let Page { body: Value::Array(found), next, .. } = self.page(&api_request).await? else {
                return Err(RequestError {
                    status: Some(StatusCode::NOT_FOUND),
                    message: "its answer is no list".to_owned(),
                    is_transient: false,
                });
            };
            items.extend(found);
            // Only the link's query is used, so that the token goes to no other address.
            let Some(query) = next else { return Ok(items) };
            api_request.path = format!("{}?{query}", api_request.path.split('?').next().unwrap_or(""));
        }
        Err(RequestError::transient(format!("there are more than {MAX_PAGES} pages of them")))
    }

    /// Sends a request, with retries. A POST that may have arrived is not sent again, since that could make a second
    /// comment.
    async fn page(&self, api_request: &ApiRequest) -> Result<Page, RequestError> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let token = self.token().await.map_err(|problem| RequestError {
                status: None,
                message: problem.message,
                is_transient: problem.is_transient,
            })?;
            let failure = match self.attempt(api_request, &token).await {
                Err(failure) if attempts < MAX_ATTEMPTS => failure,
                done => return done,
            };
            match (&self.login, failure.status) {
                (Login::App(_, known), Some(StatusCode::UNAUTHORIZED)) => *known.lock().await = None,
                (_, Some(status)) if failure.is_transient && status.is_client_error() => {}
                (_, Some(_)) if failure.is_transient && api_request.method != Method::POST => {
                    tokio::time::sleep(RETRY_DELAY).await
                }
                _ => return Err(failure),
            }
        }
    }

    /// Reserves the next free time for a write, and returns it.
    fn reserve_write_time(&self) -> Instant {
        let mut next = lock(&self.next_write);
        let due = Instant::now().max(*next);
        *next = due + MIN_WRITE_INTERVAL;
        due
    }

    async fn attempt(&self, api_request: &ApiRequest, token: &str) -> Result<Page, RequestError> {
        if self.kind == Kind::Github && api_request.method != Method::GET {
            tokio::time::sleep_until(self.reserve_write_time()).await;
        }
        let _permit = self.permits.acquire().await;
        let pause = lock(&self.paused_until).saturating_duration_since(Instant::now());
        if pause > MAX_RATE_LIMIT_WAIT {
            return Err(RequestError::transient(format!(
                "its rate limit ends in {} minutes",
                pause.as_secs().div_ceil(60)
            )));
        }
        tokio::time::sleep(pause).await;

        let mut request = self
            .http
            .request(api_request.method.clone(), format!("{}/{}", self.api, api_request.path))
            .bearer_auth(token)
            .timeout(REQUEST_TIMEOUT);
        if self.kind == Kind::Github {
            // Later versions do not say which commit a merge made.
            request =
                request.header("accept", "application/vnd.github+json").header("x-github-api-version", "2022-11-28");
        }
        let known = if api_request.method == Method::GET {
            lock(&self.etag_cache).get(&api_request.path).cloned()
        } else {
            None
        };
        if let Some(tag) = known.as_ref().and_then(|page| page.etag.as_ref()) {
            request = request.header("if-none-match", tag);
        }
        let unanswered = |error: reqwest::Error| {
            RequestError::transient(format!("{} does not answer: {}", self.api, root_cause(&error.without_url())))
        };
        if !api_request.body.is_null() {
            request = request.json(&api_request.body);
        }
        let response = request.send().await.map_err(unanswered)?;
        let status = response.status();
        let headers = response.headers().clone();
        let bytes = outbound::body(response, MAX_RESPONSE_BYTES).await.map_err(unanswered)?;
        let bytes = bytes
            .ok_or_else(|| RequestError::transient(format!("its answer is over {} MiB", MAX_RESPONSE_BYTES >> 20)))?;
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if status == StatusCode::NOT_MODIFIED
            && let Some(page) = known
        {
            return Ok(page);
        } else if !status.is_success() {
            let message: String = explanation(&body).replace(token, "***").chars().take(300).collect();
            let pause = rate_limit(status, &headers, &message);
            if let Some(pause) = pause {
                *lock(&self.paused_until) = Instant::now() + pause;
            }
            return Err(RequestError {
                status: Some(status),
                message,
                is_transient: pause.is_some() || status.is_server_error(),
            });
        }
        let page = Page {
            body,
            next: next_query(header(&headers, "link")),
            etag: Some(header(&headers, "etag").to_owned()).filter(|tag| !tag.is_empty()),
        };
        if page.etag.is_some() && api_request.path.contains("state=open") {
            lock(&self.etag_cache).insert(api_request.path.clone(), page.clone());
        }
        Ok(page)
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("")
}

/// Returns how long to send nothing, if this response is about a rate limit.
fn rate_limit(status: StatusCode, headers: &HeaderMap, message: &str) -> Option<Duration> {
    let until_reset = |prefix: &str| {
        let reset: i64 = header(headers, &format!("{prefix}reset")).parse().ok()?;
        let seconds = reset.saturating_sub(Utc::now().timestamp()).max(0).unsigned_abs() + 1;
        (header(headers, &format!("{prefix}remaining")) == "0").then(|| Duration::from_secs(seconds))
    };
    let named =
        outbound::retry_after(headers).or_else(|| until_reset("x-ratelimit-")).or_else(|| until_reset("ratelimit-"));
    let pause = match status {
        StatusCode::TOO_MANY_REQUESTS => named.unwrap_or(DEFAULT_RATE_LIMIT_WAIT),
        StatusCode::FORBIDDEN => named.or(message.contains("rate limit").then_some(DEFAULT_RATE_LIMIT_WAIT))?,
        _ => return None,
    };
    Some(pause.min(Duration::from_secs(3600)))
}

fn next_query(links: &str) -> Option<String> {
    let next = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('>')?.0.split_once('?')?.1.to_owned())
}
