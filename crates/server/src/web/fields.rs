//! Reads the fields of a console request from its query and its form.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::{RawPathParams, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Answer, Refusal};
use towpath_core::problem::Problem;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The fields of a request. A blank field counts as absent.
#[derive(Default, Serialize)]
pub struct Fields(BTreeMap<String, String>);

pub fn malformed(cause: impl std::fmt::Display) -> Refusal {
    let problem = Problem::new(format!("this address or form is malformed: {:.200}", cause.to_string()));
    Refusal::new(400, problem.hint("start again from the board"))
}

impl Fields {
    pub async fn read(request: Request, max_body_bytes: usize) -> Answer<Self> {
        let query = request.uri().query().unwrap_or("").to_owned();
        let body = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(request.into_body(), max_body_bytes));
        let body = body.await.map_err(malformed)?.map_err(malformed)?;
        let pairs =
            [query.as_bytes(), &body].into_iter().flat_map(|text| url::form_urlencoded::parse(text).into_owned());
        Ok(Self(pairs.filter(|(_, value)| !value.trim().is_empty()).collect()))
    }

    /// Adds the parameters of the route's path, which replace fields of the same name.
    pub fn add_path(&mut self, path: &RawPathParams) {
        self.0.extend(path.iter().map(|(name, value)| (name.to_owned(), value.to_owned())));
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn optional(&self, name: &str) -> Option<String> {
        self.get(name).map(|value| value.trim().to_owned())
    }

    pub fn text(&self, name: &str) -> String {
        self.optional(name).unwrap_or_default()
    }

    /// Parses a field as a number or as a variant of an enum.
    pub fn typed<T: DeserializeOwned>(&self, name: &str) -> Answer<Option<T>> {
        let read = |text: &str| serde_json::from_str(text).or_else(|_| serde_json::from_value(text.into()));
        self.get(name).map(read).transpose().map_err(|error| malformed(format!("`{name}`: {error}")))
    }
}
