//! Reads the fields of Pods, and of the workloads that make them, that several crates need.

use serde_json::Value;

use crate::object::Object;

/// Returns whether a container that waits for this reason cannot pull its image.
pub fn is_pull_failure(reason: &str) -> bool {
    matches!(reason, "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull")
}

/// Returns the condition in which the scheduler says why no node fits the Pod.
pub fn unscheduled(pod: &Value) -> Option<&Value> {
    pod.condition("PodScheduled").filter(|condition| condition["status"] == "False")
}

/// Returns a workload's `matchLabels` as the label selector of a request. It is empty if there are none.
pub fn selector_of(workload: &Value) -> String {
    let labels = workload.entries("/spec/selector/matchLabels");
    labels.map(|(key, value)| format!("{key}={}", value.text(""))).collect::<Vec<_>>().join(",")
}
