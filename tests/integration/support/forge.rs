//! A site whose remote is a real Gitea, and whose server reviews the pull requests there.

use std::ops::{Deref, DerefMut};

use serde_json::{Value, json};

use super::{Gitea, Site, eventually};

pub const WEBHOOK_SECRET: &str = "the-webhook-secret";

pub struct Forged {
    site: Site,
    pub gitea: Gitea,
}

impl Deref for Forged {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl DerefMut for Forged {
    fn deref_mut(&mut self) -> &mut Site {
        &mut self.site
    }
}

impl Forged {
    /// `prepare` writes the first commit. There is no server yet.
    pub fn new(stages: &[&str], prepare: impl FnOnce(&Site)) -> Self {
        let (mut site, gitea) = (Site::new(stages), Gitea::new());
        prepare(&site);
        site.commit();
        site.git(&format!("config http.sslCAInfo {}", gitea.authority));
        site.git(&format!(
            "remote set-url origin {}",
            gitea.url().replace("://", &format!("://{}:{}@", gitea.user, gitea.token))
        ));
        site.git("push -q --tags -u origin main");
        site.world.set("TOWPATH_GIT_CA", &gitea.authority);
        site.world.set("TOWPATH_FORGE_TOKEN", &gitea.token);
        site.world.set("TOWPATH_WEBHOOK_SECRET", WEBHOOK_SECRET);
        (site.url, site.flags) = (gitea.url(), "--forge gitea --interval 500ms".to_owned());
        Self { site, gitea }
    }

    /// `request` is a method and a path, which is below the repository's unless it starts with a slash.
    pub fn call_as(&self, user: &str, request: &str, body: &Value) -> (u16, Value) {
        let (Gitea { host, user: owner, token, authority }, (method, path)) =
            (&self.gitea, request.split_once(' ').unwrap());
        let path = if path.starts_with('/') { path.to_owned() } else { format!("/repos/{owner}/PROJECT/{path}") };
        let flags = format!(
            "-sS --max-time 60 --cacert {authority} -u {owner}:{token} -H sudo:{user} -H content-type:application/json"
        );
        let line = format!(
            "curl --http1.1 {flags} -w \\n%{{http_code}} -X {method} --data-binary @- https://{host}/api/v1{path}"
        );
        let answer = self.run_with(&line, &body.to_string()).ok().stdout;
        let (body, code) = answer.rsplit_once('\n').unwrap();
        (code.parse().unwrap(), serde_json::from_str(body).unwrap_or_default())
    }

    #[track_caller]
    pub fn call(&self, request: &str, body: Value) -> Value {
        let (code, answer) = self.call_as(&self.gitea.user, request, &body);
        assert!(code < 300, "{request}: {code} {answer}");
        answer
    }

    /// Has Gitea call the server that runs now.
    pub fn add_webhook(&self) {
        let url = format!("http://{}/webhook", self.server().address());
        let config = json!({"url": url, "content_type": "json", "secret": WEBHOOK_SECRET});
        let events =
            ["push", "create", "pull_request", "pull_request_sync", "pull_request_label", "pull_request_comment"];
        self.call("POST hooks", json!({"type": "gitea", "active": true, "config": config, "events": events}));
    }

    /// Returns its number, and leaves the clone on `main`.
    pub fn propose(&self, branch: &str, edit: impl FnOnce()) -> u64 {
        self.branch(branch, edit);
        self.git(&format!("push -q -u origin {branch}"));
        self.git("checkout -q main");
        let (pull, mut answer) = (json!({"head": branch, "base": "main", "title": branch}), (0, Value::Null));
        eventually("Gitea knows the branch", || {
            answer = self.call_as(&self.gitea.user, "POST pulls", &pull);
            answer.0 != 404
        });
        answer.1["number"].as_u64().unwrap_or_else(|| panic!("{answer:?}"))
    }

    /// Makes an account with write access, whose address is its name at example.com, and returns that name.
    pub fn add_writer(&self, name: &str) -> String {
        let name = self.fill(&format!("{name}-PROJECT"));
        let email = format!("{name}@example.com");
        let account =
            json!({"username": name, "email": email, "password": "a-long-password", "must_change_password": false});
        self.call("POST /admin/users", account);
        self.call(&format!("PUT collaborators/{name}"), json!({"permission": "write"}));
        name
    }

    /// Returns the comment.
    pub fn say(&self, user: &str, number: u64, text: &str) -> Value {
        let (code, comment) = self.call_as(user, &format!("POST issues/{number}/comments"), &json!({"body": text}));
        assert_eq!(code, 201, "{comment}");
        comment
    }

    /// Returns the new commit.
    pub fn amend(&self, branch: &str, edit: impl FnOnce()) -> String {
        self.git(&format!("checkout -q {branch}"));
        edit();
        let commit = self.commit();
        self.git("push -q");
        self.git("checkout -q main");
        commit
    }

    /// Gitea takes a moment to find that it can.
    pub fn merge(&self, number: u64, style: &str) {
        let request = format!("POST pulls/{number}/merge");
        eventually("it is merged", || self.call_as(&self.gitea.user, &request, &json!({"Do": style})).0 == 200);
    }

    pub fn close(&self, number: u64) {
        self.call(&format!("PATCH pulls/{number}"), json!({"state": "closed"}));
    }

    pub fn pull_request(&self, number: u64) -> Value {
        self.call(&format!("GET pulls/{number}"), Value::Null)
    }

    /// Those by the server's user that have a plan.
    pub fn plans(&self, number: u64) -> Vec<Value> {
        let mut comments = self.call(&format!("GET issues/{number}/comments"), Value::Null).as_array().unwrap().clone();
        comments.retain(|comment| {
            comment["user"]["login"] == *self.gitea.user
                && comment["body"].as_str().unwrap().starts_with("<!-- towpath")
        });
        comments
    }

    /// The text of the one comment, once it says this.
    #[track_caller]
    pub fn await_comment(&self, number: u64, text: &str) -> String {
        let mut last = Shown(String::new());
        eventually(&format!("the comment says {text:?}"), || {
            let plans = self.plans(number);
            assert!(plans.len() < 2, "{plans:#?}");
            last.0 = plans.first().map_or("", |plan| plan["body"].as_str().unwrap()).to_owned();
            last.0.contains(&self.fill(text))
        });
        last.0.clone()
    }

    /// Its description.
    #[track_caller]
    pub fn await_check(&self, number: u64, state: &str) -> String {
        let mut check = Value::Null;
        eventually(&format!("the status is {state}"), || {
            let head = self.pull_request(number)["head"]["sha"].as_str().unwrap().to_owned();
            check = self.call(&format!("GET commits/{head}/status"), Value::Null)["statuses"][0].clone();
            check["status"] == state
        });
        assert_eq!(check["context"], self.fill("towpath/PROJECT"));
        check["description"].as_str().unwrap().to_owned()
    }
}

struct Shown(String);

impl Drop for Shown {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the comment:\n{}", self.0);
        }
    }
}
