//! The difference between two states of an object, as people should see it. No secret gets past here.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;
use similar::TextDiff;

use super::outgoing;
use towpath_core::object::{LAST_APPLIED, Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, decoded, escape_segment};
use towpath_core::redact::{MASK, Redactor, masked_fields};
use towpath_core::yaml;
use towpath_crds::TARGETS_ANNOTATION;

/// Returns the object without the fields that the server or Towpath keeps for its own use.
pub fn essence(mut object: Value) -> Value {
    for field in ["managedFields", "resourceVersion", "uid", "generation", "creationTimestamp"] {
        object.remove(&format!("/metadata/{field}"));
    }
    let bookkeeping = [
        ("labels", &[PROJECT_LABEL, STAGE_LABEL, SERVICE_LABEL][..]),
        (
            "annotations",
            &[LAST_APPLIED, "deployment.kubernetes.io/revision", "deprecated.daemonset.template.generation"],
        ),
    ];
    for (section, keys) in bookkeeping {
        let section = format!("/metadata/{section}");
        for key in keys {
            object.remove(&format!("{section}/{}", escape_segment(key)));
        }
        if object.entries(&section).next().is_none() {
            object.remove(&section);
        }
    }
    if object.annotation(TARGETS_ANNOTATION).is_some() {
        // It is the same for every service with targets.
        object.remove("/spec/steps/0/script");
    }
    object.remove("/status");
    object
}

/// A unified diff with no header. `None` stands for no object.
pub fn between(before: Option<Value>, after: Option<Value>, redactor: &Redactor) -> String {
    let [mut before, mut after] = [before, after].map(|object| object.map(essence).unwrap_or_default());
    outgoing::fold_string_data(&mut before);
    outgoing::fold_string_data(&mut after);
    if before.group_kind().is_secret() || after.group_kind().is_secret() {
        mask_secret(&mut before, &mut after);
    }
    mask_fields(&mut before, &mut after);
    let unmasked = (before.clone(), after.clone());
    mask_strings(&mut before, &unmasked.1, " (old)", redactor);
    mask_strings(&mut after, &unmasked.0, " (new)", redactor);
    let [before, after] =
        [before, after].map(|object| if object.is_null() { String::new() } else { yaml::to_string(&object) });
    // The best diff of two large, unrelated texts takes quadratic time; past the timeout it is a coarser one.
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&before, &after);
    diff.unified_diff().context_radius(3).to_string()
}

/// The label makes the two sides differ, so that the diff still has a line for the change.
fn mask(has_changed: bool, label: &str) -> Value {
    format!("{MASK}{}", if has_changed { label } else { "" }).into()
}

/// What either side has from a decrypted value is hidden on both, so that an old password is too.
fn mask_fields(before: &mut Value, after: &mut Value) {
    let fields: BTreeSet<String> = [&*before, &*after].into_iter().flat_map(masked_fields).collect();
    for pointer in fields.iter().filter(|pointer| !pointer.is_empty()) {
        let old = before.pointer_mut(pointer);
        let new = after.pointer_mut(pointer);
        let has_changed = old.is_some() && new.is_some() && old != new;
        for (field, label) in [(old, " (old)"), (new, " (new)")] {
            if let Some(field) = field {
                *field = mask(has_changed, label);
            }
        }
    }
}

/// Shows which keys change, and nothing of their values.
fn mask_secret(before: &mut Value, after: &mut Value) {
    let old = before["data"].clone();
    let new = after["data"].clone();
    for (object, other, label) in [(before, new, " (old)"), (after, old, " (new)")] {
        let own = Redactor::of([&*object]);
        mask_strings(object.get_mut("metadata").unwrap_or(&mut Value::Null), &Value::Null, "", &own);
        match object.get_mut("data") {
            Some(Value::Object(values)) => {
                for (key, value) in values {
                    let has_changed = !other[key].is_null() && content(&other[key]) != content(value);
                    *value = mask(has_changed, label);
                }
            }
            Some(malformed) => *malformed = MASK.into(),
            None => {}
        }
        if let Some(malformed) = object.get_mut("stringData") {
            *malformed = MASK.into();
        }
    }
}

/// What a value of a Secret stands for, however its base64 is laid out.
fn content(value: &Value) -> Vec<u8> {
    decoded(value.text("")).unwrap_or_else(|| value.to_string().into_bytes())
}

/// A chart may put the same password in a Secret and in a Pod's arguments.
fn mask_strings(value: &mut Value, other: &Value, label: &str, redactor: &Redactor) {
    match value {
        Value::String(text) => {
            let masked = redactor.text(text);
            let hides_a_change = other.as_str().is_some_and(|other| other != text && redactor.text(other) == masked);
            *text = if hides_a_change { masked + label } else { masked };
        }
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                mask_strings(item, &other[index], label, redactor);
            }
        }
        Value::Object(map) => {
            for (key, item) in map {
                mask_strings(item, &other[key], label, redactor);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secrets_diff_names_the_changed_key_only() {
        let secret = |values: Value| json!({"apiVersion": "v1", "kind": "Secret", "stringData": values});
        let diff = between(
            Some(secret(json!({"a": "1", "b": "2"}))),
            Some(secret(json!({"a": "1", "b": "3", "c": "4"}))),
            &Redactor::default(),
        );
        let changed: Vec<&str> = diff.lines().filter(|line| line.starts_with(['+', '-'])).collect();
        assert_eq!(changed, [r#"-  b: "*** (old)""#, r#"+  b: "*** (new)""#, r#"+  c: "***""#]);
    }

    #[test]
    fn a_changed_secret_outside_a_secret_still_shows_as_a_change() {
        let mut redactor = Redactor::default();
        for value in ["hunter22", "hunter33"] {
            redactor.learn(value);
        }
        let diff = between(Some(json!({"url": "db://hunter22"})), Some(json!({"url": "db://hunter33"})), &redactor);
        assert!(diff.ends_with("-url: db://*** (old)\n+url: db://*** (new)\n"), "{diff}");
    }
}
