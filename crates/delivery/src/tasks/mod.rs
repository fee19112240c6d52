//! The tasks that Towpath carries out itself. Each can be started again at any point, and then finishes its work.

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
use crate::history::{History, PullRequest, Run, StageRecord, Task, Verdict};
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::problem::{Problem, Result};
use towpath_engine::Context;

pub use rollback::rollback_target;
pub use workflow::is_declared;

/// What all jobs share.
pub struct TaskContext {
    pub delivery: Arc<Delivery>,
    pub context: Context,
    pub pins: PinWriter,
    pub http: reqwest::Client,
    pub history: History,
    pub recorder: Arc<WorkflowRunRecorder>,
    pub reporter: mpsc::UnboundedSender<(String, Report)>,
}

/// One task, with its run and its lane as they were when the job began.
pub struct TaskWorker {
    pub shared: Arc<TaskContext>,
    pub run: Run,
    pub task: Task,
    pub stage_record: StageRecord,
    /// Unlike `task.pull_request`, this is kept up to date.
    pub pull_request: Mutex<Option<PullRequest>>,
}

/// Why a task ends before its last line.
enum Stop {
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
    /// A transient failure is tried again, until the machine times the task out.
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
        match self.task.name.as_str() {
            "evaluation" => self.evaluate().await,
            "get-action" => self.choose_action().await,
            _ if self.task.is_declared => self.run_workflow().await,
            _ if !self.shared.delivery.settings.scope.covers(&self.run.service_id()) => {
                stop(End::Superseded, format!("this server does not reconcile {}", self.run.service_id()))
            }
            "deployment" => self.deploy().await,
            "release" => self.release().await,
            _ => self.roll_back().await,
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
