//! Leaves the second cluster without Terraform states when a test ends, so that no later test finds them in `status`.

use std::ops::{Deref, DerefMut};

use serde_json::Value;

use crate::support::Yard;

/// A `Yard` that removes every state, class and claim from its cluster when it is dropped, and destroys nothing.
///
/// It also removes those of tests that have already ended, since a test that deletes a custom resource definition
/// turns them into kept states. No other test uses the cluster meanwhile.
pub struct CleanYard(Yard);

impl CleanYard {
    pub fn new() -> Self {
        Self(Yard::new())
    }
}

impl Deref for CleanYard {
    type Target = Yard;

    fn deref(&self) -> &Yard {
        &self.0
    }
}

impl DerefMut for CleanYard {
    fn deref_mut(&mut self) -> &mut Yard {
        &mut self.0
    }
}

impl Drop for CleanYard {
    fn drop(&mut self) {
        for kind in ["clusterclaims", "clusterclasses", "terraformstates"] {
            let listed = self.run(&format!("kubectl get {kind} --all-namespaces -o json")).stdout;
            let listed: Value = serde_json::from_str(&listed).unwrap_or_default();
            for object in listed["items"].as_array().into_iter().flatten() {
                let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
                let name = object["metadata"]["name"].as_str().unwrap_or_default();
                let patch = r#"{"metadata":{"finalizers":null}}"#;
                self.run(&format!("kubectl -n {namespace} patch {kind} {name} --type merge -p {patch}"));
                self.run(&format!("kubectl -n {namespace} delete {kind} {name} --ignore-not-found --wait=false"));
            }
        }
        for label in ["towpath.dev/state", "tfstate"] {
            self.run(&format!("kubectl -n towpath-terraform delete secrets,leases -l {label} --wait=false"));
        }
    }
}
