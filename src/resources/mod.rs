//! The custom resources. Clusters keep these across releases, so fields are only ever added.

mod staged_service;

use kube::CustomResourceExt;
use serde_json::Value;

pub use staged_service::*;

use crate::object::Object;

pub const SYSTEM_NAMESPACE: &str = "towpath-system";

/// Raised with every change to a definition, so that an older Towpath never replaces a newer one's.
pub const REVISION: u32 = 1;
pub const REVISION_ANNOTATION: &str = "towpath.dev/revision";

pub fn definitions() -> Vec<Value> {
    let mut staged_service = serde_json::json!(StagedService::crd());
    // Only Towpath writes a record, and one write for spec and status keeps the two in step through a crash.
    staged_service.remove("/spec/versions/0/subresources");
    staged_service.set_metadata("annotations", REVISION_ANNOTATION, &REVISION.to_string());
    vec![staged_service]
}
