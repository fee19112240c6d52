//! The interface of an executor, which runs a workflow's steps as Pods or through Tekton.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::RunContext;
use super::step_inputs::StepInputs;
use towpath_core::problem::Result;
use towpath_crds::{StepAttempt, WorkflowStatus};

#[derive(Default)]
pub struct Observed {
    /// Each step's attempts by the step's name, oldest first. `None` stands for an attempt whose Pod is gone.
    pub attempts: BTreeMap<String, Vec<Option<StepAttempt>>>,
    /// The steps that get no further attempt, whatever their `retries` say.
    pub out_of_retries: BTreeSet<String>,
    pub pods: Vec<Value>,
    /// Why the executor has given up on the whole run.
    pub failure: Option<String>,
    /// Why nothing happens, where no step says so.
    pub delay: Option<String>,
}

pub trait Executor: Sync {
    fn observe(&self, context: &RunContext) -> impl Future<Output = Result<Observed>> + Send;

    /// Creates what is missing. `due` has each step that may start, with the number of its attempt.
    fn start(
        &self,
        context: &RunContext,
        inputs: &StepInputs,
        status: &mut WorkflowStatus,
        observed: &Observed,
        due: &[(usize, usize)],
    ) -> impl Future<Output = Result<()>> + Send;

    /// Stops and deletes what it has made, and tells whether all of that is gone.
    fn remove(&self, context: &RunContext) -> impl Future<Output = Result<bool>> + Send;
}
