//! The runner's side of a run: it claims the job, works, and keeps writing its log until it can write its report.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::run::{Heartbeat, RunStep};
use super::steps::{Progress, RunContext};
use super::uploads::UPLOADS_NAMESPACE;
use super::{Report, Run, StateStore, access};
use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_io::process::this_process;
use towpath_io::threads::{blocking, lock};
use towpath_kube::{Cluster, HomeOptions};

const LOG_INTERVAL: Duration = Duration::from_millis(500);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);
/// The report is the only record of what happened, so the runner keeps trying to write it while the API server is down.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1800);

/// Carries out the named run. It does nothing if another runner has claimed the run, so starting it twice is harmless.
pub async fn run(
    options: &HomeOptions,
    namespace: &str,
    name: &str,
    cache: &Path,
    stop: CancellationToken,
) -> Result<()> {
    let options = match access::write_kubeconfig(cache).await? {
        Some(file) => HomeOptions { kubeconfig: Some(file), context: None },
        None => options.clone(),
    };
    let home = Cluster::home_without_discovery(&options).await?;
    let Some(run) = Run::read(&home, namespace, name).await? else { return Ok(()) };
    if run.heartbeat().is_some() || run.report().is_some() {
        return Ok(());
    }
    let runner = Runner {
        state_store: StateStore { home: &home, namespace, key: &run.job.key },
        run: &run,
        process: blocking(this_process).await?,
        progress: Arc::default(),
    };
    runner.claim().await?;
    let report = tokio::select! {
        report = runner.execute(cache, stop) => report.unwrap_or_else(|problem| Report::failed(&problem)),
        never = runner.keep_writing_progress() => match never {},
    };
    runner.write_report(&report).await
}

struct Runner<'a> {
    state_store: StateStore<'a>,
    run: &'a Run,
    /// Identifies this process, so that a controller on the same machine can tell whether it is still running.
    process: String,
    progress: Arc<Progress>,
}

impl Runner<'_> {
    /// Builds a patch with a fresh heartbeat, the log so far, and the report if there is one.
    fn patch(&self, step: RunStep, report: Option<&Report>) -> Value {
        let heartbeat = Heartbeat { process: self.process.clone(), at: Utc::now() };
        let mut fields = vec![("runner", json!(heartbeat)), ("log", json!(*lock(&self.progress.log)))];
        if let Some(report) = report {
            fields.push(("report", json!(report)));
        }
        Run::patch(step, &fields)
    }

    /// Writes the first heartbeat. This fails if another runner has written since the run was read.
    async fn claim(&self) -> Result<()> {
        self.state_store.secrets().patch_as_read(&self.run.secret, self.patch(RunStep::Running, None)).await.map(drop)
    }

    async fn execute(&self, cache: &Path, stop: CancellationToken) -> Result<Report> {
        let state_store = self.state_store;
        let job = &self.run.job;
        let uploads = if job.in_pod { StateStore { namespace: UPLOADS_NAMESPACE, ..state_store } } else { state_store };
        let context = RunContext {
            archive: state_store.get(&job.inputs.module).await?,
            variables: state_store.get_json(&job.inputs.variables).await?,
            environment: state_store.get_json(&job.environment).await?,
            // Every run of a state uses the same folder, since a module may record its own path.
            folder: cache.join("terraform/work").join(&job.key),
            providers: cache.join("terraform/providers"),
            job,
            progress: self.progress.clone(),
            state_store,
            uploads,
            stop,
        };
        Ok(context.execute().await)
    }

    /// Writes the log whenever it has grown or the step has changed, and otherwise a heartbeat now and then.
    async fn keep_writing_progress(&self) -> Infallible {
        let mut written_length = 0;
        let mut written_step = RunStep::Running;
        let mut written_at = Instant::now();
        loop {
            tokio::time::sleep(LOG_INTERVAL).await;
            let length = {
                let log = lock(&self.progress.log);
                log.start + log.text.len()
            };
            let is_applying = self.progress.is_applying.load(Ordering::Relaxed);
            let step = if is_applying { RunStep::Applying } else { RunStep::Running };
            let is_due = length != written_length || step != written_step || written_at.elapsed() > HEARTBEAT_INTERVAL;
            if is_due && self.state_store.secrets().patch(&self.run.secret, self.patch(step, None)).await.is_ok() {
                written_length = length;
                written_step = step;
                written_at = Instant::now();
            }
        }
    }

    async fn write_report(&self, report: &Report) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        let deadline = Instant::now() + REPORT_TIMEOUT;
        loop {
            let patch = self.patch(RunStep::Ended, Some(report));
            let Err(problem) = self.state_store.secrets().patch(&self.run.secret, patch).await else { return Ok(()) };
            if !problem.is_transient || Instant::now() > deadline {
                return Err(problem);
            }
            if self.is_run_deleted().await {
                return Ok(());
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    async fn is_run_deleted(&self) -> bool {
        match Run::read(self.state_store.home, self.state_store.namespace, self.run.secret.name()).await {
            Ok(Some(found)) => found.secret.uid() != self.run.secret.uid(),
            Ok(None) => true,
            Err(_) => false,
        }
    }
}
