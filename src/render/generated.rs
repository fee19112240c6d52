//! Finds what a chart makes anew each time, such as a random password, by comparing two renders.

use serde_json::Value;

use super::Declared;
use crate::object::{Object, escape_segment};
use crate::problem::Problem;
use crate::wording::list;

/// Marks the generated values in `objects`, and warns of each object that has some.
pub fn mark(objects: &mut [Declared], again: &[Declared]) -> Vec<Problem> {
    let mut warnings = Vec::new();
    for (object, other) in objects.iter_mut().zip(again).filter(|(object, _)| !is_test(&object.value)) {
        differences(&object.value, &other.value, String::new(), &mut object.generated);
        let id = object.value.id();
        let warning = match object.generated.as_slice() {
            [] => continue,
            _ if id != other.value.id() && super::hooks::is_hook(&object.value) => {
                // A hook is recognised by its name while it runs, so that has to stay the same.
                let template = object.location().file;
                let stem = template.rsplit('/').next().unwrap_or("").split('.').next().unwrap_or("");
                let fixed = id.name.rsplit_once('-').map_or(stem, |(fixed, _)| fixed);
                object.value.set("/metadata/name", format!("{fixed}-hook").into());
                object.generated.clear();
                continue;
            }
            _ if id != other.value.id() => Problem::warning(format!(
                "the name of a {} differs in every render, so each change replaces it",
                id.kind
            ))
            .hint("give it a fixed name"),
            pointers => Problem::warning(format!("{id} differs in every render, at {}", list(pointers, 4)))
                .hint("Towpath keeps what is live there, whatever else changes; to control it, set it in the values"),
        };
        warnings.push(warning.at(object.location()));
    }
    warnings
}

fn is_test(object: &Value) -> bool {
    object.annotation("helm.sh/hook").is_some_and(|hook| hook.starts_with("test"))
}

pub(super) fn differences(one: &Value, other: &Value, pointer: String, found: &mut Vec<String>) {
    match (one, other) {
        _ if one == other => {}
        (Value::Object(one), Value::Object(other)) if one.keys().eq(other.keys()) => {
            for ((key, one), other) in one.iter().zip(other.values()) {
                differences(one, other, format!("{pointer}/{}", escape_segment(key)), found);
            }
        }
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => {
            for (index, (one, other)) in one.iter().zip(other).enumerate() {
                differences(one, other, format!("{pointer}/{index}"), found);
            }
        }
        _ => found.push(pointer),
    }
}
