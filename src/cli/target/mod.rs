//! The `target` command, which runs a bundle's scripts on this machine.

mod check;
mod folders;
mod scripts;

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use serde_json::json;

use self::folders::Workspace;
use self::scripts::Scripts;
use super::args::Global;
use super::output::{BOLD, PLAIN, paint};
use super::{Exit, Outcome, output};
use towpath_config::{REQUIRED_TARGETS, TargetBundle, chart_name, check_chart_name};
use towpath_core::problem::Problem;
use towpath_io::threads::blocking;

pub use folders::{holds_a_bundle, read_bundle};

/// Run a bundle's script targets in the current folder
#[derive(Args)]
#[command(
    after_help = "Examples:\n  towpath target configure install wait --from shop-1.2.0.tgz --from ./ours --values ha\n  towpath target --list --from ./targets"
)]
pub struct RunTargets {
    /// The targets or one-offs to run, in this order
    #[arg(value_name = "NAME", required_unless_present_any = ["list", "check"])]
    names: Vec<String>,
    /// A bundle, a chart that holds one, or that chart's archive; a later one overlays the earlier by file name
    #[arg(long, value_name = "DIR", required = true)]
    from: Vec<PathBuf>,
    /// Put these example values into the values folder first; at most one may be from overlapped/
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    values: Vec<String>,
    /// The folder for chart/ and values/ [default: the chart's name, else the bundle's]
    #[arg(long, value_name = "NAME")]
    chart_name: Option<String>,
    /// List the targets, their scripts and the example values
    #[arg(long, conflicts_with_all = ["names", "check"])]
    list: bool,
    /// Run each target twice, and report one that is not idempotent or writes into the bundle. With no NAME, that is
    /// all from chart to uninstall, in a temporary folder and against your current cluster
    #[arg(long)]
    check: bool,
}

impl RunTargets {
    pub async fn run(self, global: &Global) -> Outcome {
        let from = self.from.clone();
        let bundle = blocking(move || read_bundle(&from)).await??;
        if self.list {
            list(global, &bundle);
            return Ok(Exit::Success);
        }
        let chart = bundle.chart_files();
        let chart_name =
            self.chart_name.clone().or_else(|| chart_name(&chart)).unwrap_or_else(|| bundle.folder_name().to_owned());
        check_chart_name(&chart_name).map_err(|problem| problem.hint("pass --chart-name"))?;
        let is_whole_check = self.names.is_empty();
        let life_cycle = REQUIRED_TARGETS
            .iter()
            .filter(|name| is_whole_check && **name != "clobber" && (**name != "chart" || chart.is_empty()));
        let mut targets = Vec::new();
        for name in self.names.iter().map(String::as_str).chain(life_cycle.copied()) {
            targets.push((bundle.target(name)?, bundle.scripts(name)?));
        }
        let problems = if is_whole_check { bundle.problems(&chart) } else { Vec::new() };
        let needs_chart = targets.iter().all(|(name, _)| name != "chart")
            && targets.iter().any(|(name, _)| !["uninstall", "clobber"].contains(&name.as_str()));
        let name = chart_name.clone();
        let values = self.values;
        if !is_whole_check {
            for problem in bundle.strays() {
                output::problem(&problem);
            }
            let from = self.from;
            let name = name.clone();
            blocking(move || folders::refuse_building_in_a_source(&from, &name)).await??;
        }
        let workspace = Arc::new(
            blocking(move || Workspace::prepare(&bundle, &name, &values, needs_chart, is_whole_check)).await??,
        );
        let mut scripts = Scripts::new(workspace.clone(), chart_name, global.home_options().kubeconfig)?;
        if self.check {
            return check::run(global, &mut scripts, &targets, problems).await;
        }
        for (_, names) in &targets {
            if let Some((script, exit)) = scripts.run(names).await? {
                let problem = Problem::new(format!("{script} ended with exit code {}", exit.code()));
                output::problem(
                    &problem.hint("see its output above, and run the target again; no later script has run"),
                );
                return Ok(exit);
            }
        }
        Ok(Exit::Success)
    }
}

fn list(global: &Global, bundle: &TargetBundle) {
    let paths =
        |name: &str| bundle.listed_scripts(name).into_iter().map(|(_, file)| file.path.clone()).collect::<Vec<_>>();
    let targets: Vec<(String, Vec<String>)> =
        bundle.targets().into_iter().map(|name| (name.clone(), paths(&name))).collect();
    let examples = |wanted: &str| {
        bundle.examples().into_iter().filter(|(kind, ..)| *kind == wanted).map(|(_, name, _)| name).collect::<Vec<_>>()
    };
    if global.is_json() {
        let targets: Vec<_> = targets.iter().map(|(name, scripts)| json!({"name": name, "scripts": scripts})).collect();
        let values = json!({"overlapped": examples("overlapped"), "subset": examples("subset")});
        return output::json(&json!({"targets": targets, "exampleValues": values}));
    }
    for (name, scripts) in &targets {
        output::line(paint(BOLD, name));
        for script in scripts {
            output::line(paint(PLAIN, format!("  {script}")));
        }
    }
    for (kind, title) in [("overlapped", "Example values, at most one"), ("subset", "Example values, any")] {
        if !examples(kind).is_empty() {
            output::line(format!("{}: {}", paint(BOLD, title), paint(PLAIN, examples(kind).join(", "))));
        }
    }
}
