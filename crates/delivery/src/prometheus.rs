//! Asks Prometheus, or a server with its API, for one value at one instant.

use std::time::Duration;

use http::StatusCode;
use serde_json::Value;

use crate::history::Time;
use towpath_core::object::Object;
use towpath_core::problem::root_cause;
use towpath_core::redact;
use towpath_io::outbound;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Prometheus {
    pub url: String,
    pub token: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum QueryResult {
    Value(f64),
    /// There is no value, for a reason that asking again will not change.
    Missing(String),
    /// The server answered without some of its stores, for this reason.
    Partial(String),
    /// The server is down or overloaded.
    Unavailable {
        cause: String,
        retry_after: Option<Duration>,
    },
}

impl Prometheus {
    pub async fn query(&self, client: &reqwest::Client, query: &str, at: Time) -> QueryResult {
        self.send(client, query, at).await.unwrap_or_else(|error| {
            let is_misconfigured = error.is_builder();
            let cause = root_cause(&error.without_url());
            if is_misconfigured {
                return QueryResult::Missing(self.cannot_ask(&cause));
            }
            QueryResult::Unavailable { cause, retry_after: None }
        })
    }

    async fn send(&self, client: &reqwest::Client, query: &str, at: Time) -> reqwest::Result<QueryResult> {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .append_pair("query", query)
            .append_pair("time", &at.to_rfc3339())
            .finish();
        let mut request = client.post(format!("{}/api/v1/query", self.url.trim_end_matches('/')));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let request = request.header("content-type", "application/x-www-form-urlencoded").body(form);
        let response = request.timeout(REQUEST_TIMEOUT).send().await?;
        let status = response.status();
        let retry_after = outbound::retry_after(response.headers());
        let Some(body) = outbound::body(response, MAX_ANSWER_BYTES).await? else {
            let why = "the query gives far more than one series; wrap it in sum() or the like";
            return Ok(QueryResult::Missing(why.to_owned()));
        };
        Ok(self.interpret(status, retry_after, &serde_json::from_slice(&body).unwrap_or_default()))
    }

    fn interpret(&self, status: StatusCode, retry_after: Option<Duration>, body: &Value) -> QueryResult {
        let is_unavailable = status.is_server_error()
            || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
            || matches!(body.text("/errorType"), "timeout" | "canceled" | "unavailable");
        if is_unavailable {
            return QueryResult::Unavailable { cause: format!("it answered {status}"), retry_after };
        }
        match body.text("/status") {
            "success" => match why_partial(body) {
                Some(why) => QueryResult::Partial(why),
                None => only_sample(body).map_or_else(QueryResult::Missing, QueryResult::Value),
            },
            "error" if status.is_client_error() => {
                QueryResult::Missing(format!("Prometheus refuses the query: {:.300}", body.text("/error")))
            }
            _ => QueryResult::Missing(self.cannot_ask(&format!("it answered {status}"))),
        }
    }

    fn cannot_ask(&self, cause: &str) -> String {
        format!("cannot ask Prometheus at {}: {cause}; check its URL and its token", redact::url(&self.url))
    }
}

/// VictoriaMetrics marks a partial answer with `isPartial`. Thanos, Mimir and Prometheus have only `warnings`, with
/// no fixed wording, so every warning counts except PromQL's own remarks about the query.
fn why_partial(answer: &Value) -> Option<String> {
    if answer["isPartial"] == true {
        return Some("the answer is partial, since some storage nodes did not answer".to_owned());
    }
    let is_about_the_query = |warning: &str| {
        warning.starts_with("PromQL info")
            || warning.starts_with("PromQL warning")
            || warning.ends_with("annotations omitted")
    };
    // Thanos documents the field inside `data`.
    let mut warnings = answer.items("/warnings").iter().chain(answer.items("/data/warnings")).map(Object::to_text);
    let warning = warnings.find(|warning| !is_about_the_query(warning))?;
    Some(format!("the answer is partial: {warning:.300}"))
}

fn only_sample(answer: &Value) -> Result<f64, String> {
    match (answer.text("/data/resultType"), answer.items("/data/result")) {
        ("vector", [sample]) => {
            let text = sample.text("/value/1");
            text.parse()
                .ok()
                .filter(|value: &f64| value.is_finite())
                .ok_or_else(|| format!("the query gives {text:.20}"))
        }
        ("vector", []) => Err("the query gives no data".to_owned()),
        ("vector", samples) => Err(format!("the query gives {} series; wrap it in sum() or the like", samples.len())),
        (other, _) => Err(format!("the query gives a {other:.20}, not an instant vector")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn interpret(status: u16, body: &Value) -> QueryResult {
        let prometheus = Prometheus { url: "http://prometheus".to_owned(), token: None };
        prometheus.interpret(StatusCode::from_u16(status).unwrap(), None, body)
    }

    fn answer_with(pointer: &str, value: Value) -> QueryResult {
        let mut body = json!({"status": "success", "data": {"resultType": "vector", "result": [{"value": [0, "3"]}]}});
        body.set(pointer, value);
        interpret(200, &body)
    }

    #[test]
    fn a_partial_answer_gives_no_value() {
        for (pointer, mark) in [
            ("/isPartial", json!(true)),
            ("/warnings", json!(["PromQL info: not a counter", "receive series from store: rpc error"])),
            ("/data/warnings", json!([{}])),
        ] {
            assert!(matches!(answer_with(pointer, mark), QueryResult::Partial(_)), "{pointer}");
        }
        for (pointer, remark) in [
            ("/isPartial", json!(false)),
            ("/warnings", json!(["PromQL info: metric might not be a counter"])),
            ("/infos", json!(["anything"])),
        ] {
            assert_eq!(answer_with(pointer, remark), QueryResult::Value(3.0), "{pointer}");
        }
    }

    #[test]
    fn an_overloaded_server_is_told_from_a_broken_query() {
        let error = |kind: &str| json!({"status": "error", "errorType": kind, "error": "why"});
        for (status, body) in [(429, error("too_many_requests")), (503, Value::Null), (499, error("canceled"))] {
            assert!(matches!(interpret(status, &body), QueryResult::Unavailable { .. }), "{status}");
        }
        for (status, body) in [(400, error("bad_data")), (422, error("execution")), (401, Value::Null)] {
            assert!(matches!(interpret(status, &body), QueryResult::Missing(_)), "{status}");
        }
    }
}
