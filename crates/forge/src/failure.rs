//! Why a call to a forge failed, and what to do about it.

use http::StatusCode;
use serde_json::Value;

use towpath_core::object::Object;
use towpath_core::problem::Problem;

pub struct RequestError {
    /// There is no status if the forge did not answer.
    pub status: Option<StatusCode>,
    pub message: String,
    pub is_transient: bool,
}

impl RequestError {
    pub fn transient(message: impl Into<String>) -> Self {
        Self { status: None, message: message.into(), is_transient: true }
    }

    pub fn is(&self, code: u16) -> bool {
        self.status.is_some_and(|status| status == code) && !self.is_transient
    }

    pub fn while_trying(self, action: &str) -> Problem {
        let hint = match self.status.map(|status| status.as_u16()) {
            _ if self.message.contains("certificate") => "for a private CA, set TOWPATH_GIT_CA to its PEM file",
            _ if self.is_transient => "check that the forge is up, or wait",
            None => "check the App's id and key, and that it is installed on the repository",
            Some(401) => "set TOWPATH_FORGE_TOKEN to a token that has not expired",
            Some(403) => "give the token the rights that docs/pull-requests.md lists",
            Some(301..=308 | 404) => "check --forge-url and the repository's name, and that the token may see it",
            _ => "mend what the forge names",
        };
        let status = self.status.map(|status| format!("the forge answers {status}: ")).unwrap_or_default();
        let message = format!("cannot {action}: {status}{}", self.message);
        Problem { is_transient: self.is_transient, ..Problem::new(message.trim_end_matches([':', ' '])).hint(hint) }
    }
}

/// Returns the text of an error response. GitLab's `message` may be a list or a map, and GitHub's details are in
/// `errors`.
pub fn explanation(body: &Value) -> String {
    let parts = [&body["message"], &body["error"]]
        .into_iter()
        .chain(body.items("/errors").iter().map(|error| error.get("message").unwrap_or(error)));
    let texts = parts.filter(|part| !part.is_null()).map(|part| part.to_text());
    texts.collect::<Vec<_>>().join(": ")
}
