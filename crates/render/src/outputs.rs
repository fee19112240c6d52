//! Puts dependencies' outputs into a service's values and Secrets, and decrypted values in the place of their
//! ciphertext.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Environment;
use super::declared::{Declared, Provenance};
use towpath_config::{OutputUses, references};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_terraform::Outputs;

/// The outputs of a service's dependencies, by the name that the service uses for each dependency.
pub type KnownOutputs = BTreeMap<String, Outputs>;

impl Environment {
    /// Returns the value with its references filled in, and whether anything sensitive went into it. An output that is
    /// not known yet, as in `validate`, is replaced by a placeholder that names it.
    pub(super) fn fill(&self, value: &Value) -> Result<(Value, bool)> {
        let mut filled = value.clone();
        let mut is_sensitive = false;
        self.fill_in(&mut filled, &mut is_sensitive)?;
        Ok((filled, is_sensitive))
    }

    fn fill_in(&self, value: &mut Value, is_sensitive: &mut bool) -> Result<()> {
        let text = match value {
            Value::Array(items) => return items.iter_mut().try_for_each(|item| self.fill_in(item, is_sensitive)),
            Value::Object(map) => return map.values_mut().try_for_each(|item| self.fill_in(item, is_sensitive)),
            Value::String(text) => text.clone(),
            _ => return Ok(()),
        };
        if let Some(plain) = self.reading.value(&text) {
            *value = plain.clone();
            *is_sensitive = true;
            return Ok(());
        }
        let mut filled = String::new();
        let mut copied = 0;
        for reference in references(&text) {
            let service = reference.service;
            let name = reference.output;
            filled.push_str(&text[copied..reference.place.start]);
            copied = reference.place.end;
            let Some(outputs) = self.outputs.get(service) else {
                filled.push_str(&format!("output-{name}-of-{service}").replace(['_', '/'], "-"));
                continue;
            };
            let output = outputs.0.get(name).ok_or_else(|| {
                Problem::new(format!("{service} has no output `{name}`")).hint(suggest(
                    name,
                    outputs.0.keys().map(String::as_str),
                    "outputs",
                ))
            })?;
            *is_sensitive |= output.sensitive;
            // A reference that is the whole string keeps the output's type.
            if reference.place == (0..text.len()) {
                *value = output.value.clone();
                return Ok(());
            }
            filled.push_str(&output.text());
        }
        *value = (filled + &text[copied..]).into();
        Ok(())
    }

    /// The Secrets that `outputSecrets` asks for.
    pub(super) fn output_secrets(&self, uses: &OutputUses) -> Vec<Declared> {
        let secret = |(name, service): (&String, &String)| {
            let mut secret = self.outputs.get(service).cloned().unwrap_or_default().to_secret("", name);
            secret.remove("/metadata/annotations");
            Declared::new(secret, Provenance::Path(format!("the outputs of {service}")))
        };
        uses.secrets.iter().map(secret).collect()
    }
}
