//! The runner's side of a run: it claims the job, works, and keeps writing its log until it can write its report.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::run::Heartbeat;
use super::steps::{Progress, Work};
use super::uploads::UPLOADS_NAMESPACE;
use super::{Report, Run, StateStore, access};
use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_io::process::this_process;
use towpath_io::threads::{blocking, lock};
use towpath_kube::{Cluster, HomeOptions};

const LOG_EVERY: Duration = Duration::from_millis(500);
const HEARTBEAT_EVERY: Duration = Duration::from_secs(20);
/// The report is all that says what happened, so it outwaits an API server that is away.
const LONGEST_OUTAGE: Duration = Duration::from_secs(1800);

/// It does nothing if another runner was first, so starting one twice is harmless.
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
    let home = Cluster::home_unexplored(&options).await?;
    let Some(run) =
        Run::read(&home, namespace, name).await?.filter(|run| run.heartbeat().is_none() && run.report().is_none())
    else {
        return Ok(());
    };
    let (state_store, process, progress) = (
        StateStore { home: &home, namespace, key: &run.job.key },
        blocking(this_process).await?,
        Arc::new(Progress::default()),
    );
    let news = |step: &str, more: Option<(&'static str, Value)>| {
        let fields = [
            ("runner", json!(Heartbeat { process: process.clone(), at: Utc::now() })),
            ("log", json!(*lock(&progress.log))),
        ];
        Run::patch(step, &fields.into_iter().chain(more).collect::<Vec<_>>())
    };
    state_store.secrets().patch_as_read(&run.secret, news("running", None)).await?;

    let work = async {
        let work = Work {
            archive: state_store.get(&run.job.inputs.module).await?,
            variables: state_store.get_json(&run.job.inputs.variables).await?,
            environment: state_store.get_json(&run.job.environment).await?,
            // The same for each run of a state, since a module may record where it is.
            folder: cache.join("terraform/work").join(&run.job.key),
            providers: cache.join("terraform/providers"),
            job: &run.job,
            progress: progress.clone(),
            state_store,
            uploads: if run.job.in_pod {
                StateStore { namespace: UPLOADS_NAMESPACE, ..state_store }
            } else {
                state_store
            },
            stop,
        };
        Ok::<_, Problem>(work.carry_out().await)
    };
    let keep_writing = async {
        let (mut written, mut when) = ((0, false), Instant::now());
        loop {
            tokio::time::sleep(LOG_EVERY).await;
            let length = {
                let log = lock(&progress.log);
                log.start + log.text.len()
            };
            let now = (length, progress.is_applying.load(Ordering::Relaxed));
            if (now != written || when.elapsed() > HEARTBEAT_EVERY)
                && state_store
                    .secrets()
                    .patch(&run.secret, news(if now.1 { "applying" } else { "running" }, None))
                    .await
                    .is_ok()
            {
                (written, when) = (now, Instant::now());
            }
        }
    };
    let report = tokio::select! {
        report = work => report.unwrap_or_else(|problem| Report::failed(&problem)),
        () = keep_writing => Report::default(),
    };
    let (mut backoff, gives_up) =
        (Backoff::new(Duration::from_millis(200), Duration::from_secs(10)), Instant::now() + LONGEST_OUTAGE);
    loop {
        match state_store.secrets().patch(&run.secret, news("ended", Some(("report", json!(report))))).await {
            Err(problem) if !problem.is_transient || Instant::now() > gives_up => return Err(problem),
            Err(_)
                if Run::read(&home, namespace, name)
                    .await
                    .is_ok_and(|found| found.is_none_or(|found| found.secret.uid() != run.secret.uid())) =>
            {
                return Ok(());
            }
            Err(_) => tokio::time::sleep(backoff.next_delay()).await,
            Ok(_) => return Ok(()),
        }
    }
}
