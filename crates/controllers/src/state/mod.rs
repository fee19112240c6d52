//! Applies a TerraformState while it exists, and destroys its resources when it is deleted on purpose.
//!
//! `Reconcile::run` is one pass: it records the report of a run that has ended, reads the spec, asks
//! `StateRecord::next` what to do, and does that.

mod kept;
mod record;
mod requests;
mod sharing;
mod spec;
mod status;

use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use tokio::sync::Mutex;

pub use kept::kept_states;
pub use record::as_restored;
pub use requests::{REQUESTS, confirm, shown_run, unlock, wanted_module};
pub use sharing::{find_other_user, found_state_in_use, granted_location};

use self::record::{NextStep, Requests, StateRecord};
use self::spec::{ResolvedSpec, SpecOutcome};
use self::status::Activity;
use super::deletion::{self, Deletion};
use super::secrets::{self, owned_by};
use super::spec_cache::SpecCache;
use super::{Name, Requeue, pool};
use towpath_config::parse_duration;
use towpath_core::digest::HashKey;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::{ABANDON_ANNOTATION, CONFIRM_ANNOTATION, ModuleSpec, TerraformStatus, UNLOCK_ANNOTATION, compact};
use towpath_kube::{Cluster, Objects, ProjectState, Query, Resource};
use towpath_terraform::{
    Job, Launcher, Liveness, Operation, Outputs, Report, Run, STATE_STORE_NAMESPACE, Settings, StateStore,
    WorkspaceState, uploads,
};

const FINALIZER: &str = "towpath.dev/destroy";
const DEFAULT_DRIFT_INTERVAL: Duration = Duration::from_secs(3600);
/// How often a runner is checked on. Its report arrives sooner, through a watch.
const RUNNER_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_secs(15);

pub struct StateController {
    home: Cluster,
    settings: Settings,
    launcher: Launcher,
    key: HashKey,
    spec_cache: SpecCache<ResolvedSpec>,
    /// Held while runs are counted and one is added.
    starting: Mutex<()>,
    /// Held from when a backend's location is found to be free until its grant is stored.
    granting: Mutex<()>,
}

/// One pass over one TerraformState.
struct Reconcile<'a> {
    states: &'a StateController,
    state_store: StateStore<'a>,
    object: Value,
    spec: ModuleSpec,
    record: StateRecord,
    /// The Secret that `record` was read from.
    stored: Option<Value>,
}

impl StateController {
    pub fn new(home: Cluster, settings: Settings, key: HashKey) -> Self {
        let launcher = Launcher::new(settings.clone());
        Self {
            spec_cache: SpecCache::new(settings.interval),
            home,
            settings,
            launcher,
            key,
            starting: Mutex::default(),
            granting: Mutex::default(),
        }
    }

    pub fn invalidate_readers_of(&self, secret: &Name) -> Vec<Name> {
        self.spec_cache.invalidate_readers_of(secret)
    }

    pub fn knows(&self, state: &Name) -> bool {
        self.spec_cache.knows(state)
    }

    fn objects(&self) -> Objects<'_> {
        self.home.objects(Resource::terraform_states())
    }

    pub async fn reconcile(&self, name: Name, skips_backoff: bool) -> Result<Requeue> {
        let found = self.objects().get(&name.0, &name.1).await?;
        let Some(object) = found.filter(|object| !object.is_terminating() || object.has_finalizer(FINALIZER)) else {
            self.spec_cache.forget(&name);
            return Ok(Requeue::default());
        };
        let id = object.id();
        self.reconcile_object(object, skips_backoff).await.map_err(|problem| problem.about(id))
    }

    async fn reconcile_object(&self, object: Value, skips_backoff: bool) -> Result<Requeue> {
        let key = StateStore::key_of(object.namespace(), object.name());
        let namespace = StateStore::namespace_of(&object);
        let state_store = StateStore { home: &self.home, namespace: &namespace, key: &key };

        let object = deletion::drop_unused_mark(&self.home, Resource::terraform_states(), object).await?;
        let object = self.objects().set_finalizer(&object, FINALIZER, true).await?;
        let (record, stored) = state_store.read_record().await?.unzip();
        if record.is_none() && namespace != STATE_STORE_NAMESPACE {
            StateStore::install(&self.home, &namespace).await?;
        }
        let record = record.unwrap_or_else(|| record_from_status(&object.part("/status")));
        Reconcile { states: self, state_store, spec: object.part("/spec"), object, record, stored }
            .run(skips_backoff)
            .await
    }
}

/// Rebuilds a lost record from the object's status, so that a lost state is not taken for a new and empty one.
fn record_from_status(status: &TerraformStatus) -> StateRecord {
    StateRecord {
        lineage: status.lineage.clone(),
        is_in_state_store: status.lineage.is_some(),
        resources: status.resources,
        ..StateRecord::default()
    }
}

impl Reconcile<'_> {
    async fn run(mut self, skips_backoff: bool) -> Result<Requeue> {
        let states = self.states;
        let run_name = Run::name(self.state_store.key, self.record.runs + 1);
        if let Some(run) = Run::read(&states.home, self.state_store.namespace, &run_name).await? {
            let Some(report) = run.report() else { return self.follow(&run).await };
            states.launcher.clean_up(&states.home, &run).await?;
            if run.job.in_pod {
                uploads::collect(self.state_store, &report).await?;
            }
            self.record_report(&run.job, report).await?;
            self.state_store.keep_runs(&[self.record.runs, self.record.shown_run]).await?;
        }
        if self.is_deleted_by_accident().await? {
            return self.keep_infrastructure().await;
        }
        let SpecOutcome { blocker, has_inputs, valid_for } = self.read_spec().await;
        let is_live_member = pool::is_member(&self.object) && !self.object.is_terminating();
        self.record.object = is_live_member.then(|| kept::copy_of(&self.object));
        self.save().await?;
        self.drop_spent_requests().await?;
        let requests = Requests {
            confirm: self.object.annotation(CONFIRM_ANNOTATION),
            unlock: self.object.annotation(UNLOCK_ANNOTATION),
            drift_interval: self
                .spec
                .drift_interval
                .as_deref()
                .map_or(Ok(DEFAULT_DRIFT_INTERVAL), parse_duration)
                .unwrap_or_default(),
            gives_up: pool::is_member(&self.object),
            skips_backoff,
        };
        let delay = match self.record.next(&requests, Utc::now()) {
            NextStep::Finish => return self.finish().await,
            NextStep::Run(_) if blocker.is_some() || !has_inputs => None,
            NextStep::Run(_) if self.is_suspended().await? => Some(RUNNER_CHECK_INTERVAL),
            NextStep::Run(operation) => return self.start(operation).await,
            NextStep::Wait(delay) => delay,
        };
        self.report(None, blocker).await?;
        Ok(Requeue { after: Some(delay.map_or(valid_for, |delay| delay.min(valid_for))), ..Requeue::default() })
    }

    async fn record_report(&mut self, job: &Job, mut report: Report) -> Result<()> {
        let Some(found) = report.found.take() else {
            self.record.record_report(job, report, Utc::now());
            return self.save().await;
        };
        let _turn = self.states.granting.lock().await;
        let refusal = find_other_user(&self.states.home, Query::default(), &self.object, &found).await?;
        self.record.record_location(found, refusal, Utc::now());
        self.save().await
    }

    /// A destroy that has begun goes on, even if the custom resource definition is deleted meanwhile.
    async fn is_deleted_by_accident(&self) -> Result<bool> {
        let has_begun = self.record.is_destroying && self.record.uid == self.object.uid();
        if !self.object.is_terminating() || has_begun {
            return Ok(false);
        }
        let deletion = deletion::classify(&self.states.home, &Resource::terraform_states(), &self.object).await?;
        Ok(deletion == Deletion::KeepsInfrastructure)
    }

    /// Lets the object go. Its state stays in the state store, where the next object of that name finds it.
    async fn keep_infrastructure(mut self) -> Result<Requeue> {
        self.record.object = Some(kept::copy_of(&self.object));
        self.save().await?;
        self.states.objects().set_finalizer(&self.object, FINALIZER, false).await?;
        let state = format!("{}/{}", self.object.namespace(), self.object.name());
        tracing::warn!(%state, "it was deleted, but nobody asked to destroy it, so its resources and its state stay");
        Ok(Requeue { is_busy: true, ..Requeue::default() })
    }

    async fn save(&mut self) -> Result<()> {
        let label = self.record.object.is_some().then_some(kept::HAS_COPY_LABEL);
        let stored = self.state_store.write_record(&self.record, label, self.stored.as_ref()).await?;
        if self.stored.replace(stored.clone()).is_some_and(|before| before != stored) {
            self.delete_unused_archives().await?;
        }
        Ok(())
    }

    /// Keeps the archives that the record refers to, and those that the cached spec may still hand out.
    async fn delete_unused_archives(&self) -> Result<()> {
        let cached = self.states.spec_cache.last(&self.object);
        let mut archives = self.record.archives();
        if let Some(cached) = &cached {
            if let Ok(Some(inputs)) = &cached.inputs {
                archives.extend([&inputs.module, &inputs.variables]);
            }
            if let Ok(environment) = &cached.environment {
                archives.push(environment);
            }
        }
        self.state_store.keep_only(&archives).await
    }

    /// Removes each request's annotation once its hold or lock is gone. Otherwise it would let the same thing through on
    /// some later day.
    async fn drop_spent_requests(&mut self) -> Result<()> {
        let StateRecord { held, lock, .. } = &self.record;
        for (key, current) in [
            (CONFIRM_ANNOTATION, held.as_ref().map(|held| &held.hold.id)),
            (UNLOCK_ANNOTATION, lock.as_ref().map(|lock| &lock.id)),
            (ABANDON_ANNOTATION, None),
        ] {
            if self.object.annotation(key).is_some_and(|requests| current.is_none_or(|current| current != requests)) {
                self.object = self
                    .states
                    .objects()
                    .patch_as_read(&self.object, json!({"metadata": {"annotations": {key: null}}}))
                    .await?;
            }
        }
        Ok(())
    }

    async fn is_suspended(&self) -> Result<bool> {
        let Some((project, service)) = super::service_of(&self.object) else { return Ok(false) };
        let suspensions = ProjectState::read(&self.states.home, project).await?.suspensions(Utc::now());
        Ok(suspensions.iter().any(|suspension| suspension.scope.covers(&service)))
    }

    /// Takes up a state that release 0.1.0 stored under a named workspace. A run in a Pod has no right to look for it.
    async fn move_workspace_state(&self) -> Result<()> {
        if self.record.is_in_state_store
            && let Some(lineage) = &self.record.lineage
            && let Some(old) = WorkspaceState::find(self.state_store, lineage).await?
        {
            old.move_to_default(self.state_store).await?;
        }
        Ok(())
    }

    async fn start(mut self, operation: Operation) -> Result<Requeue> {
        if let Err(problem) = self.move_workspace_state().await {
            if problem.is_transient {
                return Err(problem);
            }
            self.report(None, Some(problem)).await?;
            return Ok(Requeue { after: Some(QUEUE_CHECK_INTERVAL), ..Requeue::default() });
        }
        let StateController { settings, starting, .. } = self.states;
        let record = &self.record;
        let inputs = record.inputs_for(&operation).cloned().unwrap_or_default();
        let (in_pod, program) = settings.runner_for(self.state_store.namespace);
        let job = Job {
            object: super::name_of(&self.object),
            key: self.state_store.key.to_owned(),
            seal: inputs.seal(&self.states.key),
            inputs,
            environment: record.environment.clone(),
            lineage: record.lineage.clone(),
            unlock: self.object.annotation(UNLOCK_ANNOTATION).map(str::to_owned),
            unsaved_state: record.unsaved_state.clone(),
            program,
            in_pod,
            service_account: self.spec.service_account_name.clone(),
            timeout: Job::timeout_of(&self.spec),
            is_restored: record.is_restored,
            granted_location: record.granted_location.clone(),
            granted_lineage: record.lineage_to_check(),
            operation,
        };
        let turn = starting.lock().await;
        let runs = self
            .state_store
            .secrets()
            .list(&Query { metadata_only: true, ..Run::query(self.state_store.namespace, "waiting,running,applying") })
            .await?;
        if runs.iter().filter(|run| !Run::is_preview(run)).count() >= settings.max_runs {
            drop(turn);
            self.report(Some(Activity { note: "waiting for other runs to end".to_owned(), is_applying: false }), None)
                .await?;
            return Ok(Requeue { after: Some(QUEUE_CHECK_INTERVAL), is_busy: true, is_queued: true });
        }
        let run = Run::create(self.state_store, record.runs + 1, job).await?;
        drop(turn);
        self.follow(&run).await
    }

    /// Checks on a run that has no report yet, and shows its progress in the status.
    async fn follow(&mut self, run: &Run) -> Result<Requeue> {
        let (note, after) = match self.states.launcher.supervise(&self.states.home, run).await? {
            Liveness::Lost => return Ok(Requeue { after: Some(Duration::ZERO), is_busy: true, is_queued: false }),
            Liveness::Starting(why) if !why.is_empty() => (why, RUNNER_CHECK_INTERVAL),
            _ if run.job.operation == Operation::Destroy => ("destroying".to_owned(), RUNNER_CHECK_INTERVAL),
            _ => (if run.is_applying() { "applying" } else { "planning" }.to_owned(), RUNNER_CHECK_INTERVAL),
        };
        self.report(Some(Activity { is_applying: run.is_applying(), note }), None).await?;
        Ok(Requeue { after: Some(after), is_busy: true, is_queued: false })
    }

    /// Writes the status. The outputs' Secret is written first, so that whoever sees the status finds that Secret.
    async fn report(&mut self, activity: Option<Activity>, mut blocker: Option<Problem>) -> Result<()> {
        let object = &self.object;
        let name = Outputs::secret_name(object.name());
        let outputs = if object.is_terminating() { None } else { self.record.outputs.as_ref() };
        if let Some(outputs) = outputs {
            match secrets::write(&self.states.home, owned_by(outputs.to_secret(object.namespace(), &name), object))
                .await
            {
                Err(problem) if problem.is_transient => return Err(problem),
                written => blocker = blocker.or(written.err()),
            }
        }
        let before: TerraformStatus = object.part("/status");
        let status = TerraformStatus {
            outputs_secret: outputs.map(|_| name),
            state_secret: self
                .record
                .is_in_state_store
                .then(|| format!("{}/{}", self.state_store.namespace, self.state_store.state_secret())),
            ..self.record.status(&before, activity.as_ref(), blocker.map(|problem| problem.to_string()).as_deref())
        };
        if let Some(now) = status
            .conditions
            .first()
            .filter(|now| before.conditions.first().is_none_or(|before| before.reason != now.reason))
        {
            let message = if now.message.is_empty() { now.reason.to_lowercase() } else { now.message.clone() };
            tracing::info!(state = %format!("{}/{}", object.namespace(), object.name()), status = ?status.status, "{message}");
        }
        self.object = self.states.objects().set_status(object, compact(&status)).await?;
        Ok(())
    }

    /// Removes the state and the object after a destroy. The lineage leaves the status first, or a crash would make the
    /// removed state look lost.
    async fn finish(mut self) -> Result<Requeue> {
        self.record.lineage = None;
        self.report(None, None).await?;
        self.state_store.clear().await?;
        self.states.objects().set_finalizer(&self.object, FINALIZER, false).await?;
        tracing::info!(state = %format!("{}/{}", self.object.namespace(), self.object.name()), "destroyed");
        Ok(Requeue { is_busy: true, ..Requeue::default() })
    }
}
