//! The images that stages need: those of their objects, of their script targets, and of their workflows.

use std::collections::BTreeSet;

use serde_json::Value;

use super::offline::Render;
use towpath_config::{Project, Workflow, full_image_name};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::WorkflowRunSpec;
use towpath_render::Rendered;

/// Each by its full name. This blocks.
pub fn needed(project: &Project, renders: &[Render], runner: &str) -> Result<BTreeSet<String>, Vec<Problem>> {
    let mut images = Vec::new();
    let of_steps =
        |spec: WorkflowRunSpec| spec.steps.into_iter().map(|step| step.image.unwrap_or_else(|| runner.to_owned()));
    for (placement, rendered) in renders {
        for object in rendered.iter().flat_map(Rendered::all).map(|object| &object.value) {
            match object.group_kind() {
                kind if kind.is_workflow_run() => images.extend(of_steps(object.part("/spec"))),
                kind if kind.is_infrastructure() => images.push(runner.to_owned()),
                kind if kind.is_definition() => {}
                kind => find(&object["spec"], !kind.is_built_in(), &mut images),
            }
        }
        images.extend(placement.targets().into_iter().flat_map(|service| service.bundle.images(&service.chart)));
        if placement.id.is_stage() || placement.id.is_claim() {
            continue;
        }
        let snapshot = &project.snapshot;
        let id = &placement.id;
        let commit = placement.version.commit.as_deref();
        for name in Workflow::names(snapshot, id, commit) {
            if let Some(file) = Workflow::file(snapshot, id, commit, &name)? {
                images.extend(of_steps(Workflow::read(&file)?.spec));
            }
        }
    }
    Ok(images.iter().map(|image| image.trim()).filter(|image| !image.is_empty()).map(full_image_name).collect())
}

/// A custom resource may name an image anywhere. In Kubernetes' own kinds only containers and volumes do.
fn find(value: &Value, is_named_here: bool, images: &mut Vec<String>) {
    let own = value["image"].as_str().or(value["image"]["reference"].as_str());
    images.extend(own.filter(|image| is_named_here && !image.contains(char::is_whitespace)).map(str::to_owned));
    for (key, inner) in value.entries("") {
        find(inner, is_named_here || key.to_lowercase().ends_with("containers"), images);
    }
    for item in value.items("").iter() {
        find(item, is_named_here || item["image"]["reference"].is_string(), images);
    }
}
