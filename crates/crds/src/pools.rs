//! A pool of ready environments, and a claim on one of them.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Condition, ModuleSpec};

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "towpath.dev", version = "v1alpha1", kind = "ClusterClass", plural = "clusterclasses", namespaced)]
#[kube(status = "ClassStatus", category = "towpath", shortname = "tclass")]
#[kube(doc = "A pool of environments made from one Terraform module. Claims select it by its labels.")]
#[kube(printcolumn = r#"{"name": "Available", "type": "integer", "jsonPath": ".status.available"}"#)]
#[kube(printcolumn = r#"{"name": "Assigned", "type": "integer", "jsonPath": ".status.assigned"}"#)]
#[kube(printcolumn = r#"{"name": "Existing", "type": "integer", "jsonPath": ".status.existing"}"#)]
#[kube(printcolumn = r#"{"name": "Maximum", "type": "integer", "jsonPath": ".spec.maximum"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[0].message"}"#)]
#[serde(rename_all = "camelCase")]
pub struct ClusterClassSpec {
    /// How many to keep unassigned.
    #[serde(default)]
    pub minimum_available: u32,
    /// How many may exist, counting those being made or destroyed.
    pub maximum: u32,
    /// Other minimums for certain times. The first that holds counts.
    #[serde(default)]
    pub schedule: Vec<ScheduledMinimum>,
    /// The namespaces whose claims it serves beside its own, or `*`.
    #[serde(default)]
    pub allowed_namespaces: Vec<String>,
    #[serde(flatten)]
    pub module: ModuleSpec,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScheduledMinimum {
    /// Daily (`08:00`), weekly (`Mon 08:00`) or once (`2026-12-24 18:00`).
    pub from: String,
    /// In the same form.
    pub until: String,
    /// An IANA name, such as `Europe/Berlin` or `UTC`.
    pub time_zone: String,
    pub minimum_available: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassStatus {
    /// Counting those being made or destroyed.
    pub existing: u32,
    pub assigned: u32,
    /// Ready, and unassigned.
    pub available: u32,
    /// The claims that wait for it.
    pub waiting: u32,
    /// The minimum that holds now.
    pub minimum_available: u32,
    /// A keyed hash of the module and its variables.
    pub revision: Option<String>,
    /// Of the members that have failed since one last succeeded.
    pub failures: Option<Failures>,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Failures {
    pub count: u32,
    pub error: String,
    /// No member is made before this time.
    pub retry_at: String,
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "towpath.dev", version = "v1alpha1", kind = "ClusterClaim", namespaced, shortname = "tclaim")]
#[kube(status = "ClaimStatus", category = "towpath")]
#[kube(doc = "One environment taken from a pool. Deleting the claim destroys it.")]
#[kube(printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#)]
#[kube(printcolumn = r#"{"name": "Member", "type": "string", "jsonPath": ".status.terraformState.name"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[0].message"}"#)]
#[serde(rename_all = "camelCase")]
pub struct ClusterClaimSpec {
    /// The Secret to make, in the claim's namespace, with all outputs.
    #[schemars(length(min = 1, max = 253))]
    pub secret: String,
    /// Chooses among the classes by their labels.
    #[serde(default)]
    pub cluster_labels: Selector,
    /// Deletes the claim this long after it was bound or, while it waits, made. By default it stays.
    pub lifetime: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    pub match_labels: BTreeMap<String, String>,
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |Requirement { key, operator, values }: &Requirement| match operator {
            Operator::In => labels.get(key).is_some_and(|value| values.contains(value)),
            Operator::NotIn => labels.get(key).is_none_or(|value| !values.contains(value)),
            Operator::Exists => labels.contains_key(key),
            Operator::DoesNotExist => !labels.contains_key(key),
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}

/// As kubectl takes it: `a=b,c!=d,e in (f,g),h notin (i),j,!k`.
impl std::str::FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_list = false;
        let terms = text.split(|c| {
            is_in_list = c == '(' || (is_in_list && c != ')');
            c == ',' && !is_in_list
        });
        let requirement = |term: &str| {
            let signs = [
                ("!=", Operator::NotIn),
                ("==", Operator::In),
                ("=", Operator::In),
                (" notin ", Operator::NotIn),
                (" in ", Operator::In),
            ];
            let compared = signs
                .iter()
                .find_map(|(sign, operator)| term.split_once(sign).map(|(key, values)| (key, *operator, Some(values))));
            let absent = term.trim().strip_prefix('!').map(|key| (key, Operator::DoesNotExist, None));
            let (key, operator, values) = compared.or(absent).unwrap_or((term, Operator::Exists, None));
            let values = values.iter().flat_map(|values| values.trim().trim_matches(['(', ')']).split(','));
            let (key, values): (_, Vec<String>) =
                (key.trim().to_owned(), values.map(|value| value.trim().to_owned()).collect());
            let is_sound = !key.is_empty()
                && values
                    .iter()
                    .chain([&key])
                    .flat_map(|word| word.chars())
                    .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
            is_sound
                .then_some(Requirement { key, operator, values })
                .ok_or_else(|| format!("`{term}` is not like size=small or zone in (a,b)"))
        };
        Ok(Self { match_expressions: terms.map(requirement).collect::<Result<_, _>>()?, ..Self::default() })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    /// The member that it was given.
    pub terraform_state: Option<Reference>,
    /// The one that its Secret is from.
    pub outputs_revision: Option<u64>,
    pub bound_at: Option<String>,
    /// Orders the claims that were made in the same second.
    pub position: Option<u64>,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}
