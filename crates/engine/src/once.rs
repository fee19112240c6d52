//! Runs the scheduler until its work is done, for the commands `plan` and `sync`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::scheduler::{Mode, Scheduler};
use super::status::ServiceStatus;
use super::{Context, Revision, install_for, prefetch, project_rename};
use crate::sync::Outcome;
use towpath_config::Project;
use towpath_controllers as controllers;
use towpath_controllers::{ControllerScope, workflow};
use towpath_core::digest::{HashKey, random_hex};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_crds::SyncState;
use towpath_kube::{Attempt, Holder, Lease, ProjectState, Record, Records, Resource, Scope, hash_key, stored_hash_key};
use towpath_plan::{ClusterCache, ServicePlan};

pub struct SyncOptions {
    pub scope: Scope,
    pub awaits_health: bool,
    pub timeout: Duration,
    /// Whether the user named the commit, which may then be an old one.
    pub is_revision_named: bool,
}

pub struct Report {
    pub services: Vec<ServiceStatus>,
    /// Why a service did not get where it was asked to.
    pub problems: Vec<(ServiceId, Problem)>,
    /// Why objects stay that Git no longer has, and which tags have moved.
    pub notes: Vec<(ServiceId, String)>,
}

/// What a plan is about.
#[derive(Clone, Default)]
pub struct Selection {
    pub scope: Scope,
    /// If this is set, only these services of the scope are selected.
    pub only: Option<BTreeSet<ServiceId>>,
    /// Terraform is asked about these even if their files are as they were applied.
    pub examined: BTreeSet<ServiceId>,
}

impl From<Scope> for Selection {
    fn from(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }
}

/// Plans any state of a project against one reading of its records.
pub struct Planner {
    context: Context,
    key: HashKey,
    project_state: ProjectState,
    records: Vec<Record>,
}

impl Planner {
    pub async fn new(context: Context, project: &str) -> Result<Self> {
        let key = key_for_a_plan(&context).await?;
        Self::with_key(context, project, key).await
    }

    async fn with_key(context: Context, project: &str, key: HashKey) -> Result<Self> {
        let context = Context { home: context.home.for_planning(), ..context };
        let home = &context.home;
        let records = Records(&context.home);
        let (project_state, records) =
            tokio::try_join!(ProjectState::read(home, project), records.list(Some(project)))?;
        Ok(Self { context, key, project_state, records })
    }

    pub fn ignore_suspensions(&mut self) {
        for suspension in self.project_state.suspensions(chrono::Utc::now()) {
            self.project_state.remove(&ProjectState::suspension_key(&suspension.scope));
        }
    }

    pub fn check_scope(&self, project: &Project, scope: &Scope) -> Result<()> {
        check_scope(project, &self.records, scope)
    }

    /// Returns the services' plans in the shipyard's order, with removed stages last.
    pub async fn plan(&self, project: Arc<Project>, focus: Selection) -> Result<Vec<ServicePlan>> {
        self.plan_from(None, project, focus).await
    }

    async fn plan_from(
        &self,
        live: Option<Arc<ClusterCache>>,
        project: Arc<Project>,
        focus: Selection,
    ) -> Result<Vec<ServicePlan>> {
        let revision = Revision::new(project.clone(), &self.project_state, &self.records).await?;
        let rename = project_rename::hold(&self.context.home, &project, &self.records).await?;
        let context = self.context.clone();
        let key = self.key.clone();
        let project_state = self.project_state.clone();
        let mut scheduler =
            Scheduler::new(context, Mode::Plan, focus, key, revision, project_state, self.records.clone())
                .with_prefetched_cache(live)
                .with_project_rename(rename);
        scheduler.run().await?;
        let units =
            std::mem::take(&mut scheduler.units).into_iter().filter(|(id, _)| scheduler.is_in_scope(&id.service));
        let mut services: Vec<ServicePlan> = units.filter_map(|(_, unit)| unit.plan).collect();
        services.sort_by_cached_key(|service| project.stage_rank(&service.stage));
        Ok(services)
    }
}

async fn key_for_a_plan(context: &Context) -> Result<HashKey> {
    stored_hash_key(&context.home).await?.map_or_else(HashKey::throwaway, Ok)
}

pub async fn plan(context: Context, project: Arc<Project>, scope: Scope) -> Result<Vec<ServicePlan>> {
    let key = key_for_a_plan(&context).await?;
    let live = prefetch::start(&context.home, &project, &key, &scope);
    let planner = Planner::with_key(context, &project.name, key).await?;
    planner.check_scope(&project, &scope)?;
    planner.plan_from(Some(live), project, scope.into()).await
}

/// `interrupted` ends the pass early, with the Lease released.
pub async fn sync(
    context: Context,
    project: Arc<Project>,
    options: SyncOptions,
    interrupted: impl Future<Output = ()>,
) -> Result<Report> {
    let deadline = Instant::now() + options.timeout.min(Duration::from_secs(365 * 24 * 3600));
    let mut lease = Lease::new(&context.home, &project.name, Holder::Command(random_hex(4)?));
    let mut control = Lease::of_controllers(&context.home, Holder::Command(random_hex(4)?));
    let work = async {
        install_for(&context.home, &project).await?;
        take_lease(&mut lease, &project.name, deadline).await?;
        tokio::select! {
            report = sync_as_holder(context.clone(), project.clone(), &options, deadline, &mut control) => report,
            lost = lease.keep() => Err(lost),
        }
    };
    let report = tokio::select! {
        report = work => report,
        () = interrupted => Err(Problem::new("interrupted").hint("run `towpath sync` again to finish")),
    };
    tokio::join!(lease.release(), control.release());
    report
}

async fn take_lease(lease: &mut Lease, project: &str, deadline: Instant) -> Result<()> {
    let mut has_warned = false;
    loop {
        match lease.try_take().await? {
            Attempt::Taken => return Ok(()),
            Attempt::HeldBy { holder: holder @ Holder::Server(_), is_alive: true } => {
                return Err(Problem::new(format!("a running server ({holder}) holds project {project}"))
                    .hint("push your change for it to apply, or stop it first"));
            }
            Attempt::HeldBy { holder, .. } if Instant::now() > deadline => {
                return Err(Problem::new(format!("{holder} still holds project {project}"))
                    .hint("try again when it has finished"));
            }
            Attempt::HeldBy { holder, .. } if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("waiting for {holder}, which holds project {project}")
            }
            Attempt::HeldBy { .. } => {}
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

async fn sync_as_holder(
    context: Context,
    project: Arc<Project>,
    options: &SyncOptions,
    deadline: Instant,
    control: &mut Lease,
) -> Result<Report> {
    let home = context.home.clone();
    let records = Records(&context.home);
    let key = hash_key(&home).await?;
    let live = prefetch::start(&home, &project, &key, &options.scope);
    let (project_state, records) =
        tokio::try_join!(ProjectState::read(&home, &project.name), records.list(Some(&project.name)))?;
    check_scope(&project, &records, &options.scope)?;
    let revision = Revision::new(project.clone(), &project_state, &records).await?;
    if project.snapshot.is_checkout && !options.is_revision_named {
        refuse_if_behind(&revision)?;
    }
    let rename = project_rename::track(&home, &project, &project_state, &records).await?;
    revision.announce(&home, &project_state).await?;

    let mode = Mode::Sync { awaits_health: options.awaits_health };
    let share = controller_scope(&project, &records, &options.scope);
    let settings = context.terraform.clone();
    let workflows = context.workflows.clone();
    let mut scheduler =
        Scheduler::new(context, mode, options.scope.clone().into(), key, revision, project_state, records)
            .with_prefetched_cache(Some(live))
            .with_project_rename(rename);
    let has_runs = !home.discovery().versions(&Resource::workflow_runs().id("", "").kind).is_empty();
    let run = async {
        tokio::select! {
            run = tokio::time::timeout_at(deadline, scheduler.run()) => run.map_or(Ok(true), |run| run.map(|()| false)),
            never = workflow::follow(&home, &workflows, workflow::ControllerScope::Declared(project.name.clone())), if has_runs => match never {},
        }
    };
    let is_overdue = match share {
        Some(share) => controllers::beside(&home, &settings, control, share, deadline, run).await?,
        None => run.await?,
    };

    let mut report = Report { services: Vec::new(), problems: Vec::new(), notes: Vec::new() };
    let overdue = format!("gave up after {}", humantime::format_duration(options.timeout));
    for (id, unit) in scheduler.units.iter().filter(|(id, _)| scheduler.is_in_scope(&id.service)) {
        let is_excused = match unit.record.status.sync {
            SyncState::Held => unit.health.message.is_empty() || unit.health.hold.is_some(),
            state => state == SyncState::Suspended,
        };
        let gave_up = |reason: &str| {
            if is_overdue {
                vec![
                    Problem::new(format!("{overdue}: {reason}"))
                        .hint("mend the cause, or allow more time with --timeout"),
                ]
            } else {
                vec![Problem::new(reason).hint("mend that, then sync again")]
            }
        };
        let problems = match &unit.outcome {
            Some(Outcome::Failed(problems)) => problems.clone(),
            Some(Outcome::Waiting(reason) | Outcome::Blocked(reason)) => gave_up(reason),
            None | Some(Outcome::Replan) => gave_up("it has not been synced"),
            _ if (options.awaits_health || unit.is_infrastructure()) && !unit.health.is_good() && !is_excused => {
                gave_up(&format!("it is not healthy: {}", unit.health.message))
            }
            _ => Vec::new(),
        };
        report.problems.extend(problems.into_iter().map(|problem| (id.service.clone(), problem)));
        report.notes.extend(unit.record.status.notes.iter().map(|note| (id.service.clone(), note.clone())));
        report.services.push(ServiceStatus::of(&unit.record));
    }
    report.services.sort_by_cached_key(|service| project.stage_rank(&service.stage));
    Ok(report)
}

/// Returns what the Terraform and pool controllers must handle during a sync. That is `None` if the project has
/// nothing for them, in Git or in its records.
fn controller_scope(project: &Project, records: &[Record], scope: &Scope) -> Option<ControllerScope> {
    let declared = project
        .placements
        .values()
        .filter(|placement| placement.is_infrastructure == Some(true) && placement.targets().is_none());
    let recorded = records.iter().filter(|record| {
        record
            .status
            .inventory
            .iter()
            .any(|entry| entry.id().kind.is_infrastructure() && !entry.id().kind.is_workflow_run())
    });
    let ids: Vec<ServiceId> =
        declared.map(|placement| placement.id.clone()).chain(recorded.map(|record| record.spec.id())).collect();
    let has_pools = ids.iter().any(|id| id.is_claim() || *id == ServiceId::of_pools());
    (!ids.is_empty()).then(|| ControllerScope { project: project.name.clone(), scope: scope.clone(), has_pools })
}

fn refuse_if_behind(revision: &Revision) -> Result<()> {
    match revision.project.snapshot.head.as_ref().zip(revision.last_applied.as_ref()) {
        Some((head, (applied, descent))) if head.is_behind(applied, *descent) => Err(Problem::new(format!(
            "this checkout is at {:.10}, behind the commit {:.10} that is live",
            head.id, applied.id
        ))
        .hint(format!("run `git pull`, or pass `--rev {:.10}` to go back to it on purpose", head.id))),
        _ => Ok(()),
    }
}

/// A misspelt name must not pass for "nothing to do".
pub fn check_scope(project: &Project, records: &[Record], scope: &Scope) -> Result<()> {
    let mut known: Vec<ServiceId> =
        project.placements.keys().cloned().chain(records.iter().map(|record| record.spec.id())).collect();
    known.sort();
    known.dedup();
    check_names(&known, scope)
}

pub fn check_names(known: &[ServiceId], scope: &Scope) -> Result<()> {
    let names = |name: fn(&ServiceId) -> &str, of: &dyn Fn(&ServiceId) -> bool| {
        known
            .iter()
            .filter(|id| of(id))
            .map(name)
            .filter(|name| !name.is_empty())
            .collect::<std::collections::BTreeSet<_>>()
    };
    let stages = names(|id| &id.stage, &|_| true);
    let services = names(|id| &id.service, &|id| scope.stage.as_ref().is_none_or(|stage| *stage == id.stage));
    match (scope.stage.as_deref(), scope.service.as_deref()) {
        (Some(stage), _) if !stages.contains(stage) => {
            Err(Problem::new(format!("unknown stage `{stage}`")).hint(suggest(stage, stages, "stages")))
        }
        (stage, Some(service)) if !services.contains(service) => {
            let place = stage.map_or("any stage".to_owned(), |stage| format!("stage {stage}"));
            Err(Problem::new(format!("there is no service `{service}` in {place}")).hint(suggest(
                service,
                services,
                "services there",
            )))
        }
        _ => Ok(()),
    }
}
