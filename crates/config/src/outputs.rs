//! How a service names the outputs of a Terraform service that it depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde_json::Value;

use towpath_core::object::{ServiceId, each_string};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;

const OPENING: &str = "${outputs.";

#[derive(Clone, Default)]
pub struct OutputUses {
    /// These are the dependencies whose outputs the service reads, by the names that it uses for them.
    pub sources: BTreeMap<String, ServiceId>,
    /// This maps the name of each Secret to make to the dependency whose outputs it holds.
    pub secrets: BTreeMap<String, String>,
}

/// A `${outputs.SERVICE.NAME}` in a text.
pub struct Reference<'a> {
    pub place: Range<usize>,
    pub service: &'a str,
    pub output: &'a str,
}

pub fn references(text: &str) -> impl Iterator<Item = Reference<'_>> {
    text.match_indices(OPENING).filter_map(|(start, _)| {
        let rest = &text[start + OPENING.len()..];
        let length = rest
            .find(|c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c))
            .filter(|end| rest[*end..].starts_with('}'))?;
        let (service, output) = rest[..length].rsplit_once('.').unwrap_or((&rest[..length], ""));
        Some(Reference { place: start..start + OPENING.len() + length + 1, service, output })
    })
}

impl OutputUses {
    pub(super) fn new<'a>(
        values: &Value,
        secrets: BTreeMap<String, String>,
        dependencies: impl Iterator<Item = &'a ServiceId> + Clone,
    ) -> Result<Self> {
        let mut names: BTreeSet<&str> = secrets.values().map(String::as_str).collect();
        each_string(values, &mut |text| names.extend(references(text).map(|reference| reference.service)));
        let source = |name: &str| {
            let found = dependencies.clone().find(|id| id.service == name || id.to_string() == name).ok_or_else(|| {
                let known = suggest(name, dependencies.clone().map(|id| id.service.as_str()), "dependencies");
                Problem::new(format!("it reads the outputs of `{name}`, which is not in its `dependsOn`"))
                    .hint(format!("add it there; {known}"))
            });
            Ok((name.to_owned(), found?.clone()))
        };
        Ok(Self { sources: names.into_iter().map(source).collect::<Result<_>>()?, secrets })
    }
}
