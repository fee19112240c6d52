//! Warns of what comparing renders cannot show: where the cluster, or a later release, will not be what a team expects.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::keptn::{BLUE_GREEN, Deployment, Keptn, Service};
use super::layout::{Layout, chart_folder};
use super::proof::Renders;
use super::values::image_keys;
use towpath_config::{service_folder, staged_folder};
use towpath_core::object::{Object, ServiceId};
use towpath_core::problem::Problem;
use towpath_core::wording::list;

pub fn of(keptn: &Keptn, layout: &Layout, renders: &Renders) -> Vec<Problem> {
    let mut warnings = keptn.warnings.clone();
    for version in layout.versions.iter().filter(|version| !version.is_at_head()) {
        let stages: Vec<&String> = version.stages.iter().map(|(stage, _)| stage).collect();
        let tag = version.tag();
        let folder = chart_folder(&version.service);
        let problem = Problem::warning(format!(
            "{} has another chart in {} than at the head ({}), which only the tag {tag} holds",
            version.service,
            list(&stages, 8),
            list(&version.differences, 4),
        ));
        warnings.push(problem.hint(format!(
            "the next delivery replaces it: see `git diff HEAD {tag} -- {folder}`, and move what must stay into \
             the stage's values.yaml or patches/"
        )));
    }
    for (id, overrides) in &layout.overrides {
        let keys = image_keys(overrides);
        if keys.is_empty() {
            continue;
        }
        let problem = Problem::warning(format!("{id} sets {}, which overrides every later version", list(&keys, 4)))
            .in_file(&format!("{}/values.yaml", staged_folder(id)))
            .hint("remove that when you first deliver a version there");
        warnings.push(problem);
    }
    warnings.extend(blue_green(keptn, renders));
    let names: BTreeSet<String> = keptn.services().map(|(id, _)| id.service).collect();
    for name in names.iter().filter(|name| !layout.versions.iter().any(|version| version.service == **name)) {
        let problem = Problem::warning(format!("{name} has no chart, so Towpath deploys it nowhere"));
        warnings.push(problem.in_file(&service_folder(name)).hint("give it a source, and remove `stages` there"));
    }
    warnings
}

fn blue_green(keptn: &Keptn, renders: &Renders) -> Vec<Problem> {
    let mut by_deployment: BTreeMap<&str, Vec<ServiceId>> = BTreeMap::new();
    let mut warnings = Vec::new();
    for (id, service) in keptn.services().filter(|(_, service)| service.chart.is_some()) {
        warnings.extend(unreleased(&id, service, renders));
        let is_blue_green = keptn.stages.iter().any(|stage| stage.name == id.stage && stage.strategy == BLUE_GREEN);
        if is_blue_green || service.deployment == Deployment::Canary {
            by_deployment.entry(service.deployment.name()).or_default().push(id);
        }
    }
    warnings.extend(by_deployment.iter().map(|(deployment, ids)| {
        let ids = list(ids, usize::MAX);
        if *deployment == Deployment::Canary.name() {
            Problem::warning(format!(
                "under Keptn's blue/green the live workload of {ids} is SERVICE-primary, which Towpath will not manage"
            ))
            .hint("sync, route the traffic to the chart's own Service, and only then uninstall the -generated release")
        } else {
            Problem::warning(format!("Keptn did not deploy {ids} blue/green, though the stage's delivery does"))
                .hint("deliver it by a sequence with `deploymentstrategy: direct` if it cannot run twice")
        }
    }));
    warnings
}

/// Warns if the chart's image differs from the one that serves traffic. Keptn's rollback left a failed image in the
/// chart's values, from where a sync would deploy it.
fn unreleased(id: &ServiceId, service: &Service, renders: &Renders) -> Option<Problem> {
    let images = |workload: &Value| -> Vec<String> {
        workload.items("/spec/template/spec/containers").iter().map(|one| one.text("/image").to_owned()).collect()
    };
    let primary = service.primaries.iter().find(|primary| {
        let is_original = |object: &&Value| {
            object.group_kind() == primary.group_kind()
                && Some(object.name()) == primary.name().strip_suffix("-primary")
        };
        let mut objects = renders.get(id).into_iter().flatten().map(|object| &object.value);
        objects.find(is_original).is_some_and(|original| images(original) != images(primary))
    })?;
    let name = primary.name();
    let released = list(&images(primary), 4);
    let problem = Problem::warning(format!("{id} has an image that Keptn never released: {name} runs {released}"));
    let problem = problem.in_file(&format!("{}/values.yaml", staged_folder(id)));
    Some(problem.hint("it may have failed its evaluation; set the released one here before you sync"))
}
