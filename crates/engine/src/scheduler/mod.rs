//! Decides what each service does next. The scheduler owns all state and does no I/O itself.
//!
//! `Scheduler::run` is one loop. `tasks.rs` starts a task for each unit that needs one, `results.rs` handles the tasks
//! that have finished, and `inbox.rs` handles commits, watch events and timers. `progress.rs` says when a run is over.
//!
//! A service is first declared, which renders it if its render key has changed. It is then reconciled as often as
//! something about it changes.

mod inbox;
mod progress;
mod results;
mod tasks;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

pub use inbox::Message;

use super::head_declarations::HeadDeclarations;
use super::index::{Index, Units};
use super::targets::Target;
use super::unit::{Unit, UnitId};
use super::{Context, Revision, Selection};
use towpath_config::{ClusterRef, Project};
use towpath_core::digest::HashKey;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_crds::Hold;
use towpath_kube::{LatestProjectState, ProjectState, Record, Suspension};
use towpath_plan::ClusterCache;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plan,
    Sync { awaits_health: bool },
    Serve,
}

pub struct Scheduler {
    context: Context,
    mode: Mode,
    focus: Selection,
    key: HashKey,
    revision: Revision,
    head_declarations: Arc<HeadDeclarations>,
    project_state: ProjectState,
    latest_project_state: Arc<LatestProjectState>,
    suspensions: Vec<Suspension>,
    /// The hold on the whole project while it looks like another one under a new name.
    project_rename: Option<Hold>,
    confirmed: Arc<BTreeSet<String>>,

    pub units: Units,
    targets: HashMap<ClusterRef, Target>,
    /// This is `None` if a declaration has changed since the index was built.
    index: Option<Index>,
    /// What the services within the scope depend on. Those that are outside it are only observed.
    depended_on: BTreeSet<ServiceId>,
    /// Whether live objects are watched. They are not in a plan, nor while a first sync waits for nothing, because
    /// such a sync judges only what it has just written.
    is_watching: bool,
    /// A cache of Towpath's own cluster that began to fill early. It is handed to that cluster's target on connection.
    prefetched_cache: Option<Arc<ClusterCache>>,

    /// The units that may need a task.
    dirty: BTreeSet<UnitId>,
    /// The units that wait for a connection, for other units' declarations or for a prerequisite.
    parked: BTreeSet<UnitId>,
    /// The parked units that wait for a prerequisite or a replacement, by the service whose reconcile they wait for.
    parked_behind: HashMap<ServiceId, Vec<UnitId>>,
    timers: BTreeSet<(Instant, Timer)>,
    /// A server stops waiting for slow renders at this time, and goes on without pruning.
    render_wait_deadline: Instant,
    /// The UIDs of records that someone else has deleted. Each is kept until its unit has no running task.
    deleted_records: BTreeSet<String>,
    /// For progress reports: how many units have been reconciled at least once, and how many there are.
    reconciled_count: usize,
    total_count: usize,

    tasks: JoinSet<results::Finished>,
    sender: mpsc::UnboundedSender<Message>,
    receiver: mpsc::UnboundedReceiver<Message>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// The number is the unit's count of failures. The timer is ignored if that count has changed since.
    Retry(UnitId, u32),
    Requeue(UnitId),
    RenderWaitEnds,
    SuspensionEnds,
}

impl Scheduler {
    pub fn new(
        context: Context,
        mode: Mode,
        focus: Selection,
        key: HashKey,
        revision: Revision,
        project_state: ProjectState,
        mut records: Vec<Record>,
    ) -> Self {
        records.retain(|record| is_own_stage(&revision.project, &project_state, &record.spec.stage));
        let reads_only_its_own_writes = mode == Mode::Sync { awaits_health: false }
            && records.iter().all(|record| record.status.inventory.is_empty())
            && revision.project.placements.values().all(|placement| placement.depends_on.is_empty());
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut scheduler = Self {
            head_declarations: Arc::new(HeadDeclarations::new(revision.project.clone(), None)),
            latest_project_state: Arc::new(LatestProjectState::new(&context.home, &revision.project.name)),
            project_rename: None,
            revision: revision.clone(),
            units: records.into_iter().map(|record| (UnitId::of(&record), Unit::new(record))).collect(),
            context,
            mode,
            focus,
            key,
            project_state: ProjectState::default(),
            suspensions: Vec::new(),
            confirmed: Arc::default(),
            targets: HashMap::new(),
            index: None,
            depended_on: BTreeSet::new(),
            is_watching: mode != Mode::Plan && !reads_only_its_own_writes,
            prefetched_cache: None,
            dirty: BTreeSet::new(),
            parked: BTreeSet::new(),
            parked_behind: HashMap::new(),
            timers: BTreeSet::new(),
            render_wait_deadline: Instant::now(),
            deleted_records: BTreeSet::new(),
            reconciled_count: 0,
            total_count: 0,
            tasks: JoinSet::new(),
            sender,
            receiver,
        };
        scheduler.handle_message(Message::ProjectState(project_state));
        scheduler.handle_message(Message::Revision(revision));
        scheduler
    }

    pub fn with_prefetched_cache(self, prefetched_cache: Option<Arc<ClusterCache>>) -> Self {
        Self { prefetched_cache, ..self }
    }

    pub fn with_project_rename(mut self, hold: Option<Hold>) -> Self {
        self.project_rename = hold;
        self.read_project_state();
        self
    }

    pub fn sender(&self) -> mpsc::UnboundedSender<Message> {
        self.sender.clone()
    }

    /// Runs until the work is done, which for a server is never. Dropping the future is as safe as a crash.
    pub async fn run(&mut self) -> Result<()> {
        loop {
            self.start_tasks();
            if self.tasks.is_empty() && self.parked.is_empty() {
                self.drop_spent_confirmations();
            }
            if self.is_finished() {
                return Ok(());
            }
            let timer =
                self.timers.first().map_or_else(|| Instant::now() + Duration::from_secs(3600), |(time, _)| *time);
            let mut finished = None;
            tokio::select! {
                Some(task) = self.tasks.join_next() => finished = Some(task),
                Some(message) = self.receiver.recv() => self.handle_message(message),
                () = tokio::time::sleep_until(timer) => {}
            }
            while let Some(task) = finished.take().or_else(|| self.tasks.try_join_next()) {
                self.finish(task.map_err(|error| {
                    Problem::new(format!("a task ended unexpectedly: {error}")).hint("please report this")
                })?);
            }
            while let Ok(message) = self.receiver.try_recv() {
                self.handle_message(message);
            }
            self.fire_due_timers();
            // With thousands of services there is always a result waiting, and a turn can take milliseconds.
            tokio::task::yield_now().await;
        }
    }

    /// Whether the run may change this service. Selecting a service also selects its stage's own objects, such as the
    /// Namespace and the quota, unless the service is being removed.
    pub fn is_in_scope(&self, id: &ServiceId) -> bool {
        let Selection { scope, only, .. } = &self.focus;
        let has_it =
            |service: &String| self.revision.project.placements.contains_key(&ServiceId::new(&id.stage, service));
        let is_its_stage = (id.is_stage() || id.is_claim())
            && !id.stage.is_empty()
            && scope.stage.as_ref().is_none_or(|stage| *stage == id.stage)
            && scope.service.as_ref().is_some_and(has_it);
        (scope.covers(id) || is_its_stage)
            && only.as_ref().is_none_or(|only| only.contains(id))
            && is_own_stage(&self.revision.project, &self.project_state, &id.stage)
    }

    /// Whether the run reconciles this service at all, if only to observe its health.
    fn is_reconciled(&self, id: &ServiceId) -> bool {
        self.is_in_scope(id) || self.depended_on.contains(id)
    }

    /// Lists the service's current unit, and its units for what it has left on other clusters.
    fn units_of<'a>(&'a self, service: &'a ServiceId) -> impl Iterator<Item = (&'a UnitId, &'a Unit)> {
        self.units.range(UnitId::current(service)..).take_while(move |(id, _)| id.service == *service)
    }

    fn suspension(&self, id: &ServiceId) -> Option<&Suspension> {
        self.suspensions.iter().find(|suspension| suspension.scope.covers(id))
    }

    /// The UID of the cluster that a unit is meant for, once that is known.
    fn cluster_uid(&self, unit: &Unit) -> Option<&str> {
        Some(&self.targets.get(&unit.cluster)?.reached()?.cluster.uid)
    }
}

/// Each preview environment has its own scheduler. To any other scheduler, its stage would look like a removed one.
fn is_own_stage(project: &Project, project_state: &ProjectState, stage: &str) -> bool {
    match &project.preview_of {
        Some(preview) => preview.stage == stage,
        None => project.stage(stage).is_some() || !project_state.has_preview(stage),
    }
}
