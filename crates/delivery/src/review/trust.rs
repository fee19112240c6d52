//! Decides how much of a change Towpath may plan before it is merged. Planning can run the change's code with the
//! project's credentials, so this depends on where the change comes from.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::proposal::MergeSides;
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
    /// The change comes from a fork. Planning it reads nothing but its files.
    Fork,
    /// The change comes from a branch. It is planned with the clusters and credentials that the base names.
    Branch,
    /// Someone with write access has allowed this very commit.
    Allowed,
}

impl Trust {
    /// Returns the trust that a pull request has until someone allows its commit.
    pub(super) fn by_default(pull: &Pull) -> Self {
        if pull.is_from_fork { Self::Fork } else { Self::Branch }
    }

    pub(super) fn offline_environment(self) -> Environment {
        Environment { is_untrusted: self == Self::Fork, ..Environment::offline() }
    }
}

/// How a service's plan is restricted. The text says why, and follows the service's name in a sentence.
pub enum Restriction {
    None,
    Offline(String),
    Unrendered(String),
}

impl Restriction {
    pub fn reason(self) -> Option<String> {
        match self {
            Self::None => None,
            Self::Offline(reason) | Self::Unrendered(reason) => Some(reason),
        }
    }
}

pub struct Restrictions<'a> {
    pub trust: Trust,
    sides: &'a MergeSides,
    known_sources: HashSet<String>,
    /// The services whose charts could `lookup` what the base's do not.
    new_lookups: HashSet<ServiceId>,
    /// The Terraform services whose plan would execute code that the base lacks, each with the reason.
    new_code: HashMap<ServiceId, String>,
}

impl<'a> Restrictions<'a> {
    pub async fn new(trust: Trust, sides: &'a MergeSides, renderer: &Renderer) -> Self {
        let mut restrictions =
            Self { trust, sides, known_sources: HashSet::new(), new_lookups: HashSet::new(), new_code: HashMap::new() };
        match trust {
            Trust::Fork => {
                let base = sides.base.clone();
                let edited = sides.edited.clone();
                restrictions.known_sources = blocking(move || remote_sources(&base, &edited)).await.unwrap_or_default();
            }
            Trust::Branch => {
                restrictions.find_new_lookups(renderer).await;
                restrictions.find_new_terraform_code().await;
            }
            Trust::Allowed => {}
        }
        restrictions
    }

    async fn find_new_lookups(&mut self, renderer: &Renderer) {
        let sides = self.sides;
        for id in &sides.touched {
            let known: Vec<Digest> = charts(&sides.base, id).map(hash_templates).collect();
            for chart in charts(&sides.merged, id) {
                if !known.contains(&hash_templates(chart)) && renderer.looks_up(chart).await {
                    self.new_lookups.insert(id.clone());
                }
            }
        }
    }

    async fn find_new_terraform_code(&mut self) {
        let sides = self.sides;
        for placement in sides.touched.iter().filter_map(|id| sides.merged.placements.get(id)) {
            if let Some(reason) = new_terraform_code(&sides.base, placement).await {
                self.new_code.insert(placement.id.clone(), reason);
            }
        }
    }

    /// Returns a remote source that a fork's change would fetch and the base does not, if there is one.
    pub fn new_source(&self, placement: &Placement) -> Option<String> {
        if self.trust != Trust::Fork {
            return None;
        }
        let sources = placement.inputs.as_ref().ok()?.remote_sources();
        sources.into_iter().find(|source| !self.known_sources.contains(source)).map(|source| redact::url(&source))
    }

    pub fn on(&self, id: &ServiceId) -> Restriction {
        let MergeSides { base, merged, .. } = self.sides;
        if self.trust == Trust::Allowed {
            return Restriction::None;
        }
        let Some(placement) = merged.placements.get(id) else { return Restriction::None };
        if let Some(source) = self.new_source(placement) {
            return Restriction::Unrendered(format!(
                "is not rendered: it would fetch {source}, which the base does not"
            ));
        }
        if self.trust == Trust::Fork {
            return Restriction::None;
        }
        if self.new_lookups.contains(id) {
            return Restriction::Offline("is planned offline: its templates change, and they use `lookup`".to_owned());
        }
        if let Some(reason) = self.new_code.get(id) {
            return Restriction::Offline(format!("is planned offline: {reason}"));
        }
        if let Some(cluster) = merged.cluster_of(placement)
            && cluster.secret().is_some()
            && !cluster.is_claimed()
            && base.stages.iter().all(|stage| stage.cluster != cluster)
        {
            return Restriction::Offline(format!("is planned offline: the base has no stage on {cluster}"));
        }
        let mut named = placement.terraform().into_iter().flat_map(credentials);
        match named.find(|name| !credentials_of(base, &id.stage).any(|known| known == *name)) {
            Some(name) => Restriction::Offline(format!("is planned offline: the base does not give that stage {name}")),
            None => Restriction::None,
        }
    }
}

/// Returns a reason if the service has Terraform code that the base neither runs in that stage nor has at its head.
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

/// Returns the remote sources of the base's pinned versions, and of the `edited` services at the base's head. This
/// blocks.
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

/// Returns the charts of a service's live version and of its blue/green candidate.
fn charts<'a>(project: &'a Project, id: &ServiceId) -> impl Iterator<Item = &'a Chart> + use<'a> {
    let inputs = project.placements.get(id).and_then(|placement| placement.inputs.as_deref().ok());
    let both = [inputs, inputs.and_then(|inputs| Some(&*inputs.candidate.as_ref()?.inputs))];
    both.into_iter().flatten().filter_map(|inputs| match &inputs.source {
        Source::Helm(chart) => Some(&**chart),
        _ => None,
    })
}

/// Hashes everything that Helm could execute. That includes values, which `tpl` can run as templates.
fn hash_templates(chart: &Chart) -> Digest {
    let mut hasher = Hasher::default();
    for file in &chart.files {
        hasher.part(&file.path).part(file.blob.digest);
    }
    for remote in chart.remotes() {
        hasher.part(remote.to_string());
    }
    each_string(&chart.values, &mut |text| {
        if text.contains('{') {
            hasher.part(text);
        }
    });
    hasher.finish()
}
