//! Towpath's own files. The comments on these types are the descriptions in their JSON Schemas.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use towpath_crds::Selector;

/// Text that may look like a number.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[allow(dead_code, reason = "only its schema is used")]
enum AsTyped {
    Text(String),
    Number(f64),
}

/// .keptn/project.yaml: settings for the whole project.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectFile {
    /// By default the shipyard's name as a DNS label, less a leading `shipyard-`.
    pub name: Option<String>,
    /// How to judge custom kinds whose conditions say nothing.
    pub health: Vec<HealthRule>,
    /// Where evaluations get their data. By default, the server's `--prometheus-url`.
    pub prometheus: Option<PrometheusSettings>,
    /// The tasks that outside executors answer. A `test` with no workflow fails unless it is among them.
    /// By default, those that
    /// an executor has ever asked the server for.
    pub executors: Option<Vec<String>>,
    /// A temporary stage for each pull request that has a label.
    pub previews: Option<PreviewSettings>,
    /// Where a server tells of what needs a person.
    pub notifications: Vec<NotificationSettings>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreviewSettings {
    /// The stage whose versions, overrides, cluster and quota a preview starts from.
    pub like: String,
    /// The label that asks for one. By default, `preview`.
    pub label: Option<String>,
    /// How long it stays after the pull request's last commit. By default, 72h.
    pub lifetime: Option<String>,
    /// How many may exist at once. By default, 5.
    pub maximum: Option<usize>,
    /// Where people reach it, for the comment's link. `$NUMBER` is the pull request's.
    pub url: Option<String>,
    /// Replaces the stage's. With a `claim`, each preview has a cluster of its own.
    pub cluster: Option<ClusterSettings>,
    /// Replaces the stage's.
    #[schemars(with = "Option<BTreeMap<String, AsTyped>>")]
    pub quota: Option<BTreeMap<String, String>>,
    /// The services that run beside the changed ones. By default, all of the stage's.
    pub services: Option<Vec<String>>,
    /// The strongest layer of every chart's values and every definition's parameters. `$NUMBER` is filled in.
    #[serde(default)]
    pub values: serde_json::Map<String, serde_json::Value>,
    /// Patches for every service, as in `patches/`. `$NUMBER` is filled in.
    #[serde(default)]
    pub patches: Vec<serde_json::Value>,
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NotificationSettings {
    /// A Secret in `towpath-system` with the key `url` and, for `webhook`, the key `secret` to sign with.
    pub secret: String,
    pub format: NotificationFormat,
    /// By default, all.
    pub events: Option<Vec<Topic>>,
    /// By default, all.
    pub stages: Option<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NotificationFormat {
    /// Also for Mattermost, and whatever else takes Slack's incoming webhooks.
    Slack,
    /// The event as JSON, signed as Standard Webhooks specifies.
    Webhook,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    /// An approval, or a promotion's pull request, waits.
    Approval,
    /// A step is held.
    Hold,
    /// An evaluation, a test or a deployment has failed.
    Gate,
    /// A rollback has ended, well or not, or waits for the merge of its pull request.
    Rollback,
    /// Drift was repaired.
    Drift,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PrometheusSettings {
    pub url: String,
    /// A Secret in `towpath-system` whose key `token` is sent as a bearer token.
    pub token_secret: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HealthRule {
    /// The kind's API group, such as `example.com`.
    pub group: String,
    pub kind: String,
    /// A JSON pointer to the field that tells, such as `/status/phase`.
    pub field: String,
    /// The values that mean healthy.
    #[schemars(with = "Vec<serde_json::Value>")]
    pub healthy: Vec<String>,
    /// The values that mean failed. Any other means progressing.
    #[serde(default)]
    #[schemars(with = "Vec<serde_json::Value>")]
    pub degraded: Vec<String>,
}

/// .keptn/services/SERVICE/metadata.yaml: settings that travel with the service's tag.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ServiceFile {
    /// The newest published version. It deploys nothing: each stage names its own.
    #[schemars(with = "Option<AsTyped>")]
    pub version: Option<String>,
    /// The stages that the service is meant for. By default, all.
    pub stages: Option<Vec<String>>,
    /// Where objects with no namespace go. By default, the stage's.
    pub namespace: Option<String>,
    /// Services that must be healthy first: a name in the same stage, or `stage/service`.
    pub depends_on: Vec<String>,
    pub source: Option<SourcePath>,
    pub helm: HelmSettings,
    pub terraform: TerraformSettings,
    pub targets: TargetSettings,
    /// Secrets to make, by name, each with all outputs of one Terraform service in `dependsOn`.
    pub output_secrets: BTreeMap<String, String>,
}

/// How a service's script targets run.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TargetSettings {
    /// It needs a shell, and `tar` and `base64` for artifacts. By default, Towpath's runner.
    pub image: Option<String>,
    /// In the service's namespace. By default, one that is `admin` there while they run.
    pub service_account_name: Option<String>,
    /// The folder that holds `chart/` and `values/`. By default, the supplied chart's name, else the service's.
    pub chart_name: Option<String>,
    /// At most one from `overlapped/`, and any from `subset/`.
    pub example_values: Option<Vec<String>>,
    /// Secrets of the service's namespace whose keys become variables.
    pub secrets: Option<Vec<String>>,
    /// How long one run of them may take. By default, 30m.
    pub timeout: Option<String>,
    /// Whether a removal asks to run `clobber` after `uninstall`. By default, it does.
    pub clobber: Option<bool>,
}

/// Its Secrets are in the service's namespace on Towpath's own cluster.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TerraformSettings {
    /// Secrets whose keys are variables.
    pub variables_secrets: Option<Vec<String>>,
    /// Secrets whose keys become environment variables, such as a cloud's credentials.
    pub environment_secrets: Option<Vec<String>>,
    /// The runner Pod's service account, in the namespace towpath-terraform.
    pub service_account_name: Option<String>,
    /// How often to look for drift. By default 1h, and 0 for never.
    #[schemars(with = "Option<AsTyped>")]
    pub drift_interval: Option<String>,
    /// How long one run may take. By default 2h.
    pub timeout: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourcePath {
    /// A folder elsewhere in the repository, in place of a source folder.
    pub path: String,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct HelmSettings {
    /// Where a remote chart is: an `https://` or `oci://` URL.
    pub repository: Option<String>,
    pub chart: Option<String>,
    /// The remote chart's exact version.
    #[schemars(with = "Option<AsTyped>")]
    pub version: Option<String>,
    /// By default, the service's name.
    pub release_name: Option<String>,
}

/// .keptn/stages/STAGE/SERVICE/metadata.yaml: what this stage runs.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct StagedServiceFile {
    /// The tag `SERVICE-VERSION`, or `HEAD` to follow the branch. Without it, the service is not in the stage.
    #[schemars(with = "Option<AsTyped>")]
    pub version: Option<String>,
    /// `VERSION@COMMIT`. While it names `version`, this commit counts, even if the tag moves.
    pub resolved: Option<String>,
    /// The last other version that passed here, which a rollback returns to.
    #[schemars(with = "Option<AsTyped>")]
    pub previous: Option<String>,
    /// A version whose workloads and Services run beside the live ones until it is released.
    #[schemars(with = "Option<AsTyped>")]
    pub candidate: Option<String>,
    /// As `resolved`, for the candidate.
    pub resolved_candidate: Option<String>,
    /// Whose Pods the live Services lead to. A release sets it while it replaces the live Pods.
    pub serving: Option<Serving>,
    /// Overrides the service's namespace.
    pub namespace: Option<String>,
    /// Replaces the service's list.
    pub depends_on: Option<Vec<String>>,
    pub helm: ReleaseSettings,
    /// Each setting replaces the service's.
    pub terraform: TerraformSettings,
    /// Each setting replaces the service's.
    pub targets: TargetSettings,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ReleaseSettings {
    pub release_name: Option<String>,
}

/// .keptn/stages/STAGE/stage.yaml: where the stage runs, and its rules.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct StageFile {
    /// By default, `PROJECT-STAGE`.
    pub namespace: Option<String>,
    /// By default, the cluster that Towpath itself uses.
    pub cluster: Option<ClusterSettings>,
    /// Hard limits for the namespace, as in a ResourceQuota.
    #[schemars(with = "BTreeMap<String, AsTyped>")]
    pub quota: BTreeMap<String, String>,
    /// What script targets read from the ConfigMap `cap-values` in kube-system, such as `domain`.
    #[schemars(with = "BTreeMap<String, AsTyped>")]
    pub cap_values: BTreeMap<String, String>,
    /// Whether an approval must come from someone other than the version's publisher. It takes two approvers if
    /// the publisher is not authenticated.
    pub separate_approver: bool,
    /// How delivery moves a pin. By default, it commits.
    pub promotion: Option<Promotion>,
    /// How a rollback does. By default, as `promotion` says.
    pub rollback: Option<Promotion>,
    /// Times in which deliveries wait. Rollbacks do not.
    pub freeze: Vec<FreezeSettings>,
    /// Where this stage's evaluations get their data. By default, the project's.
    pub prometheus: Option<PrometheusSettings>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FreezeSettings {
    /// Once (`2026-12-24 18:00`), weekly (`Fri 16:00`) or daily (`22:00`). A day with no time means its start.
    pub from: String,
    /// In the same form.
    pub until: String,
    /// An IANA name, such as `Europe/Berlin` or `UTC`.
    pub time_zone: String,
    pub reason: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Serving {
    Version,
    Candidate,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ClusterSettings {
    /// A Secret in `towpath-system` with the key `kubeconfig`.
    pub kubeconfig_secret: Option<String>,
    /// Claims a member of a pool with these labels, and runs on the cluster that its output `kubeconfig` names.
    pub claim: Option<Selector>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Promotion {
    #[default]
    Commit,
    PullRequest,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These numbers are hashed into the names of the stored bookmarks that say which events were already sent.
    #[test]
    fn notification_formats_and_topics_keep_their_numbers() {
        let formats = [NotificationFormat::Slack, NotificationFormat::Webhook];
        assert_eq!(formats.map(|format| format as u8), [0, 1]);
        let topics = [Topic::Approval, Topic::Hold, Topic::Gate, Topic::Rollback, Topic::Drift];
        assert_eq!(topics.map(|topic| topic as u8), [0, 1, 2, 3, 4]);
    }
}
