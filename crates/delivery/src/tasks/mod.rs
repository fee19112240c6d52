//! The workers for the tasks that Towpath runs itself. After a crash at any point, a new worker finishes the task.

mod deployment;
mod evaluation;
mod pin_change;
mod pull_request;
mod release;
mod remediation;
mod rollback;
mod workflow;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;

use super::Delivery;
use super::machine::{End, Outcome, Report};
use super::pins::PinWriter;
use super::workflows::WorkflowRunRecorder;
use crate::history::{History, PullRequest, Run, StageRecord, Task, TaskKind, Verdict};
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::problem::{Problem, Result};
use towpath_engine::Context;

pub use rollback::rollback_target;
pub use workflow::is_declared;

/// The connections and services that all workers share.
pub struct TaskContext {
    pub delivery: Arc<Delivery>,
    pub context: Context,
    pub pins: PinWriter,
    pub http: reqwest::Client,
    pub history: History,
    pub recorder: Arc<WorkflowRunRecorder>,
    pub reporter: mpsc::UnboundedSender<(String, Report)>,
}

/// Runs one task. The run, the task and the stage's record are copies from when the worker started.
pub struct TaskWorker {
    pub shared: Arc<TaskContext>,
    pub run: Run,
    pub task: Task,
    pub stage_record: StageRecord,
    /// Unlike `task.pull_request`, this is kept up to date.
    pub pull_request: Mutex<Option<PullRequest>>,
}

/// Why an attempt at a task returns early.
enum Stop {
    /// The task is over, with this outcome.
    Early(Box<Outcome>),
    Problem(Problem),
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

fn stop<T>(end: End, message: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Early(Box::new(Outcome::new(end, message))))
}

impl TaskWorker {
    /// Runs the task and reports its outcome. A transient failure is retried until the machine times the task out.
    pub async fn run_to_completion(self) {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(15));
        let outcome = loop {
            match self.attempt().await {
                Ok(outcome) => break Box::new(outcome),
                Err(Stop::Early(outcome)) => break outcome,
                Err(Stop::Problem(problem)) if problem.is_transient => self.note(problem.to_string()),
                Err(Stop::Problem(problem)) => {
                    break Box::new(Outcome::new(End::With(Verdict::Fail), problem.to_string()));
                }
            }
            tokio::time::sleep(backoff.next_delay()).await;
        };
        self.report(Report::Done(outcome));
    }

    async fn attempt(&self) -> Result<Outcome, Stop> {
        self.await_merge().await?;
        let id = self.run.service_id();
        match self.task.kind() {
            TaskKind::Evaluation => self.evaluate().await,
            TaskKind::GetAction => self.choose_action().await,
            // These get a worker only if the repository has a workflow for them, which it never has for an approval.
            TaskKind::Test | TaskKind::Action | TaskKind::Custom | TaskKind::Approval => self.run_workflow().await,
            _ if !self.shared.delivery.settings.scope.covers(&id) => {
                stop(End::Superseded, format!("this server does not reconcile {id}"))
            }
            TaskKind::Deployment => self.deploy().await,
            TaskKind::Release => self.release().await,
            TaskKind::Rollback => self.roll_back().await,
        }
    }

    fn report(&self, report: Report) {
        let _ = self.shared.reporter.send((self.task.id.clone(), report));
    }

    fn note(&self, note: String) {
        self.report(Report::Note(note));
    }

    fn project(&self) -> Result<Arc<Project>> {
        self.shared.delivery.settings.source.newest_project()
    }
}
