//! A module's outputs, and the Secret that holds them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use towpath_core::object::{self, Object, each_string};
use towpath_core::redact::Redactor;

/// Says which of the Secret's keys are sensitive, and which hold JSON.
const KINDS_ANNOTATION: &str = "towpath.dev/outputs";

/// A module's outputs, in the form in which `terraform output -json` prints them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outputs(pub BTreeMap<String, Output>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    #[serde(default)]
    pub value: Value,
    #[serde(default)]
    pub sensitive: bool,
}

impl Output {
    pub fn text(&self) -> String {
        self.value.to_text()
    }
}

impl Outputs {
    pub fn secret_name(state: &str) -> String {
        format!("{state}-outputs")
    }

    pub fn public(&self) -> BTreeMap<String, String> {
        self.0
            .iter()
            .filter(|(_, output)| !output.sensitive)
            .map(|(name, output)| (name.clone(), output.text()))
            .collect()
    }

    pub fn to_secret(&self, namespace: &str, name: &str) -> Value {
        let mut secret = object::secret(namespace, name, self.0.iter().map(|(name, output)| (name, output.text())));
        let names = |is: fn(&Output) -> bool| {
            self.0.iter().filter(|(_, output)| is(output)).map(|(name, _)| name).collect::<Vec<_>>()
        };
        let kinds =
            json!({"sensitive": names(|output| output.sensitive), "json": names(|output| !output.value.is_string())});
        secret.set_metadata("annotations", KINDS_ANNOTATION, &kinds.to_string());
        secret
    }

    /// Reads the outputs back from their Secret. Returns `None` for any other Secret.
    pub fn of_secret(secret: &Value) -> Option<Self> {
        let kinds: Value = serde_json::from_str(secret.annotation(KINDS_ANNOTATION)?).ok()?;
        let output = |(name, bytes): (String, Vec<u8>)| {
            let is = |kind: &str| kinds.items(kind).contains(&name.as_str().into());
            let parsed = if is("/json") { serde_json::from_slice(&bytes).ok() } else { None };
            let output = Output {
                value: parsed.unwrap_or_else(|| String::from_utf8_lossy(&bytes).into()),
                sensitive: is("/sensitive"),
            };
            (name, output)
        };
        Some(Self(secret.secret_data().into_iter().map(output).collect()))
    }

    /// Adds a placeholder for each of `names` that has no output yet.
    pub fn add_stand_ins(&mut self, names: Vec<String>) {
        for name in names {
            self.0.entry(name).or_insert_with(|| Output { value: "known-after-apply".into(), sensitive: false });
        }
    }

    /// Makes the redactor mask the sensitive outputs.
    pub fn teach(&self, redactor: &mut Redactor) {
        for output in self.0.values().filter(|output| output.sensitive) {
            each_string(&output.value, &mut |text| redactor.learn_lines(text));
        }
    }
}
