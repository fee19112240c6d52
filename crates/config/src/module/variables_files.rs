//! Compares what two modules' own `.tfvars` files say about one variable.

use std::collections::BTreeSet;

use super::Module;
use super::hcl::Body;
use crate::{SourceFile, encrypted};
use towpath_core::digest::Digest;

impl Module {
    /// Returns whether the `.tfvars` files of both modules are known to give this variable the same value.
    pub fn sets_alike(&self, other: &Self, variable: &str) -> bool {
        self.settings_of(variable) == other.settings_of(variable)
    }

    fn settings_of(&self, variable: &str) -> Vec<(&str, Setting)> {
        let each = self.variables_files().map(|file| (file.path.as_str(), Setting::of(file, variable)));
        each.filter(|(_, setting)| *setting != Setting::Absent).collect()
    }
}

/// What one file says about one variable.
#[derive(PartialEq)]
enum Setting {
    Absent,
    /// The file is encrypted, so any change to it may be a change to the variable.
    Hidden(Digest),
    /// The lines that name the variable count too, in case Terraform reads the file otherwise than Towpath does.
    Written {
        values: Vec<Body>,
        lines: BTreeSet<String>,
    },
}

impl Setting {
    fn of(file: &SourceFile, variable: &str) -> Self {
        let text = String::from_utf8_lossy(&file.blob.bytes);
        if text.contains(encrypted::OPENING) {
            return Self::Hidden(file.blob.digest);
        }
        let items = Body::of_file(file).items().into_iter();
        let values: Vec<Body> = items.filter(|item| item.head == [variable]).map(|item| item.body).collect();
        let mut lines = BTreeSet::new();
        if !file.path.ends_with(".json") {
            let names_it = |line: &&str| {
                line.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c)).any(|word| word == variable)
            };
            lines.extend(text.lines().filter(names_it).map(str::to_owned));
        }
        if values.is_empty() && lines.is_empty() { Self::Absent } else { Self::Written { values, lines } }
    }
}
