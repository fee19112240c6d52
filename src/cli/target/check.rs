//! Runs each target twice, and finds those that break the specification's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use serde_json::json;

use super::folders::read_folder;
use super::scripts::Scripts;
use crate::cli::args::Global;
use crate::cli::{Exit, Outcome, output};
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{count, list};
use towpath_io::threads::blocking;

type Contents = BTreeMap<String, Digest>;

/// The digest of each file that a script could change, by its path.
struct Folders {
    bundle: Contents,
    /// The working folder, without its artifacts.
    work: Contents,
}

async fn contents(scripts: &Scripts) -> Result<Folders> {
    let workspace = scripts.workspace.clone();
    let of = |folder: &Path| {
        io::Result::Ok(read_folder(folder)?.into_iter().map(|file| (file.path, file.blob.digest)).collect::<Contents>())
    };
    let read = blocking(move || io::Result::Ok([of(&workspace.bundle)?, of(&workspace.work)?])).await?;
    let [bundle, mut work] = read.map_err(|error| {
        Problem::new(format!("cannot compare the folders: {error}")).hint("run it in an empty folder")
    })?;
    work.retain(|path, _| !path.split('/').take(2).any(|name| name == "artifacts"));
    Ok(Folders { bundle, work })
}

fn differences(one: &Contents, other: &Contents) -> Option<String> {
    let paths: BTreeSet<&String> =
        one.keys().chain(other.keys()).filter(|path| one.get(*path) != other.get(*path)).collect();
    if paths.is_empty() { None } else { Some(list(&Vec::from_iter(paths), 5)) }
}

/// Checks the targets, each of which is given as its name and its scripts.
pub async fn run(
    global: &Global,
    scripts: &mut Scripts,
    targets: &[(String, Vec<String>)],
    mut problems: Vec<Problem>,
) -> Outcome {
    let mut before = contents(scripts).await?;
    'targets: for (name, own) in targets {
        let mut report =
            |message: String, hint: &str| problems.push(Problem::new(format!("target {name} {message}")).hint(hint));
        let mut has_written = false;
        // A one-off need not be idempotent.
        let attempts = if name.starts_with("one-offs/") { 1 } else { 2 };
        for attempt in 1..=attempts {
            let is_second = attempt == 2;
            let failure = scripts.run(own).await?;
            let after = contents(scripts).await?;
            if !has_written && let Some(paths) = differences(&before.bundle, &after.bundle) {
                has_written = true;
                report(format!("writes into the bundle: {paths}"), "have it write below the current folder only");
            }
            match (failure, differences(&before.work, &after.work)) {
                (Some((_, exit)), _) if scripts.is_interrupted => return Ok(exit),
                (Some((script, exit)), _) if is_second => {
                    report(
                        format!("is not idempotent: the second time, {script} ended with exit code {}", exit.code()),
                        "have it pass where its work is done already",
                    );
                }
                (Some((script, exit)), _) => {
                    report(
                        format!("fails: {script} ended with exit code {}", exit.code()),
                        "mend that; the targets after it were not run",
                    );
                    break 'targets;
                }
                (None, Some(paths)) if is_second => report(
                    format!("is not idempotent: the second time, it changed {paths}"),
                    "keep what varies in artifacts/",
                ),
                _ => {}
            }
            before = after;
        }
    }
    let has_failed = problems.iter().any(Problem::is_error);
    if global.is_json() {
        output::json(&json!({"valid": !has_failed, "problems": problems}));
    } else {
        for problem in &problems {
            output::problem(problem);
        }
        output::line(if has_failed {
            format!("{}.", count(problems.len(), "problem"))
        } else {
            format!("{} ran twice alike, and left the bundle as it was.", count(targets.len(), "target"))
        });
    }
    Ok(Exit::failure_if(has_failed))
}
