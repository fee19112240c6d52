//! The `validate` command, which checks a repository or a bundle without a cluster.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::args::{Global, Repository, ScopeFlags};
use super::target::{holds_a_bundle, read_bundle};
use super::{Exit, Outcome, environment, output};
use towpath_core::wording::count;
use towpath_engine as engine;
use towpath_io::threads::blocking;

/// Check the repository and render every service, with no cluster; or check a bundle of script targets
#[derive(Args)]
#[command(after_help = "Example:\n  towpath validate --strict")]
pub struct Validate {
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    filter: ScopeFlags,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
}

impl Validate {
    pub async fn run(self, global: &Global) -> Outcome {
        let place = PathBuf::from(&self.repository.repo);
        let read_if_bundle = move || if holds_a_bundle(&place) { read_bundle(&[place]).map(Some) } else { Ok(None) };
        let bundle = blocking(read_if_bundle).await??;
        let loaded = match bundle {
            Some(bundle) => Err(bundle.problems(&bundle.chart_files())),
            None => engine::load_for_checking(&self.repository.origin()).await,
        };
        let (project, problems) = match loaded.and_then(|project| self.filter.accept(project)) {
            Ok(project) => {
                engine::check_scope(&project, &[], &self.filter.scope())?;
                let problems =
                    engine::offline::validate(&environment::renderer(), project.clone(), &self.filter.scope()).await?;
                (Some(project), problems)
            }
            Err(problems) => (None, problems),
        };
        let errors = problems.iter().filter(|problem| problem.is_error()).count();
        let has_failed = errors > 0 || (self.strict && !problems.is_empty());
        if global.is_json() {
            let name = project.as_ref().map(|project| &project.name);
            output::json(&json!({"valid": !has_failed, "project": name, "problems": problems}));
            return Ok(Exit::failure_if(has_failed));
        }
        for problem in &problems {
            output::stderr_line(output::format_problem(problem) + "\n");
        }
        let warnings = count(problems.len() - errors, "warning");
        output::line(match project {
            Some(project) if !has_failed => {
                let size =
                    format!("{}, {}", count(project.stages.len(), "stage"), count(project.services.len(), "service"));
                format!(
                    "Project {} is valid: {size}{}.",
                    project.name,
                    if problems.is_empty() { String::new() } else { format!(", {warnings}") }
                )
            }
            _ => format!("{}, {warnings}.", count(errors, "error")),
        });
        Ok(Exit::failure_if(has_failed))
    }
}
