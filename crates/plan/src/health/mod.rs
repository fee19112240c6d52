//! Whether an object is doing its job, judged from the object alone.

mod cause;
mod infrastructure;
mod start_log;
mod workloads;

use serde_json::Value;

pub use cause::explain;
pub use infrastructure::failed_destroy;

use towpath_config::HealthRule;
use towpath_core::object::Object;
use towpath_crds::{HealthState, Hold};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub state: HealthState,
    pub message: String,
    /// Whether this state is final, so that waiting will not help.
    pub is_final: bool,
    /// Whether no watch would report a change, because the cause lies with Pods or a kind cannot be watched.
    pub needs_polling: bool,
    /// The hold of a saved Terraform plan that waits for a person.
    pub hold: Option<Hold>,
    /// The revision of a healthy TerraformState's or cluster claim's outputs, so that new outputs count as a change.
    pub outputs_revision: Option<u64>,
}

impl Health {
    pub fn new(state: HealthState, message: impl Into<String>) -> Self {
        Self { state, message: message.into(), ..Self::default() }
    }

    pub fn healthy() -> Self {
        Self::new(HealthState::Healthy, "")
    }

    fn progressing(message: impl Into<String>) -> Self {
        Self::new(HealthState::Progressing, message)
    }

    fn degraded(message: impl Into<String>) -> Self {
        Self::new(HealthState::Degraded, message)
    }

    fn failed(message: impl Into<String>) -> Self {
        Self { is_final: true, ..Self::degraded(message) }
    }

    /// Whether dependents may go on. An object that was paused on purpose holds nothing up.
    pub fn is_good(&self) -> bool {
        matches!(self.state, HealthState::Healthy | HealthState::Suspended)
    }
}

const UNOBSERVED: &str = "its controller has not seen the change yet";

pub fn assess(object: &Value, rules: &[HealthRule]) -> Health {
    let kind = object.group_kind();
    match kind.pair() {
        _ if object.is_terminating() && failed_destroy(object).is_some() => infrastructure::assess(object),
        _ if object.is_terminating() => Health::progressing("it is being deleted"),
        _ if kind.is_workflow_run() => infrastructure::workflow_run(object),
        _ if kind.is_infrastructure() => infrastructure::assess(object),
        ("apps", "Deployment") => workloads::deployment(object),
        ("apps", "StatefulSet") => workloads::stateful_set(object),
        ("apps", "DaemonSet") => workloads::daemon_set(object),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => workloads::replica_set(object),
        ("batch", "Job") => workloads::job(object),
        ("", "Pod") => workloads::pod(object),
        ("", "PersistentVolumeClaim") => match object.text("/status/phase") {
            "Bound" => Health::healthy(),
            "Lost" => Health::failed("its volume is lost"),
            _ => Health::progressing("no volume is bound to it"),
        },
        ("", "Service") if object.text("/spec/type") == "LoadBalancer" => by_load_balancer_address(object),
        ("networking.k8s.io" | "extensions", "Ingress") => by_load_balancer_address(object),
        ("autoscaling", "HorizontalPodAutoscaler") => autoscaler(object),
        ("apiregistration.k8s.io", "APIService") => by_required_condition(object, "Available"),
        _ if kind.is_definition() => match object.condition("NamesAccepted").filter(|found| is(found, "False")) {
            Some(refused) => Health::failed(describe(refused)),
            None => by_required_condition(object, "Established"),
        },
        _ => match rules.iter().find(|rule| (rule.group.as_str(), rule.kind.as_str()) == kind.pair()) {
            _ if has_stale_generation(object, object.at("/status")) && !kind.is_built_in() => {
                Health::progressing(UNOBSERVED)
            }
            Some(rule) => by_rule(object, rule),
            None if kind.is_built_in() => Health::healthy(),
            None => by_conditions(object),
        },
    }
}

fn is(condition: &Value, status: &str) -> bool {
    condition.text("/status") == status
}

fn true_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object.condition(name).filter(|found| is(found, "True"))
}

fn describe(condition: &Value) -> String {
    let said = ["/message", "/reason"].map(|field| condition.text(field)).into_iter().find(|text| !text.is_empty());
    said.map_or_else(|| format!("{} is {}", condition.text("/type"), condition.text("/status")), str::to_owned)
}

/// Whether a status, or a condition, speaks of an earlier spec.
fn has_stale_generation(object: &Value, report: &Value) -> bool {
    report
        .number("/observedGeneration")
        .zip(object.number("/metadata/generation"))
        .is_some_and(|(seen, now)| seen < now)
}

fn by_required_condition(object: &Value, name: &str) -> Health {
    match object.condition(name) {
        Some(found) if is(found, "True") => Health::healthy(),
        found => Health::progressing(found.map_or_else(|| format!("it is not {name} yet"), describe)),
    }
}

fn by_load_balancer_address(object: &Value) -> Health {
    match object.items("/status/loadBalancer/ingress") {
        [] => Health::progressing("no load balancer has given it an address"),
        _ => Health::healthy(),
    }
}

fn autoscaler(object: &Value) -> Health {
    let annotated = object.annotation("autoscaling.alpha.kubernetes.io/conditions");
    let annotated: Value = annotated.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let mut conditions = object.items("/status/conditions").iter().chain(annotated.items(""));
    let failures = ["FailedGetScale", "FailedUpdateScale", "InvalidSelector"];
    if let Some(failure) = conditions.clone().find(|condition| failures.contains(&condition.text("/reason"))) {
        return Health::degraded(describe(failure));
    }
    let can_scale = conditions
        .any(|condition| matches!(condition.text("/type"), "AbleToScale" | "ScalingLimited") && is(condition, "True"));
    if can_scale { Health::healthy() } else { Health::progressing("it cannot scale yet") }
}

fn by_rule(object: &Value, rule: &HealthRule) -> Health {
    let found = match object.at(&rule.field) {
        Value::Null => return Health::progressing(format!("{} is not set yet", rule.field)),
        found => found.to_text(),
    };
    let message = format!("{} is {found}", rule.field);
    match (rule.healthy.contains(&found), rule.degraded.contains(&found)) {
        (true, _) => Health::healthy(),
        (_, true) => Health::degraded(message),
        _ => Health::progressing(message),
    }
}

fn by_conditions(object: &Value) -> Health {
    let readiness =
        ["Ready", "Available", "Succeeded", "Healthy", "Programmed"].iter().find_map(|name| object.condition(name));
    if readiness.is_some_and(|found| has_stale_generation(object, found)) {
        return Health::progressing(UNOBSERVED);
    }
    if let Some(failure) = ["Stalled", "Failed", "Degraded"].iter().find_map(|name| true_condition(object, name)) {
        return Health::degraded(describe(failure));
    }
    let sounds_failed = |found: &Value| ["Fail", "Error"].iter().any(|word| found.text("/reason").contains(word));
    match (true_condition(object, "Reconciling"), readiness) {
        (Some(working), _) => Health::progressing(describe(working)),
        (_, Some(found)) if is(found, "False") && sounds_failed(found) => Health::degraded(describe(found)),
        (_, Some(found)) if !is(found, "True") => Health::progressing(describe(found)),
        _ => Health::healthy(),
    }
}

#[cfg(test)]
mod tests;
