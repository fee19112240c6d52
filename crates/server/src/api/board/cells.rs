//! Joins what Git pins, what the records say and what runs are doing, for each service in each stage.

use std::collections::{BTreeMap, HashSet};

use chrono::TimeDelta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::Caller;
use towpath_config::Project;
use towpath_core::object::ServiceId;
use towpath_crds::{HealthState, SyncState};
use towpath_delivery::history::{Event, EventKind, Run, RunState, Time, Verdict};
use towpath_engine::StatusSnapshot;
use towpath_engine::status::ServiceStatus;
use towpath_kube::Record;

const FAILURE_SHOWN_FOR: TimeDelta = TimeDelta::hours(24);
const REPAIR_SHOWN_FOR: TimeDelta = TimeDelta::hours(1);

/// The board's cells, by service and then by stage.
pub(super) type Grid = BTreeMap<String, BTreeMap<String, Cell>>;

/// The data that the board is built from. Each list is sorted newest first.
pub(super) struct BoardData {
    pub statuses: StatusSnapshot,
    pub open: Vec<Run>,
    pub recent: Vec<Run>,
    pub events: Vec<Event>,
    pub now: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Mark {
    /// A run waits for an approval or a merge.
    Approval,
    Held,
    /// It does not sync, is not healthy, its last run failed within a day, or its rollback waits for a merge.
    Failing,
    InFlight,
    /// It differs from Git, or was repaired within an hour.
    Drift,
    Suspended,
}

impl Mark {
    pub fn needs_a_person(self) -> bool {
        matches!(self, Self::Approval | Self::Held | Self::Failing)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cell {
    /// Absent where the stage does not have the service yet.
    pub status: Option<ServiceStatus>,
    /// About what it left on a cluster that it moved away from.
    pub departed: Vec<ServiceStatus>,
    pub candidate: Option<String>,
    /// The open ones, oldest first.
    pub runs: Vec<RunSummary>,
    pub failed_run: Option<RunSummary>,
    pub repaired: Option<Time>,
    pub marks: Vec<Mark>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunSummary {
    pub id: String,
    pub sequence: String,
    pub version: String,
    pub state: RunState,
    pub task: Option<String>,
    pub message: String,
    pub since: Time,
    /// The URL of the one that it waits for.
    pub pull_request: Option<String>,
    /// Whether it is a rollback that waits for a merge, so that the bad version stays meanwhile.
    #[serde(default)]
    pub urgent: bool,
}

impl RunSummary {
    fn of(run: &Run) -> Self {
        let task = run.running_task();
        Self {
            id: run.id.clone(),
            sequence: run.sequence.clone(),
            version: run.version.clone(),
            state: run.state,
            task: task.map(|task| task.name.clone()),
            message: run.message.clone(),
            since: run.finished.or(task.and_then(|task| task.started)).unwrap_or(run.created),
            pull_request: task.and_then(|task| Some(task.pull_request.as_ref()?.url.clone())),
            urgent: task.is_some_and(|task| task.name == "rollback" && task.awaits_merge()),
        }
    }

    pub(super) fn awaits_a_person(&self) -> bool {
        matches!(self.state, RunState::WaitingForApproval | RunState::WaitingForMerge)
    }
}

pub(super) fn is_failing(status: &ServiceStatus) -> bool {
    matches!(status.sync, SyncState::Failed | SyncState::Unreachable)
        || (status.health == HealthState::Degraded && status.sync != SyncState::Suspended)
}

/// A rejected run does not count as failed, because the person who rejected it knows of it already.
fn has_failed(run: &Run) -> bool {
    let was_rejected = run.tasks.iter().any(|task| task.result == Some(Verdict::Fail) && task.actor.is_some());
    (run.result == Some(Verdict::Fail) || run.state == RunState::TimedOut) && !was_rejected
}

impl Cell {
    pub(super) fn statuses(&self) -> impl Iterator<Item = &ServiceStatus> {
        self.status.iter().chain(&self.departed)
    }

    pub(super) fn versions(&self) -> impl Iterator<Item = &str> {
        let recorded = self.status.iter().flat_map(|status| [&status.version, &status.wanted_version]);
        recorded.chain(&self.candidate).chain(self.runs.iter().map(|run| &run.version)).map(String::as_str)
    }

    fn find_marks(&self) -> Vec<Mark> {
        let is = |sync| self.statuses().any(|status| status.sync == sync);
        let is_settling = is(SyncState::Syncing)
            || is(SyncState::Waiting)
            || self
                .statuses()
                .any(|status| status.health == HealthState::Progressing && status.sync == SyncState::Synced);
        let has_failed_run = self.failed_run.is_some() || self.runs.iter().any(|run| run.urgent);
        let marks = [
            (Mark::Approval, self.runs.iter().any(RunSummary::awaits_a_person)),
            (Mark::Held, self.statuses().any(|status| !status.holds.is_empty())),
            (Mark::Failing, has_failed_run || self.statuses().any(is_failing)),
            (Mark::InFlight, is_settling || self.runs.iter().any(|run| !run.awaits_a_person())),
            (Mark::Drift, is(SyncState::Drifted) || self.repaired.is_some()),
            (Mark::Suspended, is(SyncState::Suspended)),
        ];
        marks.into_iter().filter(|(_, applies)| *applies).map(|(mark, _)| mark).collect()
    }
}

fn cell<'a>(grid: &'a mut Grid, service: &str, stage: &str) -> &'a mut Cell {
    grid.entry(service.to_owned()).or_default().entry(stage.to_owned()).or_default()
}

pub(super) fn grid(project: &Project, data: &BoardData, caller: &Caller) -> Grid {
    let mut grid: Grid = project.services.iter().map(|service| (service.clone(), BTreeMap::new())).collect();
    add_statuses(&mut grid, data, caller);
    add_pinned_versions(&mut grid, project);
    add_runs(&mut grid, project, data);
    add_repairs(&mut grid, data);
    for cell in grid.values_mut().flat_map(BTreeMap::values_mut) {
        cell.marks = cell.find_marks();
    }
    grid
}

fn add_statuses(grid: &mut Grid, data: &BoardData, caller: &Caller) {
    for recorded in &data.statuses.services {
        let cell = cell(grid, &recorded.service, &recorded.stage);
        let mut status = ServiceStatus::clone(recorded);
        caller.conceal_status(&mut status);
        status.heed(&data.statuses.suspensions);
        if status.departed { cell.departed.push(status) } else { cell.status = Some(status) }
    }
}

fn add_pinned_versions(grid: &mut Grid, project: &Project) {
    for (ServiceId { stage, service }, placement) in project.placements.iter().filter(|(id, _)| !id.is_stage()) {
        let cell = cell(grid, service, stage);
        let status = cell.status.get_or_insert_with(|| ServiceStatus {
            stage: stage.clone(),
            service: service.clone(),
            ..ServiceStatus::of(&Record::default())
        });
        status.wanted_version.clone_from(&placement.version.name);
        let candidate = placement.inputs.as_ref().ok().and_then(|inputs| inputs.candidate.as_ref());
        cell.candidate = candidate.map(|candidate| candidate.version.name.clone());
    }
}

/// Adds each cell's open runs, and its latest run if that one failed recently.
fn add_runs(grid: &mut Grid, project: &Project, data: &BoardData) {
    for run in data.open.iter().rev() {
        cell(grid, &run.service, &run.stage).runs.push(RunSummary::of(run));
    }
    let mut seen = HashSet::new();
    for run in &data.recent {
        // A successful rollback must not hide the failure that caused it.
        if run.is_rollback() && !has_failed(run) {
            continue;
        }
        let is_latest = seen.insert(run.service_id());
        if !is_latest || !has_failed(run) {
            continue;
        }
        let is_known = project.stage(&run.stage).is_some() && project.services.contains(&run.service);
        if is_known && run.finished.is_some_and(|end| data.now - end < FAILURE_SHOWN_FOR) {
            cell(grid, &run.service, &run.stage).failed_run = Some(RunSummary::of(run));
        }
    }
}

fn add_repairs(grid: &mut Grid, data: &BoardData) {
    let repairs = data.events.iter().rev().filter(|event| event.is_any(&[EventKind::DriftRepaired]));
    for event in repairs.filter(|event| data.now - event.time < REPAIR_SHOWN_FOR) {
        if let Some(service) = &event.service
            && let Some(stage) = &event.stage
            && let Some(cell) = grid.get_mut(service).and_then(|cells| cells.get_mut(stage))
        {
            cell.repaired = Some(event.time);
        }
    }
}
