//! The `sync` command, which reconciles once and shows its progress.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::args::{Global, Repository, ScopeFlags};
use super::output::{self, BOLD, DIM, PLAIN, paint};
use super::runner::Runner;
use super::{Exit, Outcome, plan};
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::wording::count;
use towpath_crds::events::{Event, Verb};
use towpath_crds::{HealthState, SyncState};
use towpath_engine::{self as engine, Report, SyncOptions};
use towpath_io::threads::lock;
use towpath_plan::count_failures;

/// Make the cluster equal to the repository, once
#[derive(Args)]
#[command(after_help = "Example:\n  towpath sync --wait --timeout 10m")]
pub struct Sync {
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    filter: ScopeFlags,
    /// Wait until every service is healthy
    #[arg(long)]
    wait: bool,
    /// How long to wait for health, dependencies and hooks
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    runner: Runner,
}

struct Progress {
    /// The bar is hidden unless stderr is a terminal.
    bar: ProgressBar,
    awaits_health: bool,
    changes: Mutex<Vec<(ServiceId, Verb, ObjectId)>>,
}

impl Progress {
    fn new(awaits_health: bool) -> Self {
        let style = ProgressStyle::with_template("{spinner} [{bar:30}] {pos}/{len} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(0)
            .with_style(style.progress_chars("=> "))
            .with_finish(indicatif::ProgressFinish::AndClear);
        Self { bar, awaits_health, changes: Mutex::default() }
    }

    fn show(&self, event: Event) {
        match event {
            Event::Progress { done, total } => {
                self.bar.set_length(total as u64);
                self.bar.set_position(done as u64);
                self.bar.enable_steady_tick(Duration::from_millis(120));
            }
            Event::Stepped(_) | Event::Held { .. } => {}
            Event::Changed { service, verb, object, .. } => {
                let line = format!(
                    "{}: {} {}",
                    paint(PLAIN, &service),
                    paint(plan::mark(verb).0, verb.done()),
                    paint(PLAIN, &object)
                );
                self.bar.suspend(|| output::stderr_line(line));
                lock(&self.changes).push((service, verb, object));
            }
            Event::State { service, sync, health, message } => {
                let is_awaited = sync == SyncState::Waiting
                    || (self.awaits_health && sync == SyncState::Synced && health == HealthState::Degraded);
                if !self.bar.is_hidden() && !message.is_empty() {
                    self.bar.set_message(paint(PLAIN, format!("{service}: {message}")));
                } else if is_awaited {
                    output::stderr_line(paint(DIM, format!("{service}: {message}")));
                }
            }
        }
    }
}

impl Sync {
    pub async fn run(self, global: &Global, stop: CancellationToken) -> Outcome {
        let started = Instant::now();
        let progress = Arc::new(Progress::new(self.wait));
        let shown = progress.clone();
        let prepare =
            global.prepare(&self.repository, &self.filter, &self.runner, Arc::new(move |event| shown.show(event)));
        let Some((context, project)) = stop.run_until_cancelled(prepare).await.transpose()? else {
            return Ok(Exit::Failure);
        };
        for warning in &project.warnings {
            output::problem(warning);
        }
        let options = SyncOptions {
            scope: self.filter.scope(),
            awaits_health: self.wait,
            timeout: self.timeout,
            is_revision_named: self.repository.rev.is_some(),
        };
        let report = engine::sync(context, project.clone(), options, stop.cancelled()).await;
        progress.bar.finish_and_clear();
        let report = report?;

        let changes = lock(&progress.changes).clone();
        output::problems_by_service(report.problems.iter().map(|(id, problem)| (id.clone(), problem)));
        if global.is_json() {
            let change = |(id, verb, object): &(ServiceId, Verb, ObjectId)| {
                json!({
                    "stage": id.stage,
                    "service": id.service,
                    "action": verb,
                    "kind": object.kind.kind,
                    "namespace": object.namespace,
                    "name": object.name,
                })
            };
            output::json(&json!({
                "project": project.name,
                "commit": project.snapshot.head_id(),
                "succeeded": report.problems.is_empty(),
                "changes": changes.iter().map(change).collect::<Vec<_>>(),
                "services": report.services,
            }));
        } else {
            self.print(&report, changes.iter().map(|(_, verb, _)| *verb), started.elapsed());
        }
        Ok(Exit::failure_if(!report.problems.is_empty()))
    }

    fn print(&self, report: &Report, verbs: impl Iterator<Item = Verb>, took: Duration) {
        for (service, note) in &report.notes {
            output::stderr_line(paint(PLAIN, format!("{service}: {note}")));
        }
        let holds = engine::status::holds_by_id(&report.services);
        plan::print_holds(&holds);
        let mut totals: BTreeMap<Verb, usize> = BTreeMap::new();
        for verb in verbs {
            *totals.entry(verb).or_default() += 1;
        }
        let mut parts: Vec<String> = totals.iter().map(|(verb, number)| format!("{number} {}", verb.done())).collect();
        if parts.is_empty() {
            parts.push("no changes".to_owned());
        }
        let failed: BTreeSet<&ServiceId> = report.problems.iter().map(|(id, _)| id).collect();
        let suspended = report
            .services
            .iter()
            .filter(|service| service.sync == SyncState::Suspended && !service.service.is_empty())
            .count();
        if !holds.is_empty() {
            parts.push(count(holds.len(), "hold"));
        }
        if suspended > 0 {
            parts.push(format!("{} suspended", count(suspended, "service")));
        }
        parts.extend(count_failures(failed.iter().copied()));
        if self.wait && report.services.iter().all(|service| service.health == HealthState::Healthy) {
            parts.push("all healthy".to_owned());
        }
        let verdict = if failed.is_empty() { "Synced" } else { "Not fully synced" };
        output::line(paint(BOLD, format!("{verdict} in {:.1} s: {}.", took.as_secs_f32(), parts.join(", "))));
    }
}
