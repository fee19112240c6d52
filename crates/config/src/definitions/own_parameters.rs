//! Reads the parameters that one service sets, in its `files/defaults.yaml` and in the `values.yaml` of its layers.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::altered_values::AlteredValue;
use super::parameters::Path;
use crate::values::{encrypted_among, layered_with, merge};
use crate::{SourceFile, View, encrypted};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::nearest;

const SECTIONS: [&str; 2] = ["configs", "secret_configs"];

/// What one service's defaults and layers say.
#[derive(Default, PartialEq)]
pub struct OwnParameters {
    pub(super) all: Value,
    /// This is the part of `all` that the service's defaults define.
    pub(super) owned: Value,
    /// This is `owned`, together with the parameters that the service's own folders set.
    pub(super) stated: Value,
    /// These parameters come from the layers that every service of the stage reads.
    pub(super) common: Value,
    pub(super) marked_secret: BTreeSet<Path>,
    pub(super) altered_values: Vec<AlteredValue>,
    pub files: Vec<String>,
    pub(super) encrypted: Vec<SourceFile>,
}

impl OwnParameters {
    pub fn read(view: &View, defaults: Option<SourceFile>, layers: &[String; 5]) -> Result<Self, Vec<Problem>> {
        let mut own = Self { common: json!({}), ..Self::default() };
        own.encrypted.extend(defaults.clone().filter(encrypted::holds_ciphertext));
        let sections =
            defaults.map(|file| read_defaults(&file, &mut own.altered_values)).transpose()?.unwrap_or_default();
        let defaults = own.with_secrets(sections.get("configs").cloned(), sections.get("secret_configs").cloned());
        let mut stated_keys = defaults.clone();
        let mut overrides = json!({});
        let [base, _, _, stage, _] = layers;
        for layer in layers {
            let (mut values, files) = layered_with(view, std::slice::from_ref(layer), |file, documents| {
                own.altered_values.extend(AlteredValue::all_in(file, documents, &["secret_configs"]));
            })?;
            let secrets = values.remove("/secret_configs");
            let values = own.with_secrets(Some(values), secrets);
            let is_common_layer = layer == base || layer == stage;
            merge(if is_common_layer { &mut own.common } else { &mut stated_keys }, values.clone());
            merge(&mut overrides, values);
            own.files.extend(files);
        }
        own.encrypted.extend(encrypted_among(view, &own.files));
        own.all = defaults.clone();
        override_with(&mut own.all, &overrides);
        own.owned = restricted(&own.all, &defaults);
        own.stated = restricted(&own.all, &stated_keys);
        Ok(own)
    }

    /// Merges the secret parameters into the plain ones, and records which they are.
    fn with_secrets(&mut self, plain: Option<Value>, secrets: Option<Value>) -> Value {
        let [mut plain, secrets] = [plain, secrets].map(|part| part.filter(Value::is_object).unwrap_or(json!({})));
        self.marked_secret.extend(leaves(&secrets).into_iter().map(|(path, _)| path));
        merge(&mut plain, secrets);
        plain
    }

    /// Applies a preview's values as the strongest layer.
    pub fn override_with(&mut self, values: &Value) {
        override_with(&mut self.all, values);
        override_with(&mut self.stated, values);
        self.owned = restricted(&self.all, &self.owned);
    }

    /// Returns the parameters that the service's defaults define.
    pub(super) fn defined(&self) -> BTreeSet<Path> {
        leaves(&self.owned).into_iter().map(|(path, _)| path).collect()
    }

    /// Returns a parameter that Towpath itself reads, and that no other service can set.
    pub fn setting(&self, name: &str) -> Option<String> {
        text(&self.all[name])
    }

    /// Returns the replicas of one definition. A bare number counts only if the service's own folders set it, since
    /// elsewhere it is probably meant for charts.
    pub fn replicas(&self, definition: &str) -> Option<&Value> {
        let bare = self.stated.get("replicas").filter(|replicas| !replicas.is_object());
        self.all["replicas"].get(definition).or(bare).filter(|replicas| !replicas.is_null())
    }
}

fn read_defaults(source: &SourceFile, altered_values: &mut Vec<AlteredValue>) -> Result<Value> {
    let file = source.text()?;
    let Some(root) = file.lenient_document(&mut Vec::new())? else { return Ok(Value::Null) };
    let is_ignored_key = |name: &str| matches!(name, "versions" | "sources" | "url" | "sops");
    let expected_map = |node| {
        Problem::new("expected a map")
            .at(file.locate(node))
            .hint("write the parameters as `key: value` under `configs:`")
    };
    if !root.is_map() {
        return Err(expected_map(&root));
    }
    for (key, value) in root.entries() {
        let name = key.as_typed().unwrap_or("");
        if !SECTIONS.contains(&name) && !is_ignored_key(name) {
            let hint = nearest(name, SECTIONS)
                .map_or("parameters go under `configs:`".to_owned(), |near| format!("did you mean `{near}`?"));
            return Err(Problem::new(format!("unknown key `{name}`")).at(file.locate(key)).hint(hint));
        } else if !is_ignored_key(name) && !value.is_map() && !value.to_json().is_null() {
            return Err(expected_map(value));
        }
    }
    altered_values.extend(AlteredValue::all_in(&file, std::slice::from_ref(&root), &SECTIONS));
    let mut sections = root.to_json();
    encrypted::strip_metadata(&mut sections);
    Ok(sections)
}

/// Merges `stronger` into `values`. As in Helm, a `null` removes its key.
pub(super) fn override_with(values: &mut Value, stronger: &Value) {
    let Value::Object(stronger) = stronger else {
        *values = stronger.clone();
        return;
    };
    if !values.is_object() {
        *values = json!({});
    }
    for (key, value) in stronger {
        if value.is_null()
            && let Some(values) = values.as_object_mut()
        {
            values.remove(key);
        } else {
            override_with(&mut values[key], value);
        }
    }
}

/// Returns the part of `values` that `shape` has keys for. An empty map in `shape` takes all that is below it.
fn restricted(values: &Value, shape: &Value) -> Value {
    match (values, shape) {
        (Value::Object(values), Value::Object(shape)) => {
            let part = |value: &Value, shape: &Value| {
                if shape.as_object().is_some_and(Map::is_empty) { value.clone() } else { restricted(value, shape) }
            };
            shape.iter().filter_map(|(key, shape)| Some((key.clone(), part(values.get(key)?, shape)))).collect()
        }
        _ => values.clone(),
    }
}

/// Returns every value that is not a map with keys, each with its path.
pub(super) fn leaves(values: &Value) -> Vec<(Path, &Value)> {
    let of_entry = |(key, value): (&String, _)| match leaves(value) {
        inner if inner.is_empty() => vec![(vec![key.clone()], value)],
        inner => inner.into_iter().map(|(path, leaf)| ([vec![key.clone()], path].concat(), leaf)).collect(),
    };
    values.entries("").flat_map(of_entry).collect()
}

pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
