//! Inputs that once broke a parser.

use super::repository::{Fixture, edits};
use towpath_config::{Criterion, Slo, Window};
use towpath_core::object::ServiceId;

#[test]
fn a_criterion_whose_target_would_be_infinite_is_refused() {
    assert!(Criterion::parse(">= 1e308 %").is_err());
    assert!(Criterion::parse("<1e18").is_ok());
}

#[test]
fn weights_whose_sum_would_be_infinite_are_refused() {
    let objective = "{sli: throughput, weight: 1e308}";
    let file = format!("services/web/slo.yaml\nobjectives: [{objective}, {objective}]\ntotal_score: {{pass: 90%}}");
    let (fixture, mut problems) = (Fixture::new(), Vec::new());
    let snapshot = fixture.snapshot().edited(&edits([file.as_bytes()])).unwrap();
    assert!(Slo::find(&snapshot, &ServiceId::new("dev", "web"), None, &mut problems).is_none());
    assert!(problems[0].message.contains("1e308"), "{problems:?}");
}

#[test]
fn a_freeze_until_the_end_of_the_calendar_is_refused() {
    assert!(Window::new("2026-01-01", "+262142-12-31 23:59", "UTC").is_err());
    let longest = Window::new("0000-01-01", "9999-12-31 23:59", "Pacific/Kiritimati").unwrap();
    assert!(longest.end(chrono::Utc::now()).is_some());
}
