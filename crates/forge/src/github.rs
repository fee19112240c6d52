//! GitHub's API. Most of it is in the default methods of `ForgeApi`.

use http::Method;
use serde_json::Value;

use super::forge_api::{ApiRequest, ForgeApi, escaped, escaped_path};

/// GitHub's API for the repository with this `owner/name`.
pub struct GitHub(pub String);

impl ForgeApi for GitHub {
    fn root(&self) -> String {
        format!("repos/{}", escaped_path(&self.0))
    }

    fn open_pulls(&self, base: &str) -> ApiRequest {
        ApiRequest::get(format!("{}/pulls?state=open&base={}&per_page=100", self.root(), escaped(base)))
    }

    fn delete_branch(&self, branch: &str) -> ApiRequest {
        ApiRequest::new(Method::DELETE, format!("{}/git/refs/heads/{}", self.root(), escaped_path(branch)), Value::Null)
    }

    fn has_tokens_of_no_user(&self) -> bool {
        true
    }
}
