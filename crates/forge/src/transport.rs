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
use super::dialect::{Call, escaped_path};
use super::failure::{Failure, explanation};
use super::{Credentials, Kind, Settings};
use towpath_core::object::Object;
use towpath_core::problem::{Result, root_cause};
use towpath_git as git;
use towpath_io::outbound;
use towpath_io::threads::{blocking, lock};

const DEADLINE: Duration = Duration::from_secs(30);
const LARGEST_ANSWER: usize = 32 << 20;
const MAX_PAGES: usize = 100;
const CALLS_AT_ONCE: usize = 4;
const ATTEMPTS: usize = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A call waits out a rate limit that ends this soon, and otherwise fails.
const LONGEST_WAIT: Duration = Duration::from_secs(65);
/// What GitHub asks for where it names no time.
const USUAL_PAUSE: Duration = Duration::from_secs(60);
/// GitHub asks for this between two writes.
const WRITE_PAUSE: Duration = Duration::from_secs(1);
/// An App's token lives for an hour, and is renewed before that ends.
const TOKEN_USE: Duration = Duration::from_secs(50 * 60);

#[derive(Clone)]
struct Page {
    body: Value,
    /// The query of the next one.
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
    turns: Semaphore,
    paused_until: Mutex<Instant>,
    next_write: Mutex<Instant>,
    /// The pages of pull requests as last seen, since GitHub does not count a request for one that is unchanged.
    remembered: Mutex<HashMap<String, Page>>,
}

impl Transport {
    pub async fn new(Settings { kind, api, repository, credentials, .. }: Settings) -> Result<Self> {
        let login = match credentials {
            Credentials::Token(token) => Login::Token(token),
            Credentials::GitHubApp { id, key_file } => Login::App(App::load(id, &key_file).await?.into(), None.into()),
        };
        let http = blocking(|| outbound::client_trusting(git::authority().as_deref())).await??;
        let (turns, paused_until) = (Semaphore::new(CALLS_AT_ONCE), Mutex::new(Instant::now()));
        Ok(Self {
            http,
            kind,
            api,
            repository,
            login,
            turns,
            paused_until,
            next_write: Mutex::new(Instant::now()),
            remembered: Mutex::default(),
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
        let ask = async |call: Call| {
            let mut answer = self.attempt(&call, &assertion).await;
            // Unlike a second comment, a second token does no harm.
            for _ in 1..ATTEMPTS {
                if answer.as_ref().is_err_and(|failure| failure.is_transient && failure.status.is_some()) {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    answer = self.attempt(&call, &assertion).await;
                }
            }
            answer
                .map(|page| page.body)
                .map_err(|failure| Failure { status: None, ..failure }.while_trying("sign in as the GitHub App"))
        };
        let found = ask(Call::get(format!("repos/{}/installation", escaped_path(&self.repository)))).await?;
        let path = format!("app/installations/{}/access_tokens", found.number("/id").unwrap_or(0));
        let token = ask(Call::new(Method::POST, path, Value::Null)).await?.text("/token").to_owned();
        let (app_name, renew_at) = (found.text("/app_slug").to_owned(), Instant::now() + TOKEN_USE);
        Ok(known.insert(Installation { app_name, token, renew_at }).clone())
    }

    pub async fn send(&self, call: &Call) -> Result<Value, Failure> {
        self.page(call).await.map(|page| page.body)
    }

    pub async fn pages(&self, mut call: Call) -> Result<Vec<Value>, Failure> {
        let mut items = Vec::new();
        for _ in 0..MAX_PAGES {
            let Page { body: Value::Array(found), next, .. } = self.page(&call).await? else {
                return Err(Failure {
                    status: Some(StatusCode::NOT_FOUND),
                    message: "its answer is no list".to_owned(),
                    is_transient: false,
                });
            };
            items.extend(found);
            // Only the link's query is used, so that the token goes to no other address.
            let Some(query) = next else { return Ok(items) };
            call.path = format!("{}?{query}", call.path.split('?').next().unwrap_or(""));
        }
        Err(Failure::transient(format!("there are more than {MAX_PAGES} pages of them")))
    }

    /// A write that may have arrived is not sent again, since that could make a second comment.
    async fn page(&self, call: &Call) -> Result<Page, Failure> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let token = self.token().await.map_err(|problem| Failure {
                status: None,
                message: problem.message,
                is_transient: problem.is_transient,
            })?;
            let failure = match self.attempt(call, &token).await {
                Err(failure) if attempts < ATTEMPTS => failure,
                done => return done,
            };
            match (&self.login, failure.status) {
                (Login::App(_, known), Some(StatusCode::UNAUTHORIZED)) => *known.lock().await = None,
                (_, Some(status)) if failure.is_transient && status.is_client_error() => {}
                (_, Some(_)) if failure.is_transient && call.method != Method::POST => {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                _ => return Err(failure),
            }
        }
    }

    /// The time at which the caller may write.
    fn book_write(&self) -> Instant {
        let mut next = lock(&self.next_write);
        let due = Instant::now().max(*next);
        *next = due + WRITE_PAUSE;
        due
    }

    async fn attempt(&self, call: &Call, token: &str) -> Result<Page, Failure> {
        if self.kind == Kind::Github && call.method != Method::GET {
            tokio::time::sleep_until(self.book_write()).await;
        }
        let _turn = self.turns.acquire().await;
        let pause = lock(&self.paused_until).saturating_duration_since(Instant::now());
        if pause > LONGEST_WAIT {
            return Err(Failure::transient(format!("its rate limit ends in {} minutes", pause.as_secs().div_ceil(60))));
        }
        tokio::time::sleep(pause).await;

        let mut request = self
            .http
            .request(call.method.clone(), format!("{}/{}", self.api, call.path))
            .bearer_auth(token)
            .timeout(DEADLINE);
        if self.kind == Kind::Github {
            // Later versions do not say which commit a merge made.
            request =
                request.header("accept", "application/vnd.github+json").header("x-github-api-version", "2022-11-28");
        }
        let known = lock(&self.remembered).get(&call.path).filter(|_| call.method == Method::GET).cloned();
        if let Some(tag) = known.as_ref().and_then(|page| page.etag.as_ref()) {
            request = request.header("if-none-match", tag);
        }
        let unanswered = |error: reqwest::Error| {
            Failure::transient(format!("{} does not answer: {}", self.api, root_cause(&error.without_url())))
        };
        let response =
            if call.body.is_null() { request } else { request.json(&call.body) }.send().await.map_err(unanswered)?;
        let (status, headers) = (response.status(), response.headers().clone());
        let bytes = outbound::body(response, LARGEST_ANSWER).await.map_err(unanswered)?;
        let bytes =
            bytes.ok_or_else(|| Failure::transient(format!("its answer is over {} MiB", LARGEST_ANSWER >> 20)))?;
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if let Some(page) = known.filter(|_| status == StatusCode::NOT_MODIFIED) {
            return Ok(page);
        } else if !status.is_success() {
            let message: String = explanation(&body).replace(token, "***").chars().take(300).collect();
            let pause = rate_limit(status, &headers, &message);
            pause.iter().for_each(|pause| *lock(&self.paused_until) = Instant::now() + *pause);
            return Err(Failure {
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
        if page.etag.is_some() && call.path.contains("state=open") {
            lock(&self.remembered).insert(call.path.clone(), page.clone());
        }
        Ok(page)
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("")
}

/// How long to send nothing, if this answer is about a rate limit.
fn rate_limit(status: StatusCode, headers: &HeaderMap, message: &str) -> Option<Duration> {
    let until_reset = |prefix: &str| {
        let reset: i64 = header(headers, &format!("{prefix}reset")).parse().ok()?;
        let seconds = reset.saturating_sub(Utc::now().timestamp()).max(0).unsigned_abs() + 1;
        (header(headers, &format!("{prefix}remaining")) == "0").then(|| Duration::from_secs(seconds))
    };
    let named =
        outbound::retry_after(headers).or_else(|| until_reset("x-ratelimit-")).or_else(|| until_reset("ratelimit-"));
    let pause = match status {
        StatusCode::TOO_MANY_REQUESTS => named.unwrap_or(USUAL_PAUSE),
        StatusCode::FORBIDDEN => named.or(message.contains("rate limit").then_some(USUAL_PAUSE))?,
        _ => return None,
    };
    Some(pause.min(Duration::from_secs(3600)))
}

fn next_query(links: &str) -> Option<String> {
    let next = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('>')?.0.split_once('?')?.1.to_owned())
}
