//! Creates a WorkflowRun for each workflow record, copies its status back, and deletes it once its end is saved.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{Launch, new_record};
use crate::history::{History, IfExists, WorkflowFilter, WorkflowRecord};
use towpath_config::first_problem;
use towpath_controllers::workflow;
use towpath_core::backoff::Backoff;
use towpath_core::digest::Hasher;
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, ServiceId};
use towpath_core::problem::Result;
use towpath_crds::{RUN_ID_LABEL, RunPhase, SYSTEM_NAMESPACE, TARGETS_ANNOTATION, WorkflowStatus};
use towpath_engine::{Context, Source};
use towpath_io::metrics::{self, Count};
use towpath_io::threads::blocking;
use towpath_io::workers::run_one_task_per_key;
use towpath_kube::{Resource, WatchEvent};

/// This finalizer keeps a WorkflowRun until its last status is in the history.
const RECORD_FINALIZER: &str = "towpath.dev/record";
const DELETED: &str = "someone has deleted its WorkflowRun";

pub struct WorkflowRunRecorder {
    pub context: Context,
    pub history: History,
    source: Source,
    retention: Duration,
    /// The queue of the ids of the records to reconcile.
    queue: mpsc::UnboundedSender<String>,
    /// The tasks that are running, once that is known. The workflow of any other task is cancelled.
    pub running_tasks: watch::Sender<Option<BTreeSet<String>>>,
    /// This channel changes whenever a record does.
    pub record_changes: watch::Sender<()>,
}

impl WorkflowRunRecorder {
    /// Starts the recorder, which works for as long as the returned handle is kept.
    pub fn spawn(
        context: Context,
        history: History,
        source: Source,
        retention: Duration,
    ) -> (Arc<Self>, AbortOnDropHandle<()>) {
        let (queue, ids) = mpsc::unbounded_channel();
        let running_tasks = watch::Sender::default();
        let record_changes = watch::Sender::default();
        let recorder = Arc::new(Self { context, history, source, retention, queue, running_tasks, record_changes });
        (recorder.clone(), AbortOnDropHandle::new(tokio::spawn(async move { recorder.run(ids).await })))
    }

    /// Stores a record, and has its workflow started. A record that exists already stays as it is.
    pub async fn start(&self, record: &WorkflowRecord) -> Result<()> {
        self.history.save_workflow(record, IfExists::Keep).await?;
        self.enqueue(&record.id);
        Ok(())
    }

    pub async fn cancel(&self, id: &str, by: &str) -> Result<()> {
        self.history.cancel_workflow(id, by).await?;
        self.enqueue(id);
        Ok(())
    }

    fn enqueue(&self, id: &str) {
        // If the recorder has stopped, the next one finds the open record in the history.
        let _ = self.queue.send(id.to_owned());
    }

    async fn run(&self, mut ids: mpsc::UnboundedReceiver<String>) {
        let (sender, mut declared) = mpsc::unbounded_channel();
        let on_watch_event = |seen| {
            let is_gone = matches!(seen, WatchEvent::Gone(_));
            let (WatchEvent::Present(run) | WatchEvent::Gone(run)) = seen else { return };
            match run.label(RUN_ID_LABEL) {
                Some(id) => self.enqueue(id),
                None => {
                    let _ = sender.send((run, is_gone));
                }
            }
        };
        let note_declared = async {
            while let Some((run, is_gone)) = declared.recv().await {
                retry_until_ok(|| self.note_declared(&run, is_gone)).await;
            }
        };
        let resume = async {
            let open = WorkflowFilter { only_open: true, ..WorkflowFilter::default() };
            let newest_first = retry_until_ok(|| self.history.workflows(&open, None, u32::MAX)).await;
            for record in newest_first.iter().rev() {
                self.enqueue(&record.id);
            }
        };
        let kind = Resource::workflow_runs();
        let query = workflow::ControllerScope::Project(self.history.project().to_owned()).query();
        tokio::join!(
            run_one_task_per_key(&mut ids, |id, changed| self.follow_record(id, changed)),
            self.context.home.follow(&kind, &query, None, on_watch_event),
            note_declared,
            resume
        );
    }

    /// Reconciles one record whenever it changes, and cancels its workflow if its task ends first.
    async fn follow_record(&self, id: String, changed: Arc<Notify>) {
        let mut tasks = self.running_tasks.subscribe();
        while let Some(task) = retry_until_ok(|| self.reconcile(&id)).await {
            let has_ended = async {
                drop(tasks.wait_for(|running| running.as_ref().is_some_and(|running| !running.contains(&task))).await)
            };
            tokio::select! {
                () = has_ended => retry_until_ok(|| self.history.cancel_workflow(&id, "the end of its task")).await,
                () = changed.notified() => {}
            }
        }
    }

    /// Takes a record and its WorkflowRun one step on. Returns the task whose end would cancel it.
    async fn reconcile(&self, id: &str) -> Result<Option<String>> {
        let home = &self.context.home;
        let record = self.history.workflow(id).await?;
        let runs = home.objects(Resource::workflow_runs());
        let own_name = Launch::name(self.history.project(), id);
        let name = record.as_ref().and_then(|record| record.object.as_ref()).unwrap_or(&own_name);
        let mut run = runs.get(SYSTEM_NAMESPACE, name).await?;
        let has_record = record.is_some();
        let mut record = match record {
            Some(record) if record.is_declared => {
                let is_there = run.is_some_and(|run| declared_id(&run) == id);
                if !is_there {
                    self.end(record, RunPhase::Cancelled, DELETED).await?;
                }
                return Ok(None);
            }
            record => record.unwrap_or_default(),
        };
        if run.is_none() && has_record && !record.status.phase.has_ended() {
            run = self.launch_or_end(&record).await?;
        }
        let Some(run) = run else { return Ok(None) };
        let mut status = WorkflowStatus::of(&run);
        if status.outcome == Some(RunPhase::Cancelled)
            && let Some(by) = &record.cancelled_by
        {
            status.message = status.message.replacen("it was cancelled", &format!("cancelled by {by}"), 1);
        }
        let has_ended = status.phase.has_ended();
        if has_record && (record.object.is_none() || record.status != status) {
            record.object = Some(run.name().to_owned());
            record.workflow_hash = run.part("/spec/workflowHash");
            record.status = status;
            self.save(record.clone()).await?;
        }
        if has_ended {
            Launch::remove_files(home, id).await?;
        }
        // A WorkflowRun whose record was lost with the database belongs to nobody, and is deleted too.
        if !run.is_terminating() && (has_ended || record.cancelled_by.is_some() || !has_record) {
            runs.delete(&run).await?;
        } else if has_ended {
            runs.set_finalizer(&run, RECORD_FINALIZER, false).await?;
        }
        if has_ended || record.cancelled_by.is_some() {
            return Ok(None);
        }
        Ok(record.task)
    }

    /// Creates the missing WorkflowRun of an open record. If that must not or cannot be done, it ends the record.
    async fn launch_or_end(&self, record: &WorkflowRecord) -> Result<Option<Value>> {
        let (phase, why) = match (&record.object, &record.cancelled_by) {
            (None, None) => match self.launch(record).await {
                Ok(run) => return Ok(Some(run)),
                Err(problem) if problem.is_transient => {
                    let status = WorkflowStatus { trouble: Some(problem.to_string()), ..WorkflowStatus::default() };
                    self.save(WorkflowRecord { status, ..record.clone() }).await?;
                    return Err(problem);
                }
                Err(problem) => (RunPhase::Failed, problem.to_string()),
            },
            (None, Some(by)) => (RunPhase::Cancelled, format!("cancelled by {by}")),
            (Some(_), _) => (RunPhase::Cancelled, DELETED.to_owned()),
        };
        Launch::remove_files(&self.context.home, &record.id).await?;
        self.end(record.clone(), phase, &why).await?;
        Ok(None)
    }

    async fn launch(&self, record: &WorkflowRecord) -> Result<Value> {
        let project = self.source.newest_project()?;
        let read = project.clone();
        let wanted = record.clone();
        let launch = blocking(move || Launch::read(&read, &wanted)).await?.map_err(first_problem)?;
        let metadata = json!({"labels": {PROJECT_LABEL: project.name}, "finalizers": [RECORD_FINALIZER]});
        launch.create(&self.context, &project, record, metadata).await
    }

    async fn save(&self, record: WorkflowRecord) -> Result<()> {
        self.context.home.check_lease_is_held()?;
        let has_just_ended = record.status.phase.has_ended()
            && self.history.workflow(&record.id).await?.is_some_and(|before| !before.status.phase.has_ended());
        self.history.save_workflow(&record, IfExists::UpdateIfOpen).await?;
        if has_just_ended {
            metrics::add(
                Count::Workflows,
                self.history.project(),
                Some(("phase", &format!("{:?}", record.status.phase))),
                1,
            );
        }
        self.record_changes.send_replace(());
        Ok(())
    }

    async fn end(&self, mut record: WorkflowRecord, phase: RunPhase, message: &str) -> Result<()> {
        record.status = WorkflowStatus {
            phase,
            message: message.to_owned(),
            trouble: None,
            finished_at: Some(Utc::now()),
            ..record.status
        };
        self.save(record).await
    }

    /// Records a WorkflowRun that a service declares. The engine creates and deletes those, so they are only observed.
    async fn note_declared(&self, run: &Value, is_gone: bool) -> Result<()> {
        let status = WorkflowStatus::of(run);
        let is_too_old = status.finished_at.is_some_and(|end| end + self.retention < Utc::now());
        if is_too_old || run.namespace() != SYSTEM_NAMESPACE {
            return Ok(());
        }
        let Some(created) = status.started_at else { return Ok(()) };
        let id = ServiceId::new(run.label(STAGE_LABEL).unwrap_or(""), run.label(SERVICE_LABEL).unwrap_or(""));
        let version = self
            .source
            .project()
            .and_then(|project| Some(project.placements.get(&id)?.version.clone()))
            .unwrap_or_default();
        let fresh = WorkflowRecord {
            id: declared_id(run),
            number: created.timestamp_micros(),
            workflow: run.annotation(TARGETS_ANNOTATION).unwrap_or(run.name()).to_owned(),
            version: version.name,
            commit: version.commit,
            actor: "sync".to_owned(),
            created,
            workflow_hash: run.part("/spec/workflowHash"),
            object: Some(run.name().to_owned()),
            is_declared: true,
            ..new_record(&id)
        };
        let record = WorkflowRecord { status, ..self.history.workflow(&fresh.id).await?.unwrap_or(fresh) };
        if is_gone && !record.status.phase.has_ended() {
            self.end(record, RunPhase::Cancelled, DELETED).await
        } else {
            self.save(record).await
        }
    }

    /// Deletes the records that are past retention. Their logs go first, so that no log is left without a record.
    pub async fn prune(&self) -> Result<()> {
        loop {
            let old = self.history.old_workflows(Utc::now() - self.retention).await?;
            if old.is_empty() {
                return Ok(());
            }
            for record in old {
                let locations: Vec<&String> =
                    record.status.attempts().flat_map(|attempt| attempt.log.iter().chain(&attempt.artifacts)).collect();
                for location in locations {
                    if let Err(problem) = self.context.workflows.logs.delete(location).await
                        && problem.is_transient
                    {
                        return Err(problem);
                    }
                }
                self.history.forget_workflow(&record.id).await?;
            }
        }
    }
}

fn declared_id(run: &Value) -> String {
    Hasher::default().part(run.uid()).part(run.text("/status/request")).finish().short(10)
}

/// Repeats `attempt`, with growing delays, until it succeeds.
async fn retry_until_ok<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> T {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(15));
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(problem) => {
                let delay = backoff.next_delay();
                if delay > Duration::from_secs(2) {
                    tracing::warn!("a workflow waits: {problem}");
                }
                tokio::time::sleep(delay).await;
            }
        }
    }
}
