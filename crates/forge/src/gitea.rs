//! Where the API of Gitea and Forgejo differs from GitHub's.

use http::Method;
use serde_json::Value;

use super::forge_api::{ApiRequest, ForgeApi, escaped, escaped_path};
use towpath_core::object::Object;

/// The API of Gitea or Forgejo for the repository with this `owner/name`.
pub struct Gitea(pub String);

impl ForgeApi for Gitea {
    fn root(&self) -> String {
        format!("repos/{}", escaped_path(&self.0))
    }

    /// Only some releases filter by the base, and not all by the same word.
    fn open_pulls(&self, _base: &str) -> ApiRequest {
        ApiRequest::get(format!("{}/pulls?state=open&limit=50", self.root()))
    }

    fn delete_branch(&self, branch: &str) -> ApiRequest {
        ApiRequest::new(Method::DELETE, format!("{}/branches/{}", self.root(), escaped_path(branch)), Value::Null)
    }

    fn commit(&self, id: &str) -> ApiRequest {
        ApiRequest::get(format!("{}/git/commits/{}?stat=false&files=false", self.root(), escaped(id)))
    }

    /// Anyone who may read can open a pull request by pushing to `refs/for/`. It names this repository, and no branch.
    fn own_branch<'a>(&self, pull: &'a Value) -> Option<&'a str> {
        let is_own = pull.number("/head/repo_id").is_some_and(|id| Some(id) == pull.number("/base/repo_id"));
        Some(pull.text("/head/label"))
            .filter(|label| is_own && *label == pull.text("/head/ref") && !label.starts_with("refs/"))
    }
}
