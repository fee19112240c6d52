//! Reads `managedFields`, the server's account of who set what.
//!
//! A field set is a tree of maps. Its keys are `f:NAME` for a field, `k:{…}` for the list item with those keys,
//! `v:VALUE` for a member of a set, and `.` for the node itself.

use serde_json::{Value, json};

use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, ServiceId, unescape_segment};
use towpath_kube::FIELD_MANAGER;

/// The tools whose objects Towpath adopts. Edits by hand (`kubectl edit`, `label`, `rollout restart`) are not among
/// them: removing a restart's annotation would restart every Pod again.
const PREDECESSORS: [&str; 12] = [
    "kubectl",
    "kubectl-client-side-apply",
    "kubectl-last-applied",
    "kubectl-create",
    "kubectl-replace",
    "before-first-apply",
    "helm",
    "Helm",
    "argocd-controller",
    "argocd-application-controller",
    "kustomize-controller",
    "helm-controller",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub project: String,
    pub service: ServiceId,
}

fn entries(object: &Value) -> &[Value] {
    object.items("/metadata/managedFields")
}

fn is_ours(entry: &Value) -> bool {
    entry.text("/manager") == FIELD_MANAGER && entry.text("/operation") == "Apply" && entry["subresource"].is_null()
}

fn is_predecessor(entry: &Value) -> bool {
    (PREDECESSORS.contains(&entry.text("/manager")) && entry["subresource"].is_null()) || is_preparation(entry)
}

/// The patch that changes a workload's strategy leaves Towpath a second entry, which would keep the field for ever.
fn is_preparation(entry: &Value) -> bool {
    let spec = &entry["fieldsV1"]["f:spec"];
    entry.text("/manager") == FIELD_MANAGER
        && !is_ours(entry)
        && ["f:strategy", "f:updateStrategy"].iter().any(|key| spec.get(key).is_some())
}

pub fn was_prepared(object: &Value) -> bool {
    entries(object).iter().any(is_preparation)
}

fn own_set(object: &Value) -> &Value {
    entries(object).iter().find(|entry| is_ours(entry)).map_or(&Value::Null, |entry| &entry["fieldsV1"])
}

/// Labels count only if Towpath set them itself: controllers copy their parent's labels to what they make.
pub fn owner(object: &Value) -> Option<Owner> {
    let own_labels = &own_set(object)["f:metadata"]["f:labels"];
    let label = |key: &str| {
        own_labels.get(format!("f:{key}"))?;
        object.label(key)
    };
    Some(Owner {
        project: label(PROJECT_LABEL)?.to_owned(),
        service: ServiceId::new(label(STAGE_LABEL)?, label(SERVICE_LABEL)?),
    })
}

pub fn was_written_by_towpath(object: &Value) -> bool {
    entries(object).iter().any(|entry| entry.text("/manager") == FIELD_MANAGER)
}

/// Changes when a field that Towpath set is changed, removed or taken over, and for nothing else.
pub fn owned_digest(object: &Value) -> Digest {
    fn walk(set: &Value, value: &Value, hasher: &mut Hasher) {
        let members = set.entries("").filter(|(key, _)| *key != ".");
        if set.entries("").next().is_none() {
            hasher.json(value);
        }
        for (key, below) in members {
            hasher.part(key);
            // An item owned with nothing below it is owned by its keys alone.
            if key.starts_with("f:") || below.entries("").next().is_some() {
                walk(below, child(value, key), hasher);
            }
        }
    }
    let mut hasher = Hasher::default();
    hasher.part(object.uid());
    if !own_set(object).is_null() {
        walk(own_set(object), object, &mut hasher);
    }
    hasher.finish()
}

fn position(list: &Value, key: &str) -> Option<usize> {
    let wanted: Value = serde_json::from_str(key.get(2..)?).ok()?;
    let fits = |item: &Value| {
        if key.starts_with("k:") {
            wanted.entries("").all(|(name, value)| item[name] == *value || item[name].is_null())
        } else {
            *item == wanted
        }
    };
    list.items("").iter().position(fits)
}

fn child<'a>(value: &'a Value, key: &str) -> &'a Value {
    match key.strip_prefix("f:") {
        Some(name) => &value[name],
        None => position(value, key).map_or(&Value::Null, |index| &value[index]),
    }
}

fn covers(mut set: &Value, object: &Value, pointer: &str) -> bool {
    let mut value = object;
    for segment in pointer.split('/').skip(1).map(unescape_segment) {
        let key = match value {
            Value::Array(_) => set
                .entries("")
                .map(|(key, _)| key)
                .find(|key| position(value, key).is_some_and(|i| segment.parse() == Ok(i)))
                .cloned(),
            _ => Some(format!("f:{segment}")),
        };
        let Some((key, below)) = key.and_then(|key| set.get(&key).map(|below| (key, below))) else { return false };
        set = below;
        value = child(value, &key);
    }
    true
}

/// Whether the field stays as it is if Towpath's next apply leaves it out.
pub fn is_only_held_by_others(object: &Value, pointer: &str) -> bool {
    let mut holders = entries(object).iter().filter(|entry| covers(&entry["fieldsV1"], object, pointer));
    holders.clone().next().is_some() && !holders.any(|entry| is_ours(entry) || is_predecessor(entry))
}

fn union(into: &mut Value, set: &Value) {
    for (key, below) in set.entries("") {
        let is_new = into[key].is_null();
        let was_leaf = into[key] == json!({});
        let is_leaf = *below == json!({});
        if is_new {
            into[key] = below.clone();
        } else if was_leaf != is_leaf {
            into[key]["."] = json!({});
        }
        union(&mut into[key], below);
    }
}

fn union_of<'a>(entries: impl Iterator<Item = &'a Value>) -> Value {
    entries.fold(json!({}), |mut all, entry| {
        union(&mut all, &entry["fieldsV1"]);
        all
    })
}

/// The `managedFields` that make what earlier tools set Towpath's own, so that its next apply removes what Git lacks.
pub fn taken_over(object: &Value) -> Option<Value> {
    entries(object).iter().find(|entry| is_predecessor(entry))?;
    let (taken, mut kept): (Vec<&Value>, Vec<&Value>) =
        entries(object).iter().partition(|entry| is_ours(entry) || is_predecessor(entry));
    let ours = json!({
        "manager": FIELD_MANAGER,
        "operation": "Apply",
        "apiVersion": object.api_version(),
        "fieldsType": "FieldsV1",
        "fieldsV1": union_of(taken.into_iter()),
    });
    kept.push(&ours);
    Some(json!(kept))
}

/// Removes what only earlier tools hold: how a dry run would have ended after `taken_over`.
pub fn drop_predecessors_fields(object: &mut Value) {
    fn prune(value: &mut Value, theirs: &Value, kept: &Value) {
        for (key, below) in theirs.entries("").filter(|(key, _)| *key != ".") {
            let goes_whole = kept[key].is_null() && (*below == json!({}) || !below["."].is_null());
            match (key.strip_prefix("f:"), position(value, key), &mut *value) {
                (Some(name), _, Value::Object(map)) if goes_whole => _ = map.remove(name),
                (Some(name), _, Value::Object(map)) => {
                    if let Some(child) = map.get_mut(name) {
                        prune(child, below, &kept[key]);
                    }
                }
                (None, Some(index), Value::Array(items)) if goes_whole => _ = items.remove(index),
                (None, Some(index), Value::Array(items)) => prune(&mut items[index], below, &kept[key]),
                _ => {}
            }
        }
    }
    let theirs = union_of(entries(object).iter().filter(|entry| is_predecessor(entry)));
    let kept = union_of(entries(object).iter().filter(|entry| !is_predecessor(entry)));
    prune(object, &theirs, &kept);
}

/// A manager that loses a field from `before` to `after`, and that field.
pub fn displaced(before: &Value, after: &Value) -> Option<(String, String)> {
    fn lost(had: &Value, has: &Value) -> Option<String> {
        had.entries("").filter(|(key, _)| *key != ".").find_map(|(key, below)| {
            let step = key
                .strip_prefix("f:")
                .map_or_else(|| format!("[{}]", key.get(2..).unwrap_or("")), |name| format!(".{name}"));
            let rest = lost(below, &has[key]).or_else(|| has[key].is_null().then(String::new))?;
            Some(step + &rest)
        })
    }
    entries(before).iter().filter(|entry| !is_ours(entry) && entry.text("/subresource") != "status").find_map(|entry| {
        let is_same =
            |other: &&Value| ["manager", "operation", "subresource"].iter().all(|key| other[key] == entry[key]);
        let field = lost(&entry["fieldsV1"], &union_of(entries(after).iter().filter(is_same)))?;
        Some((entry.text("/manager").to_owned(), field))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a Deployment whose replicas were set by each of the managers.
    fn with_replicas_set_by(managers: &[&str]) -> Value {
        let fields = json!({"f:spec": {"f:replicas": {}}});
        let entry = |manager: &&str| json!({"manager": manager, "operation": "Apply", "fieldsV1": fields});
        let entries: Vec<Value> = managers.iter().map(entry).collect();
        json!({"apiVersion": "apps/v1", "metadata": {"managedFields": entries}, "spec": {"replicas": 2}})
    }

    #[test]
    fn a_field_is_left_to_others_only_if_neither_towpath_nor_an_earlier_tool_holds_it() {
        let cases: [(&[&str], bool); 4] =
            [(&[], false), (&["scaler"], true), (&["scaler", FIELD_MANAGER], false), (&["scaler", "helm"], false)];
        for (managers, expected) in cases {
            let object = with_replicas_set_by(managers);
            assert_eq!(is_only_held_by_others(&object, "/spec/replicas"), expected, "{managers:?}");
        }
    }

    #[test]
    fn only_the_fields_of_earlier_tools_are_taken_over() {
        for (manager, expected) in [("helm", true), ("kubectl", true), ("kubectl-edit", false), (FIELD_MANAGER, false)]
        {
            assert_eq!(taken_over(&with_replicas_set_by(&[manager])).is_some(), expected, "{manager}");
        }
    }

    #[test]
    fn labels_name_an_owner_only_if_towpath_set_them() {
        let keys = [PROJECT_LABEL, STAGE_LABEL, SERVICE_LABEL].map(|label| (format!("f:{label}"), json!({})));
        let fields = json!({"f:metadata": {"f:labels": serde_json::Map::from_iter(keys)}});
        let web = Owner { project: "shop".to_owned(), service: ServiceId::new("dev", "web") };
        for (manager, expected) in [(FIELD_MANAGER, Some(web)), ("operator", None)] {
            let object = json!({"metadata": {
                "labels": {PROJECT_LABEL: "shop", STAGE_LABEL: "dev", SERVICE_LABEL: "web"},
                "managedFields": [{"manager": manager, "operation": "Apply", "fieldsV1": fields}],
            }});
            assert_eq!(owner(&object), expected, "{manager}");
        }
    }

    #[test]
    fn the_manager_that_loses_a_field_is_named_with_that_field() {
        let before = with_replicas_set_by(&["scaler"]);
        let after = with_replicas_set_by(&[FIELD_MANAGER]);
        assert_eq!(displaced(&before, &after), Some(("scaler".to_owned(), ".spec.replicas".to_owned())));
        assert_eq!(displaced(&before, &before), None);
    }
}
