//! Feeds the machine, stores what it changes, and only then acts on it.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::{mpsc, watch};
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::machine::{Report, is_own};
use super::pins::Pins;
use super::suspensions::SuspensionPoller;
use super::tasks::{Job, Workshop};
use super::workflows::Keeper;
use super::{Delivery, DeliveryState, Door, pull_requests, stopped};
use crate::history::{Event, EventKind, History, Run};
use crate::notifications::Notifier;
use towpath_config::Project;
use towpath_core::problem::Result;
use towpath_engine::Context;
use towpath_io::metrics::{self, Count};
use towpath_io::outbound;
use towpath_io::threads::blocking;

const WAITING_REQUESTS: usize = 256;
/// The wall clock may jump, so a distant alarm is approached in steps.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

/// Acts on the desk, and returns the answer, which is sent once the changes are stored.
pub type Request = Box<dyn FnOnce(&mut DeliveryState) -> Box<dyn FnOnce() + Send> + Send>;

pub struct Conductor {
    desk: DeliveryState,
    workshop: Arc<Workshop>,
    /// By the id of the task.
    jobs: HashMap<String, AbortOnDropHandle<()>>,
    /// The branch that each running task would open a pull request from.
    branches: watch::Sender<Option<BTreeSet<String>>>,
    notifier: Notifier,
    suspensions: Arc<SuspensionPoller>,
    /// The number of the last event that is stored.
    last_event: i64,
}

impl Conductor {
    /// Ends only when the database fails. What was not stored was not acted on, so the next one just starts over.
    pub async fn run(delivery: &Arc<Delivery>, context: &Context, first: &Arc<Project>) -> Result<Infallible> {
        let history = History::new(&delivery.settings.database, &first.name);
        let stored = history.load().await?;
        let last_event = stored.events.first().map_or(0, |event| event.number);
        let desk =
            block_in_place(|| DeliveryState::new(stored, first.clone(), delivery.settings.scope.clone(), Utc::now()));
        let (reporter, mut reports) = mpsc::unbounded_channel();
        let (request_sender, mut requests) = mpsc::channel::<Request>(WAITING_REQUESTS);
        let (source, retention) = (delivery.settings.source.clone(), delivery.settings.retention);
        let (keeper, _keeping) = Keeper::spawn(context.clone(), history.clone(), source, retention);
        let workshop = Workshop {
            delivery: delivery.clone(),
            context: context.clone(),
            pins: Pins::start(delivery.settings.source.clone(), context.home.clone()),
            http: blocking(outbound::client).await??,
            history: history.clone(),
            keeper: keeper.clone(),
            reporter,
        };
        let _pruning = AbortOnDropHandle::new(tokio::spawn(keep_pruning(keeper.clone(), retention)));
        let (home, http, news) = (context.home.clone(), workshop.http.clone(), delivery.news.subscribe());
        let notifier = Notifier::new(home, history.clone(), http, news);
        let (workshop, branches) = (Arc::new(workshop), watch::Sender::default());
        let _closing = delivery.settings.pulls.clone().map(|pulls| {
            AbortOnDropHandle::new(tokio::spawn(pull_requests::close_abandoned(
                pulls,
                history,
                first.name.clone(),
                branches.subscribe(),
            )))
        });
        let suspensions = Arc::new(SuspensionPoller::new(context.home.clone(), &first.name));
        if desk.machine.has_task_with_timeout() {
            suspensions.read().await;
        }
        let _polling = AbortOnDropHandle::new(tokio::spawn(suspensions.clone().poll()));
        let mut known_suspensions = suspensions.known.subscribe();
        let mut conductor = Self { desk, workshop, jobs: HashMap::new(), branches, notifier, suspensions, last_event };
        let mut latest = delivery.settings.source.latest.clone();
        delivery.door.send_replace(Some(Door { requests: request_sender, keeper }));
        let (mut asked, mut reported) = (Vec::new(), Vec::new());
        loop {
            let project = latest.borrow_and_update().project.clone().unwrap_or_else(|| first.clone());
            let sleep = conductor.turn(project, std::mem::take(&mut asked), std::mem::take(&mut reported)).await?;
            tokio::select! {
                _ = requests.recv_many(&mut asked, WAITING_REQUESTS) => {}
                _ = reports.recv_many(&mut reported, 10_000) => {}
                events = delivery.observations.next() => events.into_iter().for_each(|event| conductor.desk.record(event)),
                changed = latest.changed() => changed.map_err(|_| stopped("the repository is no longer followed"))?,
                Ok(()) = known_suspensions.changed() => {}
                () = tokio::time::sleep(sleep) => {}
            }
        }
    }

    /// Returns how long nothing will happen by itself.
    async fn turn(
        &mut self,
        project: Arc<Project>,
        asked: Vec<Request>,
        reported: Vec<(String, Report)>,
    ) -> Result<Duration> {
        self.notifier.follow(&project, self.last_event);
        let desk = &mut self.desk;
        let now = Utc::now();
        // A suspension that was acknowledged a moment ago must already keep the task from timing out.
        if desk.machine.has_overdue_task(now) {
            self.suspensions.read().await;
        }
        let suspensions = self.suspensions.in_force(now);
        // Ordering versions may read Git's history.
        let answers: Vec<_> = block_in_place(|| {
            desk.machine.set_time(now);
            for (task, report) in reported {
                // A deferred task may start again in this very turn, and then needs a new job.
                if matches!(report, Report::Done(_)) {
                    self.jobs.remove(&task);
                }
                desk.machine.report(&task, report);
            }
            desk.adopt(project);
            desk.machine.set_suspensions(&suspensions);
            desk.advance();
            let answers: Vec<_> = asked.into_iter().map(|request| request(desk)).collect();
            if !answers.is_empty() {
                desk.advance();
            }
            // This covers the tasks that have just started.
            desk.machine.set_suspensions(&suspensions);
            answers
        });
        let changes = desk.take_changes();
        self.workshop.context.home.check_tenure()?;
        self.workshop.history.save(&changes).await?;
        for run in changes.runs.iter().filter(|run| !run.is_open() && !run.tasks.is_empty()) {
            let result = run.result.map_or("aborted", |result| result.as_str());
            metrics::add(Count::Runs, self.workshop.history.project(), Some(("result", result)), 1);
        }
        self.last_event = desk.machine.last_event();
        answers.into_iter().for_each(|answer| answer());
        if !changes.events.is_empty() {
            changes.events.iter().for_each(log);
            self.workshop.delivery.news.send_replace(());
        }
        self.match_jobs_to_tasks();
        self.suspensions.is_needed.send_replace(self.desk.machine.has_task_with_timeout());
        let until_alarm = self.desk.next_alarm().map(|alarm| (alarm - Utc::now()).to_std().unwrap_or_default());
        Ok(until_alarm.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP))
    }

    fn match_jobs_to_tasks(&mut self) {
        let machine = &self.desk.machine;
        self.jobs.retain(|task, _| machine.is_running(task));
        let running = machine.open_runs().filter_map(|run| Some(run.running_task()?.id.clone()));
        self.workshop.keeper.tasks.send_replace(Some(running.collect()));
        let branch = |run: &Run| Some(pull_requests::branch(&self.desk.project().name, run, run.running_index()?));
        self.branches.send_replace(Some(machine.open_runs().filter_map(branch).collect()));
        for run in machine.open_runs() {
            let Some(task) = run.running_task().filter(|task| is_own(task)) else { continue };
            self.jobs.entry(task.id.clone()).or_insert_with(|| {
                let job = Job {
                    workshop: self.workshop.clone(),
                    run: run.clone(),
                    task: task.clone(),
                    pull_request: task.pull_request.clone().into(),
                    lane: machine.lane(&run.lane()),
                };
                AbortOnDropHandle::new(tokio::spawn(job.carry_out()))
            });
        }
    }
}

async fn keep_pruning(keeper: Arc<Keeper>, retention: Duration) {
    loop {
        if let Err(problem) = keeper.history.prune(Utc::now() - retention).await.and(keeper.prune().await) {
            tracing::warn!("old history stays: {problem}");
        }
        tokio::time::sleep(PRUNE_EVERY.min(retention)).await;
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
