//! What a run's steps need beside their Pods: scripts, files, variables, an account and a claimed environment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{RunContext, max_run_duration};
use towpath_config::packing;
use towpath_config::workflow::MAX_STEP_FILE_BYTES;
use towpath_config::{SourceFile, workflow};
use towpath_core::object::{Object, each_string, encoded};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_crds::{Step, StepSecret, WorkflowStatus, compact, variable_name};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Resource};
use towpath_render::targets::MASKS_KEY;
use towpath_terraform::Outputs;

pub const KUBECONFIG_KEY: &str = "kubeconfig";
const STEP_INPUTS_KEY: &str = "supplies";
/// Where script targets find the ConfigMap `cap-values`.
const CAP_NAMESPACE: &str = "kube-system";

type Variables = BTreeMap<String, String>;

/// Kept in the run's Secret, which is made last. Other Secrets are copied, so the masks fit what the steps have seen.
#[derive(Default, Serialize, Deserialize)]
pub struct StepInputs {
    /// The sources of a projected volume.
    pub files: Vec<Value>,
    claimed: Variables,
    /// The variables that come from Secrets, by the step's name.
    secrets: BTreeMap<String, Variables>,
    masks: Vec<String>,
}

pub fn script_key(step: &Step) -> String {
    format!("script-{}", step.name)
}

pub fn variables_secret(context: &RunContext, step: &Step) -> String {
    context.name(&format!("env-{}", step.name))
}

impl StepInputs {
    pub async fn read(cluster: &Cluster, namespace: &str, prefix: &str) -> Result<Option<Self>> {
        let secret = cluster.objects(Resource::secrets()).get(namespace, prefix).await?;
        Ok(secret.and_then(|secret| serde_json::from_slice(secret.secret_data().get(STEP_INPUTS_KEY)?).ok()))
    }

    pub fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        for value in self.secrets.values().flat_map(Variables::values).chain(&self.masks) {
            redactor.learn_lines(value);
        }
        redactor
    }

    /// Creates what the steps need. While it waits for something, it fails with a transient problem that says for what.
    pub async fn provide(context: &RunContext<'_>) -> Result<Self> {
        if let Some(inputs) = Self::read(context.cluster, &context.target.namespace, &context.prefix).await? {
            return Ok(inputs);
        }
        let mut inputs = Self::default();
        provide_account(context).await?;
        for step in &context.spec.steps {
            inputs.secrets.insert(step.name.clone(), secrets_of(context, step).await?);
        }
        let kubeconfig = inputs.claim(context).await?;
        inputs.provide_files(context).await?;
        let scripts = context.spec.steps.iter().filter_map(|step| Some((script_key(step), step.script.clone()?)));
        let own = [(KUBECONFIG_KEY.to_owned(), kubeconfig), (STEP_INPUTS_KEY.to_owned(), json!(inputs).to_string())];
        make_secret(context, &context.prefix, scripts.chain(own)).await?;
        Ok(inputs)
    }

    /// Returns the environment's kubeconfig, if it has one.
    async fn claim(&mut self, context: &RunContext<'_>) -> Result<String> {
        let Some(selector) = &context.spec.claim else { return Ok(String::new()) };
        context.home.tenant().map_or(Ok(()), |tenant| tenant.check_claim(selector))?;
        let namespace = context.run.namespace();
        let secret = context.name("claim");
        let claim =
            context.home.objects(Resource::cluster_claims()).get(namespace, &context.prefix).await?.unwrap_or_default();
        if claim.is_null() {
            let spec = json!({"secret": secret, "clusterLabels": selector, "lifetime": format!("{}s", max_run_duration(context.spec).as_secs())});
            context
                .create(
                    context.home,
                    Resource::cluster_claims(),
                    &context.prefix,
                    json!({"metadata": {"namespace": namespace}, "spec": compact(&spec)}),
                )
                .await?;
        }
        let found = context.home.objects(Resource::secrets()).get(namespace, &secret).await?;
        let Some(outputs) = found.as_ref().and_then(Outputs::of_secret) else {
            let why = claim
                .at("/status/conditions/0/message")
                .as_str()
                .unwrap_or("no `towpath serve` has seen the claim yet");
            return Err(Problem::new(format!("waiting for an environment: {why}")).transient());
        };
        for (name, output) in &outputs.0 {
            self.claimed.insert(format!("TOWPATH_OUTPUT_{}", variable_name(name)), output.text());
            if output.sensitive {
                each_string(&output.value, &mut |text| self.masks.push(text.to_owned()));
            }
        }
        let kubeconfig = outputs.0.get("kubeconfig").map(|output| output.text()).unwrap_or_default();
        // Tools print a credential without the line that it is on.
        let credentials = kubeconfig
            .lines()
            .filter_map(|line| line.split_once(": "))
            .filter(|(key, _)| ["token", "key-data", "password"].iter().any(|word| key.contains(word)));
        self.masks.extend(credentials.map(|(_, value)| value.to_owned()));
        Ok(kubeconfig)
    }

    async fn provide_files(&mut self, context: &RunContext<'_>) -> Result<()> {
        let Some(packed) = &context.spec.files else { return Ok(()) };
        let mut parts = Vec::new();
        for name in &packed.secrets {
            let missing = || Problem::new(format!("waiting for the Secret {name}, which holds its files")).transient();
            parts.push(
                context
                    .home
                    .objects(Resource::secrets())
                    .get(context.run.namespace(), name)
                    .await?
                    .ok_or_else(missing)?,
            );
        }
        let replaced = || Problem::new("its files have been replaced by those of another commit").hint("sync again");
        let (archive, beside) = packing::from_secrets(packed, &parts).ok_or_else(replaced)?;
        self.masks.extend(
            beside
                .get(MASKS_KEY)
                .and_then(|masks| serde_json::from_slice::<Vec<String>>(masks).ok())
                .unwrap_or_default(),
        );
        let files = blocking(move || packing::unpack(&archive)).await??;
        workflow::check_size(&files)?;
        let mut room = MAX_STEP_FILE_BYTES;
        let shares_a_secret = |last: &SourceFile, next: &SourceFile| {
            room -= last.blob.bytes.len();
            let fits = next.blob.bytes.len() <= room;
            room = if fits { room } else { MAX_STEP_FILE_BYTES };
            fits
        };
        let groups: Vec<&[SourceFile]> = files.chunk_by(shares_a_secret).collect();
        for (number, group) in groups.into_iter().enumerate() {
            let name = context.name(&format!("files-{number}"));
            let item = |(key, file): (usize, &SourceFile)| json!({"key": key.to_string(), "path": format!("files/{}", file.path), "mode": if file.blob.is_executable { 0o555 } else { 0o444 }});
            self.files.push(
                json!({"secret": {"name": name, "items": group.iter().enumerate().map(item).collect::<Value>()}}),
            );
            let data: Vec<_> =
                group.iter().enumerate().map(|(key, file)| (key.to_string(), file.blob.bytes.clone())).collect();
            make_secret(context, &name, data).await?;
        }
        Ok(())
    }

    /// Creates the Secret of one step's variables. Call it only once the steps that it waits for have their outputs.
    pub async fn provide_variables(
        &self,
        context: &RunContext<'_>,
        status: &WorkflowStatus,
        index: usize,
    ) -> Result<()> {
        let step = &context.spec.steps[index];
        let mut variables = self.claimed.clone();
        for earlier in context.spec.all_needs(index).into_iter().map(|need| &status.steps[need]) {
            let outputs = earlier.attempts.last().into_iter().flat_map(|attempt| &attempt.outputs);
            variables.extend(outputs.map(|(name, value)| {
                (variable_name(&format!("TOWPATH_OUTPUT_{}_{name}", earlier.name)), value.clone())
            }));
        }
        variables.extend(context.spec.env.clone().into_iter().chain(step.env.clone()));
        variables.extend(self.secrets.get(&step.name).cloned().unwrap_or_default());
        variables.insert("TOWPATH_STEP".to_owned(), step.name.clone());
        make_secret(context, &variables_secret(context, step), variables).await
    }
}

async fn make_secret(
    context: &RunContext<'_>,
    name: &str,
    data: impl IntoIterator<Item = (String, impl AsRef<[u8]>)>,
) -> Result<()> {
    context.create(context.cluster, Resource::secrets(), name, json!({"immutable": true, "data": encoded(data)})).await
}

async fn secrets_of(context: &RunContext<'_>, step: &Step) -> Result<Variables> {
    let mut variables = Variables::new();
    for StepSecret { name, key, env } in &step.secrets {
        let id = Resource::secrets().id(&context.target.namespace, name);
        let lacking = |what: String| {
            Problem::new(format!("step {} needs {what}", step.name)).hint("create it, or mend `secrets`")
        };
        let found = context.cluster.objects(Resource::secrets()).get(&id.namespace, name).await?;
        let mut data = found.ok_or_else(|| lacking(format!("{id}, which does not exist")))?.secret_data();
        if let Some(key) = key {
            let value = data.remove(key).ok_or_else(|| lacking(format!("the key `{key}`, which {id} lacks")))?;
            data = [(env.as_ref().unwrap_or(key).clone(), value)].into();
        }
        variables.extend(data.into_iter().map(|(name, value)| (name, String::from_utf8_lossy(&value).into_owned())));
    }
    Ok(variables)
}

async fn provide_account(context: &RunContext<'_>) -> Result<()> {
    let cluster = context.cluster;
    let namespace = &context.target.namespace;
    let name = &context.prefix;
    if context.spec.target.is_some() {
        cluster
            .ensure_namespace(namespace)
            .await
            .map_err(|error| error.while_trying(format_args!("create the namespace {namespace}")))?;
    }
    if let Some(named) = &context.spec.service_account_name {
        let missing = Problem::new(format!("there is no {}", Resource::service_accounts().id(namespace, named)))
            .hint("create it, or mend `serviceAccountName`");
        return cluster.objects(Resource::service_accounts()).get(namespace, named).await?.map(drop).ok_or(missing);
    } else if context.target.as_admin != Some(true) {
        return Ok(());
    }
    let binding = |place: &str, kind: &str, role: &str| {
        let subjects = json!([{"kind": "ServiceAccount", "name": name, "namespace": namespace}]);
        json!({"metadata": {"namespace": place}, "subjects": subjects, "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": role}})
    };
    let rule =
        json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cap-values"], "verbs": ["get"]});
    let reader = context.name("cap-values");
    context.create(cluster, Resource::service_accounts(), name, json!({})).await?;
    context.create(cluster, Resource::role_bindings(), name, binding(namespace, "ClusterRole", "admin")).await?;
    if cluster.tenant().is_some() {
        // The cluster's `cap-values` may be another project's, so a tenant does not get to read it.
        return Ok(());
    }
    context
        .create(cluster, Resource::roles(), &reader, json!({"metadata": {"namespace": CAP_NAMESPACE}, "rules": [rule]}))
        .await?;
    context.create(cluster, Resource::role_bindings(), &reader, binding(CAP_NAMESPACE, "Role", &reader)).await
}

/// Deletes all that was created for the steps, and returns whether all of it is gone.
pub async fn remove(context: &RunContext<'_>) -> Result<bool> {
    let cluster = context.cluster;
    let namespace = context.target.namespace.as_str();
    let mut places = vec![(cluster, Resource::secrets(), namespace)];
    if context.target.as_admin == Some(true) {
        places.extend([
            (cluster, Resource::role_bindings(), namespace),
            (cluster, Resource::role_bindings(), CAP_NAMESPACE),
            (cluster, Resource::roles(), CAP_NAMESPACE),
            (cluster, Resource::service_accounts(), namespace),
        ]);
    }
    if context.spec.claim.is_some() {
        places.push((context.home, Resource::cluster_claims(), context.run.namespace()));
    }
    let mut is_gone = true;
    for (cluster, resource, namespace) in places {
        is_gone &= context.remove(cluster, resource, namespace).await?;
    }
    if context.spec.claim.is_some() {
        context.home.objects(Resource::secrets()).delete_named(context.run.namespace(), &context.name("claim")).await?;
    }
    Ok(is_gone)
}
