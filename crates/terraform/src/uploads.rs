//! Where a run in a Pod leaves a saved plan, or a state that it could not write, for the controller to collect.
//!
//! The right to create Secrets cannot be limited to certain names, and in a state store it would yield the token of any
//! service account there. So runs create theirs in a namespace that has nothing else, and that they cannot read.

use serde_json::json;

use super::access::create;
use super::state_store::OWNER_LABEL;
use super::{Report, StateStore};
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_kube::{Cluster, Query, Resource};

/// No project's state store has this name, since no project's name starts with a hyphen.
pub const UPLOADS_NAMESPACE: &str = "towpath-terraform--uploads";
pub const ROLE: &str = "uploader";

pub async fn install(home: &Cluster) -> Result<()> {
    StateStore::install_namespace(home, UPLOADS_NAMESPACE).await?;
    let rule = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["create"]});
    let role = json!({"metadata": {"namespace": UPLOADS_NAMESPACE, "name": ROLE}, "rules": [rule]});
    create(home, Resource::roles(), role).await
}

/// Moves the archives that the report names into the state store, and drops whatever else the state's runs have uploaded.
pub async fn collect(state_store: StateStore<'_>, report: &Report) -> Result<()> {
    let query = Query::within(UPLOADS_NAMESPACE).labelled(format!("{OWNER_LABEL}={}", state_store.key));
    for upload in state_store.secrets().list(&query).await? {
        for archive in report.saved_plan.iter().chain(&report.unsaved_state) {
            if let Some(number) = state_store.part_names(archive).position(|name| name == upload.name()) {
                state_store.put_part(archive, number, &upload.secret_data().remove("part").unwrap_or_default()).await?;
            }
        }
        state_store.secrets().delete(&upload).await?;
    }
    Ok(())
}
