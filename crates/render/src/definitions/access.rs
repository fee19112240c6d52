//! The least that `towpath-start` needs of the Kubernetes API: to see what it waits for, and to note a success.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::object;
use super::roles::{Prepared, Unit};
use towpath_config::definitions::Definition;
use towpath_core::object::Object;
use towpath_start::workflow::state_name;

const RBAC: &str = "rbac.authorization.k8s.io";

/// `None` if it waits for nothing, and so asks nothing.
pub fn account_of_workload<'a>(prepared: &Prepared<'a>) -> Option<&'a str> {
    prepared.containers.iter().flat_map(Unit::dependencies).next().map(|_| prepared.definition.name.as_str())
}

pub fn account_of_jobs(definition: &Definition) -> String {
    format!("{}-commands", definition.name)
}

pub fn objects(prepared: &Prepared) -> Vec<Value> {
    let definition = prepared.definition;
    let of_workload = account_of_workload(prepared).map(|name| account(definition, name, &prepared.containers));
    let of_jobs =
        (!prepared.singles.is_empty()).then(|| account(definition, &account_of_jobs(definition), &prepared.singles));
    of_workload.into_iter().chain(of_jobs).flatten().collect()
}

#[derive(Default)]
struct Needs {
    lists_pods: bool,
    states: BTreeSet<String>,
    own_state: Option<String>,
}

/// With a Role and its binding in each namespace that it has to look into.
fn account(definition: &Definition, name: &str, units: &[Unit]) -> Vec<Value> {
    let (home, mut needs) = (definition.namespace.as_str(), BTreeMap::<&str, Needs>::new());
    for dependency in units.iter().flat_map(Unit::dependencies) {
        let needs = needs.entry(&dependency.namespace).or_default();
        needs.lists_pods |= dependency.job.is_none();
        needs.states.extend(dependency.job.as_ref().map(|_| state_name(&dependency.service)));
    }
    if units.iter().any(|unit| unit.workflow.job.is_some()) {
        needs.entry(home).or_default().own_state = Some(state_name(&definition.name));
    }
    let mut objects = vec![object("v1", "ServiceAccount", name, json!({}))];
    for (namespace, Needs { lists_pods, states, own_state }) in needs {
        let rule = |resource: &str, names: Value, verbs: &[&str]| json!({"apiGroups": [""], "resources": [resource], "resourceNames": names, "verbs": verbs});
        let rules = [
            lists_pods.then(|| rule("pods", Value::Null, &["list"])),
            (!states.is_empty()).then(|| rule("configmaps", json!(states), &["get"])),
            own_state.map(|state| rule("configmaps", json!([state]), &["get", "patch"])),
        ];
        let role = if namespace == home { format!("{name}-start") } else { format!("{home}.{name}-start") };
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": home}],
        });
        let rules = json!({"rules": rules.into_iter().flatten().collect::<Vec<_>>()});
        for (kind, mut body) in [("Role", rules), ("RoleBinding", binding)] {
            body.set("/metadata/namespace", namespace.into());
            objects.push(object(&format!("{RBAC}/v1"), kind, &role, body));
        }
    }
    objects
}
