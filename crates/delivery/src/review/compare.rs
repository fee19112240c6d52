//! Renders each touched service before and after the merge, and compares the two.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, stream};
use serde_json::{Map, Value, json};

use super::Resize;
use super::proposal::Sides;
use super::trust::{Limit, Limits};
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

const SERVICES_AT_ONCE: usize = 32;
const PACKED: &str = "/spec/packedModule";

#[derive(Default)]
pub struct Compared {
    pub services: Vec<ServicePlan>,
    pub pools: Vec<Resize>,
    pub problems: Vec<Problem>,
}

struct Comparer<'a> {
    renderer: &'a Renderer,
    environments: Option<Environments<'a>>,
    sides: &'a Sides,
    limits: &'a Limits<'a>,
}

pub async fn all(
    renderer: &Renderer,
    context: Option<&Context>,
    sides: &Sides,
    touched: &BTreeSet<ServiceId>,
    limits: &Limits<'_>,
) -> Compared {
    let comparer = Comparer { renderer, environments: context.map(Environments::new), sides, limits };
    let each: Vec<_> = touched.iter().map(|id| comparer.one(id)).collect();
    let (mut compared, mut renders) = (Compared::default(), Vec::new());
    for (plan, pools, render) in stream::iter(each).buffered(SERVICES_AT_ONCE).collect::<Vec<_>>().await {
        compared.services.push(plan);
        compared.pools.extend(pools);
        renders.extend(render);
    }
    compared.problems = offline::conflicts(&sides.merged, &renders, &[]);
    compared.services.sort_by_cached_key(|service| sides.merged.stage_rank(&service.stage));
    find_moves(&mut compared.services);
    compared.services.chunk_by_mut(|one, other| one.stage == other.stage).for_each(|stage| expect_holds(sides, stage));
    compared
}

impl Comparer<'_> {
    async fn one(&self, id: &ServiceId) -> (ServicePlan, Vec<Resize>, Option<offline::Render>) {
        let Sides { base, merged, .. } = self.sides;
        let (old, new, limit) = (base.placements.get(id), merged.placements.get(id), self.limits.on(id));
        let version =
            |placement: Option<&Arc<Placement>>| placement.map(|found| found.version.name.clone()).unwrap_or_default();
        let mut plan = ServicePlan { live_version: version(old), version: version(new), ..ServicePlan::of(id) };
        if matches!(limit, Limit::Unrendered(_)) {
            plan.notes.push("it changes, but is not rendered".to_owned());
            return (plan, Vec::new(), None);
        }
        let how = (old.is_some(), matches!(limit, Limit::None));
        let (before, after) = tokio::join!(self.render(base, old, how), self.render(merged, new, how));
        let mut after = match after {
            Ok(after) => after,
            Err(problems) => return (ServicePlan { problems, ..plan }, Vec::new(), None),
        };
        let mut before = before.unwrap_or_else(|_| {
            plan.notes.push("it does not render on the base, so all of it counts as new".to_owned());
            Rendered::default()
        });
        unpack_modules(&mut before, old, new, " (old)");
        unpack_modules(&mut after, new, old, " (new)");
        let is_stage_removed = self.sides.is_stage_removed(&id.stage);
        plan.changes = Comparison { id, before: &before, after: &after, is_stage_removed }.changes();
        let is_news = |warning: &&Problem| !before.warnings.contains(warning) || after.unread.contains(warning);
        plan.problems = after.warnings.iter().filter(is_news).cloned().collect();
        (plan, resized(&before, &after), new.map(|placement| (placement.clone(), Ok(after))))
    }

    async fn render(
        &self,
        project: &Project,
        placement: Option<&Arc<Placement>>,
        (is_upgrade, may_connect): (bool, bool),
    ) -> Result<Rendered, Vec<Problem>> {
        let Some(placement) = placement else { return Ok(Rendered::default()) };
        let inputs = placement.inputs.as_ref().map_err(Vec::clone)?;
        // A cluster that cannot be reached is for the verdict to report.
        let online = match self.environments.as_ref().filter(|_| may_connect) {
            Some(environments) => environments.of(project, &placement.id.stage, inputs).await.ok(),
            None => None,
        };
        let environment =
            Environment { is_upgrade, ..online.unwrap_or_else(|| self.limits.trust.offline_environment()) };
        self.renderer.render(inputs, &environment).await
    }
}

/// Puts the names of a module's files and variables in the place of its archive, which no diff could show.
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
    for object in rendered
        .objects
        .iter_mut()
        .map(|object| &mut object.value)
        .filter(|object| object.group_kind().is_infrastructure())
    {
        archives.extend(
            [PACKED, "/spec/files"]
                .iter()
                .flat_map(|field| object.at(field).items("/secrets"))
                .map(|name| name.text("").to_owned()),
        );
        match &inputs.source {
            Source::Terraform(service) => {
                object.set(PACKED, json!({"files": files(&service.module.files), "variables": variables}))
            }
            Source::Targets(service) if !is_on_request(object) => {
                object.set("/spec/files", json!({"files": files(&service.files), "values": variables}))
            }
            Source::Targets(_) => _ = object.remove("/spec/files"),
            Source::Pools(pools) if object.at(PACKED).is_object() => {
                let module = pools.modules.get(object.text("/spec/terraformModulePath"));
                object.set(PACKED, json!({"files": module.map(|module| files(&module.files))}));
            }
            _ => {}
        }
    }
    rendered
        .objects
        .retain(|object| !(object.value.group_kind().is_secret() && archives.contains(object.value.name())));
}

fn resized(before: &Rendered, after: &Rendered) -> Vec<Resize> {
    let [before, after] = [before, after].map(|rendered| {
        let classes = rendered
            .objects
            .iter()
            .map(|object| &object.value)
            .filter(|object| object.group_kind().pair() == ("towpath.dev", "ClusterClass"));
        let size = |class: &Value| {
            ["/spec/minimumAvailable", "/spec/maximum"].map(|field| class.number(field).unwrap_or(0)).into()
        };
        classes.map(|class| (class.name().to_owned(), size(class))).collect::<BTreeMap<String, (i64, i64)>>()
    });
    let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    let pools = names.into_iter().map(|name| Resize {
        name: name.clone(),
        from: before.get(name).copied(),
        to: after.get(name).copied(),
    });
    pools.filter(|pool| pool.from != pool.to).collect()
}

/// Adds the holds to expect: those of single objects, and those that span the services of one stage.
fn expect_holds(sides: &Sides, services: &mut [ServicePlan]) {
    let Some(name) = services.first().map(|service| service.stage.clone()) else { return };
    let deletes = |service: &ServicePlan| service.visible().filter(|(verb, _)| *verb == Verb::Delete).count();
    let deleted: usize = services.iter().map(deletes).sum();
    let (before, after) = (sides.base.stage(&name), sides.merged.stage(&name));
    let moved_to =
        after.filter(|after| after.problems.is_empty() && before.is_some_and(|before| before.cluster != after.cluster));
    let shared = match moved_to {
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
        service.holds.extend(shared.clone().filter(|_| moved_to.is_some() || deletes(service) > 0).map(expected_hold));
    }
}
