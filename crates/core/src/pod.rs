//! What several modules read from Pods, and from the workloads that make them.

use serde_json::Value;

use crate::object::Object;

/// Whether a container that waits for this reason cannot get its image.
pub fn is_pull_failure(reason: &str) -> bool {
    matches!(reason, "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull")
}

/// The condition in which the scheduler says why no node fits.
pub fn unscheduled(pod: &Value) -> Option<&Value> {
    pod.condition("PodScheduled").filter(|condition| condition["status"] == "False")
}

/// A workload's `matchLabels`, as the label selector of a request. Empty if it has none.
pub fn selector_of(workload: &Value) -> String {
    let labels = workload.entries("/spec/selector/matchLabels");
    labels.map(|(key, value)| format!("{key}={}", value.text(""))).collect::<Vec<_>>().join(",")
}
