//! What the proof cannot show: where the cluster, or a later release, will differ from what a team expects.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::keptn::{BLUE_GREEN, Keptn, Service};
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
        let (tag, folder) = (version.tag(), chart_folder(&version.service));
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
        let problem = Problem::warning(format!("{id} sets {}, which overrides every later version", list(&keys, 4)))
            .in_file(&format!("{}/values.yaml", staged_folder(id)))
            .hint("remove that when you first deliver a version there");
        warnings.extend((!keys.is_empty()).then_some(problem));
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
        if is_blue_green || service.deployment == "canary" {
            by_deployment.entry(service.deployment).or_default().push(id);
        }
    }
    warnings.extend(by_deployment.iter().map(|(deployment, ids)| {
        match (*deployment, list(ids, usize::MAX)) {
            ("canary", ids) => Problem::warning(format!(
                "under Keptn's blue/green the live workload of {ids} is SERVICE-primary, which Towpath will not manage"
            ))
            .hint("sync, route the traffic to the chart's own Service, and only then uninstall the -generated release"),
            (_, ids) => {
                Problem::warning(format!("Keptn did not deploy {ids} blue/green, though the stage's delivery does"))
                    .hint("deliver it by a sequence with `deploymentstrategy: direct` if it cannot run twice")
            }
        }
    }));
    warnings
}

/// Keptn's rollback left the failed image in the chart's values, where a sync would find it.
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
    let (name, released) = (primary.name(), list(&images(primary), 4));
    let problem = Problem::warning(format!("{id} has an image that Keptn never released: {name} runs {released}"));
    let problem = problem.in_file(&format!("{}/values.yaml", staged_folder(id)));
    Some(problem.hint("it may have failed its evaluation; set the released one here before you sync"))
}
