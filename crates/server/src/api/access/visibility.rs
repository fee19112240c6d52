//! Hides what a stage's Pods, workflows and Terraform have said from callers who have no role in that stage.
//!
//! The board and the history show the whole project. Their messages can quote logs, though, which are private.

use super::{Caller, Permission};
use towpath_delivery::history::{Event, EventKind, Run, Verdict, WorkflowRecord};
use towpath_delivery::trailer;
use towpath_engine::status::ServiceStatus;
use towpath_git::{CONFIG_FOLDER, CommitDetails};

impl Caller {
    fn sees(&self, stage: &str) -> bool {
        self.require(Permission::View, Some(stage)).is_ok()
    }

    fn sees_every_stage(&self) -> bool {
        self.require(Permission::View, None).is_ok()
    }

    /// Replaces a message from a stage that the caller may not see. An empty `stage` stands for the whole project.
    pub fn conceal_message(&self, stage: &str, message: &mut String) {
        if !self.sees(stage) && !message.is_empty() {
            *message = withheld(stage);
        }
    }

    pub fn conceal_runs(&self, runs: &mut [Run]) {
        if self.sees_every_stage() {
            return;
        }
        for run in runs {
            // A run inherits the outputs of the runs before it, and their failure as its reason.
            if let Some(parent) = &run.triggered_by {
                run.data.clear();
                if run.incoming == Some(Verdict::Fail) {
                    run.cause.reason = format!("run {parent} failed");
                }
            }
            if self.sees(&run.stage) {
                continue;
            }
            run.data.clear();
            let public = run.public_message();
            if public != run.message {
                run.message = format!("{public}; {}", withheld(&run.stage));
            }
            for task in run.tasks.iter_mut().filter(|task| task.may_quote_logs()) {
                self.conceal_message(&run.stage, &mut task.message);
            }
        }
    }

    pub fn conceal_event(&self, event: &mut Event) {
        use EventKind::{GateFailed, RollbackFinished, RunFinished, TaskFinished};
        let stage = event.stage.as_deref().unwrap_or("");
        if self.sees(stage) || !event.is_any(&[TaskFinished, GateFailed, RollbackFinished, RunFinished]) {
            return;
        }
        // These are stored as `NAME RESULT: DETAILS`.
        if let Some((ending, _)) = event.message.split_once(": ") {
            event.message = format!("{ending}; {}", withheld(stage));
        }
    }

    pub fn conceal_status(&self, status: &mut ServiceStatus) {
        self.conceal_message(&status.stage, &mut status.message);
    }

    /// That a workflow ran is history. What its steps were given and put out is as private as its log.
    pub fn conceal_workflow(&self, record: &mut WorkflowRecord) {
        if self.sees(&record.stage) {
            return;
        }
        record.variables.clear();
        record.status.steps.clear();
        record.status.conditions.clear();
        record.status.trouble = None;
        self.conceal_message(&record.stage, &mut record.status.message);
    }

    /// The body of a rollback's commit can quote the failure that caused it.
    pub fn conceal_commit(&self, commit: &mut CommitDetails) {
        let is_in_a_hidden_stage = |path: &String| match path.split('/').collect::<Vec<_>>()[..] {
            [CONFIG_FOLDER, "stages", stage, ..] => !self.sees(stage),
            _ => false,
        };
        if commit.message.contains(&trailer("")) && commit.files.iter().any(is_in_a_hidden_stage) {
            commit.message = commit.message.lines().next().unwrap_or_default().to_owned();
        }
    }
}

fn withheld(stage: &str) -> String {
    let place = if stage.is_empty() { "every stage" } else { stage };
    format!("the details need the role viewer in {place}")
}
