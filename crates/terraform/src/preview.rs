//! Shows what applying a TerraformState would do. A preview takes no lock and writes no state.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::run::PREVIEW_KEY;
use super::state_store::OWNER_LABEL;
use super::steps::RunContext;
use super::{Inputs, Job, Launcher, Liveness, Operation, Report, Run, Secrets, Settings, StateStore, WorkspaceState};
use towpath_core::digest::random_hex;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::{ModuleSpec, TerraformStatus};
use towpath_kube::{Cluster, Query, Resource, stored_hash_key};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PREVIEW_AGE: Duration = Duration::from_secs(6 * 3600);

/// Plans a TerraformState. `rendered` has that object and the Secrets that come with it.
///
/// The plan runs where a real run would, so that it has the same credentials.
pub async fn preview(
    home: &Cluster,
    settings: &Settings,
    state: &Value,
    rendered: &[Value],
    granted_location: Option<String>,
) -> Result<Report> {
    let _turn = settings.previews.acquire().await;
    let spec: ModuleSpec = state.part("/spec");
    let secrets = Secrets { home, namespace: state.namespace(), coming: rendered };
    let changed =
        || Problem::new("a patch has changed the Secrets that hold its module").hint("patch the TerraformState alone");
    let inputs = Inputs::resolve(&spec, &secrets, settings).await?.ok_or_else(changed)?;
    let environment = secrets.environment(&spec).await?;
    let states = home.objects(Resource::terraform_states());
    let live = if home.discovery().serves(&state.group_kind()) {
        states.get(state.namespace(), state.name()).await?
    } else {
        None
    };
    let key = format!("{PREVIEW_KEY}{}", random_hex(6)?);
    let namespace = &StateStore::namespace_of(state);
    let state_store = StateStore { home, namespace, key: &key };
    let (in_pod, program) = settings.runner_for(namespace);
    let job = Job {
        is_restored: false,
        granted_location,
        granted_lineage: None,
        object: (state.namespace().to_owned(), state.name().to_owned()),
        key: key.clone(),
        operation: Operation::Preview,
        inputs: inputs.as_stored(),
        seal: stored_hash_key(home).await?.map(|key| inputs.as_stored().seal(&key)).unwrap_or_default(),
        environment: Default::default(),
        lineage: live.and_then(|live| live.part::<TerraformStatus>("/status").lineage),
        unlock: None,
        unsaved_state: None,
        program,
        in_pod,
        service_account: spec.service_account_name.clone(),
        timeout: Job::timeout_of(&spec),
    };
    if let Some(lineage) = &job.lineage {
        let state_key = StateStore::key_of(state.namespace(), state.name());
        // If the search fails, the run itself reports what is wrong with the state.
        if let Ok(Some(old)) = WorkspaceState::find(StateStore { key: &state_key, ..state_store }, lineage).await {
            return Err(old.not_moved_yet());
        }
    }
    if !in_pod {
        return run_here(state_store, settings, &job, inputs, environment).await;
    }
    StateStore::install(home, namespace).await?;
    clear_abandoned(home, namespace).await?;
    let report = run_in_pod(state_store, settings, job, &inputs, &environment).await;
    state_store.clear().await.and(report)
}

async fn run_here(
    state_store: StateStore<'_>,
    settings: &Settings,
    job: &Job,
    inputs: Inputs,
    environment: BTreeMap<String, String>,
) -> Result<Report> {
    let scratch = tempfile::tempdir()
        .map_err(|error| Problem::new(format!("cannot make a folder for the plan: {error}")).hint("check TMPDIR"))?;
    let work = RunContext {
        job,
        state_store,
        uploads: state_store,
        archive: inputs.archive,
        variables: inputs.variables,
        environment,
        folder: scratch.path().join("run"),
        providers: std::path::absolute(settings.cache.join("terraform/providers")).unwrap_or_default(),
        progress: Default::default(),
        stop: CancellationToken::new(),
    };
    Ok(work.execute().await)
}

async fn run_in_pod(
    state_store: StateStore<'_>,
    settings: &Settings,
    mut job: Job,
    inputs: &Inputs,
    environment: &BTreeMap<String, String>,
) -> Result<Report> {
    state_store.put_inputs(inputs).await?;
    job.environment = state_store.put(json!(environment).to_string().as_bytes()).await?;
    let launcher = Launcher::new(settings.clone());
    let mut run = Run::create(state_store, 1, job).await?;
    let mut last_warning = String::new();
    loop {
        if let Some(report) = run.report() {
            return launcher.clean_up(state_store.home, &run).await.map(|()| report);
        }
        match launcher.supervise(state_store.home, &run).await {
            // Of all that a Pod waits for, only a node may take long enough to mention.
            Ok(Liveness::Starting(why)) if why.contains("node") && why != last_warning => {
                tracing::warn!("{why}");
                last_warning = why;
            }
            Err(problem) if !problem.is_transient => return Err(problem),
            _ => {}
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        run = Run::read(state_store.home, state_store.namespace, run.secret.name())
            .await?
            .ok_or_else(|| Problem::new("someone deleted the plan's run").hint("try again"))?;
    }
}

/// Removes old previews. An interrupted `plan` leaves its copy of the variables behind.
async fn clear_abandoned(home: &Cluster, namespace: &str) -> Result<()> {
    let runs = home
        .objects(Resource::secrets())
        .list(&Query { metadata_only: true, ..Run::query(namespace, "waiting,running,ended") })
        .await?;
    for run in runs.iter().filter(|run| Run::is_preview(run)) {
        let is_abandoned = run.created_at().is_some_and(|made| made + MAX_PREVIEW_AGE < Utc::now());
        if is_abandoned && let Some(key) = run.label(OWNER_LABEL) {
            StateStore { home, namespace, key }.clear().await?;
        }
    }
    Ok(())
}
