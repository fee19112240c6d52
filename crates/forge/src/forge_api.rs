//! What differs between forges. The defaults are GitHub's, which Gitea follows for the most part.

use http::Method;
use serde_json::{Value, json};

use super::{Check, CheckState, Comment, Pull, PullState, User};
use towpath_core::object::Object;

pub struct ApiRequest {
    pub method: Method,
    /// The path is relative to the API's root, and includes the query.
    pub path: String,
    pub body: Value,
}

impl ApiRequest {
    pub fn new(method: Method, path: impl Into<String>, body: Value) -> Self {
        Self { method, path: path.into(), body }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path, Value::Null)
    }
}

/// Escapes a text for use as one segment of a path, or one value of a query.
pub fn escaped(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// Escapes a text for use as several segments of a path, so its slashes stay.
pub fn escaped_path(text: &str) -> String {
    escaped(text).replace("%2F", "/")
}

pub trait ForgeApi: Send + Sync {
    /// Returns the API path of the repository itself.
    fn root(&self) -> String;
    fn open_pulls(&self, base: &str) -> ApiRequest;
    fn delete_branch(&self, branch: &str) -> ApiRequest;

    /// Whether a valid token may belong to no user, as a CI job's does.
    fn has_tokens_of_no_user(&self) -> bool {
        false
    }

    fn head_ref(&self, number: u64) -> String {
        format!("refs/pull/{number}/head")
    }

    fn pull(&self, number: u64) -> ApiRequest {
        ApiRequest::get(format!("{}/pulls/{number}", self.root()))
    }

    fn open_pull(&self, branch: &str, base: &str, title: &str, body: &str) -> ApiRequest {
        let fields = json!({"head": branch, "base": base, "title": title, "body": body});
        ApiRequest::new(Method::POST, format!("{}/pulls", self.root()), fields)
    }

    fn close_pull(&self, number: u64) -> ApiRequest {
        ApiRequest::new(Method::PATCH, self.pull(number).path, json!({"state": "closed"}))
    }

    fn comments(&self, number: u64) -> ApiRequest {
        ApiRequest::get(format!("{}/issues/{number}/comments?per_page=100", self.root()))
    }

    fn add_comment(&self, number: u64, body: &str) -> ApiRequest {
        ApiRequest::new(Method::POST, format!("{}/issues/{number}/comments", self.root()), json!({"body": body}))
    }

    fn edit_comment(&self, _number: u64, id: u64, body: &str) -> ApiRequest {
        ApiRequest::new(Method::PATCH, format!("{}/issues/comments/{id}", self.root()), json!({"body": body}))
    }

    fn set_status(&self, pull: &Pull, check: &Check) -> ApiRequest {
        let state = match check.state {
            CheckState::Pending => "pending",
            CheckState::Success => "success",
            CheckState::Failure => "failure",
        };
        let fields =
            json!({"state": state, "context": check.name, "description": check.description, "target_url": pull.url});
        ApiRequest::new(Method::POST, format!("{}/statuses/{}", self.root(), escaped(&pull.head)), fields)
    }

    fn permission(&self, user: &User) -> ApiRequest {
        ApiRequest::get(format!("{}/collaborators/{}/permission", self.root(), escaped(&user.name)))
    }

    fn grants_writing(&self, answer: &Value) -> bool {
        matches!(answer.text("/permission"), "write" | "admin" | "owner")
    }

    fn commit(&self, id: &str) -> ApiRequest {
        ApiRequest::get(format!("{}/commits/{}", self.root(), escaped(id)))
    }

    /// Returns the request for a user's profile, or `None` on a forge whose commits name their accounts.
    fn profile(&self, _user: &User) -> Option<ApiRequest> {
        None
    }

    fn is_made_by(&self, commit: &Value, user: &User, _profile: &Value) -> bool {
        ["author", "committer"].iter().any(|role| commit[role]["id"] == user.id)
    }

    fn read_user(&self, user: &Value) -> User {
        User { id: user.number("/id").unwrap_or(0), name: user.text("/login").to_owned() }
    }

    fn read_comment(&self, comment: &Value) -> Option<Comment> {
        let id = comment["id"].as_u64()?;
        let author = self.read_user(&comment["user"]);
        let is_edited = comment["updated_at"] != comment["created_at"];
        Some(Comment { id, author, body: comment.text("/body").to_owned(), is_edited })
    }

    /// Returns a pull request's branch, or `None` if that branch is in a fork.
    fn own_branch<'a>(&self, pull: &'a Value) -> Option<&'a str> {
        let is_own = pull.number("/head/repo/id").is_some_and(|id| Some(id) == pull.number("/base/repo/id"));
        is_own.then(|| pull.text("/head/ref"))
    }

    fn read_pull(&self, pull: &Value) -> Option<Pull> {
        let state = match pull["state"].as_str()? {
            "open" => PullState::Open,
            _ if pull["merged_at"].is_string() => PullState::Merged {
                commit: pull.text("/merge_commit_sha").to_owned(),
                by: self.read_user(&pull["merged_by"]).name,
            },
            _ => PullState::Closed,
        };
        let branch = self.own_branch(pull);
        Some(Pull {
            number: pull["number"].as_u64()?,
            url: pull.text("/html_url").to_owned(),
            author: self.read_user(&pull["user"]),
            head: pull.text("/head/sha").to_owned(),
            head_branch: branch.unwrap_or("").to_owned(),
            base_branch: pull.text("/base/ref").to_owned(),
            is_from_fork: branch.is_none(),
            labels: pull.items("/labels").iter().map(|label| label.text("/name").to_owned()).collect(),
            updated: pull.text("/updated_at").to_owned(),
            state,
        })
    }
}
