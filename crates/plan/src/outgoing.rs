//! Turns a declared object into the one that is sent, leaving to others what is theirs.

use base64::Engine;
use serde_json::{Map, Value};

use super::{Summarizer, fields};
use towpath_core::digest::Hasher;
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, ServiceId};
use towpath_render::Declared;

pub const TIME_TO_LIVE: &str = "/spec/ttlSecondsAfterFinished";

/// Returns the object as it is applied: with its owner's labels, and without what a controller is going to fill in.
pub fn labelled(declared: &Value, project: &str, owner: &ServiceId) -> Value {
    let mut object = declared.clone();
    for (key, value) in [(PROJECT_LABEL, project), (STAGE_LABEL, &owner.stage), (SERVICE_LABEL, &owner.service)] {
        object.set_metadata("labels", key, value);
    }
    fold_string_data(&mut object);
    let kind = object.group_kind();
    if kind.pair() == ("rbac.authorization.k8s.io", "ClusterRole") && object["aggregationRule"].is_object() {
        object.remove("/rules");
    }
    if kind.is_job() {
        // It is given back once the Job's success is on record.
        object.remove(TIME_TO_LIVE);
    }
    let of_webhooks =
        (0..object.items("/webhooks").len()).map(|index| format!("/webhooks/{index}/clientConfig/caBundle"));
    for bundle in
        of_webhooks.chain(["/spec/caBundle", "/spec/conversion/webhook/clientConfig/caBundle"].map(str::to_owned))
    {
        // Manifests hold an empty line here, for an injector to replace.
        if kind.is_built_in() && matches!(object.text(&bundle).trim(), "" | "Cg==" | "XG4=") {
            object.remove(&bundle);
        }
    }
    object
}

/// The server stores only `data`, so a key applied through `stringData` would never be removed again.
pub fn fold_string_data(object: &mut Value) {
    let is_foldable = object["stringData"].is_object()
        && object.entries("/stringData").all(|(_, value)| value.is_string() || value.is_null());
    if !object.group_kind().is_secret() || !is_foldable || !matches!(object["data"], Value::Null | Value::Object(_)) {
        return;
    }
    for (key, value) in object.remove("/stringData").unwrap_or_default().entries("") {
        object["data"][key] = base64::engine::general_purpose::STANDARD.encode(value.text("")).into();
    }
}

/// Returns a hash that is the same for every render of the same inputs, whatever values a chart generates.
pub fn sent_hash(declared: &Declared, inputs: &str, summarizer: &Summarizer) -> String {
    if declared.generated.is_empty() {
        return summarizer.key.seal_json(&declared.value);
    }
    let mut fixed = declared.value.clone();
    for pointer in &declared.generated {
        fixed.set(pointer, Value::Object(Map::new()));
    }
    let restarts = declared.generated.iter().any(|pointer| declared.is_renewed_at_each_change(pointer));
    summarizer.key.seal(Hasher::default().json(&fixed).part(if restarts { inputs } else { "" }).finish())
}

/// Makes the apply leave a field as it is live.
pub fn leave(object: &mut Value, live: &Value, pointer: &str) {
    if live.at(pointer).is_null() || fields::is_only_held_by_others(live, pointer) {
        object.remove(pointer);
    } else {
        // Left out, a field that only Towpath holds would fall back to its default.
        object.set(pointer, live.at(pointer).clone());
        object.set("/metadata/resourceVersion", live.resource_version().into());
    }
}
