//! Keeps a tenant's render within what the operator allows it.

use serde_json::Value;

use super::Rendered;
use towpath_config::{Inputs, Kustomization, Source};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_git::CONFIG_FOLDER;
use towpath_kube::Discovery;
use towpath_kube::tenant::{POD_SECURITY_LABEL, STATE_STORE_ANNOTATION, Tenant};

const MAX_PROBLEMS: usize = 20;

/// Refuses inputs that the tenant may not use. This runs before any chart or remote base is fetched.
pub fn check_inputs(tenant: &Tenant, inputs: &Inputs) -> Result<()> {
    let own_patches = inputs.patches.iter().filter(|patch| !patch.is_shared).map(|patch| &patch.file);
    let mut own_files = inputs.overrides.iter().flatten().chain(own_patches);
    if inputs.source.is_infrastructure()
        && let Some(file) = own_files.next()
    {
        let problem = Problem::new(
            "only a trusted project may add to or patch what Towpath makes of Terraform or of script targets",
        );
        return Err(problem.in_file(&file.path).hint("put those objects in a service of their own"));
    }
    match &inputs.source {
        Source::Helm(chart) => chart.remotes().try_for_each(|remote| {
            tenant
                .check_source(&format!("{}/{}", remote.repository, remote.name))
                .map_err(|problem| problem.at(remote.named_at.clone()))
        }),
        Source::Kustomize(Kustomization { remotes, root, .. }) => {
            remotes.iter().try_for_each(|url| tenant.check_source(url).map_err(|problem| problem.in_file(root)))
        }
        Source::Claim { selector, settings_file, .. } => {
            tenant.check_claim(selector).map_err(|problem| problem.in_file(settings_file))
        }
        // A tenant's cluster class could serve another project's claim.
        Source::Pools(_) => Err(Problem::new("only a trusted project may declare pools")
            .in_file(&format!("{CONFIG_FOLDER}/cluster-classes"))
            .hint("ask the server's operator for one")),
        _ => Ok(()),
    }
}

/// Refuses the objects that the tenant may not write to a shared cluster, and sets the metadata that it must have.
pub fn enforce(
    tenant: &Tenant,
    inputs: &Inputs,
    discovery: &Discovery,
    rendered: &mut Rendered,
) -> Result<(), Vec<Problem>> {
    if matches!(inputs.source, Source::Stage { .. }) {
        // A tenant may not write to kube-system, and its scripts get the same values as variables.
        rendered
            .objects
            .retain(|object| object.value.id() != ObjectId::new("v1", "ConfigMap", "kube-system", "cap-values"));
    }
    let is_generated = inputs.source.is_infrastructure();
    let check = |object: &mut Value| {
        let mut id = object.id();
        if discovery.is_namespaced(&id.kind) == Some(false) {
            id.namespace.clear();
        }

        if id.kind.is_terraform_state() {
            object.set_metadata("annotations", STATE_STORE_ANNOTATION, &tenant.project);
        } else if id.kind.is_namespace() {
            set_pod_security(object, tenant);
        }
        match id.kind.group.as_str() {
            _ if is_generated && tenant.owns_in_system(&id) && !matches!(inputs.source, Source::Terraform(_)) => Ok(()),
            "towpath.dev" if !is_generated => Err(Problem::new(format!("only a trusted project may declare {id}"))
                .hint("use a Terraform service, or a workflow")),
            _ => tenant.check_object(&id).map_err(|problem| problem.about(&id)),
        }
    };
    let problems = rendered.all_mut().filter_map(|object| Some(check(&mut object.value).err()?.at(object.location())));
    let problems: Vec<Problem> = problems.take(MAX_PROBLEMS).collect();
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

/// Replaces a Namespace's own security and scheduling settings with the operator's. A tenant may choose `restricted`.
fn set_pod_security(namespace: &mut Value, tenant: &Tenant) {
    let is_restricted = namespace.label(POD_SECURITY_LABEL) == Some("restricted");
    for section in ["labels", "annotations"] {
        if let Some(Value::Object(entries)) = namespace["metadata"].get_mut(section) {
            entries.retain(|key, _| {
                !key.starts_with("pod-security.kubernetes.io/") && !key.starts_with("scheduler.alpha.")
            });
        }
    }
    let level = if is_restricted { "restricted" } else { &tenant.pod_security };
    namespace.set_metadata("labels", POD_SECURITY_LABEL, level);
}
