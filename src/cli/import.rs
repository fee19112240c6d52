//! The `import` command and its report. The conversion itself is in `crate::import`.

use std::collections::BTreeMap;

use clap::{Args, Subcommand};

use super::args::{Global, Repository, SigningKey};
use super::output::{self, BOLD, CYAN, DIM, GREEN, PLAIN, paint};
use super::{Exit, Outcome, environment, table};
use crate::import::{self, Leftover, Options, Report};
use towpath_config as config;
use towpath_core::wording::{count, list};
use towpath_git::CONFIG_FOLDER;

/// Convert another tool's repository, with no cluster
#[derive(Subcommand)]
#[command(after_help = "Example:\n  towpath import keptn --dry-run")]
pub enum Import {
    Keptn(Keptn),
}

/// Turn a repository that Keptn kept into a .keptn folder, and prove that each stage renders the same
///
/// It reads a branch for each stage, or .keptn-stages, and leaves those as they are. In a folder it commits and tags;
/// to a URL it also pushes.
#[derive(Args)]
#[command(after_help = "Example:\n  towpath import keptn --dry-run")]
pub struct Keptn {
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    key: SigningKey,
    /// The project's name [default: the one in Keptn's metadata.yaml]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    project: Option<String>,
    /// Prove and report, but write nothing
    #[arg(long)]
    dry_run: bool,
}

fn parse_name(name: &str) -> Result<String, String> {
    config::check_label(name, "project name").map(|()| name.to_owned()).map_err(|problem| problem.to_string())
}

impl Import {
    pub async fn run(self, global: &Global) -> Outcome {
        let Self::Keptn(Keptn { repository, key, project, dry_run }) = self;
        let origin = key.bind(repository.origin());
        let is_local = origin.folder().is_some();
        let report =
            import::from_keptn(origin, &environment::renderer(), Options { project, is_dry_run: dry_run }).await?;
        if global.is_json() {
            output::json(&report);
        } else {
            print_findings(&report);
            print_summary(&report, is_local);
        }
        report.unfinished.map_or(Ok(Exit::Success), |problem| Err(problem.into()))
    }
}

fn print_findings(report: &Report) {
    if !report.proved.is_empty() {
        let header = ["STAGE", "SERVICE", "VERSION", "RELEASE", "RENDERS"].map(|title| (DIM, title.to_owned()));
        let rows = report.proved.iter().map(|proved| {
            vec![
                (PLAIN, proved.stage.clone()),
                (BOLD, proved.service.clone()),
                (CYAN, proved.version.clone()),
                (PLAIN, proved.release.clone()),
                (GREEN, format!("the same {}", count(proved.objects, "object"))),
            ]
        });
        table::print(header.to_vec(), rows);
        output::line("");
    }
    if report.dry_run && !report.files.is_empty() {
        output::line(paint(BOLD, "Files:"));
        for path in &report.files {
            output::line(format!("  {}", paint(PLAIN, path)));
        }
        output::line("");
    }
    if !report.not_carried.is_empty() {
        let mut by_reason: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for Leftover { branch, path, reason } in &report.not_carried {
            by_reason.entry(reason).or_default().push(format!("{branch}:{path}"));
        }
        output::line(paint(BOLD, "Not carried:"));
        for (reason, places) in by_reason {
            for place in &places {
                output::line(format!("  {}", paint(CYAN, place)));
            }
            output::line(format!("    {reason}\n"));
        }
    }
    for problem in &report.warnings {
        output::stderr_line(output::format_problem(problem) + "\n");
    }
}

fn print_summary(report: &Report, is_local: bool) {
    let Report { project, branch, files, tags, .. } = report;
    let commit = report.commit.as_deref().unwrap_or("");
    let size = format!("{} in {CONFIG_FOLDER} on {branch}", count(files.len(), "file"));
    let say = |text: String| output::line(paint(PLAIN, text));
    if report.resumed && report.dry_run {
        say(format!("Would finish the import of {project}, at {commit:.10}. Nothing is written."));
    } else if report.resumed {
        say(format!("Finished the import of {project}, at {commit:.10}."));
    } else if report.dry_run {
        say(format!("Would import {project}: {size}. Nothing is written."));
    } else {
        say(format!("Imported {project}: {size}, as {commit:.10}."));
    }
    if report.unfinished.is_some() {
        return;
    }
    if !tags.is_empty() {
        say(format!("Tags: {}.", list(tags, 8)));
    }
    if !report.dry_run {
        let push = if is_local { format!("`git push --atomic --tags origin {branch}`, ") } else { String::new() };
        say(format!("Next: {push}`towpath plan` to see what it adopts, and stop Keptn before you sync."));
    }
}
