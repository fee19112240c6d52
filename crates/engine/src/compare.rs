//! The versions and objects that differ between two stages, from the repository alone.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{check_scope, offline};
use towpath_config::Project;
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::Result;
use towpath_core::redact::Redactor;
use towpath_kube::Scope;
use towpath_plan::diff;
use towpath_render::Renderer;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ServiceDifference {
    pub service: String,
    /// `None` where the stage lacks the service.
    pub from: Option<String>,
    pub to: Option<String>,
    pub objects: Vec<ObjectDifference>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ObjectDifference {
    pub object: String,
    pub diff: String,
}

/// Also returns the renders of both, which say what failed.
pub async fn stages(
    renderer: &Renderer,
    project: &Project,
    stages: [&String; 2],
    service: Option<String>,
) -> Result<(Vec<ServiceDifference>, Vec<offline::Render>)> {
    check_scope(project, &[], &Scope { stage: None, service: service.clone() })?;
    let mut renders = Vec::new();
    for stage in stages {
        check_scope(project, &[], &Scope { stage: Some(stage.clone()), service: None })?;
        let scope = Scope { stage: Some(stage.clone()), service: service.clone() };
        renders.push(offline::render(renderer, project, &scope).await);
    }
    let [from, to] = [0, 1]
        .map(|side| renders[side].iter().map(|render| (&render.0.id.service, render)).collect::<BTreeMap<_, _>>());
    let services: BTreeSet<&String> = from.keys().chain(to.keys()).copied().collect();
    let differences =
        services.into_iter().filter_map(|name| difference(name, [from.get(name).copied(), to.get(name).copied()]));
    Ok((differences.collect(), renders.concat()))
}

/// `None` if they are the same, or if one does not render.
fn difference(service: &str, sides: [Option<&offline::Render>; 2]) -> Option<ServiceDifference> {
    if sides.iter().flatten().any(|(_, rendered)| rendered.is_err()) {
        return None;
    }
    let [mut before, mut after] = sides.map(|side| side.map(comparable).unwrap_or_default());
    let redactor = Redactor::of(before.values().chain(after.values()));
    let ids: BTreeSet<ObjectId> = before.keys().chain(after.keys()).cloned().collect();
    let differing = ids.into_iter().map(|id| ObjectDifference {
        diff: diff::between(before.remove(&id), after.remove(&id), &redactor),
        object: id.to_string(),
    });
    let objects: Vec<_> = differing.filter(|found| !found.diff.is_empty()).collect();
    let [from, to] = sides.map(|side| side.map(|(placement, _)| placement.version.name.clone()));
    (from != to || !objects.is_empty()).then(|| ServiceDifference { service: service.to_owned(), from, to, objects })
}

/// Without what differs by nature: the stage's own namespace, and what a chart generates.
fn comparable((placement, rendered): &offline::Render) -> BTreeMap<ObjectId, Value> {
    let namespace = placement.inputs.as_ref().map_or("", |inputs| &inputs.namespace);
    let objects = rendered.iter().flat_map(|rendered| rendered.all()).map(|declared| {
        let mut object = without_generated(declared.value.clone(), &declared.generated);
        if object.namespace() == namespace {
            object.remove("/metadata/namespace");
        } else if object.id() == ObjectId::namespace(namespace) {
            object.set("/metadata/name", "(the stage's)".into());
        }
        (object.id(), object)
    });
    objects.collect()
}

fn without_generated(mut object: Value, pointers: &[String]) -> Value {
    for pointer in pointers {
        // An item of a list keeps its place, since other pointers count on the positions.
        if object.remove(pointer).is_none()
            && let Some(item) = object.pointer_mut(pointer)
        {
            *item = "(generated)".into();
        }
    }
    object
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_generated_value_is_no_difference_even_in_a_list() {
        let pointers = ["/token", "/args/1", "/absent/0"].map(str::to_owned);
        let rendered = json!({"token": "x7Kq", "args": ["--token", "x7Kq"]});
        assert_eq!(without_generated(rendered, &pointers), json!({"args": ["--token", "(generated)"]}));
    }
}
