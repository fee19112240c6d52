//! The loop that feeds requests, reports, commits and the time to the state machine.
//!
//! Each iteration stores what the machine changed, and only then acts on it.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::{mpsc, watch};
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::machine::{Report, is_run_by_towpath};
use super::pins::PinWriter;
use super::suspensions::SuspensionPoller;
use super::tasks::{TaskContext, TaskWorker};
use super::workflows::WorkflowRunRecorder;
use super::{Delivery, DeliveryState, LoopHandle, pull_requests, stopped};
use crate::history::{Event, EventKind, History, Run};
use crate::notifications::Notifier;
use towpath_config::Project;
use towpath_core::problem::Result;
use towpath_engine::Context;
use towpath_io::metrics::{self, Count};
use towpath_io::outbound;
use towpath_io::threads::blocking;

const MAX_QUEUED_REQUESTS: usize = 256;
const MAX_REPORTS_PER_ITERATION: usize = 10_000;
/// The wall clock may jump, so the loop approaches a distant wakeup in steps of this length.
const MAX_SLEEP: Duration = Duration::from_secs(60);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

/// A function that acts on the state. It returns a function that sends the response, which the loop calls once the
/// changes are stored.
pub type Request = Box<dyn FnOnce(&mut DeliveryState) -> Box<dyn FnOnce() + Send> + Send>;

pub struct DeliveryLoop {
    state: DeliveryState,
    shared: Arc<TaskContext>,
    /// The worker of each task that Towpath runs itself, by the task's id.
    workers: HashMap<String, AbortOnDropHandle<()>>,
    /// The branch that each running task would open a pull request from.
    branches: watch::Sender<Option<BTreeSet<String>>>,
    notifier: Notifier,
    suspensions: Arc<SuspensionPoller>,
    /// The number of the last event that is stored.
    last_event: i64,
}

impl DeliveryLoop {
    /// Runs until the database fails. Nothing was acted on before it was stored, so the caller can simply start over.
    pub async fn run(delivery: &Arc<Delivery>, context: &Context, first_project: &Arc<Project>) -> Result<Infallible> {
        let settings = &delivery.settings;
        let history = History::new(&settings.database, &first_project.name);
        let stored = history.load().await?;
        let last_event = stored.events.first().map_or(0, |event| event.number);
        let state =
            block_in_place(|| DeliveryState::new(stored, first_project.clone(), settings.scope.clone(), Utc::now()));

        let (reporter, mut report_queue) = mpsc::unbounded_channel();
        let (request_sender, mut request_queue) = mpsc::channel::<Request>(MAX_QUEUED_REQUESTS);
        let (recorder, _recording) =
            WorkflowRunRecorder::spawn(context.clone(), history.clone(), settings.source.clone(), settings.retention);
        let shared = Arc::new(TaskContext {
            delivery: delivery.clone(),
            context: context.clone(),
            pins: PinWriter::start(settings.source.clone(), context.home.clone()),
            http: blocking(outbound::client).await??,
            history: history.clone(),
            recorder: recorder.clone(),
            reporter,
        });
        let _pruning = spawn(prune_periodically(recorder.clone(), settings.retention));
        let notifier =
            Notifier::new(context.home.clone(), history.clone(), shared.http.clone(), delivery.new_events.subscribe());
        let branches = watch::Sender::default();
        let _closing = settings.pulls.clone().map(|pulls| {
            spawn(pull_requests::close_abandoned(pulls, history, first_project.name.clone(), branches.subscribe()))
        });
        let suspensions = Arc::new(SuspensionPoller::new(context.home.clone(), &first_project.name));
        if state.machine.has_task_with_timeout() {
            suspensions.read().await;
        }
        let _polling = spawn(suspensions.clone().poll());
        let mut known_suspensions = suspensions.known.subscribe();

        let mut this = Self { state, shared, workers: HashMap::new(), branches, notifier, suspensions, last_event };
        let mut latest = settings.source.latest.clone();
        delivery.loop_handle.send_replace(Some(LoopHandle { requests: request_sender, recorder }));
        let mut requests = Vec::new();
        let mut reports = Vec::new();
        loop {
            let project = latest.borrow_and_update().project.clone().unwrap_or_else(|| first_project.clone());
            let sleep = this.iterate(project, take(&mut requests), take(&mut reports)).await?;
            tokio::select! {
                _ = request_queue.recv_many(&mut requests, MAX_QUEUED_REQUESTS) => {}
                _ = report_queue.recv_many(&mut reports, MAX_REPORTS_PER_ITERATION) => {}
                events = delivery.observations.next() => {
                    for event in events {
                        this.state.record(event);
                    }
                }
                changed = latest.changed() => changed.map_err(|_| stopped("the repository is no longer followed"))?,
                Ok(()) = known_suspensions.changed() => {}
                () = tokio::time::sleep(sleep) => {}
            }
        }
    }

    /// Applies the inputs, stores the changes and acts on them. Returns how long the loop may sleep.
    async fn iterate(
        &mut self,
        project: Arc<Project>,
        requests: Vec<Request>,
        reports: Vec<(String, Report)>,
    ) -> Result<Duration> {
        self.notifier.update_destinations(&project, self.last_event);
        let state = &mut self.state;
        let now = Utc::now();
        // A suspension that was acknowledged a moment ago must already keep the task from timing out.
        if state.machine.has_overdue_task(now) {
            self.suspensions.read().await;
        }
        let suspensions = self.suspensions.in_force(now);
        // Comparing two versions may read Git's history, which blocks.
        let responses = block_in_place(|| {
            state.machine.set_time(now);
            for (task, report) in reports {
                // A deferred task may start again in this very iteration, and then needs a new worker.
                if matches!(report, Report::Done(_)) {
                    self.workers.remove(&task);
                }
                state.machine.report(&task, report);
            }
            state.set_project(project);
            state.machine.set_suspensions(&suspensions);
            state.advance();
            let mut responses = Vec::new();
            for request in requests {
                responses.push(request(state));
            }
            if !responses.is_empty() {
                state.advance();
            }
            // The second call covers the tasks that have just started.
            state.machine.set_suspensions(&suspensions);
            responses
        });

        let changes = state.take_changes();
        self.shared.context.home.check_lease_is_held()?;
        self.shared.history.save(&changes).await?;

        self.count_ended_runs(&changes.runs);
        self.last_event = self.state.machine.last_event();
        for respond in responses {
            respond();
        }
        if !changes.events.is_empty() {
            for event in &changes.events {
                log(event);
            }
            self.shared.delivery.new_events.send_replace(());
        }
        self.publish_running_tasks();
        self.start_missing_workers();
        self.suspensions.is_needed.send_replace(self.state.machine.has_task_with_timeout());
        let Some(wakeup) = self.state.next_wakeup() else { return Ok(MAX_SLEEP) };
        Ok((wakeup - Utc::now()).to_std().unwrap_or_default().min(MAX_SLEEP))
    }

    fn count_ended_runs(&self, changed: &[Run]) {
        for run in changed {
            if !run.is_open() && !run.tasks.is_empty() {
                let result = run.result.map_or("aborted", |result| result.as_str());
                metrics::add(Count::Runs, self.shared.history.project(), Some(("result", result)), 1);
            }
        }
    }

    /// Stops the workers of tasks that have ended, and lets their workflows and pull requests be cleaned up.
    fn publish_running_tasks(&mut self) {
        let machine = &self.state.machine;
        self.workers.retain(|task, _| machine.is_running(task));
        let task_ids = machine.open_runs().filter_map(Run::running_task).map(|task| task.id.clone());
        self.shared.recorder.running_tasks.send_replace(Some(task_ids.collect()));
        let branch = |run: &Run| Some(pull_requests::branch(&self.state.project().name, run, run.running_index()?));
        self.branches.send_replace(Some(machine.open_runs().filter_map(branch).collect()));
    }

    fn start_missing_workers(&mut self) {
        let machine = &self.state.machine;
        for run in machine.open_runs() {
            let Some(task) = run.running_task() else { continue };
            if !is_run_by_towpath(task) || self.workers.contains_key(&task.id) {
                continue;
            }
            let worker = TaskWorker {
                shared: self.shared.clone(),
                run: run.clone(),
                task: task.clone(),
                pull_request: task.pull_request.clone().into(),
                stage_record: machine.stage_record(&run.service_id()),
            };
            self.workers.insert(task.id.clone(), spawn(worker.run_to_completion()));
        }
    }
}

/// Runs a future in the background until the handle is dropped.
fn spawn(future: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(future))
}

async fn prune_periodically(recorder: Arc<WorkflowRunRecorder>, retention: Duration) {
    loop {
        let history_pruned = recorder.history.prune(Utc::now() - retention).await;
        let workflows_pruned = recorder.prune().await;
        if let Err(problem) = history_pruned.and(workflows_pruned) {
            tracing::warn!("old history stays: {problem}");
        }
        tokio::time::sleep(PRUNE_INTERVAL.min(retention)).await;
    }
}

fn log(event: &Event) {
    use EventKind::*;
    let Event { stage, service, version, run, .. } = event;
    let message = event.message.replace(char::is_control, " ");
    if event.is_any(&[TagMoved, TagDeleted]) {
        tracing::warn!(service, version, "{message}");
    } else if event.is_any(&[RunCreated, TaskStarted, GateFailed, RollbackFinished, HoldWaiting, DriftRepaired]) {
        tracing::debug!(stage, service, version, run, "{message}");
    } else {
        tracing::info!(stage, service, version, run, "{message}");
    }
}
