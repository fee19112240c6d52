//! Renders each touched service before and after the merge, and compares the two.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, stream};
use serde_json::{Map, Value, json};

use super::PoolResize;
use super::proposal::MergeSides;
use super::trust::{Restriction, Restrictions};
use towpath_config::{Placement, Project, Source, SourceFile};
use towpath_core::object::{Object, ServiceId};
use towpath_core::problem::Problem;
use towpath_core::redact::MASK;
use towpath_core::wording::count;
use towpath_crds::events::Verb;
use towpath_crds::is_on_request;
use towpath_engine::{Context, Environments, offline};
use towpath_plan::offline::{Comparison, expected_hold, find_moves};
use towpath_plan::{ServicePlan, holds};
use towpath_render::{Environment, Rendered, Renderer};

const MAX_CONCURRENT_RENDERS: usize = 32;
const PACKED_MODULE_POINTER: &str = "/spec/packedModule";

#[derive(Default)]
pub struct Compared {
    pub services: Vec<ServicePlan>,
    pub pools: Vec<PoolResize>,
    pub problems: Vec<Problem>,
}

struct ComparedService {
    plan: ServicePlan,
    pools: Vec<PoolResize>,
    /// The render after the merge, if the service is still in the stage and renders.
    render: Option<offline::Render>,
}

impl ComparedService {
    fn unrendered(plan: ServicePlan) -> Self {
        Self { plan, pools: Vec::new(), render: None }
    }
}

#[derive(Clone, Copy)]
struct RenderOptions {
    is_upgrade: bool,
    may_connect: bool,
}

struct Comparer<'a> {
    renderer: &'a Renderer,
    environments: Option<Environments<'a>>,
    sides: &'a MergeSides,
    restrictions: &'a Restrictions<'a>,
}

pub async fn all(
    renderer: &Renderer,
    context: Option<&Context>,
    sides: &MergeSides,
    touched: &BTreeSet<ServiceId>,
    restrictions: &Restrictions<'_>,
) -> Compared {
    let comparer = Comparer { renderer, environments: context.map(Environments::new), sides, restrictions };
    let comparisons: Vec<_> = touched.iter().map(|id| comparer.compare_service(id)).collect();
    let mut compared = Compared::default();
    let mut renders = Vec::new();
    for service in stream::iter(comparisons).buffered(MAX_CONCURRENT_RENDERS).collect::<Vec<_>>().await {
        compared.services.push(service.plan);
        compared.pools.extend(service.pools);
        renders.extend(service.render);
    }
    compared.problems = offline::conflicts(&sides.merged, &renders, &[]);
    compared.services.sort_by_cached_key(|service| sides.merged.stage_rank(&service.stage));
    find_moves(&mut compared.services);
    for services in compared.services.chunk_by_mut(|one, other| one.stage == other.stage) {
        expect_holds(sides, services);
    }
    compared
}

impl Comparer<'_> {
    async fn compare_service(&self, id: &ServiceId) -> ComparedService {
        let MergeSides { base, merged, .. } = self.sides;
        let old = base.placements.get(id);
        let new = merged.placements.get(id);
        let restriction = self.restrictions.on(id);
        let version =
            |placement: Option<&Arc<Placement>>| placement.map(|found| found.version.name.clone()).unwrap_or_default();
        let mut plan = ServicePlan { live_version: version(old), version: version(new), ..ServicePlan::of(id) };
        if matches!(restriction, Restriction::Unrendered(_)) {
            plan.notes.push("it changes, but is not rendered".to_owned());
            return ComparedService::unrendered(plan);
        }
        let options =
            RenderOptions { is_upgrade: old.is_some(), may_connect: matches!(restriction, Restriction::None) };
        let (before, after) = tokio::join!(self.render(base, old, options), self.render(merged, new, options));
        let mut after = match after {
            Ok(after) => after,
            Err(problems) => return ComparedService::unrendered(ServicePlan { problems, ..plan }),
        };
        let mut before = before.unwrap_or_else(|_| {
            plan.notes.push("it does not render on the base, so all of it counts as new".to_owned());
            Rendered::default()
        });
        unpack_modules(&mut before, old, new, " (old)");
        unpack_modules(&mut after, new, old, " (new)");
        let is_stage_removed = self.sides.is_stage_removed(&id.stage);
        plan.changes = Comparison { id, before: &before, after: &after, is_stage_removed }.changes();
        let is_new_warning = |warning: &&Problem| !before.warnings.contains(warning) || after.unread.contains(warning);
        plan.problems = after.warnings.iter().filter(is_new_warning).cloned().collect();
        let pools = resized_pools(&before, &after);
        ComparedService { plan, pools, render: new.map(|placement| (placement.clone(), Ok(after))) }
    }

    async fn render(
        &self,
        project: &Project,
        placement: Option<&Arc<Placement>>,
        RenderOptions { is_upgrade, may_connect }: RenderOptions,
    ) -> Result<Rendered, Vec<Problem>> {
        let Some(placement) = placement else { return Ok(Rendered::default()) };
        let inputs = placement.inputs.as_ref().map_err(Vec::clone)?;
        // If the cluster is unreachable, this renders offline. The plan against the cluster reports the error.
        let online = match &self.environments {
            Some(environments) if may_connect => environments.of(project, &placement.id.stage, inputs).await.ok(),
            _ => None,
        };
        let environment =
            Environment { is_upgrade, ..online.unwrap_or_else(|| self.restrictions.trust.offline_environment()) };
        self.renderer.render(inputs, &environment).await
    }
}

/// Replaces a module's archive, which no diff could show, with the names of its files and variables. `other` is the
/// service on the other side of the merge, and `label` marks each masked variable that differs there.
fn unpack_modules(rendered: &mut Rendered, own: Option<&Arc<Placement>>, other: Option<&Arc<Placement>>, label: &str) {
    let Some(inputs) = own.and_then(|placement| placement.inputs.as_ref().ok()) else { return };
    let files = |files: &[SourceFile]| {
        files.iter().map(|file| (file.path.clone(), file.blob.digest.short(8))).collect::<Value>()
    };
    let others = other.and_then(|placement| placement.inputs.as_ref().ok()?.source.values());
    let mask = |(name, value): (&String, &Value)| {
        let has_changed = others.and_then(|(values, _)| values.get(name)).is_some_and(|other| other != value);
        (name.clone(), format!("{MASK}{}", if has_changed { label } else { "" }).into())
    };
    let variables: Map<String, Value> =
        inputs.source.values().into_iter().flat_map(|(values, _)| values.entries("")).map(mask).collect();
    let mut archives = BTreeSet::new();
    for object in rendered.objects.iter_mut().map(|object| &mut object.value) {
        if !object.group_kind().is_infrastructure() {
            continue;
        }
        for field in [PACKED_MODULE_POINTER, "/spec/files"] {
            archives.extend(object.at(field).items("/secrets").iter().map(|name| name.text("").to_owned()));
        }
        match &inputs.source {
            Source::Terraform(service) => object
                .set(PACKED_MODULE_POINTER, json!({"files": files(&service.module.files), "variables": variables})),
            Source::Targets(service) if !is_on_request(object) => {
                object.set("/spec/files", json!({"files": files(&service.files), "values": variables}))
            }
            Source::Targets(_) => {
                object.remove("/spec/files");
            }
            Source::Pools(pools) if object.at(PACKED_MODULE_POINTER).is_object() => {
                let module = pools.modules.get(object.text("/spec/terraformModulePath"));
                object.set(PACKED_MODULE_POINTER, json!({"files": module.map(|module| files(&module.files))}));
            }
            _ => {}
        }
    }
    rendered
        .objects
        .retain(|object| !(object.value.group_kind().is_secret() && archives.contains(object.value.name())));
}

/// Returns the minimum of ready members and the maximum of members of each rendered pool, by its name.
fn pool_sizes(rendered: &Rendered) -> BTreeMap<String, (i64, i64)> {
    let mut sizes = BTreeMap::new();
    for object in rendered.objects.iter().map(|object| &object.value) {
        if object.group_kind().pair() == ("towpath.dev", "ClusterClass") {
            let ready = object.number("/spec/minimumAvailable").unwrap_or(0);
            let maximum = object.number("/spec/maximum").unwrap_or(0);
            sizes.insert(object.name().to_owned(), (ready, maximum));
        }
    }
    sizes
}

fn resized_pools(before: &Rendered, after: &Rendered) -> Vec<PoolResize> {
    let before = pool_sizes(before);
    let after = pool_sizes(after);
    let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    let pools = names.into_iter().map(|name| PoolResize {
        name: name.clone(),
        from: before.get(name).copied(),
        to: after.get(name).copied(),
    });
    pools.filter(|pool| pool.from != pool.to).collect()
}

/// Adds the holds to expect: those of single objects, and those that span the services of one stage.
fn expect_holds(sides: &MergeSides, services: &mut [ServicePlan]) {
    let Some(name) = services.first().map(|service| service.stage.clone()) else { return };
    let deletes = |service: &ServicePlan| service.visible().filter(|(verb, _)| *verb == Verb::Delete).count();
    let deleted: usize = services.iter().map(deletes).sum();
    let before = sides.base.stage(&name);
    let after = sides.merged.stage(&name);
    let moved_to =
        after.filter(|after| after.problems.is_empty() && before.is_some_and(|before| before.cluster != after.cluster));
    let stage_hold = match moved_to {
        Some(stage) => Some(format!("stage {name} would move to {}, and be removed from where it runs", stage.cluster)),
        None if deleted > 0 && sides.merged.stray_stages.contains(&name) => {
            Some(format!("stage {name} is gone from the shipyard but its folder remains, which looks like a typo"))
        }
        None if deleted > holds::MASS_PRUNE_OVER && after.is_some() => Some(format!(
            "this deletes {} of stage {name}, if that is more than half of them",
            count(deleted, "object")
        )),
        None => None,
    };
    for service in services {
        service.holds = service.changes.iter().flat_map(|change| change.holds.clone()).collect();
        if let Some(reason) = &stage_hold
            && (moved_to.is_some() || deletes(service) > 0)
        {
            service.holds.push(expected_hold(reason.clone()));
        }
    }
}
