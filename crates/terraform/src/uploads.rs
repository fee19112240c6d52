//! Where a run in a Pod leaves a saved plan, or a state that it could not write, for the controller to collect.
//!
//! The right to create Secrets cannot be limited to certain names, and in a vault it would yield the token of any
//! service account there. So runs create theirs in a namespace that has nothing else, and that they cannot read.

use serde_json::json;

use super::access::create;
use super::vault::OWNER_LABEL;
use super::{Report, Vault};
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_kube::{Cluster, Query, Resource};

/// No project's vault has this name, since no project's name starts with a hyphen.
pub const UPLOADS_NAMESPACE: &str = "towpath-terraform--uploads";
pub const ROLE: &str = "uploader";

pub async fn install(home: &Cluster) -> Result<()> {
    Vault::install_namespace(home, UPLOADS_NAMESPACE).await?;
    let rule = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["create"]});
    let role = json!({"metadata": {"namespace": UPLOADS_NAMESPACE, "name": ROLE}, "rules": [rule]});
    create(home, Resource::roles(), role).await
}

/// Moves the archives that the report names into the vault, and drops whatever else the state's runs have uploaded.
pub async fn collect(vault: Vault<'_>, report: &Report) -> Result<()> {
    let query = Query::within(UPLOADS_NAMESPACE).labelled(format!("{OWNER_LABEL}={}", vault.key));
    for upload in vault.secrets().list(&query).await? {
        for archive in report.saved_plan.iter().chain(&report.unsaved_state) {
            if let Some(number) = vault.part_names(archive).position(|name| name == upload.name()) {
                vault.put_part(archive, number, &upload.secret_data().remove("part").unwrap_or_default()).await?;
            }
        }
        vault.secrets().delete(&upload).await?;
    }
    Ok(())
}
