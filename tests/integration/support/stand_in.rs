//! GitHub's and GitLab's APIs for the repository `shop/config`, as their own descriptions have them, and as strict.
//! Pages hold two items, so that every list has several.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use serde_json::{Value, json};

use super::{Answer, Http, Request};

pub const FORGE_TOKEN: &str = "the-forge-token";

#[derive(Clone, Default)]
pub struct Pull {
    pub branch: String,
    pub head: String,
    pub is_from_fork: bool,
    pub is_closed: bool,
    pub merge: Option<String>,
    pub body: String,
}

#[derive(Default)]
pub struct State {
    pub is_gitlab: bool,
    /// Each one's number is its place, from 1.
    pub pulls: Vec<Pull>,
    /// The pull request's number, the author and the text.
    pub comments: Vec<(usize, String, String)>,
    /// The commit, the state and the description.
    pub statuses: Vec<(String, String, String)>,
    /// Answers to give in place of the next ones to requests with this method.
    pub troubles: VecDeque<(&'static str, Answer)>,
    /// Set where the token belongs to a GitHub App, with its public key.
    pub app_key: Option<Vec<u8>>,
    /// The only token that is taken.
    pub token: String,
    pub is_job_token: bool,
    pub commits_of_maintainer: Vec<String>,
}

pub struct StandIn {
    pub http: Http,
    state: Arc<Mutex<State>>,
}

impl StandIn {
    pub fn new(kind: &str) -> Self {
        let state = Arc::new(Mutex::new(State {
            is_gitlab: kind == "gitlab",
            token: FORGE_TOKEN.to_owned(),
            ..State::default()
        }));
        let served = state.clone();
        Self { http: Http::serve(move |request| served.lock().unwrap().answer(request)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn api(&self) -> String {
        format!("{}/api/v{}", self.http.url, if self.state().is_gitlab { 4 } else { 3 })
    }

    pub fn open(&self, branch: &str, head: &str, is_from_fork: bool) -> usize {
        let pulls = &mut self.state().pulls;
        pulls.push(Pull { branch: branch.to_owned(), head: head.to_owned(), is_from_fork, ..Pull::default() });
        pulls.len()
    }

    /// The texts of those by Towpath.
    pub fn comments(&self, number: usize) -> Vec<String> {
        let state = self.state();
        state
            .comments
            .iter()
            .filter(|(of, by, _)| *of == number && by == state.me())
            .map(|(.., text)| text.clone())
            .collect()
    }
}

fn refusal(code: u16, message: &str) -> Answer {
    Answer::new(code, json!({"message": message}))
}

impl State {
    fn me(&self) -> &'static str {
        match (&self.app_key, self.is_job_token) {
            (Some(_), _) => "shop-app[bot]",
            (_, true) => "github-actions[bot]",
            _ => "robot",
        }
    }

    fn user(&self, name: &str) -> Value {
        json!({"id": name.len(), (if self.is_gitlab { "username" } else { "login" }): name})
    }

    fn answer(&mut self, request: &Request) -> Answer {
        if self.troubles.front().is_some_and(|(method, _)| *method == request.method) {
            return self.troubles.pop_front().unwrap().1;
        }
        let path = request.path.strip_prefix(if self.is_gitlab { "/api/v4/" } else { "/api/v3/" }).unwrap_or("?");
        let bearer = request.header("authorization").strip_prefix("Bearer ").unwrap_or("");
        match (request.method.as_str(), path) {
            _ if !self.is_gitlab
                && (request.header("user-agent").is_empty()
                    || request.header("x-github-api-version") != "2022-11-28") =>
            {
                refusal(400, "headers")
            }
            ("GET", "repos/shop/config/installation") if self.is_app(bearer) => {
                Answer::new(200, json!({"id": 7, "app_slug": "shop-app"}))
            }
            ("POST", "app/installations/7/access_tokens") if self.is_app(bearer) => {
                Answer::new(201, json!({"token": self.token}))
            }
            _ if bearer != self.token => refusal(401, "Bad credentials"),
            ("GET", "user") if self.me().ends_with("[bot]") => refusal(403, "Resource not accessible by integration"),
            ("GET", "user") => Answer::new(200, self.user(self.me())),
            ("GET", "users/10") if self.is_gitlab => {
                Answer::new(200, json!({"username": "maintainer", "name": "Main Tainer"}))
            }
            (method, _) => {
                match path.strip_prefix(if self.is_gitlab { "projects/shop%2Fconfig/" } else { "repos/shop/config/" }) {
                    Some(rest) => self.in_repository(method, &rest.split('/').collect::<Vec<_>>(), request),
                    None => refusal(404, "Not Found"),
                }
            }
        }
    }

    fn is_app(&self, assertion: &str) -> bool {
        let (Some(key), Some((signed, signature))) = (&self.app_key, assertion.rsplit_once('.')) else { return false };
        let claims: Value =
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(signed.split_once('.').unwrap().1).unwrap()).unwrap();
        let (now, key) = (chrono::Utc::now().timestamp(), UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key));
        key.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).unwrap()).is_ok()
            && claims["iss"] == "42"
            && claims["iat"].as_i64() <= Some(now)
            && (now..=now + 600).contains(&claims["exp"].as_i64().unwrap())
    }

    fn in_repository(&mut self, method: &str, path: &[&str], request: &Request) -> Answer {
        let (fields, number) = (request.json(), |text: &str| text.parse::<usize>().unwrap());
        let text = |key: &str| fields[key].as_str().unwrap_or("").to_owned();
        let (body, longest) = (text("body") + &text("description"), if self.is_gitlab { 1_000_000 } else { 65_536 });
        match (self.is_gitlab, method, path) {
            _ if body.chars().count() > longest => refusal(422, "Body is too long"),
            (true, ..) if body.replace('\r', "").lines().any(|line| line.starts_with('/')) => {
                refusal(400, "that was a quick action")
            }
            (false, "GET", ["pulls"]) | (true, "GET", ["merge_requests"]) => {
                assert_eq!(request.query["state"], if self.is_gitlab { "opened" } else { "open" });
                page(
                    (1..=self.pulls.len())
                        .filter(|number| !self.pulls[number - 1].is_closed)
                        .map(|number| self.pull(number))
                        .collect(),
                    request,
                )
            }
            (false, "GET", ["pulls", which]) | (true, "GET", ["merge_requests", which]) => {
                Answer::new(200, self.pull(number(which)))
            }
            (false, "GET", ["pulls", which, "commits"]) | (true, "GET", ["merge_requests", which, "commits"]) => {
                let key = if self.is_gitlab { "id" } else { "sha" };
                page(vec![json!({key: self.pulls[number(which) - 1].head})], request)
            }
            (false, "POST", ["pulls"]) | (true, "POST", ["merge_requests"]) => {
                assert_eq!(text(if self.is_gitlab { "target_branch" } else { "base" }), "main");
                self.pulls.push(Pull {
                    branch: text(if self.is_gitlab { "source_branch" } else { "head" }),
                    body,
                    ..Pull::default()
                });
                Answer::new(201, self.pull(self.pulls.len()))
            }
            (false, "PATCH", ["pulls", which]) | (true, "PUT", ["merge_requests", which]) => {
                self.pulls[number(which) - 1].is_closed =
                    if self.is_gitlab { text("state_event") == "close" } else { text("state") == "closed" };
                Answer::new(200, self.pull(number(which)))
            }
            (false, "DELETE", ["git", "refs", "heads", ..]) | (true, "DELETE", ["repository", "branches", _]) => {
                Answer::new(204, "")
            }
            (false, "GET", ["issues", which, "comments"]) | (true, "GET", ["merge_requests", which, "notes"]) => {
                let own = (1..).zip(&self.comments).filter(|(_, comment)| comment.0 == number(which));
                let comment = |(id, (_, by, body)): (u32, &(usize, String, String))| json!({"id": id, "body": body, (if self.is_gitlab { "author" } else { "user" }): self.user(by)});
                page(own.map(comment).collect(), request)
            }
            (false, "POST", ["issues", which, "comments"]) | (true, "POST", ["merge_requests", which, "notes"]) => {
                self.comments.push((number(which), self.me().to_owned(), body));
                Answer::new(201, json!({"id": self.comments.len()}))
            }
            (false, "PATCH", ["issues", "comments", id]) | (true, "PUT", ["merge_requests", _, "notes", id]) => {
                self.comments[number(id) - 1].2 = body;
                Answer::new(200, json!({"id": number(id)}))
            }
            (_, "POST", ["statuses", commit]) => self.set_status(commit, text("state"), body, request),
            (false, "GET", ["commits", id]) => {
                let author = self.commits_of_maintainer.iter().any(|own| own == id).then(|| self.user("maintainer"));
                Answer::new(200, json!({"sha": id, "author": author, "committer": null}))
            }
            (true, "GET", ["repository", "commits", id]) => {
                let author =
                    if self.commits_of_maintainer.iter().any(|own| own == id) { "Main Tainer" } else { "test" };
                Answer::new(200, json!({"id": id, "author_name": author, "author_email": "test@example.com"}))
            }
            (false, "GET", ["collaborators", name, "permission"]) => {
                Answer::new(200, json!({"permission": if *name == "maintainer" { "write" } else { "read" }}))
            }
            (true, "GET", ["members", "all", id]) if number(id) == "maintainer".len() => {
                Answer::new(200, json!({"access_level": 40}))
            }
            _ => refusal(404, "Not Found"),
        }
    }

    fn set_status(&mut self, commit: &str, state: String, description: String, request: &Request) -> Answer {
        let states = ["pending", "success", if self.is_gitlab { "failed" } else { "failure" }];
        let is_elsewhere = self.pulls.iter().any(|pull| pull.head == commit && pull.is_from_fork);
        if !states.contains(&state.as_str()) || description.chars().count() > if self.is_gitlab { 255 } else { 140 } {
            return refusal(422, "Validation Failed");
        } else if self.is_gitlab && is_elsewhere && request.json()["ref"].is_null() {
            return refusal(404, "404 References for commit Not Found");
        }
        self.statuses.push((commit.to_owned(), state, description));
        Answer::new(201, json!({}))
    }

    fn pull(&self, number: usize) -> Value {
        let Pull { branch, head, is_from_fork, is_closed, merge, .. } = &self.pulls[number - 1];
        let (source, url) = (if *is_from_fork { 2 } else { 1 }, format!("https://forge.example.com/{number}"));
        let (updated, by) =
            (format!("{head} {}", self.comments.len()), merge.as_ref().map(|_| self.user("maintainer")));
        match self.is_gitlab {
            true => json!({
                "iid": number, "state": if merge.is_some() { "merged" } else if *is_closed { "closed" } else { "opened" },
                "sha": head, "source_branch": branch, "target_branch": "main", "source_project_id": source, "target_project_id": 1,
                "merge_commit_sha": null, "squash_commit_sha": merge, "merge_user": by, "labels": [], "web_url": url, "updated_at": updated,
            }),
            false => json!({
                "number": number, "state": if *is_closed { "closed" } else { "open" },
                "head": {"sha": head, "ref": branch, "repo": {"id": source}}, "base": {"ref": "main", "repo": {"id": 1}},
                "merged_at": merge.as_ref().map(|_| "2026-01-31T12:00:00Z"), "merge_commit_sha": merge.as_deref().unwrap_or("a test merge"),
                "merged_by": by, "labels": [], "html_url": url, "updated_at": updated,
            }),
        }
    }
}

fn page(items: Vec<Value>, request: &Request) -> Answer {
    let mut query = request.query.clone();
    let number: usize = query.get("page").map_or(1, |page| page.parse().unwrap());
    let body = Value::from(items.chunks(2).nth(number - 1).unwrap_or_default()).to_string();
    let tag = format!(
        "W/\"{:x?}\"",
        ring::digest::digest(&ring::digest::SHA256, format!("{body}{}", items.len()).as_bytes())
    );
    if request.header("if-none-match") == tag {
        return Answer::new(304, "");
    }
    query.insert("page".to_owned(), (number + 1).to_string());
    let next = format!(
        "<https://elsewhere.invalid/repositories/1?{}>; rel=\"next\"",
        serde_urlencoded::to_string(query).unwrap()
    );
    let answer = Answer::new(200, body).with("etag", tag);
    if items.len() > 2 * number {
        answer.with("link", format!("<https://elsewhere.invalid/?page=1>; rel=\"first\", {next}"))
    } else {
        answer
    }
}
