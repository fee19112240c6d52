//! Decides what happens next. It owns all state and does no I/O itself: it starts tasks, and takes in their results.
//!
//! A service is first declared (rendered, if its key changed), then stepped as often as something about it changes.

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

use super::foresight::Foresight;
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
    foresight: Arc<Foresight>,
    project_state: ProjectState,
    latest_project_state: Arc<LatestProjectState>,
    suspensions: Vec<Suspension>,
    /// The hold on the whole project while it looks like another one under a new name.
    project_rename: Option<Hold>,
    confirmed: Arc<BTreeSet<String>>,

    pub units: Units,
    targets: HashMap<ClusterRef, Target>,
    /// `None` when a declaration has changed since.
    index: Option<Index>,
    /// What the services within the scope depend on. Those that are outside it are only observed.
    depended_on: BTreeSet<ServiceId>,
    /// False in a plan, and while a first sync waits for nothing: all that it judges is what it has just written.
    is_watching: bool,
    /// For Towpath's own cluster, until that is reached.
    head_start: Option<Arc<ClusterCache>>,

    /// To be looked at.
    dirty: BTreeSet<UnitId>,
    /// Looked at, and waiting for a connection, for other declarations or for a prerequisite.
    parked: BTreeSet<UnitId>,
    /// Of those, the ones that wait for a prerequisite or for their replacement, by the service whose step they await.
    parked_behind: HashMap<ServiceId, Vec<UnitId>>,
    alarms: BTreeSet<(Instant, Alarm)>,
    /// A server stops waiting for slow renders at this time, and goes on without pruning.
    patience_ends: Instant,
    /// Records that someone else deleted, by UID, until their unit is free.
    forgotten: BTreeSet<String>,
    stepped: usize,
    to_step: usize,

    tasks: JoinSet<results::Finished>,
    sender: mpsc::UnboundedSender<Message>,
    receiver: mpsc::UnboundedReceiver<Message>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Retry(UnitId, u32),
    Look(UnitId),
    PatienceEnds,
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
            foresight: Arc::new(Foresight::new(revision.project.clone(), None)),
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
            head_start: None,
            dirty: BTreeSet::new(),
            parked: BTreeSet::new(),
            parked_behind: HashMap::new(),
            alarms: BTreeSet::new(),
            patience_ends: Instant::now(),
            forgotten: BTreeSet::new(),
            stepped: 0,
            to_step: 0,
            tasks: JoinSet::new(),
            sender,
            receiver,
        };
        scheduler.take_in(Message::ProjectState(project_state));
        scheduler.take_in(Message::Revision(revision));
        scheduler
    }

    pub fn with_head_start(self, head_start: Option<Arc<ClusterCache>>) -> Self {
        Self { head_start, ..self }
    }

    pub fn with_project_rename(mut self, hold: Option<Hold>) -> Self {
        self.project_rename = hold;
        self.read_project_state();
        self
    }

    pub fn sender(&self) -> mpsc::UnboundedSender<Message> {
        self.sender.clone()
    }

    /// A server's never ends. Dropping it stops all work, which is as safe as a crash.
    pub async fn run(&mut self) -> Result<()> {
        loop {
            self.start_tasks();
            if self.tasks.is_empty() && self.parked.is_empty() {
                self.drop_spent_confirmations();
            }
            if self.is_finished() {
                return Ok(());
            }
            let alarm =
                self.alarms.first().map_or_else(|| Instant::now() + Duration::from_secs(3600), |(time, _)| *time);
            let mut finished = None;
            tokio::select! {
                Some(task) = self.tasks.join_next() => finished = Some(task),
                Some(message) = self.receiver.recv() => self.take_in(message),
                () = tokio::time::sleep_until(alarm) => {}
            }
            while let Some(task) = finished.take().or_else(|| self.tasks.try_join_next()) {
                self.finish(task.map_err(|error| {
                    Problem::new(format!("a task ended unexpectedly: {error}")).hint("please report this")
                })?);
            }
            while let Ok(message) = self.receiver.try_recv() {
                self.take_in(message);
            }
            self.ring_alarms();
            // With thousands of services there is always a result waiting, and a turn can take milliseconds.
            tokio::task::yield_now().await;
        }
    }

    /// A service's Namespace and quota come with it, unless its stage is being removed.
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

    fn is_stepped(&self, id: &ServiceId) -> bool {
        self.is_in_scope(id) || self.depended_on.contains(id)
    }

    /// The service itself, and what it has left on other clusters.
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

/// Each preview has a scheduler of its own. To any other, its stage would look like a removed one.
fn is_own_stage(project: &Project, project_state: &ProjectState, stage: &str) -> bool {
    match &project.preview_of {
        Some(preview) => preview.stage == stage,
        None => project.stage(stage).is_some() || !project_state.has_preview(stage),
    }
}
