//! Gives a run in a Pod access to what that run needs, and to nothing else.
//!
//! The Pod's own service account, which may carry a cloud's identity and be shared, has no rights in the state store. Each run
//! gets an account of its own instead, whose Role names single objects, and the Pod gets a token of that account.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::uploads::{self, UPLOADS_NAMESPACE};
use super::{Job, Operation, Run, StateSecret, StateStore};
use towpath_core::digest::Digest;
use towpath_core::object::{self, Object};
use towpath_core::problem::{Problem, Result};
use towpath_kube::{Cluster, Resource};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
/// The folder in which the Pod mounts the Secret with its token.
pub const TOKEN_FOLDER: &str = "/var/run/towpath";
/// The environment variable that gives the path of the token's file in the Pod.
pub const TOKEN_VARIABLE: &str = "TOWPATH_RUN_TOKEN_FILE";
/// Beyond its timeout, a run may wait for a node, for Terraform to stop, and for the API server to come back.
const TOKEN_MARGIN: Duration = Duration::from_secs(2 * 3600);

/// The name of the run's account, of its Role and bindings, and of the Secret with its token.
pub fn name_of(run: &Run) -> String {
    format!("run-{}", run.secret.uid())
}

fn job_digest(job: &Job) -> String {
    Digest::of(json!(job).to_string()).short(32)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Grant {
    Absent,
    Issued,
    /// The module can write the run's Secret with its token, and has changed the job since that was issued.
    JobAltered,
}

pub async fn grant_of(home: &Cluster, run: &Run) -> Result<Grant> {
    let token = home.objects(Resource::secrets()).get(run.secret.namespace(), &name_of(run)).await?;
    Ok(match token {
        None => Grant::Absent,
        Some(token) if token.secret_data().remove("job") == Some(job_digest(&run.job).into_bytes()) => Grant::Issued,
        Some(_) => Grant::JobAltered,
    })
}

/// Creates the run's account, Role and token. This can be repeated after a crash, since the token is stored last.
pub async fn grant(home: &Cluster, run: &Run) -> Result<()> {
    let namespace = run.secret.namespace();
    let name = name_of(run);
    let state_key = StateStore::key_of(&run.job.object.0, &run.job.object.1);
    let state = StateStore { home, namespace, key: &state_key };
    // These go with the run's Secret, should `revoke` never be called.
    let owner = json!({"apiVersion": "v1", "kind": "Secret", "name": run.secret.name(), "uid": run.secret.uid()});
    let metadata = json!({"namespace": namespace, "name": name, "ownerReferences": [owner]});
    let binding = |metadata: &Value, role: &str| {
        json!({
            "metadata": metadata,
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": name}],
            "roleRef": {"apiGroup": RBAC_GROUP, "kind": "Role", "name": role},
        })
    };

    create(home, Resource::service_accounts(), json!({"metadata": metadata})).await?;
    create(home, Resource::roles(), json!({"metadata": metadata, "rules": rules(run, state)})).await?;
    create(home, Resource::role_bindings(), binding(&metadata, &name)).await?;
    if run.job.operation != Operation::Preview {
        StateSecret(state).prepare(run.job.lineage.is_none()).await?;
        uploads::install(home).await?;
        let metadata = json!({"namespace": UPLOADS_NAMESPACE, "name": name});
        create(home, Resource::role_bindings(), binding(&metadata, uploads::ROLE)).await?;
    }

    let data = [("token", request_token(home, run).await?), ("job", job_digest(&run.job))];
    let mut secret = object::secret(namespace, &name, data);
    secret["metadata"] = metadata;
    create(home, Resource::secrets(), secret).await
}

fn rule(group: &str, resource: &str, names: Vec<String>, verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": [resource], "resourceNames": names, "verbs": verbs})
}

fn rules(run: &Run, state: StateStore<'_>) -> Value {
    let job = &run.job;
    let own = StateStore { key: &job.key, ..state };
    let mut archives = vec![&job.inputs.module, &job.inputs.variables, &job.environment];
    archives.extend(&job.unsaved_state);
    if let Operation::ApplySaved(plan) = &job.operation {
        archives.push(plan);
    }
    let mut readable: Vec<String> = archives.into_iter().flat_map(|archive| own.part_names(archive)).collect();
    readable.push(state.state_secret());

    let mut rules = vec![
        rule("", "secrets", readable, &["get"]),
        rule("", "secrets", vec![run.secret.name().to_owned()], &["get", "patch"]),
    ];
    if job.operation != Operation::Preview {
        rules.push(rule("", "secrets", vec![state.state_secret()], &["patch"]));
        rules.push(rule("coordination.k8s.io", "leases", vec![state.lock_name()], &["get", "patch"]));
    }
    rules.into()
}

async fn request_token(home: &Cluster, run: &Run) -> Result<String> {
    let name = name_of(run);
    let tokens = Resource::known("v1", "TokenRequest", &format!("serviceaccounts/{name}/token"), true);
    let request = json!({
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenRequest",
        "metadata": {"namespace": run.secret.namespace(), "name": name},
        "spec": {"expirationSeconds": run.job.timeout.saturating_add(TOKEN_MARGIN).as_secs().min(u32::MAX.into())},
    });
    let answer = home.create(&tokens, &request, false).await;
    let answer = answer.map_err(|error| error.while_trying(format_args!("get a token for {}", run.secret.id())))?;
    Ok(answer.text("/status/token").to_owned())
}

/// Creates the object, unless its name is taken.
pub(super) async fn create(home: &Cluster, resource: Resource, mut object: Value) -> Result<()> {
    object["apiVersion"] = resource.api_version.as_str().into();
    object["kind"] = resource.kind.as_str().into();
    home.objects(resource).create(&object).await.map(drop)
}

/// Deletes the run's account, which invalidates its token. The token's Secret stays, so that no second one is issued.
pub async fn revoke(home: &Cluster, run: &Run) -> Result<()> {
    let name = name_of(run);
    for resource in [Resource::service_accounts(), Resource::role_bindings(), Resource::roles()] {
        home.objects(resource).delete_named(run.secret.namespace(), &name).await?;
    }
    if run.job.operation != Operation::Preview {
        home.objects(Resource::role_bindings()).delete_named(UPLOADS_NAMESPACE, &name).await?;
    }
    Ok(())
}

/// In a runner's Pod, writes a kubeconfig with the run's token into `folder`. `None` anywhere else.
pub async fn write_kubeconfig(folder: &Path) -> Result<Option<PathBuf>> {
    let Ok(token_file) = std::env::var(TOKEN_VARIABLE) else { return Ok(None) };
    let own_account = kube::Config::incluster().map_err(|error| {
        Problem::new(format!("cannot find the cluster from within the Pod: {error}"))
            .hint("leave `automountServiceAccountToken` on in its service account")
    })?;
    let cluster = json!({
        "server": own_account.cluster_url.to_string(),
        "certificate-authority": "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt",
    });
    let kubeconfig = json!({
        "clusters": [{"name": "run", "cluster": cluster}],
        "users": [{"name": "run", "user": {"tokenFile": token_file}}],
        "contexts": [{"name": "run", "context": {"cluster": "run", "user": "run"}}],
        "current-context": "run",
    });
    let file = folder.join("run.kubeconfig");
    let written = tokio::fs::write(&file, kubeconfig.to_string()).await;
    written.map_err(|error| {
        Problem::new(format!("cannot write {}: {error}", file.display())).hint("check that there is room")
    })?;
    Ok(Some(file))
}
