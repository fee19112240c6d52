//! Checks that a document is an object which a cluster could take, and tidies it.

use serde_json::Value;

use super::declared::{WAVES, pointers};
use super::hooks::is_hook;
use towpath_core::object::{LAST_APPLIED, Object, ObjectId, decoded_text, escape_segment};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_git::is_lfs_pointer;

/// A longer value is no Git LFS pointer, even in base64, and is not worth decoding.
const MAX_LFS_POINTER_BYTES: usize = 2048;

/// A problem in a document, with the keys that lead to the offending value.
type FieldProblem = (Vec<&'static str>, Problem);

fn fail(path: &[&'static str], message: impl Into<String>, hint: &str) -> Result<(), FieldProblem> {
    Err((path.to_vec(), Problem::new(message).hint(hint)))
}

/// Checks the object, and removes the fields that the API server owns.
pub fn accept(value: &mut Value) -> Result<(), FieldProblem> {
    check_identity(value)?;
    let id = value.id();
    for section in ["labels", "annotations"] {
        check_metadata(value, &id, section)?;
    }
    if id.kind.is_secret() {
        check_secret(value, &id)?;
    }
    if id.kind.is_secret() || id.kind.pair() == ("", "ConfigMap") {
        refuse_lfs_pointers(value, &id)?;
    }
    check_annotations(value).map_err(|problem| (vec!["metadata", "annotations"], problem.about(&id)))?;

    // An export from a cluster carries these, and the server owns them.
    for field in ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"] {
        value.remove(&format!("/metadata/{field}"));
    }
    value.remove(&format!("/metadata/annotations/{}", escape_segment(LAST_APPLIED)));
    if id.kind.is_built_in() {
        value.remove("/status");
    }
    Ok(())
}

/// A hook with a `generateName` gets a fixed name here, by which it is recognised while it runs.
fn check_identity(value: &mut Value) -> Result<(), FieldProblem> {
    if value.api_version().starts_with("kustomize.config.k8s.io/") {
        let hint = "name the service's folder kustomize/ to have it built";
        return fail(&["kind"], "a kustomization is not an object", hint);
    }
    if let Some(key) = ["apiVersion", "kind"].into_iter().find(|key| value[key].as_str().is_none_or(str::is_empty)) {
        let hint = "add it, or move the file elsewhere";
        return fail(&[], format!("this is not a Kubernetes object: it has no `{key}`"), hint);
    }
    let prefix = value.text("/metadata/generateName").to_owned();
    if value.name().is_empty() && !prefix.is_empty() && is_hook(value) {
        value.remove("/metadata/generateName");
        value.set("/metadata/name", format!("{prefix}hook").into());
    }
    if matches!(value.name(), "" | "." | "..") || value.name().contains(['/', '%']) {
        let hint = "set `metadata.name`, in quotes if it looks like a number; only a hook may use `generateName`";
        return fail(&["metadata", "name"], format!("this {} has no usable name", value.text("/kind")), hint);
    }
    if !matches!(value.at("/metadata/namespace"), Value::Null | Value::String(_)) {
        let message = format!("the namespace of {} is not text", value.id());
        return fail(&["metadata", "namespace"], message, "put it in quotes");
    }
    Ok(())
}

fn check_metadata(value: &mut Value, id: &ObjectId, section: &'static str) -> Result<(), FieldProblem> {
    let pointer = format!("/metadata/{section}");
    let path = ["metadata", section];
    if !matches!(value.at(&pointer), Value::Null | Value::Object(_)) {
        return fail(&path, format!("the {section} of {id} are not a map"), "write `key: value` lines");
    }
    // A wave is a number, and people write it as one.
    for (key, found) in value.pointer_mut(&pointer).and_then(Value::as_object_mut).into_iter().flatten() {
        if key.starts_with("towpath.dev/") && (found.is_number() || found.is_boolean()) {
            *found = found.to_string().into();
        }
    }
    match first_not_text(value.at(&pointer)) {
        Some(key) => fail(&path, format!("`{key}` in the {section} of {id} is not text"), "put it in quotes"),
        None => Ok(()),
    }
}

/// Checks a Secret's data here, because the API server would quote a bad value in a form that cannot be masked.
fn check_secret(value: &Value, id: &ObjectId) -> Result<(), FieldProblem> {
    for section in ["data", "stringData"] {
        if !matches!(value[section], Value::Null | Value::Object(_)) {
            let hint = "write `key: value` lines, with a space after the colon";
            return fail(&[section], format!("`{section}` of {id} is not a map"), hint);
        }
        if let Some(key) = first_not_text(&value[section]) {
            return fail(&[section], format!("`{key}` in {id} is not text"), "put its value in quotes");
        }
    }
    Ok(())
}

/// The repository's own files are checked as they are read. These come from a packed chart or a remote base.
fn refuse_lfs_pointers(value: &Value, id: &ObjectId) -> Result<(), FieldProblem> {
    for section in ["data", "binaryData", "stringData"] {
        for (key, text) in value[section].entries("") {
            let Some(text) = text.as_str().filter(|text| text.len() < MAX_LFS_POINTER_BYTES) else { continue };
            let decoded = decoded_text(text).unwrap_or_default();
            if is_lfs_pointer(text.as_bytes()) || is_lfs_pointer(decoded.as_bytes()) {
                let hint = "use a chart or a base that holds the file itself";
                return fail(&[section], format!("`{key}` in {id} is a Git LFS pointer, not the file"), hint);
            }
        }
    }
    Ok(())
}

fn first_not_text(map: &Value) -> Option<&String> {
    map.entries("").find(|(_, found)| !found.is_string() && !found.is_null()).map(|(key, _)| key)
}

/// Refuses unknown `towpath.dev/` annotations and values. A misspelt `prune: never` would get the object deleted.
fn check_annotations(value: &Value) -> Result<()> {
    let known = ["wave", "hook", "prune", "ignore", "recreate", "revision", "masked"];
    for (key, text) in value.entries("/metadata/annotations") {
        let text = text.as_str().unwrap_or("");
        let expected = match key.strip_prefix("towpath.dev/") {
            _ if WAVES.contains(&key.as_str()) && text.trim().parse::<i64>().is_err() => "a whole number",
            Some("hook") if !text.split(',').all(|phase| matches!(phase.trim(), "pre" | "post")) => "`pre` or `post`",
            Some("prune") if !matches!(text, "never" | "allow") => "`never` or `allow`",
            Some("recreate") if !matches!(text, "true" | "false") => "\"true\"",
            Some("ignore") if !pointers(text).all(|pointer| pointer.starts_with('/')) => {
                "JSON pointers, such as /spec/replicas"
            }
            Some(name) if !known.contains(&name) => {
                return Err(Problem::new(format!("unknown annotation `{key}`")).hint(suggest(
                    name,
                    known,
                    "annotations",
                )));
            }
            _ => continue,
        };
        return Err(Problem::new(format!("`{text}` is not a value for `{key}`")).hint(format!("write {expected}")));
    }
    Ok(())
}
