//! Keeps a chart's own earlier output from changing what it renders.
//!
//! A chart that uses `lookup` sees what it has made. It may then leave an object out because that exists, or compute a
//! checksum from a password that it now finds. A second render in which `lookup` finds nothing shows both.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::{Context, declare};
use towpath_config::{Inputs, Project};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{InventoryEntry, Role, Status};
use towpath_kube::Lookup;
use towpath_plan::{ClusterCache, Desired, owner};
use towpath_render::{Declared, Environment, Rendered};

/// Renders a service that may have been applied before.
pub async fn render_again(
    context: &Context,
    live: &ClusterCache,
    project: &Project,
    inputs: &Arc<Inputs>,
    wanted: &Desired,
    status: &Status,
) -> Result<Rendered, Vec<Problem>> {
    let environment = declare::environment(live, inputs, wanted.is_upgrade, &wanted.outputs).await?;
    let mut rendered = context.renderer.render(inputs, &environment).await?;
    rendered.unavailable_groups = unavailable_groups(live, &environment, &rendered).await?;
    let has_new_inputs = wanted.has_new_inputs(status);
    let declared: HashSet<ObjectId> = rendered.ids().collect();
    let is_dropped = |entry: &&InventoryEntry| entry.role != Role::Hook && !declared.contains(&entry.id());
    let dropped: Vec<&InventoryEntry> = status.inventory.iter().filter(is_dropped).collect();
    if !has_new_inputs {
        keep_generated_names(&mut rendered, &dropped);
    }
    let is_new_service = status.inputs.is_empty();
    if !rendered.looks_up || (has_new_inputs && dropped.is_empty() && !is_new_service) {
        return Ok(rendered);
    }

    let from_scratch = render_from_scratch(context, inputs, environment).await;
    let first_made: Option<BTreeSet<ObjectId>> = from_scratch.as_ref().map(|rendered| rendered.ids().collect());
    for entry in dropped {
        let is_made_once = match &first_made {
            Some(ids) => ids.contains(&entry.id()),
            // Without that render, keep whatever the chart may have looked up, and what no commit has removed.
            None => {
                let may_be_found = entry.generated || rendered.looked_up_kinds.contains(&entry.kind);
                entry.role == Role::Object && (may_be_found || !has_new_inputs)
            }
        };
        if is_made_once && !entry.uid.is_empty() && exists(live, entry).await? {
            rendered.made_once.insert(entry.id());
            if from_scratch.is_none() {
                let warning = format!("{} stays, since the chart may leave it out only because it exists", entry.id());
                rendered.warnings.push(Problem::warning(warning).hint("if it has left the chart, delete it yourself"));
            }
        }
    }
    if let Some(from_scratch) = &from_scratch
        && is_new_service
    {
        take_over_from_removed_services(live, project, &mut rendered, from_scratch).await?;
    }
    if let Some(from_scratch) = &from_scratch
        && !has_new_inputs
    {
        copy_generated_marks(&mut rendered, from_scratch);
    }
    Ok(rendered)
}

/// A renamed service finds what its chart made under the old name, and so leaves it out. The service declares such an
/// object once, with its live content, so that the object moves and is not deleted with the old service.
async fn take_over_from_removed_services(
    live: &ClusterCache,
    project: &Project,
    rendered: &mut Rendered,
    from_scratch: &Rendered,
) -> Result<()> {
    let declared: HashSet<ObjectId> = rendered.ids().collect();
    for object in from_scratch.objects.iter().filter(|object| !declared.contains(&object.value.id())) {
        let Some(found) = live.counterpart(&object.value).await? else { continue };
        let Some(owner) = owner(&found) else { continue };
        if owner.project == project.name && !project.placements.contains_key(&owner.service) {
            let is_content = |key: &&String| !matches!(key.as_str(), "apiVersion" | "kind" | "metadata" | "status");
            let content = found.entries("").map(|(key, _)| key).filter(is_content);
            rendered.redactor.learn_object(&found);
            rendered.redactor.learn_object(&object.value);
            rendered.objects.push(Declared {
                generated: content.map(|key| format!("/{key}")).collect(),
                from_clock: Vec::new(),
                ..object.clone()
            });
        }
    }
    Ok(())
}

/// Helm does its own discovery, so the answer counts only if it was the same before and after the render.
async fn unavailable_groups(
    live: &ClusterCache,
    environment: &Environment,
    rendered: &Rendered,
) -> Result<Vec<String>> {
    let Some((before, _)) = &environment.cluster else { return Ok(Vec::new()) };
    if rendered.asked_groups.is_empty() {
        return Ok(Vec::new());
    }
    let after = live.cluster.discover().await.map_err(|error| error.while_trying("ask the cluster for its kinds"))?;
    let mut changed = before.unavailable_groups().symmetric_difference(after.unavailable_groups());
    if let Some(group) = changed.find(|group| rendered.asked_groups.contains(*group)) {
        let problem = Problem::new(format!("the API {group} came or went while the chart was rendered"));
        return Err(problem.hint("try again").transient());
    }
    Ok(after.unavailable_groups().intersection(&rendered.asked_groups).cloned().collect())
}

/// Many charts refuse to upgrade when they find no password, so an install is tried next.
async fn render_from_scratch(context: &Context, inputs: &Inputs, environment: Environment) -> Option<Rendered> {
    let environment = Environment { is_lookup_disabled: true, ..environment };
    let rendered = context.renderer.render(inputs, &environment).await;
    if rendered.is_err() && environment.is_upgrade {
        return context.renderer.render(inputs, &Environment { is_upgrade: false, ..environment }).await.ok();
    }
    rendered.ok()
}

async fn exists(live: &ClusterCache, entry: &InventoryEntry) -> Result<bool> {
    let id = entry.id();
    match live.cluster.discovery().find(&entry.api_version, &id.kind) {
        Lookup::Served(resource) => Ok(live.get(resource, &id).await?.is_some()),
        Lookup::Absent => Ok(false),
        Lookup::Unknown => Ok(true),
    }
}

/// An object whose name has the time or something random in it is replaced only when Git changes the service.
fn keep_generated_names(rendered: &mut Rendered, dropped: &[&InventoryEntry]) {
    let Rendered { objects, made_once, .. } = rendered;
    objects.retain(|object| {
        if !object.generated.iter().any(|pointer| pointer == "/metadata/name") {
            return true;
        }
        let applied = dropped.iter().filter(|entry| entry.role == Role::Object).map(|entry| entry.id());
        let earlier: Vec<ObjectId> = applied.filter(|id| is_earlier_name(id, &object.value.id())).collect();
        let is_new = earlier.is_empty();
        made_once.extend(earlier);
        is_new
    });
}

/// A generated part of a name has the same length each time, and follows a fixed first word.
fn is_earlier_name(earlier: &ObjectId, now: &ObjectId) -> bool {
    let first_word = |id: &ObjectId| id.name.split_once('-').map(|(word, _)| word.to_owned());
    earlier.kind == now.kind && earlier.name.len() == now.name.len() && first_word(earlier) == first_word(now)
}

/// Marks as generated whatever was generated before `lookup` could find it, so that its live value is kept.
fn copy_generated_marks(rendered: &mut Rendered, from_scratch: &Rendered) {
    let by_id: HashMap<ObjectId, &Declared> = from_scratch.all().map(|object| (object.value.id(), object)).collect();
    for object in &mut rendered.objects {
        let Some(first) = by_id.get(&object.value.id()) else { continue };
        for pointer in &first.generated {
            if !object.generated.contains(pointer) && !object.value.at(pointer).is_null() {
                object.generated.push(pointer.clone());
            }
        }
    }
}
