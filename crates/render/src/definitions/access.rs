//! The least that `towpath-start` needs of the Kubernetes API: to see what it waits for, and to note a success.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::object;
use super::roles::{ContainerSpec, PreparedDefinition};
use towpath_config::definitions::Definition;
use towpath_core::object::Object;
use towpath_start::workflow::state_name;

const RBAC: &str = "rbac.authorization.k8s.io";

/// Returns the name of the workload's ServiceAccount. A workload that waits for nothing needs none.
pub fn account_of_workload<'a>(prepared: &PreparedDefinition<'a>) -> Option<&'a str> {
    prepared.containers.iter().flat_map(ContainerSpec::dependencies).next().map(|_| prepared.definition.name.as_str())
}

pub fn account_of_jobs(definition: &Definition) -> String {
    format!("{}-commands", definition.name)
}

pub fn objects(prepared: &PreparedDefinition) -> Vec<Value> {
    let definition = prepared.definition;
    let mut objects = Vec::new();
    if let Some(name) = account_of_workload(prepared) {
        objects.extend(account(definition, name, &prepared.containers));
    }
    if !prepared.singles.is_empty() {
        objects.extend(account(definition, &account_of_jobs(definition), &prepared.singles));
    }
    objects
}

fn rule(resource: &str, names: Value, verbs: &[&str]) -> Value {
    json!({"apiGroups": [""], "resources": [resource], "resourceNames": names, "verbs": verbs})
}

/// The permissions that a ServiceAccount needs in one namespace.
#[derive(Default)]
struct Permissions {
    lists_pods: bool,
    states: BTreeSet<String>,
    own_state: Option<String>,
}

/// Builds a ServiceAccount, with a Role and a RoleBinding in each namespace that it has to read.
fn account(definition: &Definition, name: &str, units: &[ContainerSpec]) -> Vec<Value> {
    let home = definition.namespace.as_str();
    let mut needs: BTreeMap<&str, Permissions> = BTreeMap::new();
    for dependency in units.iter().flat_map(ContainerSpec::dependencies) {
        let needs = needs.entry(&dependency.namespace).or_default();
        if dependency.job.is_some() {
            needs.states.insert(state_name(&dependency.service));
        } else {
            needs.lists_pods = true;
        }
    }
    if units.iter().any(|unit| unit.workflow.job.is_some()) {
        needs.entry(home).or_default().own_state = Some(state_name(&definition.name));
    }
    let mut objects = vec![object("v1", "ServiceAccount", name, json!({}))];
    for (namespace, Permissions { lists_pods, states, own_state }) in needs {
        let mut rules = Vec::new();
        if lists_pods {
            rules.push(rule("pods", Value::Null, &["list"]));
        }
        if !states.is_empty() {
            rules.push(rule("configmaps", json!(states), &["get"]));
        }
        if let Some(state) = own_state {
            rules.push(rule("configmaps", json!([state]), &["get", "patch"]));
        }
        let role = if namespace == home { format!("{name}-start") } else { format!("{home}.{name}-start") };
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": home}],
        });
        let rules = json!({"rules": rules});
        for (kind, mut body) in [("Role", rules), ("RoleBinding", binding)] {
            body.set("/metadata/namespace", namespace.into());
            objects.push(object(&format!("{RBAC}/v1"), kind, &role, body));
        }
    }
    objects
}
