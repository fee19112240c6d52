//! The example values that a bundle offers, and a service's choice among them.

use std::collections::BTreeSet;

use super::TargetBundle;
use crate::view::child;
use crate::{SourceFile, yaml_stem};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{list, suggest};

const EXAMPLE_KINDS: [&str; 2] = ["overlapped", "subset"];

impl TargetBundle {
    /// Each with its kind and its name.
    pub fn examples(&self) -> Vec<(&'static str, &str, &SourceFile)> {
        let of_kind = |kind: &'static str| {
            let files = self.below(&child(&self.root, &format!("example-values/{kind}")));
            files.filter_map(move |(name, file)| {
                Some((kind, yaml_stem(name).filter(|name| !name.starts_with('.') && !name.contains('/'))?, file))
            })
        };
        EXAMPLE_KINDS.into_iter().flat_map(of_kind).collect()
    }

    /// As `NAME.yaml`, for the values folder.
    pub fn example_values(&self, names: &[String]) -> Result<Vec<SourceFile>> {
        let (examples, mut exclusive, mut chosen) = (self.examples(), BTreeSet::new(), Vec::new());
        for name in names {
            let bare = yaml_stem(name).unwrap_or(name);
            let unknown = || {
                Problem::new(format!("there are no example values `{name:.100}`")).hint(suggest(
                    bare,
                    examples.iter().map(|found| found.1),
                    "examples",
                ))
            };
            let (kind, name, file) = examples
                .iter()
                .find(|(kind, name, _)| *name == bare || format!("{kind}/{name}") == bare)
                .ok_or_else(unknown)?;
            exclusive.extend((*kind == "overlapped").then_some(*name));
            chosen.push(SourceFile { path: format!("{name}.yaml"), blob: file.blob.clone() });
        }
        match exclusive.len() {
            0 | 1 => Ok(chosen),
            _ => Err(Problem::new(format!(
                "{} are all in overlapped/, and exclude each other",
                list(&Vec::from_iter(exclusive), 5)
            ))
            .hint("choose one of them")),
        }
    }
}
