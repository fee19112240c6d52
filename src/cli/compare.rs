//! The `compare` command, which renders two stages and shows how they differ.

use clap::Args;
use serde_json::json;

use super::args::{Global, Repository, ScopeFlags};
use super::output::{self, BOLD, CYAN, paint};
use super::{Outcome, environment, render};
use towpath_core::wording::count;
use towpath_engine::compare::{self, ServiceDifference};

/// Show the versions and objects that differ between two stages, with no cluster
#[derive(Args)]
#[command(after_help = "Example:\n  towpath compare dev production")]
pub struct Compare {
    /// The stage on the `-` side
    #[arg(value_name = "STAGE")]
    from: String,
    /// The stage on the `+` side
    #[arg(value_name = "STAGE")]
    to: String,
    #[command(flatten)]
    repository: Repository,
    /// Fail unless the repository is this project's
    #[arg(long, value_name = "NAME")]
    project: Option<String>,
    /// Only this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
}

impl Compare {
    pub async fn run(self, global: &Global) -> Outcome {
        let project = self.repository.load(&ScopeFlags::to_project(self.project.clone())).await?;
        let (differences, renders) =
            compare::stages(&environment::renderer(), &project, [&self.from, &self.to], self.service.clone()).await?;
        if global.is_json() {
            output::json(&json!({"from": self.from, "to": self.to, "services": differences}));
        } else {
            self.print(&differences);
        }
        Ok(render::report_failures(&renders))
    }

    fn print(&self, differences: &[ServiceDifference]) {
        for ServiceDifference { service, from, to, objects } in differences {
            let [from, to] = [from, to].map(|version| version.as_deref().unwrap_or("absent"));
            output::line(match service.as_str() {
                "" => paint(BOLD, output::row_name(&self.to, service)),
                _ => format!(
                    "{}  {}",
                    paint(BOLD, service),
                    paint(CYAN, format!("{from} in {}, {to} in {}", self.from, self.to))
                ),
            });
            for found in objects {
                output::line(format!("  {}\n{}", paint(BOLD, &found.object), output::diff(&found.diff, "    ")));
            }
        }
        let versions = differences.iter().filter(|difference| difference.from != difference.to).count();
        let objects: usize = differences.iter().map(|difference| difference.objects.len()).sum();
        output::line(if differences.is_empty() {
            format!("{} and {} are the same.", self.from, self.to)
        } else {
            format!(
                "{} and {} differ in {} and {}.",
                self.from,
                self.to,
                count(versions, "version"),
                count(objects, "object")
            )
        });
    }
}
