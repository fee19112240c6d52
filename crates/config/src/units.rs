//! Reads durations and quantities, as Go and Kubernetes write them.

use std::time::Duration;

use towpath_core::problem::{Problem, Result};

const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// Reads Go's durations, such as `1h30m` and `1.5h`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text.trim()).ok().filter(|duration| *duration <= MAX_DURATION);
    duration.ok_or_else(|| {
        Problem::new(format!("`{text}` is not a duration of up to a year")).hint("write it like 30s, 5m or 1h30m")
    })
}

pub fn is_quantity(text: &str) -> bool {
    let units = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "m", "k", "M", "G", "T", "P", "E", ""];
    let is_number =
        |text: &str| text.starts_with(|c: char| c.is_ascii_digit() || c == '.') && text.parse::<f64>().is_ok();
    units.iter().any(|unit| text.strip_suffix(unit).is_some_and(is_number))
}
