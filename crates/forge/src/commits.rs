//! Lists the commits of a pull request. All three forges have that list below the pull request's own path.

use serde_json::Value;

use super::Forge;
use super::forge_api::ApiRequest;
use towpath_core::object::Object;
use towpath_core::problem::Result;

pub struct PullCommit {
    pub id: String,
    /// The ids of its parents. Some versions of GitLab leave this empty.
    pub parents: Vec<String>,
}

impl Forge {
    /// Returns the commits that a pull request has and its base lacks, in any order. GitHub lists only the first 250.
    pub async fn commits(&self, number: u64) -> Result<Vec<PullCommit>> {
        let request = ApiRequest::get(format!("{}/commits?per_page=100", self.forge_api.pull(number).path));
        let listed = self.list(request, &format!("list the commits of pull request {number}")).await?;
        Ok(listed.iter().map(read_commit).collect())
    }
}

/// GitHub and Gitea write `sha` and `parents`, where GitLab writes `id` and `parent_ids`.
fn read_commit(commit: &Value) -> PullCommit {
    let id = commit["sha"].as_str().unwrap_or(commit.text("/id"));
    let parents = commit.items("/parents").iter().map(|parent| parent.text("/sha"));
    let gitlab_parents = commit.items("/parent_ids").iter().filter_map(Value::as_str);
    PullCommit { id: id.to_owned(), parents: parents.chain(gitlab_parents).map(str::to_owned).collect() }
}
