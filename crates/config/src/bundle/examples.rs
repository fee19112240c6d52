//! Lists the example values that a bundle offers, and picks those that a service chooses.

use std::collections::BTreeSet;

use super::TargetBundle;
use crate::view::child;
use crate::{SourceFile, yaml_stem};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{list, suggest};

const EXAMPLE_KINDS: [&str; 2] = ["overlapped", "subset"];

impl TargetBundle {
    /// Lists the files of example values, each after its kind and its name.
    pub fn examples(&self) -> Vec<(&'static str, &str, &SourceFile)> {
        let of_kind = |kind: &'static str| {
            let files = self.below(&child(&self.root, &format!("example-values/{kind}")));
            files.filter_map(move |(name, file)| {
                Some((kind, yaml_stem(name).filter(|name| !name.starts_with('.') && !name.contains('/'))?, file))
            })
        };
        EXAMPLE_KINDS.into_iter().flat_map(of_kind).collect()
    }

    /// Returns the chosen examples as files called `NAME.yaml`, for the scripts' values folder.
    pub fn example_values(&self, names: &[String]) -> Result<Vec<SourceFile>> {
        let examples = self.examples();
        let mut exclusive = BTreeSet::new();
        let mut chosen = Vec::new();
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
            if *kind == "overlapped" {
                exclusive.insert(*name);
            }
            chosen.push(SourceFile { path: format!("{name}.yaml"), blob: file.blob.clone() });
        }
        if exclusive.len() > 1 {
            let names = list(&Vec::from_iter(exclusive), 5);
            let problem = Problem::new(format!("{names} are all in overlapped/, and exclude each other"));
            return Err(problem.hint("choose one of them"));
        }
        Ok(chosen)
    }
}
