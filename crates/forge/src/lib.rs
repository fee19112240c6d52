//! Pull requests, comments and commit statuses on GitHub, GitLab and Gitea or Forgejo.
//!
//! A `Dialect` says how one of them spells each request and answer. Sending, paging and waiting are written once.
//!
//! Start with this file, and then read `dialect.rs` for what differs between the forges.

mod app;
mod dialect;
mod failure;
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

pub use open_pulls::{Listing, OpenPulls};
pub use settings::{Credentials, Kind, Settings, repository_page};

use self::dialect::{Call, Dialect};
use self::transport::Transport;
use towpath_core::problem::{Problem, Result};
use towpath_git::TokenSource;

/// GitHub's limit on a comment, in bytes. The others take at least as much.
pub const LONGEST_TEXT: usize = 65_536;
const LONGEST_STATUS: usize = 140;

#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    pub number: u64,
    pub state: PullState,
    pub url: String,
    /// Who opened it.
    pub author: User,
    /// The commit.
    pub head: String,
    pub head_branch: String,
    pub base_branch: String,
    /// Whether someone with no write access may have made its commits.
    pub is_from_fork: bool,
    pub labels: Vec<String>,
    /// Changes with each comment, too.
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
    dialect: Box<dyn Dialect>,
    transport: Transport,
    /// `None` for a token that belongs to no user, such as that of a CI job.
    me: OnceCell<Option<String>>,
}

impl Forge {
    pub async fn connect(settings: Settings) -> Result<Arc<Self>> {
        let dialect: Box<dyn Dialect> = match settings.kind {
            Kind::Github => Box::new(github::GitHub(settings.repository.clone())),
            Kind::Gitlab => Box::new(gitlab::GitLab(settings.repository.clone())),
            Kind::Gitea | Kind::Forgejo => Box::new(gitea::Gitea(settings.repository.clone())),
        };
        let may_self_allow = settings.may_self_allow;
        Ok(Arc::new(Self { may_self_allow, dialect, transport: Transport::new(settings).await?, me: OnceCell::new() }))
    }

    /// Gives Git the same token. It blocks, as Git does.
    pub fn lender(self: &Arc<Self>) -> TokenSource {
        let (forge, runtime) = (self.clone(), tokio::runtime::Handle::current());
        Arc::new(move || {
            runtime.block_on(forge.transport.token()).inspect_err(|problem| tracing::warn!("{problem}")).ok()
        })
    }

    pub fn head_ref(&self, number: u64) -> String {
        self.dialect.head_ref(number)
    }

    async fn send(&self, call: Call, doing: &str) -> Result<Value> {
        self.transport.send(&call).await.map_err(|failure| failure.while_trying(doing))
    }

    async fn list(&self, call: Call, doing: &str) -> Result<Vec<Value>> {
        self.transport.pages(call).await.map_err(|failure| failure.while_trying(doing))
    }

    fn read_pull(&self, answer: &Value) -> Result<Pull> {
        let odd = || Problem::new("the forge's answer is no pull request").hint("check --forge and --forge-url");
        self.dialect.read_pull(answer).ok_or_else(odd)
    }

    pub async fn open_pulls(&self, base: &str) -> Result<Vec<Pull>> {
        let listed = self.list(self.dialect.open_pulls(base), "list the pull requests").await?;
        let pulls = listed.iter().filter_map(|pull| self.dialect.read_pull(pull));
        Ok(pulls.filter(|pull| pull.base_branch == base && pull.state == PullState::Open).collect())
    }

    /// `None` if it was deleted.
    pub async fn pull(&self, number: u64) -> Result<Option<Pull>> {
        match self.transport.send(&self.dialect.pull(number)).await {
            // A repository that the token can no longer see answers the same.
            Err(failure) if failure.is(404) => {
                self.send(Call::get(self.dialect.root()), "read the repository").await.map(|_| None)
            }
            Err(failure) => Err(failure.while_trying(&format!("read pull request {number}"))),
            Ok(answer) => self.read_pull(&answer).map(Some),
        }
    }

    /// If the branch has an open one already, that is the answer.
    pub async fn open_pull(&self, (branch, base): (&str, &str), title: &str, body: &str) -> Result<Pull> {
        match self.send(self.dialect.open_pull(branch, base, title, body), "open a pull request").await {
            Ok(opened) => self.read_pull(&opened),
            Err(problem) => {
                let mut open = self.open_pulls(base).await?.into_iter();
                open.find(|pull| pull.head_branch == branch && !pull.is_from_fork).ok_or(problem)
            }
        }
    }

    pub async fn close_pull(&self, number: u64) -> Result<()> {
        self.send(self.dialect.close_pull(number), &format!("close pull request {number}")).await.map(drop)
    }

    /// A branch that stays does no harm, and the forge may have deleted it already.
    pub async fn try_to_delete_branch(&self, branch: &str) {
        if let Err(problem) = self.send(self.dialect.delete_branch(branch), "delete a branch").await {
            tracing::debug!("{problem}");
        }
    }

    /// Oldest first.
    pub async fn comments(&self, number: u64) -> Result<Vec<Comment>> {
        let listed =
            self.list(self.dialect.comments(number), &format!("read the comments of pull request {number}")).await?;
        Ok(listed.iter().filter_map(|comment| self.dialect.read_comment(comment)).collect())
    }

    /// Returns its id.
    pub async fn add_comment(&self, number: u64, body: &str) -> Result<u64> {
        let doing = format!("comment on pull request {number}");
        Ok(self.send(self.dialect.add_comment(number, body), &doing).await?["id"].as_u64().unwrap_or(0))
    }

    /// False if the comment is gone.
    pub async fn edit_comment(&self, number: u64, id: u64, body: &str) -> Result<bool> {
        match self.transport.send(&self.dialect.edit_comment(number, id, body)).await {
            Err(failure) if failure.is(404) => Ok(false),
            Err(failure) => Err(failure.while_trying(&format!("edit the comment on pull request {number}"))),
            Ok(_) => Ok(true),
        }
    }

    pub async fn set_status(&self, pull: &Pull, check: &Check) -> Result<()> {
        // GitHub refuses characters beyond the basic plane.
        let fit = check.description.chars().map(|c| if c.is_control() || c.len_utf8() > 3 { ' ' } else { c });
        let check = Check { description: fit.take(LONGEST_STATUS).collect(), ..check.clone() };
        match self.transport.send(&self.dialect.set_status(pull, &check)).await {
            // GitLab refuses to set the state that a status has already.
            Err(failure) if failure.message.contains("Cannot transition status") => Ok(()),
            Err(failure) => Err(failure.while_trying(&format!("set the status of commit {:.10}", pull.head))),
            Ok(_) => Ok(()),
        }
    }

    pub async fn may_write(&self, user: &User) -> Result<bool> {
        match self.transport.send(&self.dialect.permission(user)).await {
            Ok(answer) => Ok(self.dialect.grants_writing(&answer)),
            Err(failure) if failure.is(404) => Ok(false),
            Err(failure) => {
                Err(failure.while_trying(&format!("ask whether {} may write to the repository", user.name)))
            }
        }
    }

    /// Whether the commit names this user as its author or its committer.
    pub async fn has_made(&self, user: &User, commit: &str) -> Result<bool> {
        let commit = match self.transport.send(&self.dialect.commit(commit)).await {
            Ok(commit) => commit,
            // A CI job may have made the commit itself, and then it is no account's.
            Err(failure) if failure.is(404) => return Ok(false),
            Err(failure) => return Err(failure.while_trying(&format!("ask who made commit {commit:.10}"))),
        };
        let profile = match self.dialect.profile(user) {
            Some(call) => self.send(call, &format!("read the profile of {}", user.name)).await?,
            None => Value::Null,
        };
        Ok(self.dialect.is_made_by(&commit, user, &profile))
    }

    /// Whether Towpath's own comments are by this user.
    pub async fn is_me(&self, user: &User) -> Result<bool> {
        let ask = async || match self.transport.app_name().await? {
            Some(app) => Ok(Some(format!("{app}[bot]"))),
            None => match self.transport.send(&Call::get("user")).await {
                Ok(me) => Ok(Some(self.dialect.read_user(&me).name)),
                Err(failure) if self.dialect.has_tokens_of_no_user() && failure.is(403) => Ok(None),
                Err(failure) => Err(failure.while_trying("ask whose token this is")),
            },
        };
        let me = self.me.get_or_try_init(ask).await?;
        Ok(me.as_ref().map_or_else(|| user.name.ends_with("[bot]"), |me| *me == user.name))
    }
}
