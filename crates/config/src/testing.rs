//! Builds small repositories for this crate's unit tests.

use towpath_git::{Edits, Entry, Origin, Snapshot};

/// A shipyard with the one stage `dev`, as a path and its content.
pub const SHIPYARD: (&str, &str) =
    (".keptn/shipyard.yaml", "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: p}\nspec: {stages: [{name: dev}]}");

/// Returns a snapshot that holds exactly these files, each given as a path and its content.
pub fn snapshot_of(files: &[(&str, &str)]) -> Snapshot {
    let mut edits = Edits::default();
    for (path, content) in files {
        edits.put(*path, Entry::of_content(content.as_bytes(), false));
    }
    let folder = tempfile::tempdir().unwrap();
    let empty = Origin::new(folder.path().to_str().unwrap(), None, folder.path()).snapshot().unwrap();
    empty.edited(&edits).unwrap()
}
