//! The `render` command, which prints the stages' objects without a cluster.

use clap::Args;
use serde_json::json;

use super::args::{Global, Repository, ScopeFlags};
use super::{Exit, Outcome, environment, output};
use towpath_core::yaml;
use towpath_engine::{self as engine, offline};
use towpath_render::ConfigFile;

/// Print the objects and hooks that the stages consist of, Secrets included, with no cluster
#[derive(Args)]
#[command(after_help = "Example:\n  towpath render --stage production --service carts")]
pub struct Render {
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    filter: ScopeFlags,
    /// Print the config files of service definitions instead, as their containers get them but with secrets masked
    #[arg(long)]
    files: bool,
}

impl Render {
    pub async fn run(self, global: &Global) -> Outcome {
        let project = self.repository.load(&self.filter).await?;
        engine::check_scope(&project, &[], &self.filter.scope())?;
        let renders = offline::render(&environment::renderer(), &project, &self.filter.scope()).await;
        if self.files {
            print_files(&renders, global);
            return Ok(report_failures(&renders));
        }
        let objects = renders.iter().flat_map(|(placement, rendered)| {
            rendered.iter().flat_map(|rendered| rendered.all()).map(move |object| (placement, &object.value))
        });
        if global.is_json() {
            let items: Vec<_> = objects.map(|(_, object)| object).collect();
            output::json(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
        } else {
            for (placement, object) in objects {
                output::raw(&format!("---\n# {}\n{}", placement.id, yaml::to_string(object)));
            }
        }
        Ok(report_failures(&renders))
    }
}

fn print_files(renders: &[offline::Render], global: &Global) {
    let files = renders.iter().flat_map(|(placement, rendered)| {
        rendered.iter().flat_map(|rendered| &rendered.files).map(move |file| (&placement.id, file))
    });
    if global.is_json() {
        let described = files.map(|(id, file)| {
            let mut described = json!(file);
            described["stage"] = json!(id.stage);
            described["service"] = json!(id.service);
            described
        });
        return output::json(&json!({"files": described.collect::<Vec<_>>()}));
    }
    for (id, ConfigFile { definition, role, path, mode, user, content }) in files {
        let role = if role == definition { role.clone() } else { format!("{definition}/{role}") };
        let owner = user.as_ref().map(|user| format!(", {user}")).unwrap_or_default();
        let end = if content.ends_with('\n') { "" } else { "\n" };
        output::raw(&format!("==> {id}: {role}: {path} ({mode}{owner}) <==\n{content}{end}\n"));
    }
}

pub fn report_failures(renders: &[offline::Render]) -> Exit {
    let unread = renders.iter().flat_map(|(_, rendered)| rendered).flat_map(|rendered| &rendered.unread);
    for problem in unread.collect::<std::collections::BTreeSet<_>>() {
        output::problem(problem);
    }
    let failures = renders.iter().filter_map(|(placement, rendered)| Some((&placement.id, rendered.as_ref().err()?)));
    output::problems_by_service(
        failures.clone().flat_map(|(id, problems)| problems.iter().map(|problem| (id.clone(), problem))),
    );
    Exit::failure_if(failures.count() > 0)
}
