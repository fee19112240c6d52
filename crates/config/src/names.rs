//! The rules for names, which end up in labels, in the names of records, and in paths.

use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};

const MAX_NAME_LENGTH: usize = 63;

/// In a stage's folder, these names are not services.
pub const STAGE_FOLDERS: [&str; 5] = ["manifests", "patches", "prometheus", "macros", "workflows"];

pub fn is_label(name: &str) -> bool {
    !name.is_empty() && to_label(name) == name
}

pub fn check_label(name: &str, what: &str) -> Result<()> {
    if is_label(name) {
        return Ok(());
    }
    Err(Problem::new(format!("`{name}` is not a valid {what}"))
        .hint(format!("use up to {MAX_NAME_LENGTH} lower-case letters, digits and inner hyphens")))
}

pub fn is_secret_name(name: &str) -> bool {
    name.split('.').all(is_label)
}

pub fn check_service(name: &str) -> Result<()> {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let is_valid = name.len() <= MAX_NAME_LENGTH
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c));
    if !is_valid {
        return Err(Problem::new(format!("`{name}` is not a valid service name"))
            .hint(format!("use up to {MAX_NAME_LENGTH} letters and digits, with `-`, `_` or `.` between them")));
    }
    if STAGE_FOLDERS.contains(&name) || name == ServiceId::CLAIM {
        return Err(
            Problem::new(format!("`{name}` means something else in a stage's folder")).hint("rename the service")
        );
    }
    Ok(())
}

/// A chart's name becomes a folder that the target `clobber` deletes, so it must not be able to name any other.
pub fn check_chart_name(name: &str) -> Result<()> {
    let is_valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_valid {
        return Ok(());
    }
    Err(Problem::new(format!("`{name:.100}` is not a chart's name"))
        .hint("name it with letters, digits, `-`, `_` and `.`"))
}

/// Turns any text into the nearest DNS label.
pub fn to_label(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let words = lower.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter(|word| !word.is_empty());
    let joined = words.collect::<Vec<_>>().join("-");
    let label = joined.trim_start_matches('-');
    label[..label.len().min(MAX_NAME_LENGTH)].trim_end_matches('-').to_owned()
}

pub fn project_from_shipyard(name: &str) -> String {
    let label = to_label(name);
    label.strip_prefix("shipyard-").map_or(label.clone(), to_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_is_named_after_its_shipyard() {
        assert_eq!(project_from_shipyard("shipyard-sockshop"), "sockshop");
        assert_eq!(project_from_shipyard("Shipyard  Web_Service (EU)"), "web-service-eu");
        assert_eq!(project_from_shipyard("shipyard"), "shipyard");
        assert_eq!(project_from_shipyard("日本"), "");
    }
}
