//! Starts a run's runner, and tells whether it is still there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use chrono::Utc;
use rustix::process::{Signal, kill_process_group};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::access::{self, Grant, TOKEN_FOLDER, TOKEN_VARIABLE};
use super::commands::GRACE_PERIOD;
use super::state_store::{OWNER_LABEL, RUNNER_ACCOUNT};
use super::{Operation, Report, Run, STATE_STORE_NAMESPACE, Settings};
use towpath_core::object::Object;
use towpath_core::pod::{is_pull_failure, unscheduled};
use towpath_core::problem::{Problem, Result};
use towpath_io::process;
use towpath_io::threads::{blocking, lock};
use towpath_kube::{Cluster, Resource};

const PROCESS_START_TIMEOUT: Duration = Duration::from_secs(60);
const POD_START_TIMEOUT: Duration = Duration::from_secs(600);
/// A runner process on another machine counts as dead once its heartbeat is this old.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(300);
pub const RUNNER_USER: u32 = 65532;

pub struct Launcher {
    settings: Settings,
    /// When this process first saw each unclaimed run, by the run's UID.
    launched: Mutex<HashMap<String, Instant>>,
}

pub enum Liveness {
    /// The runner has not claimed the run yet. The text says what it waits for, and may be empty.
    Starting(String),
    Working,
    /// The runner is gone or will never start. The run has been given a report that says why.
    Lost,
}

impl Launcher {
    pub fn new(settings: Settings) -> Self {
        Self { settings, launched: Mutex::default() }
    }

    /// Starts or checks the runner of a run that has no report yet.
    pub async fn supervise(&self, home: &Cluster, run: &Run) -> Result<Liveness> {
        let grant = access::grant_of(home, run).await?;
        let verdict = match run.heartbeat() {
            _ if grant == Grant::JobAltered => {
                let problem =
                    Problem::new("its job was changed after it had started").hint("look at what the module runs");
                Err(Report::failed(&problem))
            }
            None => {
                self.start(home, run, grant).await?.map(Liveness::Starting).map_err(|problem| Report::failed(&problem))
            }
            Some(_) if self.is_alive(home, run).await? => Ok(Liveness::Working),
            Some(_) => {
                let problem =
                    Problem::new("its runner was killed").hint("look for resources that it made and did not record");
                Err(Report { has_died: true, has_applied: true, ..Report::failed(&problem) })
            }
        };
        match verdict {
            Ok(liveness) => Ok(liveness),
            Err(report) => run.give_up(home, &report).await.map(|()| Liveness::Lost),
        }
    }

    /// Starts the runner if need be, and returns what it waits for. The inner error says why it will never start. An
    /// outer error means only that this attempt failed.
    async fn start(&self, home: &Cluster, run: &Run, grant: Grant) -> Result<Result<String>> {
        let (is_new, waited) = match lock(&self.launched).entry(run.secret.uid().to_owned()) {
            Entry::Vacant(entry) => (true, entry.insert(Instant::now()).elapsed()),
            Entry::Occupied(entry) => (false, entry.get().elapsed()),
        };
        if run.job.in_pod {
            return self.start_pod(home, run, grant, waited).await;
        }
        if is_new {
            return Ok(self.spawn(run).map(|()| String::new()));
        }
        if waited < PROCESS_START_TIMEOUT {
            return Ok(Ok(String::new()));
        }
        Ok(Err(Problem::new("its runner did not start").hint("check that this process's kubeconfig still works")))
    }

    async fn start_pod(&self, home: &Cluster, run: &Run, grant: Grant, waited: Duration) -> Result<Result<String>> {
        let pods = home.objects(Resource::pods());
        let Some(pod) = pods.get(run.secret.namespace(), &pod_name(run)).await? else {
            let create = async {
                if grant == Grant::Absent {
                    access::grant(home, run).await?;
                }
                pods.create(&self.pod(run)).await
            };
            return match create.await {
                Err(problem) if problem.is_transient && waited < PROCESS_START_TIMEOUT => Err(problem),
                created => Ok(created
                    .map(|_| String::new())
                    .map_err(|problem| problem.hint("mend that, or use --terraform-runner local"))),
            };
        };
        Ok(why_pod_waits(&pod, waited))
    }

    /// Starts a runner in a process group of its own, so that no signal to this process reaches it.
    fn spawn(&self, run: &Run) -> Result<()> {
        let program =
            if cfg!(target_os = "linux") { Ok(PathBuf::from("/proc/self/exe")) } else { std::env::current_exe() };
        let spawned = program.and_then(|program| {
            let mut command = tokio::process::Command::new(program);
            command
                .arg0("towpath")
                .args(["terraform-run", run.secret.name()])
                .env("TOWPATH_CACHE_DIR", std::path::absolute(&self.settings.cache)?);
            if let Some(file) = &self.settings.home.kubeconfig {
                command.arg("--kubeconfig").arg(file);
            }
            if let Some(context) = &self.settings.home.context {
                command.args(["--context", context]);
            }
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()
        });
        spawned.map(drop).map_err(|error| {
            Problem::new(format!("cannot start a runner: {error}"))
                .hint("check this machine's limits on processes and memory")
        })
    }

    async fn is_alive(&self, home: &Cluster, run: &Run) -> Result<bool> {
        if run.job.in_pod {
            let pod = home.objects(Resource::pods()).get(run.secret.namespace(), &pod_name(run)).await?;
            return Ok(pod.is_some_and(|pod| !matches!(pod.text("/status/phase"), "Failed" | "Succeeded")));
        }
        let Some(beat) = run.heartbeat() else { return Ok(true) };
        blocking(move || match process::local(&beat.process) {
            Some(runner) if process::is_running(runner) => true,
            Some(runner) => {
                // The dead runner's Terraform has nobody to report to, and must not go on under a lock that is called
                // orphaned.
                let _ = kill_process_group(runner, Signal::KILL);
                false
            }
            None => Utc::now() < beat.at + HEARTBEAT_TIMEOUT,
        })
        .await
    }

    /// Removes what is left of a run that has its report.
    pub async fn clean_up(&self, home: &Cluster, run: &Run) -> Result<()> {
        lock(&self.launched).remove(run.secret.uid());
        if run.job.in_pod || access::grant_of(home, run).await? != Grant::Absent {
            access::revoke(home, run).await?;
            home.objects(Resource::pods()).delete_named(run.secret.namespace(), &pod_name(run)).await?;
        }
        Ok(())
    }

    fn pod(&self, run: &Run) -> Value {
        let providers = match &self.settings.cache_claim {
            Some(claim) if run.secret.namespace() == STATE_STORE_NAMESPACE => {
                json!({"name": "providers", "persistentVolumeClaim": {"claimName": claim}})
            }
            _ => json!({"name": "providers", "emptyDir": {}}),
        };
        let token_file = format!("{TOKEN_FOLDER}/token");
        let variables = [("HOME", "/work"), ("TOWPATH_CACHE_DIR", "/work"), (TOKEN_VARIABLE, &token_file)]
            .map(|(name, value)| json!({"name": name, "value": value}));
        // A plan's code may not have been merged, and must not replace the providers that other runs execute.
        let cache_folder = if run.job.operation == Operation::Preview { "plans" } else { "" };
        let mounts = json!([
            {"name": "work", "mountPath": "/work"},
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "providers", "mountPath": "/work/terraform/providers", "subPath": cache_folder},
            {"name": "modules", "mountPath": "/work/terraform/work"},
            {"name": "token", "mountPath": TOKEN_FOLDER, "readOnly": true},
        ]);
        let token = json!({"name": "token", "secret": {"secretName": access::name_of(run)}});
        let container = json!({
            "name": "runner",
            "image": self.settings.image,
            "imagePullPolicy": "IfNotPresent",
            "args": ["terraform-run", run.secret.name(), run.secret.namespace()],
            "env": variables,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": mounts,
        });
        let scratch = ["work", "tmp", "modules"].map(|name| json!({"name": name, "emptyDir": {}}));
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": pod_name(run),
                "namespace": run.secret.namespace(),
                "labels": {OWNER_LABEL: run.job.key},
                "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
                "ownerReferences": [{"apiVersion": "v1", "kind": "Secret", "name": run.secret.name(), "uid": run.secret.uid()}],
            },
            "spec": {
                "restartPolicy": "Never",
                "serviceAccountName": run.job.service_account.as_deref().unwrap_or(RUNNER_ACCOUNT),
                "terminationGracePeriodSeconds": GRACE_PERIOD.as_secs() + 30,
                "securityContext": {"runAsNonRoot": true, "runAsUser": RUNNER_USER, "fsGroup": RUNNER_USER, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [container],
                "volumes": scratch.into_iter().chain([providers, token]).collect::<Value>(),
            },
        })
    }
}

/// Returns what a Pod that has not claimed its run waits for, or an error if it never will claim it.
fn why_pod_waits(pod: &Value, waited: Duration) -> Result<String> {
    let id = pod.id();
    let reason = pod.text("/status/containerStatuses/0/state/waiting/reason");
    if is_pull_failure(reason) {
        return Err(Problem::new(format!("{id} cannot pull the image {}", pod.text("/spec/containers/0/image")))
            .hint("build one with scripts/image and name it with --runner-image, or use --terraform-runner local"));
    }
    if matches!(pod.text("/status/phase"), "Failed" | "Succeeded") {
        let message = pod.text("/status/containerStatuses/0/state/terminated/message").trim();
        return Err(Problem::new(format!("{id} ended before it took the run: {message:.500}"))
            .hint("check that its image is of this Towpath"));
    }
    let why = match unscheduled(pod) {
        Some(condition) => condition.text("/message"),
        None if pod.text("/spec/nodeName").is_empty() => "no node has taken it",
        None => reason,
    };
    if waited > POD_START_TIMEOUT {
        return Err(
            Problem::new(format!("{id} did not start: {why}")).hint("mend that, or use --terraform-runner local")
        );
    }
    if why.is_empty() { Ok(String::new()) } else { Ok(format!("waiting for {id}: {why}")) }
}

/// The name includes the run's UID, since a state that is created again counts its runs from the start.
fn pod_name(run: &Run) -> String {
    format!("{}-{:.8}", run.job.key.replace('.', "-"), run.secret.uid())
}
