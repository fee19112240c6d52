//! Finds where a definition computes with a secret.
//!
//! A definition ends up in objects that anyone may read, so it gets only a placeholder for each secret. Computing with
//! that would change the placeholder and not the secret.

use std::collections::BTreeMap;

use super::parameters::Secret;
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::File;
use towpath_start::mentions::Mentions;
use towpath_start::workflow::placeholder;

const HINT: &str = "do that in one of its files, which are rendered in the container";

/// Refuses a secret that is put through a filter. In this simple case, the error can name the secret.
pub fn refuse_filtered_secrets(file: &File, secrets: &BTreeMap<String, Secret>) -> Result<()> {
    let filtered = Mentions::of(file.text()).filtered;
    let found = filtered.iter().find(|(path, _)| secrets.values().any(|secret| secret.path == *path));
    let Some((path, line)) = found else { return Ok(()) };
    let problem =
        Problem::new(format!("`{}` is secret, so a definition cannot put it through a filter", path.join(".")));
    Err(problem.at(file.line(*line)).hint(HINT))
}

/// Returns a second substitute for a secret. It has every printable character, so any operation that would change some
/// secret changes it.
pub fn decoy(key: &str) -> String {
    format!("Z{}{key}~Z", (' '..='~').collect::<String>())
}

/// Compares the output made with placeholders and the output made with decoys. It returns the first line on which they
/// differ by more than those substitutes.
pub fn first_difference(output: &str, mut decoyed: String, secrets: &BTreeMap<String, Secret>) -> Option<u32> {
    for key in secrets.keys() {
        let decoy = decoy(key);
        let placeholder = placeholder(key);
        // A map or a list prints as JSON.
        let escaped = decoy.replace('\\', "\\\\").replace('"', "\\\"");
        decoyed = decoyed.replace(&decoy, &placeholder).replace(&escaped, &placeholder);
    }
    let alike = output.lines().zip(decoyed.lines()).take_while(|(one, other)| one == other).count();
    (output != decoyed).then_some(alike as u32 + 1)
}

pub fn computes_with_secret() -> Problem {
    Problem::new("this computes with a secret, for which a definition has only a placeholder").hint(HINT)
}
