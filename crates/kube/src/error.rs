//! What an API server's refusal means, and what to do about it.

use std::fmt;

use serde_json::Value;

use towpath_core::object::Object;
use towpath_core::problem::Problem;
use towpath_core::redact::Redactor;

#[derive(Clone, Debug)]
pub struct ApiError {
    /// This is the HTTP status, or `None` if the server gave no answer.
    pub code: Option<u16>,
    pub reason: String,
    pub message: String,
}

impl ApiError {
    pub fn unanswered(message: impl Into<String>) -> Self {
        Self { code: None, reason: String::new(), message: message.into() }
    }

    pub(super) fn of_status(code: u16, status: &Value) -> Self {
        let message = Some(status.text("/message")).filter(|message| !message.is_empty());
        let message = message.map_or_else(|| format!("the API server answered {code}"), str::to_owned);
        Self { code: Some(code), reason: status.text("/reason").to_owned(), message }
    }

    pub fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }

    /// Turns the error into a problem. `action` completes the sentence "cannot …".
    pub fn while_trying(&self, action: impl fmt::Display) -> Problem {
        let problem = Problem::new(format!("cannot {action}: {}", self.message)).hint(self.hint());
        Problem { is_transient: self.is_transient(), ..problem }
    }

    /// Describes a failed apply. The message is redacted, because the server quotes what it was sent, secrets included.
    pub fn about_object(&self, object: &Value, redactor: &Redactor) -> Problem {
        let message = redactor.text_about(object, &self.message);
        let message = match message.split_once("typed patch object (").and_then(|(_, rest)| rest.split_once("): ")) {
            Some((_, cause)) => cause.to_owned(),
            None => message,
        };
        Problem { message: format!("cannot apply {}: {message}", object.id()), ..self.while_trying("") }
    }

    /// Returns whether the server finds fault with the object itself, whatever else is in the cluster.
    pub fn is_rejection(&self) -> bool {
        self.is(422)
            || self.message.contains("typed patch object")
            || (self.is(400) && !self.message.contains("webhook"))
    }

    fn is_transient(&self) -> bool {
        match self.code {
            _ if self.is_rejection() => false,
            None | Some(409 | 429 | 500..) => true,
            // Something that the object needs, such as a namespace's default account, is still being made.
            _ => {
                self.is(405)
                    || ["not found", "could not find", "being terminated"]
                        .iter()
                        .any(|words| self.message.contains(words))
            }
        }
    }

    fn hint(&self) -> &'static str {
        match self.code {
            None => "check that the cluster is up and that the kubeconfig names it",
            Some(401) => "renew the kubeconfig's credentials",
            // Its message ends with a hint already.
            Some(403) if self.reason == "OutOfBounds" => "or mend the object in Git",
            Some(403) if self.message.contains(" cannot ") => {
                "grant the permission; `towpath doctor` lists what is missing"
            }
            Some(409 | 429) => "try again",
            _ if self.is_transient() && !self.is(500) => "try again in a moment",
            Some(500..) if !self.is_rejection() => "try again, and look at the API server's log if it lasts",
            _ => "mend the object in Git",
        }
    }
}
