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
use super::commands::GRACE;
use super::state_store::{OWNER_LABEL, RUNNER_ACCOUNT};
use super::{Operation, Report, Run, STATE_STORE_NAMESPACE, Settings};
use towpath_core::object::Object;
use towpath_core::pod::{is_pull_failure, unscheduled};
use towpath_core::problem::{Problem, Result};
use towpath_io::process;
use towpath_io::threads::{blocking, lock};
use towpath_kube::{Cluster, Resource};

const LONGEST_PROCESS_START: Duration = Duration::from_secs(60);
const LONGEST_POD_START: Duration = Duration::from_secs(600);
/// For a process on another machine.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
pub const RUNNER_USER: u32 = 65532;

pub struct Launcher {
    settings: Settings,
    /// By the UID of the run: when this process first saw it unclaimed.
    launched: Mutex<HashMap<String, Instant>>,
}

pub enum Liveness {
    /// With what it waits for.
    Starting(String),
    Working,
    /// The run has been given a report that says why.
    Lost,
}

impl Launcher {
    pub fn new(settings: Settings) -> Self {
        Self { settings, launched: Mutex::default() }
    }

    /// For a run that has no report yet.
    pub async fn tend(&self, home: &Cluster, run: &Run) -> Result<Liveness> {
        let grant = access::grant_of(home, run).await?;
        let verdict = match run.heartbeat() {
            _ if grant == Grant::Abused => {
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

    /// The inner error is why it will never start.
    async fn start(&self, home: &Cluster, run: &Run, grant: Grant) -> Result<Result<String>> {
        let (is_new, waited) = match lock(&self.launched).entry(run.secret.uid().to_owned()) {
            Entry::Vacant(entry) => (true, entry.insert(Instant::now()).elapsed()),
            Entry::Occupied(entry) => (false, entry.get().elapsed()),
        };
        if !run.job.in_pod {
            let silent =
                Problem::new("its runner did not start").hint("check that this process's kubeconfig still works");
            return Ok(match is_new {
                true => self.spawn(run).map(|()| String::new()),
                false => (waited < LONGEST_PROCESS_START).then(String::new).ok_or(silent),
            });
        }
        let pods = home.objects(Resource::pods());
        let Some(pod) = pods.get(run.secret.namespace(), &pod_name(run)).await? else {
            let create = async {
                if grant == Grant::Absent {
                    access::grant(home, run).await?;
                }
                pods.create(&self.pod(run)).await
            };
            return match create.await {
                Err(problem) if problem.is_transient && waited < LONGEST_PROCESS_START => Err(problem),
                created => Ok(created
                    .map(|_| String::new())
                    .map_err(|problem| problem.hint("mend that, or use --terraform-runner local"))),
            };
        };
        let (waiting, id) = (pod.at("/status/containerStatuses/0/state/waiting"), pod.id());
        let why = unscheduled(&pod).map_or(
            if pod.text("/spec/nodeName").is_empty() { "no node has taken it" } else { waiting.text("/reason") },
            |found| found.text("/message"),
        );
        Ok(match (pod.text("/status/phase"), waiting.text("/reason")) {
            (_, reason) if is_pull_failure(reason) => {
                Err(Problem::new(format!("{id} cannot pull the image {}", pod.text("/spec/containers/0/image"))).hint(
                    "build one with scripts/image and name it with --runner-image, or use --terraform-runner local",
                ))
            }
            ("Failed" | "Succeeded", _) => {
                let said = pod.text("/status/containerStatuses/0/state/terminated/message").trim();
                Err(Problem::new(format!("{id} ended before it took the run: {said:.500}"))
                    .hint("check that its image is of this Towpath"))
            }
            _ if waited > LONGEST_POD_START => {
                Err(Problem::new(format!("{id} did not start: {why}"))
                    .hint("mend that, or use --terraform-runner local"))
            }
            _ if why.is_empty() => Ok(String::new()),
            _ => Ok(format!("waiting for {id}: {why}")),
        })
    }

    /// In a process group of its own, which no signal to this one reaches.
    fn spawn(&self, run: &Run) -> Result<()> {
        let program =
            if cfg!(target_os = "linux") { Ok(PathBuf::from("/proc/self/exe")) } else { std::env::current_exe() };
        let spawned = program.and_then(|program| {
            let mut command = tokio::process::Command::new(program);
            command
                .arg0("towpath")
                .args(["terraform-run", run.secret.name()])
                .env("TOWPATH_CACHE_DIR", std::path::absolute(&self.settings.cache)?);
            self.settings.home.kubeconfig.iter().for_each(|file| _ = command.arg("--kubeconfig").arg(file));
            self.settings.home.context.iter().for_each(|context| _ = command.args(["--context", context]));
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
                // What it started has nobody to report to, and must not go on under a lock that is called orphaned.
                let _ = kill_process_group(runner, Signal::KILL);
                false
            }
            None => Utc::now() < beat.at + LONGEST_SILENCE,
        })
        .await
    }

    /// Removes what is left of a run that has its report.
    pub async fn tidy(&self, home: &Cluster, run: &Run) -> Result<()> {
        lock(&self.launched).remove(run.secret.uid());
        if run.job.in_pod || access::grant_of(home, run).await? != Grant::Absent {
            access::revoke(home, run).await?;
            home.objects(Resource::pods()).delete_named(run.secret.namespace(), &pod_name(run)).await?;
        }
        Ok(())
    }

    fn pod(&self, run: &Run) -> Value {
        let providers =
            self.settings.cache_claim.as_ref().filter(|_| run.secret.namespace() == STATE_STORE_NAMESPACE).map_or_else(
                || json!({"name": "providers", "emptyDir": {}}),
                |claim| json!({"name": "providers", "persistentVolumeClaim": {"claimName": claim}}),
            );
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
                "terminationGracePeriodSeconds": GRACE.as_secs() + 30,
                "securityContext": {"runAsNonRoot": true, "runAsUser": RUNNER_USER, "fsGroup": RUNNER_USER, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [container],
                "volumes": scratch.into_iter().chain([providers, token]).collect::<Value>(),
            },
        })
    }
}

/// With the run's UID, since a state that is made again counts its runs from the start.
fn pod_name(run: &Run) -> String {
    format!("{}-{:.8}", run.job.key.replace('.', "-"), run.secret.uid())
}
