//! Which targets a bundle has, and which scripts each runs.

use std::collections::BTreeSet;

use super::{REQUIRED_TARGETS, TargetBundle};
use crate::SourceFile;
use crate::view::{child, parent};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;

impl TargetBundle {
    /// In byte order, each by its name in `files`. An empty file is how a downstream folder turns a script off.
    fn candidates(&self, folder: &str) -> Vec<(String, &SourceFile)> {
        let is_litter = |name: &str| ["~", ".bak", ".orig"].iter().any(|ending| name.ends_with(ending));
        let is_script = |name: &str, file: &SourceFile| {
            file.blob.is_executable || starts_like_a_script(&file.blob.bytes) || name.ends_with(".sh")
        };
        let folder = child(&self.root, folder);
        let found = self.below(&folder).filter(|(name, file)| {
            name.starts_with(|c: char| c.is_ascii_digit())
                && !name.contains('/')
                && !is_litter(name)
                && is_script(name, file)
        });
        found.map(|(name, file)| (child(&folder, name), file)).collect()
    }

    /// The usual ones first, in the order of a service's life, and then `one-offs/NAME`.
    pub fn targets(&self) -> Vec<String> {
        let folders: BTreeSet<&str> = self.below(&self.root).map(|(name, _)| parent(name)).collect();
        let one_offs = folders.into_iter().filter(|folder| parent(folder) == "one-offs");
        REQUIRED_TARGETS
            .into_iter()
            .chain(one_offs)
            .filter(|folder| !self.candidates(folder).is_empty())
            .map(str::to_owned)
            .collect()
    }

    /// A one-off is known with and without `one-offs/`.
    pub fn target(&self, name: &str) -> Result<String> {
        let (known, name) = (self.targets(), name.trim_end_matches('/'));
        [name.to_owned(), format!("one-offs/{name}")].into_iter().find(|folder| known.contains(folder)).ok_or_else(
            || {
                let names = known.iter().map(|folder| folder.trim_start_matches("one-offs/"));
                let hint = if known.is_empty() {
                    "a target is a folder of executables whose names start with a digit".to_owned()
                } else {
                    suggest(name, names, "targets")
                };
                Problem::new(format!("there is no target `{name:.100}`")).in_file(&self.origin).hint(hint)
            },
        )
    }

    /// By their names in `files`, whether they can run or not.
    pub fn listed_scripts(&self, folder: &str) -> Vec<(String, &SourceFile)> {
        self.candidates(folder).into_iter().filter(|(_, file)| !file.blob.bytes.is_empty()).collect()
    }

    /// If any cannot run, none does, since half a target would pass for a success.
    pub fn scripts(&self, target: &str) -> Result<Vec<String>, Vec<Problem>> {
        let scripts = self.listed_scripts(&self.target(target)?);
        let problems: Vec<Problem> = scripts.iter().filter_map(|(_, file)| why_it_cannot_run(file)).collect();
        if problems.is_empty() { Ok(scripts.into_iter().map(|(name, _)| name).collect()) } else { Err(problems) }
    }
}

pub fn starts_like_a_script(bytes: &[u8]) -> bool {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).starts_with(b"#!")
}

pub(super) fn why_it_cannot_run(file: &SourceFile) -> Option<Problem> {
    let bytes = &*file.blob.bytes;
    let first_line = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let (message, hint) = if !file.blob.is_executable {
        (
            "this script lacks its run bit",
            "run `chmod +x` on it (in Git, `git add --chmod=+x`), or start its name with no digit",
        )
    } else if bytes.starts_with("\u{feff}".as_bytes()) {
        ("this script starts with a byte order mark, which hides its `#!` line", "save it as UTF-8 without one")
    } else if first_line.ends_with(b"\r") && !first_line.contains(&0) {
        (
            "this script has CRLF line endings, which a shell takes for part of each command",
            "save it with LF, and add `*.sh text eol=lf` to .gitattributes",
        )
    } else {
        return None;
    };
    Some(Problem::new(message).in_file(&file.path).hint(hint))
}
