//! Keeps a preview that shares its cluster within its namespace.

use serde_json::Value;

use super::{Declared, Rendered};
use towpath_config::{Inputs, PreviewLimits, Source};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::Problem;
use towpath_kube::Discovery;

const MAX_PROBLEMS: usize = 20;

/// Refuses objects that reach outside the preview's namespace, and drops routes for another stage's hosts.
/// A kind that the cluster does not serve is refused too, since its scope is unknown.
pub fn enforce(
    fence: PreviewLimits,
    inputs: &Inputs,
    discovery: &Discovery,
    rendered: &mut Rendered,
) -> Result<(), Vec<Problem>> {
    let violation = |object: &Declared| {
        let id = object.value.id();
        let why = match discovery.is_namespaced(&id.kind) {
            _ if id.kind.group == "towpath.dev" => "is one of Towpath's own kinds",
            None => "is of a kind that the cluster does not serve",
            Some(false) => "is cluster-scoped",
            Some(true) if id.namespace != inputs.namespace => "belongs to another namespace",
            Some(true) if grants_too_much(&object.value) => "grants rights that reach beyond the preview",
            Some(true) => return None,
        };
        let problem = Problem::new(format!("{id} {why}, and a preview stays within namespace {}", inputs.namespace));
        Some(
            problem
                .at(object.location())
                .hint("leave the service out of `previews.services`, or give previews a claim"),
        )
    };
    for route in rendered.objects.extract_if(.., |object| competes_for_host(object, fence)) {
        let problem =
            Problem::warning(format!("{} is left out, since it would take another stage's requests", route.value.id()));
        rendered
            .warnings
            .push(problem.hint("give it a host with pr-$NUMBER in it, by `previews.values` or `previews.patches`"));
    }
    if matches!(inputs.source, Source::Stage { .. }) {
        // These come from the base branch, and are written for the stage that the preview is like.
        let own = ObjectId::namespace(&inputs.namespace);
        rendered.objects.retain(|object| object.value.id() == own || violation(object).is_none());
        rendered.actions.retain(|action| violation(&action.object).is_none());
        return Ok(());
    }
    let problems: Vec<Problem> = rendered.all().filter_map(violation).take(MAX_PROBLEMS).collect();

    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

/// Returns whether a Role or RoleBinding grants too much for a preview. Towpath can grant rights that the author of a
/// pull request does not have, such as the right to lift the namespace's limits.
fn grants_too_much(object: &Value) -> bool {
    let names =
        |rule: &Value, key: &str, words: &[&str]| rule.items(key).iter().any(|word| words.contains(&word.text("")));
    let is_wide = |rule: &Value| {
        let guards = ["*", "namespaces", "resourcequotas", "limitranges", "ingresses", "roles", "rolebindings"];
        let only_reads = rule.items("/verbs").iter().all(|verb| ["get", "list", "watch"].contains(&verb.text("")));
        names(rule, "/verbs", &["bind", "escalate", "impersonate"])
            || (names(rule, "/resources", &guards) && !only_reads)
    };
    match object.group_kind().pair() {
        ("rbac.authorization.k8s.io", "RoleBinding") => {
            object.text("/roleRef/kind") != "Role" && object.text("/roleRef/name") != "view"
        }
        ("rbac.authorization.k8s.io", "Role") => object.items("/rules").iter().any(is_wide),
        _ => false,
    }
}

/// A copy of another stage's Ingress or route would compete with it for its host.
fn competes_for_host(object: &Declared, fence: PreviewLimits) -> bool {
    let object = &object.value;
    let number = fence.pull_request.to_string();
    let hosts: Vec<&str> = match object.group_kind().pair() {
        ("networking.k8s.io", "Ingress") => object.items("/spec/rules").iter().map(|rule| rule.text("/host")).collect(),
        ("gateway.networking.k8s.io", "HTTPRoute" | "GRPCRoute" | "TLSRoute") => {
            object.items("/spec/hostnames").iter().map(|host| host.text("")).collect()
        }
        _ => return false,
    };
    let is_own =
        |host: &&str| host.split(['.', '-']).collect::<Vec<_>>().windows(2).any(|pair| pair == ["pr", &number]);
    hosts.is_empty() || !hosts.iter().all(is_own)
}
