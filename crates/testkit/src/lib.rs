//! What the tests of several crates share: skipping a test so that it is noticed, and finding the corpus of real files.
//!
//! This file is the whole crate. The helpers that run the `towpath` command are in `tests/integration/support`.

#![allow(clippy::unwrap_used, clippy::explicit_write, reason = "these helpers run only in tests")]

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};

/// Reports that the running test cannot run here. The caller then returns.
///
/// In CI it fails the test instead. `scripts/test` collects the reports in the file `TOWPATH_TEST_SKIPS`, and counts
/// them at its end.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "a test must not be skipped in CI, but {reason}");
    let line = format!("{}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    if let Some(path) = std::env::var_os("TOWPATH_TEST_SKIPS") {
        let mut file = OpenOptions::new().create(true).append(true).open(path).unwrap();
        file.write_all(line.as_bytes()).unwrap();
    } else {
        // The test runner hides what `eprintln!` prints for a test that passes.
        write!(std::io::stderr(), "skipped {line}").unwrap();
    }
}

/// Returns a folder of the corpus, which lies beside the checkout. If it is not there, the test is skipped.
pub fn corpus(path: &str) -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/corpus").join(path);
    if !folder.exists() {
        skip("there is no corpus at ../shared/corpus");
        return None;
    }
    Some(folder)
}

/// Returns whether the program is on the `PATH`. If it is not, the test is skipped.
pub fn has_program(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_there = std::env::split_paths(&path).any(|folder| folder.join(name).is_file());
    if !is_there {
        skip(&format!("{name} is not installed"));
    }
    is_there
}
