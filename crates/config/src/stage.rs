//! A stage, as its `stage.yaml` describes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::definitions::StageDefinitions;
use super::folders::stage_folder;
use super::settings::{ClusterSettings, PrometheusSettings, Promotion};
use super::units::is_quantity;
use super::view::View;
use super::{StageFile, Window, names};
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::wording::suggest;
use towpath_crds::{RunTarget, Selector};
use towpath_git::Snapshot;

/// A ResourceQuota can count these resources, and also huge pages and names with a `/`.
const QUOTAS: [&str; 19] = [
    "cpu",
    "memory",
    "ephemeral-storage",
    "requests.cpu",
    "requests.memory",
    "requests.storage",
    "requests.ephemeral-storage",
    "limits.cpu",
    "limits.memory",
    "limits.ephemeral-storage",
    "pods",
    "services",
    "services.nodeports",
    "services.loadbalancers",
    "secrets",
    "configmaps",
    "persistentvolumeclaims",
    "replicationcontrollers",
    "resourcequotas",
];

/// These are the keys of `capValues`: those of the specification, and two more that its authors' own tools write.
const CAP_KEYS: [&str; 7] =
    ["domain", "services", "public-ip", "ingress-cert", "ingress-key", "platform", "garden-rootfs-driver"];

#[derive(Clone)]
pub struct Stage {
    pub(super) project: String,
    pub name: String,
    pub namespace: String,
    pub cluster: ClusterRef,
    pub has_folder: bool,
    /// Each freeze is a window and its reason.
    pub freezes: Vec<(Window, Option<String>)>,
    pub(super) claim: Option<Selector>,
    pub prometheus: Option<PrometheusSettings>,
    pub(super) quota: BTreeMap<String, String>,
    pub(super) cap_values: BTreeMap<String, String>,
    /// A cluster has one ConfigMap of `capValues`. It belongs to the first stage on that cluster that sets any.
    pub(super) owns_cap_values_config_map: bool,
    pub separate_approver: bool,
    pub(super) stage_definitions: Arc<StageDefinitions>,
    pub promotion: Promotion,
    pub rollback: Promotion,
    /// If there are any problems, nothing is known about the stage, and everything in it stays as it is.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ClusterRef {
    /// This is the cluster that Towpath itself uses.
    #[default]
    Home,
    Secret(String),
}

const CLAIM_PREFIX: &str = "claim.";

impl ClusterRef {
    pub fn of_secret(secret: Option<&str>) -> Self {
        secret.map_or(Self::Home, |name| Self::Secret(name.to_owned()))
    }

    pub fn claimed_by(project: &str, stage: &str) -> Self {
        Self::Secret(format!("{CLAIM_PREFIX}{project}.{stage}"))
    }

    /// Returns whether a stage claimed this cluster from a pool. Finding another cluster under the same name then means
    /// that the last one was destroyed.
    pub fn is_claimed(&self) -> bool {
        self.secret().is_some_and(|name| name.starts_with(CLAIM_PREFIX))
    }

    pub fn secret(&self) -> Option<&str> {
        if let Self::Secret(name) = self { Some(name) } else { None }
    }
}

impl std::fmt::Display for ClusterRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Home => f.write_str("Towpath's own cluster"),
            Self::Secret(name) => write!(f, "cluster {name}"),
        }
    }
}

pub fn read(snapshot: &Snapshot, project: &str, name: &str) -> Stage {
    let view = View::new(snapshot, None);
    let mut stage = Stage {
        project: project.to_owned(),
        name: name.to_owned(),
        namespace: format!("{project}-{name}"),
        cluster: ClusterRef::Home,
        has_folder: !matches!(view.folder(&stage_folder(name)), Ok(None)),
        freezes: Vec::new(),
        claim: None,
        prometheus: None,
        quota: BTreeMap::new(),
        cap_values: BTreeMap::new(),
        owns_cap_values_config_map: false,
        separate_approver: false,
        stage_definitions: StageDefinitions::new(snapshot.clone()).into(),
        promotion: Promotion::Commit,
        rollback: Promotion::Commit,
        problems: Vec::new(),
    };
    let settings = match view.settings::<StageFile>(&stage_folder(name), "stage") {
        Ok(settings) => settings,
        Err(problems) => return Stage { problems, ..stage },
    };
    let mut problems = Vec::new();
    problems
        .extend(settings.refuse_empty(&["namespace"], "name a namespace, or delete the line to use the default").err());
    let mut report = |problem: Problem, keys: &[&str]| problems.push(problem.at(settings.locate(keys)));
    stage.namespace = settings.value.namespace.clone().unwrap_or(stage.namespace);
    if let Err(problem) = names::check_label(&stage.namespace, "namespace") {
        report(problem, &["namespace"]);
    }
    // A `cluster` that names none must not quietly mean Towpath's own.
    if settings.has("cluster")
        && let Err(problem) = stage.set_cluster(&settings.value.cluster.clone().unwrap_or_default())
    {
        report(problem, &["cluster"]);
    }
    for (resource, problem) in check_quota(&settings.value.quota) {
        report(problem, &["quota", resource]);
    }
    for (key, value) in &settings.value.cap_values {
        if let Some(problem) = check_cap_value(key, value) {
            report(problem, &["capValues", key]);
        }
    }
    if let Some(problem) = check_prometheus(settings.value.prometheus.as_ref()) {
        report(problem, &["prometheus"]);
    }
    for (index, freeze) in settings.value.freeze.iter().enumerate() {
        match Window::new(&freeze.from, &freeze.until, &freeze.time_zone) {
            Ok(window) => stage.freezes.push((window, freeze.reason.clone())),
            Err(problem) => problems.push(problem.at(settings.locate_item("freeze", index))),
        }
    }
    let StageFile { prometheus, quota, promotion, rollback, cap_values, separate_approver, .. } = settings.value;
    let rollback = rollback.or(promotion).unwrap_or_default();
    let promotion = promotion.unwrap_or_default();
    Stage { prometheus, quota, promotion, rollback, cap_values, separate_approver, problems, ..stage }
}

impl Stage {
    /// Returns the end and the reason of the freeze in force. Of several, it returns the one that ends last.
    pub fn freeze(&self, now: DateTime<Utc>) -> Option<(DateTime<Utc>, Option<&str>)> {
        self.freezes.iter().filter_map(|(window, reason)| Some((window.end(now)?, reason.as_deref()))).max()
    }

    pub fn run_target(&self, namespace: &str) -> RunTarget {
        RunTarget {
            namespace: namespace.to_owned(),
            kubeconfig_secret: self.cluster.secret().map(str::to_owned),
            as_admin: None,
        }
    }

    pub(super) fn set_cluster(&mut self, settings: &ClusterSettings) -> Result<()> {
        match (&settings.kubeconfig_secret, &settings.claim) {
            (Some(secret), None) if names::is_secret_name(secret) => {
                self.cluster = ClusterRef::Secret(secret.clone());
                self.claim = None;
            }
            (None, Some(selector)) => {
                self.cluster = ClusterRef::claimed_by(&self.project, &self.name);
                self.claim = Some(selector.clone());
            }
            (Some(_), Some(_)) => return Err(Problem::new("`cluster` has both a Secret and a claim").hint("keep one")),
            _ => {
                let problem = Problem::new("`cluster` names no Secret");
                return Err(problem.hint("set `kubeconfigSecret` or `claim`, or remove `cluster`"));
            }
        }
        Ok(())
    }
}

pub fn unknown(name: &str, stages: &[Stage]) -> Problem {
    let hint = suggest(name, stages.iter().map(|stage| stage.name.as_str()), "stages");
    Problem::new(format!("the shipyard has no stage `{name}`")).hint(hint)
}

pub fn warn_of_unknown(name: &str, stages: &[Stage]) -> Problem {
    Problem { severity: Severity::Warning, ..unknown(name, stages) }
}

/// Returns each problem of a quota, after the resource that it concerns.
pub fn check_quota(quota: &BTreeMap<String, String>) -> Vec<(&str, Problem)> {
    let mut problems = Vec::new();
    for (resource, amount) in quota {
        let resource = resource.as_str();
        if !is_quantity(amount) {
            let problem = Problem::new(format!("`{amount}` is not a quantity"));
            problems.push((resource, problem.hint("write it like 8, 500m or 16Gi")));
        }
        let is_countable = resource.contains('/') || resource.contains("hugepages-") || QUOTAS.contains(&resource);
        if !is_countable {
            let problem = Problem::new(format!("a quota cannot count `{resource}`"));
            problems.push((resource, problem.hint(suggest(resource, QUOTAS, "resources"))));
        }
    }
    problems
}

fn check_cap_value(key: &str, value: &str) -> Option<Problem> {
    let check_choice = |word: &str, choices: &[&str], what: &str| {
        if choices.contains(&word) {
            return None;
        }
        let problem = Problem::new(format!("`{word:.100}` is not known in `capValues`"));
        Some(problem.hint(suggest(word, choices.iter().copied(), what)))
    };
    if key == "services" {
        check_choice(value, &["ingress", "lb", "hardcoded"], "choices")
    } else {
        check_choice(key, &CAP_KEYS, "keys here")
    }
}

pub fn check_prometheus(settings: Option<&PrometheusSettings>) -> Option<Problem> {
    let is_web = url::Url::parse(&settings?.url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    if is_web {
        return None;
    }
    Some(
        Problem::new("`url` is not an http:// or https:// URL").hint("write it like http://prometheus.monitoring:9090"),
    )
}
