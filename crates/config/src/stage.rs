//! A stage, as its `stage.yaml` describes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::definitions::Commons;
use super::folders::stage_folder;
use super::settings::{ClusterSettings, PrometheusSettings, Promotion};
use super::units::is_quantity;
use super::view::View;
use super::{StageFile, Window, names};
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::wording::suggest;
use towpath_crds::{RunTarget, Selector};
use towpath_git::Snapshot;

/// What a ResourceQuota counts, besides huge pages and names with a `/`.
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

/// The specification's, and two more that its authors' own tools write.
const CAP_KEYS: [&str; 7] =
    ["domain", "services", "public-ip", "ingress-cert", "ingress-key", "platform", "garden-rootfs-driver"];

#[derive(Clone)]
pub struct Stage {
    pub(super) project: String,
    pub name: String,
    pub namespace: String,
    pub cluster: ClusterRef,
    pub has_folder: bool,
    /// Each with its reason.
    pub freezes: Vec<(Window, Option<String>)>,
    pub(super) claim: Option<Selector>,
    pub prometheus: Option<PrometheusSettings>,
    pub(super) quota: BTreeMap<String, String>,
    pub(super) cap_values: BTreeMap<String, String>,
    /// A cluster has one ConfigMap of them, which is that of the first stage there to have any.
    pub(super) keeps_cap_values: bool,
    pub separate_approver: bool,
    pub(super) commons: Arc<Commons>,
    pub promotion: Promotion,
    pub rollback: Promotion,
    /// If there are any, nothing is known about the stage, and all of it stays as it is.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ClusterRef {
    /// The one that Towpath itself uses.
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

    /// Whether it is a stage's claim. Another cluster under that name means that the last one was destroyed.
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
        keeps_cap_values: false,
        separate_approver: false,
        commons: Commons::new(snapshot.clone()).into(),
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
    check_quota(&settings.value.quota).for_each(|(resource, problem)| report(problem, &["quota", resource]));
    for (key, value) in &settings.value.cap_values {
        let (word, choices, what): (_, &[&str], _) = match key.as_str() {
            "services" => (value, &["ingress", "lb", "hardcoded"], "choices"),
            _ => (key, &CAP_KEYS, "keys here"),
        };
        if !choices.contains(&word.as_str()) {
            let problem = Problem::new(format!("`{word:.100}` is not known in `capValues`"));
            report(problem.hint(suggest(word, choices.iter().copied(), what)), &["capValues", key]);
        }
    }
    check_prometheus(settings.value.prometheus.as_ref())
        .into_iter()
        .for_each(|problem| report(problem, &["prometheus"]));
    for (index, freeze) in settings.value.freeze.iter().enumerate() {
        match Window::new(&freeze.from, &freeze.until, &freeze.time_zone) {
            Ok(window) => stage.freezes.push((window, freeze.reason.clone())),
            Err(problem) => problems.push(problem.at(settings.locate_item("freeze", index))),
        }
    }
    let StageFile { prometheus, quota, promotion, rollback, cap_values, separate_approver, .. } = settings.value;
    let (promotion, rollback) = (promotion.unwrap_or_default(), rollback.or(promotion).unwrap_or_default());
    Stage { prometheus, quota, promotion, rollback, cap_values, separate_approver, problems, ..stage }
}

impl Stage {
    /// The end and the reason of the freeze in force that ends last.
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
        (self.cluster, self.claim) = match (&settings.kubeconfig_secret, &settings.claim) {
            (Some(secret), None) if names::is_secret_name(secret) => (ClusterRef::Secret(secret.clone()), None),
            (None, Some(selector)) => (ClusterRef::claimed_by(&self.project, &self.name), Some(selector.clone())),
            (Some(_), Some(_)) => return Err(Problem::new("`cluster` has both a Secret and a claim").hint("keep one")),
            _ => {
                let problem = Problem::new("`cluster` names no Secret");
                return Err(problem.hint("set `kubeconfigSecret` or `claim`, or remove `cluster`"));
            }
        };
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

/// Each problem with its key.
pub fn check_quota(quota: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, Problem)> {
    quota.iter().flat_map(|(resource, amount)| {
        let malformed = (!is_quantity(amount))
            .then(|| Problem::new(format!("`{amount}` is not a quantity")).hint("write it like 8, 500m or 16Gi"));
        let is_counted =
            resource.contains('/') || resource.contains("hugepages-") || QUOTAS.contains(&resource.as_str());
        let unknown = (!is_counted).then(|| {
            Problem::new(format!("a quota cannot count `{resource}`")).hint(suggest(resource, QUOTAS, "resources"))
        });
        malformed.into_iter().chain(unknown).map(|problem| (resource.as_str(), problem))
    })
}

pub fn check_prometheus(settings: Option<&PrometheusSettings>) -> Option<Problem> {
    let is_web = url::Url::parse(&settings?.url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    (!is_web).then(|| {
        Problem::new("`url` is not an http:// or https:// URL").hint("write it like http://prometheus.monitoring:9090")
    })
}
