//! Takes one run from its start to its end. Each reconcile reads it afresh, so a crash at any point loses nothing.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::FutureExt;
use futures::future::maybe_done;
use serde_json::Value;
use tokio::sync::Notify;

use super::executor::{Executor, Observed};
use super::pods::Pods;
use super::step_inputs::StepInputs;
use super::tekton::Tekton;
use super::{RUN_LABEL, RunContext, Settings, logs, max_run_duration, progress, step_inputs, timeout_of};
use crate::Name;
use towpath_config::workflow;
use towpath_core::backoff::Backoff;
use towpath_core::digest::Hasher;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::{
    ATTENDED_ANNOTATION, CLEANUP_FINALIZER, Condition, ExecutorKind, RunPhase, RunTarget, SYSTEM_NAMESPACE, StepStatus,
    WorkflowRunSpec, WorkflowStatus, compact, is_on_request, request_of,
};
use towpath_kube::{Cluster, Objects, Resource};

/// Pods are polled: often just after a change, and less often while nothing changes.
const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

pub fn is_at_rest(run: &Value) -> bool {
    let status = WorkflowStatus::of(run);
    status.phase.has_ended() || (is_on_request(run) && request_of(run).is_none() && status.started_at.is_none())
}

enum Next {
    Done,
    AwaitSlot,
    After(Duration),
}

pub struct RunReconciler<'a> {
    home: &'a Arc<Cluster>,
    settings: &'a Settings,
    name: Name,
    is_attendant: bool,
    cluster: Option<Arc<Cluster>>,
    /// The cached inputs, with the prefix of the run that they are for.
    inputs: Option<(String, Arc<StepInputs>)>,
    poll_backoff: Backoff,
}

impl<'a> RunReconciler<'a> {
    pub fn new(home: &'a Arc<Cluster>, settings: &'a Settings, name: Name, is_attendant: bool) -> Self {
        Self { home, settings, name, is_attendant, cluster: None, inputs: None, poll_backoff: POLL_BACKOFF }
    }

    pub async fn run(mut self, changed: Arc<Notify>) {
        let mut slot = pin!(maybe_done(self.settings.places.acquire()));
        let mut retries = RETRY_BACKOFF;
        loop {
            let has_slot = slot.as_mut().now_or_never().is_some();
            match self.reconcile(has_slot).await {
                Ok(Next::Done) => return,
                Ok(Next::AwaitSlot) => tokio::select! { () = slot.as_mut() => {}, () = changed.notified() => {} },
                Ok(Next::After(delay)) => {
                    retries.reset();
                    let _ = tokio::time::timeout(delay, changed.notified()).await;
                }
                Err(problem) => {
                    tracing::debug!(run = self.name.1, "{problem}");
                    tokio::time::sleep(retries.next_delay()).await;
                }
            }
        }
    }

    fn runs(&self) -> Objects<'a> {
        self.home.objects(Resource::workflow_runs())
    }

    async fn reconcile(&mut self, has_slot: bool) -> Result<Next> {
        let Some(mut run) = self.runs().get(&self.name.0, &self.name.1).await? else { return Ok(Next::Done) };
        let attended = run.annotation(ATTENDED_ANNOTATION).and_then(|time| time.parse::<DateTime<Utc>>().ok());
        if is_at_rest(&run) {
            return self.runs().set_finalizer(&run, CLEANUP_FINALIZER, false).await.map(|_| Next::Done);
        } else if let Some(left) = attended.and_then(|until| (until - Utc::now()).to_std().ok())
            && !self.is_attendant
            && !run.is_terminating()
        {
            return Ok(Next::After(left));
        }
        let spec: WorkflowRunSpec = run.part("/spec");
        let mut status = WorkflowStatus::of(&run);
        if status.started_at.is_none() {
            status.request = request_of(&run).map(str::to_owned);
            match refusal(&run, &spec) {
                _ if run.is_terminating() => progress::end(&mut status, RunPhase::Cancelled, "it was cancelled"),
                Some(problem) => progress::end(&mut status, RunPhase::Failed, &problem.to_string()),
                None if has_slot => {
                    run = self.runs().set_finalizer(&run, CLEANUP_FINALIZER, true).await?;
                    status = self.started(&run, &spec, status);
                }
                None => {
                    "waiting for other runs to end".clone_into(&mut status.message);
                    return self.save(&mut run, &mut status).await.map(|()| Next::AwaitSlot);
                }
            }
            if let Some(outcome) = status.outcome {
                finish(&mut status, outcome);
            }
            return self.save(&mut run, &mut status).await.map(|()| Next::After(Duration::ZERO));
        }
        let before = status.clone();
        if let Err(problem) = self.advance(&mut run, &spec, &mut status).await {
            if before.trouble != Some(problem.to_string()) {
                tracing::warn!(run = self.name.1, "{problem}");
            }
            // What was not saved on the way is found again at the next reconcile.
            let mut saved = WorkflowStatus { trouble: Some(problem.to_string()), ..WorkflowStatus::of(&run) };
            if is_past(&saved, max_run_duration(&spec)) || (!problem.is_transient && self.cluster.is_none()) {
                let left = format!("{problem}; anything with the label {RUN_LABEL}={} is left", saved.prefix);
                let outcome =
                    saved.outcome.take().filter(|outcome| *outcome == RunPhase::Cancelled).unwrap_or(RunPhase::Failed);
                progress::end(&mut saved, outcome, &left);
                finish(&mut saved, outcome);
                saved.trouble = None;
            }
            self.cluster = None;
            self.save(&mut run, &mut saved).await?;
            return Err(problem);
        }
        if status != before {
            self.poll_backoff.reset();
        }
        Ok(Next::After(self.poll_backoff.next_delay()))
    }

    fn started(&self, run: &Value, spec: &WorkflowRunSpec, status: WorkflowStatus) -> WorkflowStatus {
        let own = RunTarget { namespace: run.namespace().to_owned(), ..RunTarget::default() };
        let unique = Hasher::default().part(run.uid()).part(request_of(run).unwrap_or("")).finish().short(12);
        WorkflowStatus {
            phase: RunPhase::Running,
            message: String::new(),
            started_at: Some(Utc::now()),
            executor: Some(spec.executor.unwrap_or(self.settings.executor)),
            target: spec.target.clone().unwrap_or(own),
            prefix: format!("towpath-{unique}"),
            steps: spec
                .steps
                .iter()
                .map(|step| StepStatus { name: step.name.clone(), ..StepStatus::default() })
                .collect(),
            ..status
        }
    }

    async fn save(&self, run: &mut Value, status: &mut WorkflowStatus) -> Result<()> {
        let reason = format!("{:?}", status.phase);
        status.observed_generation = run.generation();
        status.conditions =
            Condition::ready(&status.conditions, status.phase == RunPhase::Succeeded, &reason, &status.message);
        *run = self.runs().set_status(run, compact(status)).await?;
        Ok(())
    }

    async fn advance(&mut self, run: &mut Value, spec: &WorkflowRunSpec, status: &mut WorkflowStatus) -> Result<()> {
        let cluster = match &self.cluster {
            Some(cluster) => cluster.clone(),
            None => {
                let secret = status.target.kubeconfig_secret.as_deref();
                self.cluster.insert(self.home.reach(secret, self.settings.allow_exec_plugins).await?).clone()
            }
        };
        if let Some(Err(problem)) = cluster.tenant().map(|tenant| tenant.check_namespace(&status.target.namespace)) {
            self.cluster = None;
            return Err(problem);
        }
        let read = run.clone();
        let target = status.target.clone();
        let prefix = status.prefix.clone();
        let context = RunContext {
            home: self.home,
            cluster: &cluster,
            settings: self.settings,
            run: &read,
            spec,
            target,
            prefix,
        };
        match status.executor.unwrap_or_default() {
            ExecutorKind::Pods => self.advance_by(&Pods, &context, run, status).await,
            ExecutorKind::Tekton => self.advance_by(&Tekton, &context, run, status).await,
        }
    }

    async fn advance_by(
        &mut self,
        executor: &impl Executor,
        context: &RunContext<'_>,
        run: &mut Value,
        status: &mut WorkflowStatus,
    ) -> Result<()> {
        if status.outcome.is_none() {
            let observed = executor.observe(context).await?;
            progress::record_attempts(status, context.spec, &observed, Utc::now());
            logs::archive(context, status).await?;
            match timeout_of(context.spec) {
                _ if run.is_terminating() => progress::end(status, RunPhase::Cancelled, "it was cancelled"),
                timeout => progress::judge(status, &observed, is_past(status, timeout).then_some(timeout)),
            }
            status.trouble = None;
            if status.outcome.is_none() {
                // The status must say where a log is archived before its Pod is deleted.
                if status.attempts().any(|attempt| attempt.phase.has_ended()) {
                    self.save(run, status).await?;
                }
                match self.start_steps(executor, context, status, &observed).await {
                    Err(problem) if !problem.is_transient => {
                        progress::end(status, RunPhase::Failed, &problem.to_string())
                    }
                    started => started?,
                }
            }
        }
        if let Some(outcome) = status.outcome {
            status.trouble = None;
            logs::archive(context, status).await?;
            self.save(run, status).await?;
            if executor.remove(context).await? && step_inputs::remove(context).await? {
                finish(status, outcome);
            }
        }
        self.save(run, status).await
    }

    async fn start_steps(
        &mut self,
        executor: &impl Executor,
        context: &RunContext<'_>,
        status: &mut WorkflowStatus,
        observed: &Observed,
    ) -> Result<()> {
        if status.steps.iter().map(|step| &step.name).ne(context.spec.steps.iter().map(|step| &step.name)) {
            return Err(Problem::new("its steps were edited while it ran").hint("make another WorkflowRun"));
        }
        let inputs = match self.inputs.clone().filter(|(prefix, _)| *prefix == context.prefix) {
            Some((_, inputs)) => inputs,
            None => {
                self.inputs.insert((context.prefix.clone(), Arc::new(StepInputs::provide(context).await?))).1.clone()
            }
        };
        let due = progress::due(status, context.spec);
        for (step, _) in due.iter().filter(|(_, attempt)| *attempt == 0) {
            inputs.provide_variables(context, status, *step).await?;
        }
        executor.start(context, &inputs, status, observed, &due).await
    }
}

/// Shows the outcome as the run's phase, which tells everyone that the run is over.
fn finish(status: &mut WorkflowStatus, outcome: RunPhase) {
    status.phase = outcome;
    status.finished_at = Some(Utc::now());
}

fn is_past(status: &WorkflowStatus, limit: Duration) -> bool {
    status.started_at.is_some_and(|start| Utc::now() > start + limit)
}

/// Returns why the run may not start. Only those who may write in Towpath's own namespace may send steps elsewhere.
fn refusal(run: &Value, spec: &WorkflowRunSpec) -> Option<Problem> {
    if spec.target.is_some() && run.namespace() != SYSTEM_NAMESPACE {
        return Some(
            Problem::new(format!("only a run in {SYSTEM_NAMESPACE} may have a `target`")).hint("leave it out"),
        );
    }
    workflow::check(spec).into_iter().next().map(|(_, _, problem)| problem)
}
