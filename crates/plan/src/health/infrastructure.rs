//! The health of a TerraformState, a ClusterClass, a ClusterClaim and a WorkflowRun.

use serde_json::Value;

use super::{Health, describe, has_stale_generation, is};
use towpath_core::object::Object;
use towpath_crds::{CONFIRM_ANNOTATION, Hold, RunPhase, WorkflowStatus, is_on_request, request_of};

pub fn assess(object: &Value) -> Health {
    let ready = object.at("/status/conditions/0");
    if ready.is_null() || has_stale_generation(object, object.at("/status")) {
        return Health::progressing("its controller, which is part of `towpath serve`, has not seen it yet");
    }
    let hold: Option<Hold> = object.part("/status/hold");
    match (ready.text("/reason"), hold) {
        (_, Some(hold)) if object.annotation(CONFIRM_ANNOTATION) == Some(&hold.id) => {
            Health::progressing("its plan is confirmed")
        }
        (_, Some(hold)) => Health { is_final: true, hold: Some(hold), ..Health::progressing(describe(ready)) },
        ("Failed" | "Locked" | "Lost", _) => Health::failed(describe(ready)),
        _ if is(ready, "True") => {
            Health { outputs_revision: object.part("/status/outputsRevision"), ..Health::healthy() }
        }
        _ => Health::progressing(describe(ready)),
    }
}

/// Says why Terraform could not destroy an object that is being deleted.
pub fn failed_destroy(object: &Value) -> Option<String> {
    let has_failed = object.group_kind().is_terraform_state()
        && object["status"]["status"] == "FAILED"
        && !has_stale_generation(object, &object["status"]);
    has_failed.then(|| describe(object.at("/status/conditions/0")))
}

pub fn workflow_run(run: &Value) -> Health {
    let status = WorkflowStatus::of(run);
    match status.phase {
        _ if is_on_request(run) && request_of(run).is_none() => Health::healthy(),
        RunPhase::Succeeded => Health::healthy(),
        phase if phase.has_ended() => Health::failed(status.message),
        _ if status.explanation().is_empty() => Health::progressing("it has not started"),
        _ => Health::progressing(status.explanation()),
    }
}
