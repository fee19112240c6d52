//! The health of what runs Pods.

use serde_json::Value;

use super::{Health, UNOBSERVED, describe, true_condition};
use towpath_core::object::Object;
use towpath_core::pod::{is_pull_failure, unscheduled};
use towpath_crds::HealthState;

fn status(object: &Value, field: &str) -> i64 {
    object.at("/status")[field].as_i64().unwrap_or(0)
}

fn wanted(object: &Value) -> i64 {
    object.number("/spec/replicas").unwrap_or(1)
}

fn unobserved(object: &Value) -> Option<Health> {
    (status(object, "observedGeneration") < object.generation()).then(|| Health::progressing(UNOBSERVED))
}

fn short_of(have: i64, want: i64, what: &str) -> Option<Health> {
    (have < want).then(|| Health::progressing(format!("{have} of {want} Pods are {what}")))
}

fn cannot_create(object: &Value) -> Option<Health> {
    true_condition(object, "ReplicaFailure").map(|failure| Health::degraded(describe(failure)))
}

fn rolls_by_hand(object: &Value) -> bool {
    object.text("/spec/updateStrategy/type") == "OnDelete"
}

pub fn deployment(object: &Value) -> Health {
    if object.at("/spec/paused") == true {
        return Health::new(HealthState::Suspended, "it is paused");
    }
    let overdue = object.condition("Progressing").filter(|found| found.text("/reason") == "ProgressDeadlineExceeded");
    let updated = status(object, "updatedReplicas");
    unobserved(object)
        .or_else(|| overdue.map(|_| Health::failed("its rollout passed its deadline")))
        .or_else(|| cannot_create(object))
        .or_else(|| short_of(updated, wanted(object), "updated"))
        .or_else(|| (status(object, "replicas") > updated).then(|| Health::progressing("old Pods are still running")))
        .or_else(|| short_of(status(object, "availableReplicas"), updated, "available"))
        .unwrap_or_else(Health::healthy)
}

pub fn stateful_set(object: &Value) -> Health {
    let held_back = object.number("/spec/updateStrategy/rollingUpdate/partition").unwrap_or(0);
    let is_rolling =
        !rolls_by_hand(object) && object.at("/status/updateRevision") != object.at("/status/currentRevision");
    unobserved(object)
        .or_else(|| short_of(status(object, "readyReplicas"), wanted(object), "ready"))
        .or_else(|| {
            if !is_rolling {
                return None;
            }
            short_of(status(object, "updatedReplicas"), wanted(object) - held_back, "updated")
        })
        .unwrap_or_else(Health::healthy)
}

pub fn daemon_set(object: &Value) -> Health {
    let nodes = status(object, "desiredNumberScheduled");
    unobserved(object)
        .or_else(|| {
            if rolls_by_hand(object) {
                return None;
            }
            short_of(status(object, "updatedNumberScheduled"), nodes, "updated")
        })
        .or_else(|| short_of(status(object, "numberAvailable"), nodes, "available"))
        .unwrap_or_else(Health::healthy)
}

pub fn replica_set(object: &Value) -> Health {
    unobserved(object)
        .or_else(|| cannot_create(object))
        .or_else(|| short_of(status(object, "availableReplicas"), wanted(object), "available"))
        .unwrap_or_else(Health::healthy)
}

pub fn job(object: &Value) -> Health {
    match ["Failed", "Complete", "Suspended"].map(|name| true_condition(object, name)) {
        [Some(failure), ..] => Health::failed(describe(failure)),
        [_, Some(_), _] => Health::healthy(),
        [.., Some(_)] => Health::new(HealthState::Suspended, "it is suspended"),
        _ => Health::progressing("it has not finished"),
    }
}

pub fn pod(object: &Value) -> Health {
    let runs_to_an_end = matches!(object.text("/spec/restartPolicy"), "Never" | "OnFailure");
    match object.text("/status/phase") {
        "Succeeded" => Health::healthy(),
        "Failed" => Health::failed(
            pod_trouble(object).unwrap_or_else(|| format!("it failed: {}", object.text("/status/reason"))),
        ),
        "Running" if runs_to_an_end => Health::progressing("it has not finished"),
        "Running" if true_condition(object, "Ready").is_some() => Health::healthy(),
        _ => pod_trouble(object).map_or_else(|| Health::progressing(pod_delay(object)), Health::degraded),
    }
}

/// What is wrong with a container. Its termination message is left out, since that may hold anything.
pub fn pod_trouble(pod: &Value) -> Option<String> {
    let exit = |state: &Value| {
        let code = state.number("/terminated/exitCode").filter(|code| *code != 0)?;
        Some(format!("exit code {code} ({})", state.text("/terminated/reason")))
    };
    pod.items("/status/initContainerStatuses").iter().chain(pod.items("/status/containerStatuses")).find_map(
        |container| {
            let name = container.text("/name");
            let reason = container.text("/state/waiting/reason");
            match reason {
                _ if is_pull_failure(reason) => {
                    Some(format!("container {name} cannot pull the image {} ({reason})", container.text("/image")))
                }
                "CrashLoopBackOff" => {
                    let last = exit(container.at("/lastState")).unwrap_or_else(|| "exit code 0".to_owned());
                    Some(format!("container {name} is in a crash loop, last with {last}"))
                }
                _ if reason.ends_with("Error") => {
                    Some(format!("container {name} cannot start: {}", container.text("/state/waiting/message")))
                }
                _ => exit(container.at("/state")).map(|exit| format!("container {name} ended with {exit}")),
            }
        },
    )
}

pub fn unschedulable(pod: &Value) -> Option<String> {
    unscheduled(pod).map(|found| format!("it cannot be scheduled: {}", describe(found)))
}

fn pod_delay(pod: &Value) -> String {
    unschedulable(pod).unwrap_or_else(|| "it is not ready".to_owned())
}
