//! The `doctor` command, which checks that Towpath has the programs and access that it needs.

use clap::Args;
use serde_json::json;

use super::args::{Global, Repository};
use super::output::{self, CYAN, GREEN, PLAIN, RED, YELLOW, paint};
use super::{Exit, Outcome, environment};
use towpath_core::problem::Problem;
use towpath_engine::doctor::{self, Check};

/// Check the programs, Git access, the clusters and Towpath's permissions there
#[derive(Args)]
#[command(after_help = "Example:\n  towpath doctor git@git.example.com:shop/config.git")]
pub struct Doctor {
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    runner: super::runner::Runner,
}

impl Doctor {
    pub async fn run(self, global: &Global) -> Outcome {
        let checks = doctor::examine(
            &environment::renderer(),
            &self.repository.origin(),
            &self.runner.terraform(global.home_options(), &environment::cache_folder()),
            &self.runner.workflows(&environment::state_folder(), global.allow_exec_plugins),
        )
        .await;
        let has_failed = checks.iter().flat_map(|check| &check.problem).any(Problem::is_error);
        if global.is_json() {
            output::json(&json!({"healthy": !has_failed, "checks": checks}));
        } else {
            for check in &checks {
                print(check);
            }
        }
        Ok(Exit::failure_if(has_failed))
    }
}

fn print(Check { name, detail, problem }: &Check) {
    let (mark, text) = match problem {
        None => (paint(GREEN, "ok  "), detail.clone().unwrap_or_default()),
        Some(problem) => {
            let mark = if problem.is_error() { paint(RED.bold(), "FAIL") } else { paint(YELLOW, "warn") };
            (mark, Problem { hint: None, ..problem.clone() }.to_string())
        }
    };
    output::line(format!("{mark}  {}", paint(PLAIN, format!("{name}: {text}"))));
    if let Some(problem) = problem
        && let Some(hint) = &problem.hint
    {
        output::line(format!("      {}: {}", paint(CYAN, "hint"), paint(PLAIN, hint)));
    }
}
