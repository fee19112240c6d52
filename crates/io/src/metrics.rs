//! The Prometheus metrics of this process. Every label's values come from the operator's config, a shipyard or a fixed
//! list, so their number is bounded.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Copy)]
pub enum Count {
    Changes,
    DriftRepairs,
    Runs,
    Workflows,
}

/// Each counter has a name and a help text, in the order of the variants of `Count`.
const COUNTER_DESCRIPTIONS: [(&str, &str); 4] = [
    ("changes", "Objects that were changed, by action"),
    ("drift_repairs", "Objects that were put back"),
    ("runs", "Runs of sequences that have ended, by result"),
    ("workflows", "Runs of workflows that have ended, by phase"),
];

static COUNTERS: LazyLock<[Family<Labels, Counter>; 4]> = LazyLock::new(Default::default);
static REQUESTS: LazyLock<Family<Labels, Histogram>> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.004, 2.5, 10))));

/// Increases a project's counter. Adding 0 makes the counter appear in the output.
pub fn add(count: Count, project: &str, label: Option<(&'static str, &str)>, amount: u64) {
    let labels = [("project", project)].into_iter().chain(label).map(|(name, value)| (name, value.to_owned()));
    COUNTERS[count as usize].get_or_create(&labels.collect()).inc_by(amount);
}

pub fn time_request(operation: &str, code: u16, took: Duration) {
    REQUESTS
        .get_or_create(&vec![("operation", operation.to_owned()), ("code", code.to_string())])
        .observe(took.as_secs_f64());
}

pub fn registry() -> Registry {
    let mut registry = Registry::with_prefix("towpath");
    for ((name, help), family) in COUNTER_DESCRIPTIONS.iter().zip(&*COUNTERS) {
        registry.register(*name, *help, family.clone());
    }
    registry.register("api_request_seconds", "How long operations took", REQUESTS.clone());
    registry
}
