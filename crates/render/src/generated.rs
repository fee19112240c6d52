//! Finds what a chart makes anew each time, such as a random password, by comparing renders.

use serde_json::Value;

use super::Declared;
use towpath_core::object::{Object, escape_segment};
use towpath_core::problem::Problem;
use towpath_core::wording::list;

/// Further renders of the same chart with the same values.
pub struct Probes {
    pub first: Vec<Declared>,
    pub causes: Causes,
}

/// Why the first probe may differ from the real render.
pub enum Causes {
    /// The chart calls a random function, and does not read the clock.
    Randomness,
    /// The chart reads the clock, and calls no random function.
    Clock,
    /// A second probe, made for the same time as the first, differs from the first only by chance.
    Both { at_the_same_time: Vec<Declared> },
}

impl Probes {
    /// Returns the pointers to those of the object's generated values that depend on nothing random.
    fn clock_values(&self, index: usize, object: &Declared) -> Vec<String> {
        // A password may be made from the time, and must never be renewed.
        if object.value.group_kind().is_secret() {
            return Vec::new();
        }
        match &self.causes {
            Causes::Randomness => Vec::new(),
            Causes::Clock => object.generated.clone(),
            Causes::Both { at_the_same_time } => {
                let Some(one) = self.first.get(index) else { return Vec::new() };
                let Some(other) = at_the_same_time.get(index) else { return Vec::new() };
                let is_steady = |pointer: &&String| one.value.at(pointer) == other.value.at(pointer);
                object.generated.iter().filter(is_steady).cloned().collect()
            }
        }
    }
}

/// Marks the generated values in `objects`, and warns of each object that has random ones or a generated name.
pub fn mark(objects: &mut [Declared], probes: &Probes) -> Vec<Problem> {
    let mut warnings = Vec::new();
    for (index, (object, other)) in objects.iter_mut().zip(&probes.first).enumerate() {
        if is_test(&object.value) {
            continue;
        }
        differences(&object.value, &other.value, String::new(), &mut object.generated);
        object.from_clock = probes.clock_values(index, object);
        let id = object.value.id();
        let has_generated_name = id != other.value.id();
        if has_generated_name && super::hooks::is_hook(&object.value) {
            give_hook_a_fixed_name(object, &id.name);
            continue;
        }
        let random: Vec<String> = object.random_values().cloned().collect();
        let warning = if has_generated_name {
            Problem::warning(format!("the name of a {} differs in every render, so each change replaces it", id.kind))
                .hint("give it a fixed name")
        } else if !random.is_empty() {
            Problem::warning(format!("{id} differs in every render, at {}", list(random.as_slice(), 4)))
                .hint("Towpath keeps what is live there, whatever else changes; to control it, set it in the values")
        } else {
            continue;
        };
        warnings.push(warning.at(object.location()));
    }
    warnings
}

/// A hook is recognised by its name while it runs, so the name must be the same in every render.
fn give_hook_a_fixed_name(hook: &mut Declared, generated_name: &str) {
    let template = hook.location().file;
    let template_stem = template.rsplit('/').next().unwrap_or("").split('.').next().unwrap_or("");
    let prefix = generated_name.rsplit_once('-').map_or(template_stem, |(prefix, _)| prefix);
    hook.value.set("/metadata/name", format!("{prefix}-hook").into());
    hook.generated.clear();
}

fn is_test(object: &Value) -> bool {
    object.annotation("helm.sh/hook").is_some_and(|hook| hook.starts_with("test"))
}

/// Adds to `found` a JSON pointer to each place where the two values differ. Both values are at `pointer`.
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
