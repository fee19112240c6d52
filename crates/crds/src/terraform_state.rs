//! One applied Terraform module.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Condition, Hold};

/// With a hold's id, it lets that saved plan be applied.
pub const CONFIRM_ANNOTATION: &str = "towpath.dev/confirm";
/// With a lock's id, it has the next run release that lock.
pub const UNLOCK_ANNOTATION: &str = "towpath.dev/unlock";
/// With a lost state's lineage, it lets the module start from an empty state.
pub const ABANDON_ANNOTATION: &str = "towpath.dev/abandon-state";
/// With the UID of a state, a class or a claim, it says that deleting the object is meant to destroy its infrastructure.
pub const DESTROY_ANNOTATION: &str = "towpath.dev/destroy";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "towpath.dev", version = "v1alpha1", kind = "TerraformState", namespaced, shortname = "tts")]
#[kube(status = "TerraformStatus", category = "towpath")]
#[kube(doc = "A Terraform module that is applied while this object exists, and destroyed when it is deleted.")]
#[kube(printcolumn = r#"{"name": "Status", "type": "string", "jsonPath": ".status.status"}"#)]
#[kube(printcolumn = r#"{"name": "Resources", "type": "integer", "jsonPath": ".status.resources"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[0].message"}"#)]
pub struct TerraformStateSpec {
    #[serde(flatten)]
    pub module: ModuleSpec,
}

/// Every Secret named here is in the object's namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ModuleSpec {
    /// The Git repository to fetch the module from.
    pub terraform_module_git_repository: Option<String>,
    /// Its branch, tag or commit. By default, its default branch.
    pub terraform_module_git_branch: Option<String>,
    /// The module's folder there. By default, the root.
    pub terraform_module_path: Option<String>,
    /// A Secret with `username` and `password`, or with `ssh-privatekey`, for that repository.
    pub terraform_module_git_secret: Option<String>,
    /// Secrets whose keys are variables. A key that ends in `.tfvars` or `.tfvars.json` is a file of them.
    pub terraform_variables_secrets: Vec<String>,
    /// Secrets whose keys become environment variables, such as a cloud's credentials.
    pub environment_secrets: Vec<String>,
    /// The runner Pod's service account, in the namespace towpath-terraform.
    pub service_account_name: Option<String>,
    /// How often to look for drift, and repair it. By default 1h, and 0 for never.
    pub drift_interval: Option<String>,
    /// How long one run may take. By default 2h.
    pub timeout: Option<String>,
    /// Written by Towpath, in place of a repository, for a module that is in the config repository.
    pub packed_module: Option<PackedModule>,
}

impl ModuleSpec {
    /// Returns the name of every Secret that the spec refers to.
    pub fn into_secrets(self) -> impl Iterator<Item = String> {
        let packed = self.packed_module.unwrap_or_default().secrets;
        let lists = [packed, self.terraform_variables_secrets, self.environment_secrets];
        lists.into_iter().flatten().chain(self.terraform_module_git_secret)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PackedModule {
    /// The parts of its archive, the first with its values.
    pub secrets: Vec<String>,
    /// Of all that they hold, so that no run starts from half of a change.
    pub digest: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Phase {
    #[default]
    Applying,
    Completed,
    Failed,
    Destroying,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TerraformStatus {
    pub status: Phase,
    /// Terraform's own diagnostics, or why it could not run.
    pub errors: Vec<String>,
    /// Those that are not sensitive. A list or a map is JSON.
    pub outputs: BTreeMap<String, String>,
    /// The Secret with all outputs.
    pub outputs_secret: Option<String>,
    /// Changes whenever an output does.
    pub outputs_revision: Option<u64>,
    /// The commit that the module was last applied from.
    pub commit: Option<String>,
    pub resources: u64,
    /// The namespace and name of the Secret that holds the state, unless the module names a backend.
    pub state_secret: Option<String>,
    /// Of the state, while it has resources. Nothing runs on a state with another.
    pub lineage: Option<String>,
    /// A saved plan that would destroy something, and waits for `towpath confirm`.
    pub hold: Option<Hold>,
    /// What that plan does.
    pub plan: Vec<String>,
    /// The lock that keeps runs from starting, which `towpath unlock` releases.
    pub lock: Option<StateLock>,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StateLock {
    pub id: String,
    /// Whether a runner of Towpath's was killed just before, so that nobody holds it any more.
    pub orphaned: bool,
}
