use http::Method;
use serde_json::Value;

use super::dialect::{Call, Dialect, escaped, escaped_path};

/// With the repository's `owner/name`.
pub struct GitHub(pub String);

impl Dialect for GitHub {
    fn root(&self) -> String {
        format!("repos/{}", escaped_path(&self.0))
    }

    fn open_pulls(&self, base: &str) -> Call {
        Call::get(format!("{}/pulls?state=open&base={}&per_page=100", self.root(), escaped(base)))
    }

    fn delete_branch(&self, branch: &str) -> Call {
        Call::new(Method::DELETE, format!("{}/git/refs/heads/{}", self.root(), escaped_path(branch)), Value::Null)
    }

    fn has_tokens_of_no_user(&self) -> bool {
        true
    }
}
