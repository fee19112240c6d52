//! GitLab's API, in which a pull request is a merge request and a comment is a note.

use chrono::{DateTime, TimeDelta};
use http::Method;
use serde_json::{Value, json};

use super::forge_api::{ApiRequest, ForgeApi, escaped};
use super::{Check, CheckState, Comment, Pull, PullState, User};
use towpath_core::object::Object;

const DEVELOPER_ACCESS_LEVEL: i64 = 30;

/// GitLab's API for the project with this path.
pub struct GitLab(pub String);

impl GitLab {
    fn request(&self, number: u64) -> String {
        format!("{}/merge_requests/{number}", self.root())
    }
}

impl ForgeApi for GitLab {
    fn root(&self) -> String {
        format!("projects/{}", escaped(&self.0))
    }

    fn open_pulls(&self, base: &str) -> ApiRequest {
        ApiRequest::get(format!(
            "{}/merge_requests?state=opened&target_branch={}&per_page=100",
            self.root(),
            escaped(base)
        ))
    }

    fn delete_branch(&self, branch: &str) -> ApiRequest {
        ApiRequest::new(Method::DELETE, format!("{}/repository/branches/{}", self.root(), escaped(branch)), Value::Null)
    }

    fn head_ref(&self, number: u64) -> String {
        format!("refs/merge-requests/{number}/head")
    }

    fn pull(&self, number: u64) -> ApiRequest {
        ApiRequest::get(self.request(number))
    }

    fn open_pull(&self, branch: &str, base: &str, title: &str, body: &str) -> ApiRequest {
        let fields = json!({"source_branch": branch, "target_branch": base, "title": title, "description": body});
        ApiRequest::new(Method::POST, format!("{}/merge_requests", self.root()), fields)
    }

    fn close_pull(&self, number: u64) -> ApiRequest {
        ApiRequest::new(Method::PUT, self.request(number), json!({"state_event": "close"}))
    }

    fn comments(&self, number: u64) -> ApiRequest {
        ApiRequest::get(format!("{}/notes?order_by=created_at&sort=asc&per_page=100", self.request(number)))
    }

    fn add_comment(&self, number: u64, body: &str) -> ApiRequest {
        ApiRequest::new(Method::POST, format!("{}/notes", self.request(number)), json!({"body": body}))
    }

    fn edit_comment(&self, number: u64, id: u64, body: &str) -> ApiRequest {
        ApiRequest::new(Method::PUT, format!("{}/notes/{id}", self.request(number)), json!({"body": body}))
    }

    fn set_status(&self, pull: &Pull, check: &Check) -> ApiRequest {
        let state = match check.state {
            CheckState::Pending => "pending",
            CheckState::Success => "success",
            CheckState::Failure => "failed",
        };
        let mut fields = json!({"state": state, "name": check.name, "description": check.description});
        if pull.is_from_fork {
            // No branch here holds the commit, and GitLab wants a ref for the pipeline that the status joins.
            fields["ref"] = self.head_ref(pull.number).into();
        }
        ApiRequest::new(Method::POST, format!("{}/statuses/{}", self.root(), escaped(&pull.head)), fields)
    }

    fn permission(&self, user: &User) -> ApiRequest {
        ApiRequest::get(format!("{}/members/all/{}", self.root(), user.id))
    }

    fn grants_writing(&self, answer: &Value) -> bool {
        answer.number("/access_level") >= Some(DEVELOPER_ACCESS_LEVEL)
    }

    fn commit(&self, id: &str) -> ApiRequest {
        ApiRequest::get(format!("{}/repository/commits/{}", self.root(), escaped(id)))
    }

    fn profile(&self, user: &User) -> Option<ApiRequest> {
        Some(ApiRequest::get(format!("users/{}", user.id)))
    }

    /// GitLab does not say whose a commit's addresses are, so they and its names are compared with the profile.
    fn is_made_by(&self, commit: &Value, user: &User, profile: &Value) -> bool {
        let known = ["/name", "/username", "/public_email", "/commit_email", "/email"].map(|field| profile.text(field));
        let private_address = format!("{}-{}@users.noreply.", user.id, user.name);
        let is_theirs = |text: &str| {
            text.starts_with(&private_address)
                || (!text.is_empty() && known.iter().any(|own| own.eq_ignore_ascii_case(text)))
        };
        ["/author_name", "/author_email", "/committer_name", "/committer_email"]
            .iter()
            .any(|field| is_theirs(commit.text(field)))
    }

    fn read_user(&self, user: &Value) -> User {
        User { id: user.number("/id").unwrap_or(0), name: user.text("/username").to_owned() }
    }

    fn read_comment(&self, note: &Value) -> Option<Comment> {
        if note["system"] == true {
            return None;
        }
        let id = note["id"].as_u64()?;
        let author = self.read_user(&note["author"]);
        // GitLab's times have milliseconds, in which a new note's two times may differ.
        let time = |field: &str| DateTime::parse_from_rfc3339(note.text(field)).unwrap_or_default();
        let is_edited = time("/updated_at") - time("/created_at") > TimeDelta::seconds(1);
        Some(Comment { id, author, body: note.text("/body").to_owned(), is_edited })
    }

    fn read_pull(&self, request: &Value) -> Option<Pull> {
        let first_of =
            |keys: &[&str]| keys.iter().map(|key| &request[key]).find(|found| !found.is_null()).unwrap_or(&Value::Null);
        let state = match request["state"].as_str()? {
            "closed" => PullState::Closed,
            "merged" => PullState::Merged {
                commit: first_of(&["merge_commit_sha", "squash_commit_sha", "sha"]).text("").to_owned(),
                by: self.read_user(first_of(&["merge_user", "merged_by"])).name,
            },
            // `locked` is on its way to being merged.
            _ => PullState::Open,
        };
        Some(Pull {
            number: request["iid"].as_u64()?,
            url: request.text("/web_url").to_owned(),
            author: self.read_user(&request["author"]),
            head: request.text("/sha").to_owned(),
            head_branch: request.text("/source_branch").to_owned(),
            base_branch: request.text("/target_branch").to_owned(),
            is_from_fork: request
                .number("/source_project_id")
                .is_none_or(|id| Some(id) != request.number("/target_project_id")),
            labels: request.items("/labels").iter().map(|label| label.text("").to_owned()).collect(),
            // A comment moves that time at most once a minute.
            updated: format!("{} {}", request.text("/updated_at"), request["user_notes_count"]),
            state,
        })
    }
}
