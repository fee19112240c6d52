//! Pull requests, comments and commit statuses on GitHub, GitLab and Gitea or Forgejo.
//!
//! A `ForgeApi` says how one of them spells each request and answer. Sending, paging and waiting are written once.
//!
//! Start with this file, and then read `forge_api.rs` for what differs between the forges.

mod app;
mod commits;
mod failure;
mod forge_api;
mod gitea;
mod github;
mod gitlab;
mod open_pulls;
mod settings;
mod transport;
pub mod webhook;

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::OnceCell;

pub use commits::PullCommit;
pub use open_pulls::{Listing, OpenPulls};
pub use settings::{Credentials, Kind, Settings, repository_page};

use self::forge_api::{ApiRequest, ForgeApi};
use self::transport::Transport;
use towpath_core::problem::{Problem, Result};
use towpath_git::TokenSource;

/// GitHub limits a comment to this many bytes. The other forges take at least as much.
pub const MAX_FORGE_TEXT_BYTES: usize = 65_536;
const MAX_STATUS_LENGTH: usize = 140;

#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    pub number: u64,
    pub state: PullState,
    pub url: String,
    /// This user opened the pull request.
    pub author: User,
    /// This is the id of the pull request's newest commit.
    pub head: String,
    pub head_branch: String,
    pub base_branch: String,
    /// Whether someone with no write access may have made its commits.
    pub is_from_fork: bool,
    pub labels: Vec<String>,
    /// The time of the last update changes with each comment, too.
    pub updated: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PullState {
    Open,
    Closed,
    Merged { commit: String, by: String },
}

#[derive(Clone)]
pub struct Comment {
    pub id: u64,
    pub author: User,
    pub body: String,
    pub is_edited: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct User {
    pub id: i64,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckState {
    Pending,
    Success,
    Failure,
}

/// A commit status.
#[derive(Clone, PartialEq)]
pub struct Check {
    pub name: String,
    pub state: CheckState,
    pub description: String,
}

pub struct Forge {
    /// Whether the operator lets people allow their own commits.
    pub may_self_allow: bool,
    forge_api: Box<dyn ForgeApi>,
    transport: Transport,
    /// The name is `None` for a token that belongs to no user, such as that of a CI job.
    own_user_name: OnceCell<Option<String>>,
}

impl Forge {
    pub async fn connect(settings: Settings) -> Result<Arc<Self>> {
        let forge_api: Box<dyn ForgeApi> = match settings.kind {
            Kind::Github => Box::new(github::GitHub(settings.repository.clone())),
            Kind::Gitlab => Box::new(gitlab::GitLab(settings.repository.clone())),
            Kind::Gitea | Kind::Forgejo => Box::new(gitea::Gitea(settings.repository.clone())),
        };
        let may_self_allow = settings.may_self_allow;
        Ok(Arc::new(Self {
            may_self_allow,
            forge_api,
            transport: Transport::new(settings).await?,
            own_user_name: OnceCell::new(),
        }))
    }

    /// Returns a source that gives Git the forge's token. Calling the source blocks, as Git does.
    pub fn lender(self: &Arc<Self>) -> TokenSource {
        let forge = self.clone();
        let runtime = tokio::runtime::Handle::current();
        Arc::new(move || {
            runtime.block_on(forge.transport.token()).inspect_err(|problem| tracing::warn!("{problem}")).ok()
        })
    }

    pub fn head_ref(&self, number: u64) -> String {
        self.forge_api.head_ref(number)
    }

    async fn send(&self, api_request: ApiRequest, action: &str) -> Result<Value> {
        self.transport.send(&api_request).await.map_err(|failure| failure.while_trying(action))
    }

    async fn list(&self, api_request: ApiRequest, action: &str) -> Result<Vec<Value>> {
        self.transport.pages(api_request).await.map_err(|failure| failure.while_trying(action))
    }

    fn read_pull(&self, answer: &Value) -> Result<Pull> {
        let unexpected = || Problem::new("the forge's answer is no pull request").hint("check --forge and --forge-url");
        self.forge_api.read_pull(answer).ok_or_else(unexpected)
    }

    pub async fn open_pulls(&self, base: &str) -> Result<Vec<Pull>> {
        let listed = self.list(self.forge_api.open_pulls(base), "list the pull requests").await?;
        let pulls = listed.iter().filter_map(|pull| self.forge_api.read_pull(pull));
        Ok(pulls.filter(|pull| pull.base_branch == base && pull.state == PullState::Open).collect())
    }

    /// Reads a pull request, or returns `None` if it was deleted.
    pub async fn pull(&self, number: u64) -> Result<Option<Pull>> {
        match self.transport.send(&self.forge_api.pull(number)).await {
            // A repository that the token can no longer see also gives a 404, so check that it is visible.
            Err(failure) if failure.is(404) => {
                self.send(ApiRequest::get(self.forge_api.root()), "read the repository").await.map(|_| None)
            }
            Err(failure) => Err(failure.while_trying(&format!("read pull request {number}"))),
            Ok(answer) => self.read_pull(&answer).map(Some),
        }
    }

    /// Opens a pull request. If the branch already has an open one, that one is returned.
    pub async fn open_pull(&self, (branch, base): (&str, &str), title: &str, body: &str) -> Result<Pull> {
        match self.send(self.forge_api.open_pull(branch, base, title, body), "open a pull request").await {
            Ok(opened) => self.read_pull(&opened),
            Err(problem) => {
                let mut open = self.open_pulls(base).await?.into_iter();
                open.find(|pull| pull.head_branch == branch && !pull.is_from_fork).ok_or(problem)
            }
        }
    }

    pub async fn close_pull(&self, number: u64) -> Result<()> {
        self.send(self.forge_api.close_pull(number), &format!("close pull request {number}")).await.map(drop)
    }

    /// A branch that stays does no harm, and the forge may have deleted it already.
    pub async fn try_to_delete_branch(&self, branch: &str) {
        if let Err(problem) = self.send(self.forge_api.delete_branch(branch), "delete a branch").await {
            tracing::debug!("{problem}");
        }
    }

    /// Returns a pull request's comments, oldest first.
    pub async fn comments(&self, number: u64) -> Result<Vec<Comment>> {
        let listed =
            self.list(self.forge_api.comments(number), &format!("read the comments of pull request {number}")).await?;
        Ok(listed.iter().filter_map(|comment| self.forge_api.read_comment(comment)).collect())
    }

    /// Adds a comment to a pull request, and returns the comment's id.
    pub async fn add_comment(&self, number: u64, body: &str) -> Result<u64> {
        let action = format!("comment on pull request {number}");
        Ok(self.send(self.forge_api.add_comment(number, body), &action).await?["id"].as_u64().unwrap_or(0))
    }

    /// Replaces a comment's text. It returns false if the comment has been deleted.
    pub async fn edit_comment(&self, number: u64, id: u64, body: &str) -> Result<bool> {
        match self.transport.send(&self.forge_api.edit_comment(number, id, body)).await {
            Err(failure) if failure.is(404) => Ok(false),
            Err(failure) => Err(failure.while_trying(&format!("edit the comment on pull request {number}"))),
            Ok(_) => Ok(true),
        }
    }

    pub async fn set_status(&self, pull: &Pull, check: &Check) -> Result<()> {
        // GitHub refuses characters beyond the basic plane.
        let fit = check.description.chars().map(|c| if c.is_control() || c.len_utf8() > 3 { ' ' } else { c });
        let check = Check { description: fit.take(MAX_STATUS_LENGTH).collect(), ..check.clone() };
        match self.transport.send(&self.forge_api.set_status(pull, &check)).await {
            // GitLab refuses to set the state that a status has already.
            Err(failure) if failure.message.contains("Cannot transition status") => Ok(()),
            Err(failure) => Err(failure.while_trying(&format!("set the status of commit {:.10}", pull.head))),
            Ok(_) => Ok(()),
        }
    }

    pub async fn may_write(&self, user: &User) -> Result<bool> {
        match self.transport.send(&self.forge_api.permission(user)).await {
            Ok(answer) => Ok(self.forge_api.grants_writing(&answer)),
            Err(failure) if failure.is(404) => Ok(false),
            Err(failure) => {
                Err(failure.while_trying(&format!("ask whether {} may write to the repository", user.name)))
            }
        }
    }

    /// Returns whether the commit names this user as its author or its committer.
    pub async fn has_made(&self, user: &User, commit: &str) -> Result<bool> {
        let commit = match self.transport.send(&self.forge_api.commit(commit)).await {
            Ok(commit) => commit,
            // A CI job may have made the commit itself, and then it is no account's.
            Err(failure) if failure.is(404) => return Ok(false),
            Err(failure) => return Err(failure.while_trying(&format!("ask who made commit {commit:.10}"))),
        };
        let profile = match self.forge_api.profile(user) {
            Some(api_request) => self.send(api_request, &format!("read the profile of {}", user.name)).await?,
            None => Value::Null,
        };
        Ok(self.forge_api.is_made_by(&commit, user, &profile))
    }

    /// Returns whether this is the user as whom Towpath comments.
    pub async fn is_me(&self, user: &User) -> Result<bool> {
        let ask = async || match self.transport.app_name().await? {
            Some(app) => Ok(Some(format!("{app}[bot]"))),
            None => match self.transport.send(&ApiRequest::get("user")).await {
                Ok(account) => Ok(Some(self.forge_api.read_user(&account).name)),
                Err(failure) if self.forge_api.has_tokens_of_no_user() && failure.is(403) => Ok(None),
                Err(failure) => Err(failure.while_trying("ask whose token this is")),
            },
        };
        let own_user_name = self.own_user_name.get_or_try_init(ask).await?;
        Ok(own_user_name.as_ref().map_or_else(|| user.name.ends_with("[bot]"), |name| *name == user.name))
    }
}
