//! Applies a TerraformState while it exists, and destroys it when it is deleted on purpose.

mod kept;
mod memory;
mod reading;
mod requests;
mod sharing;

use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use tokio::sync::Mutex;

pub use kept::kept_states;
pub use memory::as_restored;
pub use requests::{REQUESTS, confirm, shown_run, unlock, wanted_module};
pub use sharing::{find_other_user, found_state_in_use, granted_location, state_in_use};

use self::memory::{Asked, Doing, Memory, Move};
use self::reading::Reading;
use super::deletion::{self, Deletion};
use super::readings::Readings;
use super::secrets::{self, owned_by};
use super::{Name, Next, pool};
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
/// How often a runner is checked on. Its report needs no waiting for, since a watch brings it.
const CHECK_RUNNER_EVERY: Duration = Duration::from_secs(2);
const CHECK_QUEUE_EVERY: Duration = Duration::from_secs(15);

pub struct States {
    home: Cluster,
    settings: Settings,
    launcher: Launcher,
    key: HashKey,
    readings: Readings<Reading>,
    /// Held while runs are counted and one is added.
    starting: Mutex<()>,
    /// Held from when a backend's location is found to be free until its grant is stored.
    granting: Mutex<()>,
}

/// One look at one state.
struct Look<'a> {
    states: &'a States,
    state_store: StateStore<'a>,
    object: Value,
    spec: ModuleSpec,
    memory: Memory,
    /// The Secret that `memory` was read from.
    stored: Option<Value>,
}

impl States {
    pub fn new(home: Cluster, settings: Settings, key: HashKey) -> Self {
        let launcher = Launcher::new(settings.clone());
        Self {
            readings: Readings::new(settings.interval),
            home,
            settings,
            launcher,
            key,
            starting: Mutex::default(),
            granting: Mutex::default(),
        }
    }

    pub fn outdate_readers_of(&self, secret: &Name) -> Vec<Name> {
        self.readings.outdate_readers_of(secret)
    }

    pub fn knows(&self, state: &Name) -> bool {
        self.readings.knows(state)
    }

    fn objects(&self) -> Objects<'_> {
        self.home.objects(Resource::terraform_states())
    }

    pub async fn look(&self, name: Name, is_impatient: bool) -> Result<Next> {
        let found = self.objects().get(&name.0, &name.1).await?;
        let Some(object) = found.filter(|object| !object.is_terminating() || object.has_finalizer(FINALIZER)) else {
            self.readings.forget(&name);
            return Ok(Next::default());
        };
        let (key, namespace, id) =
            (StateStore::key_of(&name.0, &name.1), &StateStore::namespace_of(&object), object.id());
        let look = async {
            let object = deletion::drop_unused_mark(&self.home, Resource::terraform_states(), object).await?;
            let (object, state_store) = (
                self.objects().set_finalizer(&object, FINALIZER, true).await?,
                StateStore { home: &self.home, namespace, key: &key },
            );
            let (memory, stored) = state_store.read_record().await?.unzip();
            if memory.is_none() && namespace != STATE_STORE_NAMESPACE {
                StateStore::install(&self.home, namespace).await?;
            }
            let memory = memory.unwrap_or_else(|| recalled(&object.part("/status")));
            Look { states: self, state_store, spec: object.part("/spec"), object, memory, stored }
                .run(is_impatient)
                .await
        };
        look.await.map_err(|problem| problem.about(id))
    }
}

/// What the object itself tells, should the state store have lost its memory. That keeps a lost state from passing for none.
fn recalled(status: &TerraformStatus) -> Memory {
    Memory {
        lineage: status.lineage.clone(),
        is_in_vault: status.lineage.is_some(),
        resources: status.resources,
        ..Memory::default()
    }
}

impl Look<'_> {
    async fn run(mut self, is_impatient: bool) -> Result<Next> {
        let states = self.states;
        if let Some(run) =
            Run::read(&states.home, self.state_store.namespace, &Run::name(self.state_store.key, self.memory.runs + 1))
                .await?
        {
            match run.report() {
                Some(report) => {
                    states.launcher.tidy(&states.home, &run).await?;
                    if run.job.in_pod {
                        uploads::collect(self.state_store, &report).await?;
                    }
                    self.take_in(&run.job, report).await?;
                    self.state_store.keep_runs(&[self.memory.runs, self.memory.shown_run]).await?;
                }
                None => return self.follow(&run).await,
            }
        }
        if self.is_deleted_by_accident().await? {
            return self.keep_infrastructure().await;
        }
        let (trouble, is_whole, good_for) = self.read_spec().await?;
        let is_live_member = pool::is_member(&self.object) && !self.object.is_terminating();
        self.memory.object = is_live_member.then(|| kept::copy_of(&self.object));
        self.save().await?;
        self.drop_spent_requests().await?;
        let asked = Asked {
            confirm: self.object.annotation(CONFIRM_ANNOTATION),
            unlock: self.object.annotation(UNLOCK_ANNOTATION),
            drift_interval: self
                .spec
                .drift_interval
                .as_deref()
                .map_or(Ok(DEFAULT_DRIFT_INTERVAL), parse_duration)
                .unwrap_or_default(),
            gives_up: pool::is_member(&self.object),
            is_impatient,
        };
        let delay = match self.memory.next(&asked, Utc::now()) {
            Move::Finish => return self.finish().await,
            Move::Run(_) if trouble.is_some() || !is_whole => None,
            Move::Run(_) if self.is_suspended().await? => Some(CHECK_RUNNER_EVERY),
            Move::Run(operation) => return self.start(operation).await,
            Move::Wait(delay) => delay,
        };
        self.report(None, trouble).await?;
        Ok(Next { after: Some(delay.map_or(good_for, |delay| delay.min(good_for))), ..Next::default() })
    }

    async fn take_in(&mut self, job: &Job, mut report: Report) -> Result<()> {
        let Some(found) = report.found.take() else {
            self.memory.take_in(job, report, Utc::now());
            return self.save().await;
        };
        let _turn = self.states.granting.lock().await;
        let refusal = find_other_user(&self.states.home, Query::default(), &self.object, &found).await?;
        self.memory.take_in_location(found, refusal, Utc::now());
        self.save().await
    }

    /// A destroy that has begun goes on, even if the custom resource definition is deleted meanwhile.
    async fn is_deleted_by_accident(&self) -> Result<bool> {
        let has_begun = self.memory.is_destroying && self.memory.uid == self.object.uid();
        if !self.object.is_terminating() || has_begun {
            return Ok(false);
        }
        let deletion = deletion::judge(&self.states.home, &Resource::terraform_states(), &self.object).await?;
        Ok(deletion == Deletion::KeepsInfrastructure)
    }

    /// Lets the object go. Its state stays in the state store, where the next object of that name finds it.
    async fn keep_infrastructure(mut self) -> Result<Next> {
        self.memory.object = Some(kept::copy_of(&self.object));
        self.save().await?;
        self.states.objects().set_finalizer(&self.object, FINALIZER, false).await?;
        let state = format!("{}/{}", self.object.namespace(), self.object.name());
        tracing::warn!(%state, "it was deleted, but nobody asked to destroy it, so its resources and its state stay");
        Ok(Next { is_busy: true, ..Next::default() })
    }

    async fn save(&mut self) -> Result<()> {
        let label = self.memory.object.is_some().then_some(kept::HAS_COPY_LABEL);
        let stored = self.state_store.write_record(&self.memory, label, self.stored.as_ref()).await?;
        if self.stored.replace(stored.clone()).is_some_and(|before| before != stored) {
            let reading = self.states.readings.last(&self.object);
            let read = reading
                .iter()
                .flat_map(|reading| reading.inputs.iter().flatten())
                .flat_map(|inputs| [&inputs.module, &inputs.variables]);
            let environment = reading.iter().flat_map(|reading| &reading.environment);
            self.state_store
                .keep_only(&self.memory.archives().into_iter().chain(read).chain(environment).collect::<Vec<_>>())
                .await?;
        }
        Ok(())
    }

    /// A request must not outlive what it was about, or it would let the same thing through on some later day.
    async fn drop_spent_requests(&mut self) -> Result<()> {
        let Memory { held, lock, .. } = &self.memory;
        for (key, current) in [
            (CONFIRM_ANNOTATION, held.as_ref().map(|held| &held.hold.id)),
            (UNLOCK_ANNOTATION, lock.as_ref().map(|lock| &lock.id)),
            (ABANDON_ANNOTATION, None),
        ] {
            if self.object.annotation(key).is_some_and(|asked| current.is_none_or(|current| current != asked)) {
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
        if self.memory.is_in_vault
            && let Some(lineage) = &self.memory.lineage
            && let Some(old) = WorkspaceState::find(self.state_store, lineage).await?
        {
            old.move_to_default(self.state_store).await?;
        }
        Ok(())
    }

    async fn start(mut self, operation: Operation) -> Result<Next> {
        if let Err(problem) = self.move_workspace_state().await {
            if problem.is_transient {
                return Err(problem);
            }
            self.report(None, Some(problem)).await?;
            return Ok(Next { after: Some(CHECK_QUEUE_EVERY), ..Next::default() });
        }
        let (States { settings, starting, .. }, memory) = (self.states, &self.memory);
        let inputs = memory.inputs_for(&operation).cloned().unwrap_or_default();
        let (in_pod, program) = settings.runner_for(self.state_store.namespace);
        let job = Job {
            object: super::name_of(&self.object),
            key: self.state_store.key.to_owned(),
            seal: inputs.seal(&self.states.key),
            inputs,
            environment: memory.environment.clone(),
            lineage: memory.lineage.clone(),
            unlock: self.object.annotation(UNLOCK_ANNOTATION).map(str::to_owned),
            unsaved_state: memory.unsaved_state.clone(),
            program,
            in_pod,
            service_account: self.spec.service_account_name.clone(),
            timeout: Job::timeout_of(&self.spec),
            is_restored: memory.is_restored,
            granted_location: memory.granted_location.clone(),
            granted_lineage: memory.lineage_to_check(),
            operation,
        };
        let turn = starting.lock().await;
        let runs = self
            .state_store
            .secrets()
            .list(&Query { metadata_only: true, ..Run::query(self.state_store.namespace, "waiting,running,applying") })
            .await?;
        if runs.iter().filter(|run| !Run::is_preview(run)).count() >= settings.most_runs {
            drop(turn);
            self.report(Some(Doing { note: "waiting for other runs to end".to_owned(), is_applying: false }), None)
                .await?;
            return Ok(Next { after: Some(CHECK_QUEUE_EVERY), is_busy: true, is_queued: true });
        }
        let run = Run::create(self.state_store, memory.runs + 1, job).await?;
        drop(turn);
        self.follow(&run).await
    }

    async fn follow(&mut self, run: &Run) -> Result<Next> {
        let (note, after) = match self.states.launcher.tend(&self.states.home, run).await? {
            Liveness::Lost => return Ok(Next { after: Some(Duration::ZERO), is_busy: true, is_queued: false }),
            Liveness::Starting(why) if !why.is_empty() => (why, CHECK_RUNNER_EVERY),
            _ if run.job.operation == Operation::Destroy => ("destroying".to_owned(), CHECK_RUNNER_EVERY),
            _ => (if run.is_applying() { "applying" } else { "planning" }.to_owned(), CHECK_RUNNER_EVERY),
        };
        self.report(Some(Doing { is_applying: run.is_applying(), note }), None).await?;
        Ok(Next { after: Some(after), is_busy: true, is_queued: false })
    }

    /// The outputs' Secret is written first, so that whoever sees the status finds it.
    async fn report(&mut self, doing: Option<Doing>, mut trouble: Option<Problem>) -> Result<()> {
        let (object, name) = (&self.object, Outputs::secret_name(self.object.name()));
        let outputs = self.memory.outputs.as_ref().filter(|_| !object.is_terminating());
        if let Some(outputs) = outputs {
            match secrets::write(&self.states.home, owned_by(outputs.to_secret(object.namespace(), &name), object))
                .await
            {
                Err(problem) if problem.is_transient => return Err(problem),
                written => trouble = trouble.or(written.err()),
            }
        }
        let before: TerraformStatus = object.part("/status");
        let status = TerraformStatus {
            outputs_secret: outputs.map(|_| name),
            state_secret: self
                .memory
                .is_in_vault
                .then(|| format!("{}/{}", self.state_store.namespace, self.state_store.state_secret())),
            ..self.memory.status(&before, doing.as_ref(), trouble.map(|problem| problem.to_string()).as_deref())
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

    /// The status forgets the lineage first, or a crash would make a state that is rightly gone look lost.
    async fn finish(mut self) -> Result<Next> {
        self.memory.lineage = None;
        self.report(None, None).await?;
        self.state_store.clear().await?;
        self.states.objects().set_finalizer(&self.object, FINALIZER, false).await?;
        tracing::info!(state = %format!("{}/{}", self.object.namespace(), self.object.name()), "destroyed");
        Ok(Next { is_busy: true, ..Next::default() })
    }
}
