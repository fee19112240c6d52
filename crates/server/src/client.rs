//! The client that the command line uses to call a server's API.

use serde_json::json;
use url::Url;

use crate::api::Operation;
use crate::api::projects::ListProjects;
use crate::api::remote::Remote;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;
use towpath_core::wording::list;
use towpath_io::outbound;
use towpath_io::threads::blocking;

pub const CHECK_THE_SERVER: &str = "check --server, and that `towpath serve` is running";

pub struct Client {
    remote: Remote,
    pub project: String,
}

pub fn server_url(server: &str) -> Result<Url> {
    let whole = if server.contains("://") { server.to_owned() } else { format!("http://{server}") };
    let unusable = || {
        Problem::new(format!("`{}` is not a server's URL", redact::url(server)))
            .hint("write it like http://127.0.0.1:8080")
    };
    Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(unusable)
}

impl Client {
    /// Makes a client that has no project yet. `of_project` chooses one.
    pub async fn new(server: Url, token: Option<String>, user: String) -> Result<Self> {
        Ok(Self {
            remote: Remote { http: blocking(outbound::client).await??, server, token, user, hint: CHECK_THE_SERVER },
            project: String::new(),
        })
    }

    /// Chooses the project. If none is named, the server must have exactly one that the caller may see.
    pub async fn of_project(mut self, project: Option<String>) -> Result<Self, Vec<Problem>> {
        self.project = match project.filter(|name| !name.is_empty()) {
            Some(name) => name,
            None => match self.call(&ListProjects {}).await?.projects.as_slice() {
                [only] => only.clone(),
                [] => Err(Problem::new("the server has no project that you may see").hint(
                    "`towpath whoami` shows your roles, and the server's log says why a project has not started",
                ))?,
                all => Err(Problem::new(format!("the server has these projects: {}", list(all, 8)))
                    .hint("name one with --project"))?,
            },
        };
        Ok(self)
    }

    pub async fn call<O: Operation>(&self, operation: &O) -> Result<O::Output, Vec<Problem>> {
        self.remote.call::<O>(json!(operation)).await.map_err(|refusal| refusal.problems)
    }
}
