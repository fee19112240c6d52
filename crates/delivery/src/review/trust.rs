//! What a change may have Towpath do before it is merged.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::proposal::Sides;
use super::terraform_code::changed_code;
use towpath_config::{Chart, Placement, Project, Source, TerraformService};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::{ServiceId, each_string};
use towpath_core::redact;
use towpath_forge::Pull;
use towpath_io::threads::blocking;
use towpath_render::{Environment, Renderer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// From a fork: nothing but its files is read.
    Stranger,
    /// From a branch: it is planned with the clusters and the credentials that the base names.
    Member,
    /// Someone with write access vouches for this very commit.
    Allowed,
}

impl Trust {
    /// What a pull request gets until someone allows its commit.
    pub(super) fn by_default(pull: &Pull) -> Self {
        if pull.is_from_fork { Self::Stranger } else { Self::Member }
    }

    pub(super) fn offline_environment(self) -> Environment {
        Environment { is_untrusted: self == Self::Stranger, ..Environment::offline() }
    }
}

/// How far a service's plan is cut back. The text says why, and follows the service's name in a sentence.
pub enum Limit {
    None,
    Offline(String),
    Unrendered(String),
}

impl Limit {
    pub fn reason(self) -> Option<String> {
        if let Self::Offline(reason) | Self::Unrendered(reason) = self { Some(reason) } else { None }
    }
}

pub struct Limits<'a> {
    pub trust: Trust,
    sides: &'a Sides,
    known_sources: HashSet<String>,
    /// The services whose charts could `lookup` what the base's do not.
    prying: HashSet<ServiceId>,
    /// The Terraform services whose plan would execute code that the base lacks, each with the reason.
    new_code: HashMap<ServiceId, String>,
}

impl<'a> Limits<'a> {
    pub async fn new(trust: Trust, sides: &'a Sides, renderer: &Renderer) -> Self {
        let mut known_sources = HashSet::new();
        if trust == Trust::Stranger {
            let (base, edited) = (sides.base.clone(), sides.edited.clone());
            known_sources = blocking(move || remote_sources(&base, &edited)).await.unwrap_or_default();
        }
        let mut prying = HashSet::new();
        for id in sides.touched.iter().filter(|_| trust == Trust::Member) {
            let known: Vec<Digest> = charts(&sides.base, id).map(templates).collect();
            for chart in charts(&sides.merged, id).filter(|chart| !known.contains(&templates(chart))) {
                prying.extend(renderer.looks_up(chart).await.then(|| id.clone()));
            }
        }
        let mut new_code = HashMap::new();
        if trust == Trust::Member {
            for placement in sides.touched.iter().filter_map(|id| sides.merged.placements.get(id)) {
                if let Some(reason) = new_terraform_code(&sides.base, placement).await {
                    new_code.insert(placement.id.clone(), reason);
                }
            }
        }
        Self { trust, sides, known_sources, prying, new_code }
    }

    /// A remote source that it may not fetch.
    pub fn new_source(&self, placement: &Placement) -> Option<String> {
        let sources = placement.inputs.as_ref().ok().filter(|_| self.trust == Trust::Stranger)?.remote_sources();
        sources.into_iter().find(|source| !self.known_sources.contains(source)).map(|source| redact::url(&source))
    }

    pub fn on(&self, id: &ServiceId) -> Limit {
        let Sides { base, merged, .. } = self.sides;
        let Some(placement) = merged.placements.get(id).filter(|_| self.trust != Trust::Allowed) else {
            return Limit::None;
        };
        if let Some(source) = self.new_source(placement) {
            return Limit::Unrendered(format!("is not rendered: it would fetch {source}, which the base does not"));
        } else if self.trust == Trust::Stranger {
            return Limit::None;
        } else if self.prying.contains(id) {
            return Limit::Offline("is planned offline: its templates change, and they use `lookup`".to_owned());
        }
        if let Some(reason) = self.new_code.get(id) {
            return Limit::Offline(format!("is planned offline: {reason}"));
        }
        let cluster =
            merged.cluster_of(placement).filter(|cluster| cluster.secret().is_some() && !cluster.is_claimed());
        if let Some(cluster) = cluster.filter(|cluster| base.stages.iter().all(|stage| stage.cluster != *cluster)) {
            return Limit::Offline(format!("is planned offline: the base has no stage on {cluster}"));
        }
        let mut named = placement.terraform().into_iter().flat_map(credentials);
        match named.find(|name| !credentials_of(base, &id.stage).any(|known| known == *name)) {
            Some(name) => Limit::Offline(format!("is planned offline: the base does not give that stage {name}")),
            None => Limit::None,
        }
    }
}

/// Why this is Terraform code that the base neither runs in that stage nor has at its head, if it is.
async fn new_terraform_code(base: &Arc<Project>, placement: &Arc<Placement>) -> Option<String> {
    placement.terraform()?;
    let base = base.clone();
    let placement = placement.clone();
    let compare = move || {
        let id = &placement.id;
        let proposed = placement.inputs.as_ref().ok()?;
        let pinned = base.placements.get(id).and_then(|known| known.inputs.clone().ok());
        let at_head = base.stage(&id.stage).and_then(|stage| base.at_head(stage, &id.service)?.inputs.ok());
        let mut reason = None;
        for known in pinned.iter().chain(&at_head) {
            let change = changed_code(known, proposed)?;
            reason.get_or_insert(format!("{change} changes, which counts as Terraform code"));
        }
        Some(reason.unwrap_or_else(|| "its Terraform code is new, and a plan would execute it".to_owned()))
    };
    blocking(compare).await.unwrap_or_else(|problem| Some(problem.message))
}

/// Those of the pinned versions, and those that the `edited` services have at the head. This blocks.
fn remote_sources(base: &Project, edited: &BTreeSet<String>) -> HashSet<String> {
    let pairs = base.stages.iter().flat_map(|stage| edited.iter().map(move |service| (stage, service)));
    let at_head: Vec<Placement> = pairs.filter_map(|(stage, service)| base.at_head(stage, service)).collect();
    let placements = base.placements.values().map(|placement| &**placement).chain(&at_head);
    placements.flat_map(|placement| &placement.inputs).flat_map(|inputs| inputs.remote_sources()).collect()
}

fn credentials((namespace, service): (&str, &TerraformService)) -> impl Iterator<Item = String> {
    let secrets = service.spec.terraform_variables_secrets.iter().chain(&service.spec.environment_secrets);
    let account = service.spec.service_account_name.iter().map(|name| format!("the service account {name}"));
    secrets.map(move |name| format!("the Secret {namespace}/{name}")).chain(account).collect::<Vec<_>>().into_iter()
}

fn credentials_of(project: &Project, stage: &str) -> impl Iterator<Item = String> {
    let placements = project.placements.values().filter(move |placement| placement.id.stage == stage);
    placements.filter_map(|placement| placement.terraform()).flat_map(credentials)
}

/// The live version's and the candidate's.
fn charts<'a>(project: &'a Project, id: &ServiceId) -> impl Iterator<Item = &'a Chart> + use<'a> {
    let inputs = project.placements.get(id).and_then(|placement| placement.inputs.as_deref().ok());
    let both = [inputs, inputs.and_then(|inputs| Some(&*inputs.candidate.as_ref()?.inputs))];
    both.into_iter().flatten().filter_map(|inputs| match &inputs.source {
        Source::Helm(chart) => Some(&**chart),
        _ => None,
    })
}

/// A hash of all that Helm could run. That includes values, which `tpl` can run as templates.
fn templates(chart: &Chart) -> Digest {
    let mut hasher = Hasher::default();
    chart.files.iter().for_each(|file| _ = hasher.part(&file.path).part(file.blob.digest));
    chart.remotes().for_each(|remote| _ = hasher.part(remote.to_string()));
    each_string(&chart.values, &mut |text| _ = text.contains('{').then(|| hasher.part(text)));
    hasher.finish()
}
