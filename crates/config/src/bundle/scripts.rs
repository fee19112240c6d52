//! Finds the targets of a bundle, and the scripts that each target runs.

use std::collections::BTreeSet;

use super::{REQUIRED_TARGETS, TargetBundle};
use crate::SourceFile;
use crate::view::{child, parent};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;

impl TargetBundle {
    /// Lists a folder's scripts in byte order, each after its key in `files`. That includes empty files, with which a
    /// downstream folder turns a script off.
    fn candidates(&self, folder: &str) -> Vec<(String, &SourceFile)> {
        let is_backup = |name: &str| ["~", ".bak", ".orig"].iter().any(|ending| name.ends_with(ending));
        let is_script = |name: &str, file: &SourceFile| {
            file.blob.is_executable || starts_like_a_script(&file.blob.bytes) || name.ends_with(".sh")
        };
        let folder = child(&self.root, folder);
        let found = self.below(&folder).filter(|(name, file)| {
            name.starts_with(|c: char| c.is_ascii_digit())
                && !name.contains('/')
                && !is_backup(name)
                && is_script(name, file)
        });
        found.map(|(name, file)| (child(&folder, name), file)).collect()
    }

    /// Lists the targets that have scripts: first the standard ones, in the order of a service's life, and then each
    /// `one-offs/NAME`.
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

    /// Returns the folder of a target. A one-off target can be named with or without `one-offs/`.
    pub fn target(&self, name: &str) -> Result<String> {
        let known = self.targets();
        let name = name.trim_end_matches('/');
        for folder in [name.to_owned(), format!("one-offs/{name}")] {
            if known.contains(&folder) {
                return Ok(folder);
            }
        }
        let hint = if known.is_empty() {
            "a target is a folder of executables whose names start with a digit".to_owned()
        } else {
            suggest(name, known.iter().map(|folder| folder.trim_start_matches("one-offs/")), "targets")
        };
        Err(Problem::new(format!("there is no target `{name:.100}`")).in_file(&self.origin).hint(hint))
    }

    /// Lists the scripts of a folder that are not turned off, each after its key in `files`, whether or not they can
    /// run.
    pub fn listed_scripts(&self, folder: &str) -> Vec<(String, &SourceFile)> {
        self.candidates(folder).into_iter().filter(|(_, file)| !file.blob.bytes.is_empty()).collect()
    }

    /// Returns the scripts to run for a target. If any cannot run, it fails, since half a target would pass for a
    /// success.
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
