//! Tells a project's users about a mistake in its entry of the server's config file, without quoting the entry.

use std::cmp::Reverse;

use serde_json::Value;

use towpath_core::problem::{Problem, Reason};

/// A shorter value is not a secret, and hiding it would also hide parts of ordinary words.
const MIN_SECRET_LENGTH: usize = 6;

/// Rewrites a problem, whose message starts with the project's name, for that project's users.
///
/// A secret may have been pasted anywhere in `entry`, so each of its values is replaced by its key.
pub fn for_users(project: &str, problem: &Problem, entry: &Value) -> Problem {
    let mut cause = match problem.reason {
        // These users may not be allowed to know of the other project.
        Some(Reason::Overlap) => "its namespaces overlap another project's".to_owned(),
        _ => problem.message.trim_start_matches(&format!("project {project}: ")).to_owned(),
    };
    let mut values = values_with_keys("value", entry);
    // A value that is part of a key, as `github` is of `githubAppKeyFile`, is an ordinary word.
    let keys: Vec<&str> = values.iter().map(|(key, _)| *key).collect();
    values.retain(|(_, text)| text.len() >= MIN_SECRET_LENGTH && !keys.iter().any(|key| key.contains(text.as_str())));
    values.sort_by_key(|(_, text)| Reverse(text.len()));
    for (key, text) in values {
        let stand_in = format!("<{key}>");
        cause = cause.replace(&text, &stand_in).replace(&text.escape_debug().to_string(), &stand_in);
    }
    Problem::new(format!("project {project} is not served, because of its entry in the server's config: {cause}"))
        .hint("ask the server's operator to mend that; its log has the details, and it needs no restart")
}

/// Lists each value in the entry with its key. A key with no value is listed too, since it may be a pasted secret.
fn values_with_keys<'a>(key: &'a str, value: &'a Value) -> Vec<(&'a str, String)> {
    match value {
        Value::String(text) => vec![(key, text.clone())],
        Value::Number(number) => vec![(key, number.to_string())],
        Value::Array(items) => items.iter().flat_map(|item| values_with_keys(key, item)).collect(),
        Value::Object(map) => map
            .iter()
            .flat_map(
                |(key, value)| if value.is_null() { vec![("key", key.clone())] } else { values_with_keys(key, value) },
            )
            .collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn users_get_the_cause_with_no_value_and_no_other_project() {
        let entry = json!({"tokenFile": "hunter22", "token:hunter33": null, "trusted": 918_273_645, "forge": {"kind": "github", "githubAppKeyFile": "x"}});
        for (problem, cause) in [
            (Problem::new("cannot read /etc/hunter22: it is absent"), "cannot read /etc/<tokenFile>: it is absent"),
            (Problem::new("unknown key `token:hunter33`"), "unknown key `<key>`"),
            (Problem::new("918273645 is no boolean"), "<trusted> is no boolean"),
            (Problem::new("`githubAppKeyFile` is empty"), "`githubAppKeyFile` is empty"),
            (Problem::new("it overlaps payroll").because(Reason::Overlap), "its namespaces overlap another project's"),
        ] {
            let told = for_users("shop", &problem.about("project shop"), &entry).message;
            assert!(told.ends_with(&format!("config: {cause}")), "{told}");
        }
    }
}
