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

/// What is in the bundle, and what is in the working folder, less its artifacts.
async fn contents(scripts: &Scripts) -> Result<[Contents; 2]> {
    let bench = scripts.bench.clone();
    let of = |folder: &Path| {
        io::Result::Ok(read_folder(folder)?.into_iter().map(|file| (file.path, file.blob.digest)).collect::<Contents>())
    };
    let read = blocking(move || io::Result::Ok([of(&bench.bundle)?, of(&bench.work)?])).await?;
    let [bundle, mut work] = read.map_err(|error| {
        Problem::new(format!("cannot compare the folders: {error}")).hint("run it in an empty folder")
    })?;
    work.retain(|path, _| !path.split('/').take(2).any(|name| name == "artifacts"));
    Ok([bundle, work])
}

fn differences(one: &Contents, other: &Contents) -> Option<String> {
    let paths: BTreeSet<&String> =
        one.keys().chain(other.keys()).filter(|path| one.get(*path) != other.get(*path)).collect();
    (!paths.is_empty()).then(|| list(&Vec::from_iter(paths), 5))
}

/// `targets` has each with its scripts.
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
        for is_second in [false, true].into_iter().take(if name.starts_with("one-offs/") { 1 } else { 2 }) {
            let (failure, after) = (scripts.run(own).await?, contents(scripts).await?);
            if let Some(paths) =
                differences(&before[0], &after[0]).filter(|_| !std::mem::replace(&mut has_written, true))
            {
                report(format!("writes into the bundle: {paths}"), "have it write below the current folder only");
            }
            match (failure, differences(&before[1], &after[1])) {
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
        problems.iter().for_each(output::problem);
        output::line(match has_failed {
            true => format!("{}.", count(problems.len(), "problem")),
            false => format!("{} ran twice alike, and left the bundle as it was.", count(targets.len(), "target")),
        });
    }
    Ok(Exit::unless(has_failed))
}
