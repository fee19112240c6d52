//! The `login` and `whoami` commands.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use clap::Args;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::args::{Global, Server};
use super::output::{BOLD, PLAIN, paint};
use super::{Exit, Outcome, environment, output, secret_file};
use towpath_core::digest::random_hex;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, root_cause};
use towpath_core::redact;
use towpath_io::outbound;
use towpath_io::threads::blocking;
use towpath_server::api::Grant;
use towpath_server::api::oidc::challenge_of;
use towpath_server::api::tokens::WhoAmI;
use towpath_server::client::{self, Client};

const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(600);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ERROR_BODY_BYTES: usize = 2000;

/// Sign in at the server's OIDC provider, in a browser on this machine
#[derive(Args)]
#[command(after_help = "Example:\n  towpath login --server https://towpath.example.com")]
pub struct Login {
    #[command(flatten)]
    server: Server,
    /// Only print the address to open
    #[arg(long)]
    no_browser: bool,
}

impl Login {
    pub async fn run(self, global: &Global) -> Outcome {
        let failed =
            |error: io::Error| Problem::new(format!("cannot sign in: {error}")).hint("try again, or set TOWPATH_TOKEN");
        let server = self.server.url()?;
        let verifier = random_hex(32)?;
        let listener = TcpListener::bind("127.0.0.1:0").await.map_err(failed)?;
        let root = server.as_str().trim_end_matches('/');
        let address = format!(
            "{root}/oidc/start?port={}&challenge={}",
            listener.local_addr().map_err(failed)?.port(),
            challenge_of(&verifier)
        );
        let http = blocking(outbound::client).await??;
        let unanswered = |error: reqwest::Error| {
            let shown = redact::url(root);
            let cause = root_cause(&error.without_url());
            Problem::new(format!("cannot reach the server at {shown}: {cause}")).hint(client::CHECK_THE_SERVER)
        };
        // A refusal would show only in the browser, and leave this command waiting.
        let probe = http.get(format!("{address}&direct")).timeout(REQUEST_TIMEOUT).send().await.map_err(unanswered)?;
        if probe.status() == StatusCode::NOT_FOUND {
            let problem = Problem::new(format!("{root} has no OIDC provider"));
            return Err(problem.hint("set TOWPATH_TOKEN to a token, or have its operator set `oidc`").into());
        } else if probe.status().is_client_error() || probe.status().is_server_error() {
            let status = probe.status();
            let is_text =
                probe.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"text/plain"));
            let body = outbound::body(probe, MAX_ERROR_BODY_BYTES).await.map_err(unanswered)?;
            let body = if is_text { body } else { None };
            let cause = String::from_utf8_lossy(body.as_deref().unwrap_or_default());
            let problem = failed(io::Error::other(format!("the server answered {status}. {cause}").trim()));
            return Err(if cause.is_empty() { problem.hint(client::CHECK_THE_SERVER) } else { problem }.into());
        }
        output::stderr_line(format!("Sign in at {}", paint(BOLD, &address)));
        if !self.no_browser {
            let mut opener = tokio::process::Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
            let _ = opener.arg(&address).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        }
        let late = |_| Problem::new("nobody has signed in within ten minutes").hint("run it again");
        let code = tokio::time::timeout(SIGN_IN_TIMEOUT, await_code(listener)).await.map_err(late)?.map_err(failed)?;
        let request = http.post(format!("{root}/oidc/token")).timeout(REQUEST_TIMEOUT);
        let answer =
            async { request.json(&json!({"code": code, "verifier": verifier})).send().await?.json::<Value>().await };
        let answer = answer.await.map_err(unanswered)?;
        let token =
            answer["token"].as_str().ok_or_else(|| failed(io::Error::other(answer.text("/message"))))?.to_owned();
        let path = self.server.login_file()?;
        let kept = token.clone();
        let save = move || {
            if let Some(parent) = path.parent() {
                std::fs::create_dir_all(parent)?;
            }
            secret_file::write(&path, kept.as_bytes())
        };
        blocking(save).await?.map_err(failed)?;
        if environment::variable("TOWPATH_TOKEN").is_some() {
            output::problem(&Problem::warning("TOWPATH_TOKEN is set, and comes before this sign-in").hint("unset it"));
        }
        show(global, &Client::new(server, Some(token), String::new()).await?).await
    }
}

/// Serves the page that the browser is sent to after the sign-in, and returns the code that it brings.
async fn await_code(listener: TcpListener) -> io::Result<String> {
    let (sender, mut codes) = mpsc::channel(1);
    let arrive = async move |uri: Uri| {
        let (arrival, page) = match url::form_urlencoded::parse(uri.query().unwrap_or("").as_bytes()).next() {
            Some((key, code)) if key == "code" => {
                (Ok(code.into_owned()), "You are signed in, and can close this page.\n")
            }
            Some((key, cause)) if key == "refusal" => {
                (Err(io::Error::other(cause)), "The sign-in failed. The terminal says why.\n")
            }
            _ => return "",
        };
        let _ = sender.try_send(arrival);
        page
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(arrive))).into_future());
    codes.recv().await.unwrap_or_else(|| Err(io::Error::other("its listener has ended")))
}

/// Show who the server takes you for, and your roles
#[derive(Args)]
#[command(after_help = "Example:\n  towpath whoami")]
pub struct Whoami {
    #[command(flatten)]
    server: Server,
}

impl Whoami {
    pub async fn run(self, global: &Global) -> Outcome {
        show(global, &self.server.client().await?).await
    }
}

async fn show(global: &Global, client: &Client) -> Outcome {
    let caller = client.call(&WhoAmI {}).await?;
    if global.is_json() {
        output::json(&caller);
        return Ok(Exit::Success);
    }
    output::line(paint(
        BOLD,
        format!("You are {}{}", caller.name, if caller.grants.is_empty() { ", with no role." } else { ":" }),
    ));
    for Grant { role, project, stages } in caller.grants {
        let stages = stages.map(|stages| format!(", in {}", stages.join(", "))).unwrap_or_default();
        let project = project.as_deref().unwrap_or("every project");
        output::line(paint(PLAIN, format!("  {role} of {project}{stages}")));
    }
    Ok(Exit::Success)
}
