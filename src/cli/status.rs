//! The `status` command, which prints a table of each service's state in each stage.

use std::collections::BTreeMap;

use anstyle::Style;
use clap::Args;
use serde_json::json;

use super::args::{Global, ScopeFlags};
use super::output::{self, BOLD, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use super::{Exit, Outcome, plan, table};
use towpath_controllers::{self as controllers, Overview};
use towpath_crds::{HealthState, SyncState};
use towpath_engine::status::{self, ProjectStatus, ServiceStatus};

/// Show each service in each stage: its version, sync and health, and why anything is not well
#[derive(Args)]
#[command(after_help = "Example:\n  towpath status --stage production")]
pub struct Status {
    #[command(flatten)]
    filter: ScopeFlags,
}

impl Status {
    pub async fn run(self, global: &Global) -> Outcome {
        let home = global.home().await?;
        let projects =
            status::read(&home, self.filter.project.as_deref(), &self.filter.scope(), global.allow_exec_plugins)
                .await?;
        let is_narrowed = self.filter.stage.is_some() || self.filter.service.is_some();
        let overview = if is_narrowed { Ok(Overview::default()) } else { controllers::overview(&home).await };
        let overview = overview.inspect_err(|problem| tracing::warn!("{problem}")).unwrap_or_default();
        if global.is_json() {
            output::json(
                &json!({"projects": projects, "pools": overview.pools, "terraformStates": overview.terraform_states}),
            );
        } else if projects.is_empty() && overview.pools.is_empty() && overview.terraform_states.is_empty() {
            output::line("Towpath manages nothing on this cluster yet. Start with `towpath sync` or `towpath serve`.");
        } else {
            for (index, project) in projects.iter().enumerate() {
                output::raw(if index == 0 { "" } else { "\n" });
                print(project);
            }
            print_overview(&overview);
        }
        Ok(Exit::Success)
    }
}

fn is_synced_and_healthy(service: &ServiceStatus) -> bool {
    service.sync == SyncState::Synced && service.health == HealthState::Healthy
}

fn style(service: &ServiceStatus) -> Style {
    match (service.sync, service.health) {
        (SyncState::Failed | SyncState::Unreachable, _) | (_, HealthState::Degraded) => RED,
        _ if is_synced_and_healthy(service) => GREEN,
        _ => YELLOW,
    }
}

fn cell(service: &ServiceStatus) -> (Style, String) {
    // The service was removed, and only a Secret is left. The lines below the table name that Secret.
    if is_synced_and_healthy(service)
        && service.version.is_empty()
        && service.wanted_version.is_empty()
        && !service.message.is_empty()
    {
        return (DIM, "removed".to_owned());
    }
    let version = match (service.version.as_str(), service.wanted_version.as_str()) {
        (live, wanted) if live == wanted || wanted.is_empty() => live.to_owned(),
        (live, wanted) => format!("{live}->{wanted}"),
    };
    (style(service), format!("{version} {} {}", service.sync, service.health).trim_start().to_owned())
}

fn print(project: &ProjectStatus) {
    let commit = project.commit.as_ref().map(|commit| format!(" at {commit:.10}")).unwrap_or_default();
    let server = if project.is_served { "served" } else { "no server running" };
    output::line(format!("{}{commit} ({server})", paint(BOLD, format!("Project {}", project.project))));
    if let Some(problem) = &project.problem {
        output::line(paint(RED, format!("The server stays at that commit: {problem}")));
    }
    let mut rows: BTreeMap<&str, BTreeMap<&str, &ServiceStatus>> = BTreeMap::new();
    for service in project.services.iter().filter(|service| {
        !service.departed
            && !service.stage.is_empty()
            && (!service.service.is_empty() || !is_synced_and_healthy(service))
    }) {
        let name = output::row_name(&service.stage, &service.service);
        rows.entry(name).or_default().insert(&service.stage, service);
    }
    let titles = std::iter::once("SERVICE".to_owned()).chain(project.stages.iter().map(|stage| stage.to_uppercase()));
    let rows = rows.into_iter().map(|(name, stages)| {
        let cell_in =
            |stage: &String| stages.get(stage.as_str()).map_or((DIM, "-".to_owned()), |service| cell(service));
        std::iter::once((PLAIN, name.to_owned())).chain(project.stages.iter().map(cell_in)).collect()
    });
    table::print(titles.map(|title| (BOLD, title)).collect(), rows);

    let explained = project.services.iter().filter(|service| {
        !service.message.is_empty() && !matches!(service.sync, SyncState::Held | SyncState::Suspended)
    });
    let place = |service: &ServiceStatus| {
        format!("{}{}", service.id(), if service.departed { " (on its old cluster)" } else { "" })
    };
    let mut reasons: Vec<String> = explained
        .map(|service| format!("{}: {}", paint(style(service), place(service)), paint(PLAIN, &service.message)))
        .collect();
    reasons.extend(project.suspensions.iter().map(|suspension| paint(YELLOW, suspension)));
    let mut holds = status::holds_by_id(&project.services);
    let next = if project.is_served { "the server is carrying it out" } else { "`towpath sync` carries it out" };
    for id in &project.confirmed {
        if holds.remove(id).is_some() {
            reasons.push(format!("Hold {id} is confirmed: {next}"));
        }
    }
    if !reasons.is_empty() || !holds.is_empty() {
        output::line("");
    }
    for line in &reasons {
        output::line(line);
    }
    plan::print_holds(&holds);
}

fn print_overview(overview: &Overview) {
    let pools = overview.pools.iter().map(|pool| {
        let available = format!("{}/{}", pool.available, pool.minimum_available);
        let existing = format!("{}/{}", pool.existing, pool.maximum);
        vec![
            format!("{}/{}", pool.namespace, pool.name),
            available,
            pool.assigned.to_string(),
            existing,
            pool.waiting.to_string(),
            pool.message.clone(),
        ]
    });
    print_table(&["POOL", "AVAILABLE", "ASSIGNED", "EXISTING", "WAITING", ""], pools.collect());
    let states = overview.terraform_states.iter().map(|state| {
        vec![
            format!("{}/{}", state.namespace, state.name),
            format!("{:?}", state.status),
            state.resources.to_string(),
            state.message.clone(),
        ]
    });
    print_table(&["TERRAFORM STATE", "STATUS", "RESOURCES", ""], states.collect());
}

fn print_table(titles: &[&str], rows: Vec<Vec<String>>) {
    if !rows.is_empty() {
        let rows = rows.into_iter().map(|row| row.into_iter().map(|cell| (PLAIN, cell)).collect());
        output::line("");
        table::print(table::header(titles), rows);
    }
}
