//! Splits the stages' values into what they share and what each keeps.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::layers::most_common;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_core::yaml::{self, Editor, Step};
use towpath_git::Blob;

/// For each key what most stages have, the first stage deciding a tie. With `is_cautious` only what all have, so that
/// no stage needs a `null`, which would remove a subchart's own default too.
pub fn shared(all: &[&Value], is_cautious: bool) -> Value {
    let keys: BTreeSet<&String> = all.iter().flat_map(|values| values.entries("")).map(|(key, _)| key).collect();
    let choose = |key: &String| {
        let found: Vec<&Value> = all.iter().filter_map(|values| values.get(key)).collect();
        let is_usual = 2 * found.len() + usize::from(all.first()?.get(key).is_some()) > all.len();
        if found.len() < all.len() && (is_cautious || !is_usual) {
            return None;
        } else if found.iter().all(|value| value.is_object()) {
            return Some(shared(&found, is_cautious));
        }
        let (value, count) = most_common(&found)?;
        if is_cautious && count != all.len() { None } else { Some(value.clone()) }
    };
    keys.into_iter().filter_map(|key| Some((key.clone(), choose(key)?))).collect()
}

/// The defaults for another chart than the head's: `shared`, less the keys that one of its stages lacks, and with their
/// own value where it has another shape. As a stage's overrides, either would outlive the chart and break the next one.
pub fn known_to(shared: &Value, all: &[&Value]) -> Value {
    let keep = |(key, value): (&String, &Value)| {
        let found: Vec<&Value> = all.iter().map(|values| values.get(key)).collect::<Option<_>>()?;
        let default = match *found.first()? {
            own if own.is_object() != value.is_object() => own.clone(),
            _ if value.is_object() => known_to(value, &found),
            _ => value.clone(),
        };
        Some((key.clone(), default))
    };
    shared.entries("").filter_map(keep).collect()
}

/// Returns the overrides that turn `defaults` into `own`.
pub fn difference(defaults: &Value, own: &Value) -> Map<String, Value> {
    let changed = own.entries("").filter_map(|(key, value)| match defaults.get(key) {
        Some(default) if default == value => None,
        Some(default) if default.is_object() && value.is_object() => Some((key, difference(default, value).into())),
        _ => Some((key, value.clone())),
    });
    let lacked = defaults.entries("").filter(|(key, _)| own.get(key).is_none()).map(|(key, _)| (key, Value::Null));
    changed.chain(lacked).map(|(key, value)| (key.clone(), value)).collect()
}

/// Returns a values file that holds `wanted`. It edits `original` to keep its comments, unless anchors prevent that.
pub fn rewrite(original: Option<&Blob>, wanted: &Value) -> Vec<u8> {
    let edited = |blob: &Blob| {
        let mut editor = Editor::new("values.yaml", &blob.bytes).ok()?;
        let current = editor.get(&[])?.clone();
        edit(&mut editor, &[], &current, wanted).ok().map(|()| editor.bytes())
    };
    original.and_then(edited).unwrap_or_else(|| yaml::to_string(wanted).into_bytes())
}

fn edit(editor: &mut Editor, path: &[Step], current: &Value, wanted: &Value) -> Result<()> {
    let below = |key: &str| [path, &[key.into()]].concat();
    for (key, value) in wanted.entries("") {
        match current.get(key) {
            Some(old) if old.is_object() && value.is_object() => edit(editor, &below(key), old, value)?,
            _ => editor.set(&below(key), value)?,
        }
    }
    for (key, _) in current.entries("") {
        if wanted.get(key).is_none() {
            editor.remove(&below(key))?;
        }
    }
    Ok(())
}

/// The dotted keys that look as if they choose an image.
pub fn image_keys(values: &Value) -> Vec<String> {
    fn keys(path: &str, value: &Value) -> Vec<String> {
        let lower = path.to_lowercase();
        let last = path.rsplit('.').next().unwrap_or("");
        let is_image = (lower.contains("image") && !lower.contains("pull")) || matches!(last, "tag" | "digest");
        match value {
            Value::Object(map) => map.iter().flat_map(|(key, value)| keys(&format!("{path}.{key}"), value)).collect(),
            // A list is replaced whole, with any image in it.
            _ if is_image || value.to_string().contains("\"image\":") => vec![path.trim_start_matches('.').to_owned()],
            _ => Vec::new(),
        }
    }
    keys("", values)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn stages_keep_only_what_differs_from_most() {
        let dev = json!({"image": {"name": "a", "tag": 3}, "debug": true, "probe": 1});
        let staging = json!({"image": {"name": "a", "tag": 2}, "probe": 1});
        let production = json!({"image": {"name": "a", "tag": 2}});
        let all = [&dev, &staging, &production];
        let usual = shared(&all, false);
        assert_eq!(usual, staging);
        assert_eq!(json!(difference(&usual, &dev)), json!({"image": {"tag": 3}, "debug": true}));
        assert_eq!(json!(difference(&usual, &production)), json!({"probe": null}));
        assert_eq!(shared(&all, true), json!({"image": {"name": "a"}}));
        assert_eq!(known_to(&usual, &[&production]), production);
        assert_eq!(known_to(&usual, &[&json!({"image": "a:1", "probe": 2})]), json!({"image": "a:1", "probe": 1}));
        assert_eq!(image_keys(&json!({"image": {"tag": 3, "pullPolicy": "Never"}, "debug": true})), ["image.tag"]);
    }

    #[test]
    fn a_rewrite_keeps_comments_where_it_can() {
        let rewritten = |text: &str, wanted| String::from_utf8(rewrite(Some(&Blob::new(text.as_bytes())), &wanted));
        assert_eq!(rewritten("a: 1 # why\nb: 2\n", json!({"a": 3})).unwrap(), "a: 3 # why\n");
        assert_eq!(rewritten("a: &x 1\nb: *x\n", json!({"b": 1})).unwrap(), "b: 1\n");
    }
}
