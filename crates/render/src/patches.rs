//! Applies `patches/` to rendered objects, by the real Kustomize.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{Declared, Rendered, Renderer, declared, kustomize, on_blocking_thread};
use towpath_config::{Patch, SourceFile};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::redact::Redactor;
use towpath_core::wording::suggest;
use towpath_core::yaml::{self, Duplicates};

/// One document of a patch file, as an entry of a kustomization's `patches`.
struct Entry {
    value: Value,
    place: Location,
    is_shared: bool,
}

impl Renderer {
    pub(super) async fn patch(
        &self,
        objects: Vec<Declared>,
        patches: &[Patch],
        rendered: &mut Rendered,
    ) -> Result<Vec<Declared>, Vec<Problem>> {
        let mut redactor = Redactor::default();
        let mut targets = HashSet::new();
        let mut entries = Vec::new();
        let mut problems = Vec::new();
        for Patch { file, is_shared } in patches {
            let file = file.text()?;
            let documents = match file.documents(Duplicates::Refuse) {
                Ok(documents) => documents,
                Err(problem) => {
                    problems.push(problem);
                    continue;
                }
            };
            for document in documents {
                kustomize::learn_secrets(&document, false, &mut redactor);
                let place = file.locate(&document);
                match entry(document.to_json(), &objects, *is_shared, &mut targets) {
                    Ok(Some(value)) => entries.push(Entry { value, place, is_shared: *is_shared }),
                    Ok(None) => rendered.shared_patches.push((place, false)),
                    Err(problem) => problems.push(problem.at(place)),
                }
            }
        }
        if !problems.is_empty() {
            return Err(problems);
        }
        let Some(origin) = entries.first().map(|entry| entry.place.file.clone()) else { return Ok(objects) };
        for object in &objects {
            redactor.learn_object(&object.value);
        }
        // Objects that no patch targets do not pass through Kustomize, so they stay exactly as they are.
        let affected = objects.iter().filter(|object| targets.contains(&object.value.id()));
        let stream: String = affected.map(|object| format!("---\n{}", yaml::to_string(&object.value))).collect();
        let values: Vec<&Value> = entries.iter().map(|entry| &entry.value).collect();
        let output = match self.run_patches(&stream, &values).await {
            Ok(output) => output,
            Err(problem) => {
                let failed = self.first_to_fail(&stream, &values).await;
                return Err(redactor.problem(problem).at(entries[failed].place.clone()).into());
            }
        };
        let matched = self.which_match(&stream, &values).await.map_err(|problem| redactor.problem(problem))?;
        for (entry, matches) in entries.iter().zip(matched) {
            if entry.is_shared {
                rendered.shared_patches.push((entry.place.clone(), matches));
            } else if !matches {
                problems.push(
                    Problem::new("the service renders nothing that this patch targets")
                        .at(entry.place.clone())
                        .hint("check its `target`"),
                );
            }
        }
        if !problems.is_empty() {
            return Err(problems);
        }
        on_blocking_thread(move || Ok(put_back(declared::from_output(&output, |_| origin.clone())?, objects, &targets)))
            .await
    }

    async fn run_patches(&self, stream: &str, entries: &[&Value]) -> Result<Vec<u8>> {
        let settings = json!({"resources": ["objects.yaml"], "patches": entries, "sortOptions": {"order": "fifo"}});
        let files = [("objects.yaml", stream), ("kustomization.yaml", &yaml::to_string(&settings))];
        self.build("", files.map(|(path, text)| SourceFile::new(path, text)).into()).await
    }

    /// Returns the index of the first patch that fails. Kustomize does not say which one did, so this bisects the list.
    async fn first_to_fail(&self, stream: &str, entries: &[&Value]) -> usize {
        let mut good = 0;
        let mut bad = entries.len();
        while bad - good > 1 {
            let middle = (good + bad) / 2;
            if self.run_patches(stream, &entries[..middle]).await.is_ok() { good = middle } else { bad = middle }
        }
        good
    }

    /// Returns for each patch whether its target matches an object. Kustomize silently skips a selector or a pattern
    /// that matches nothing, so a second run adds a marker annotation to whatever each target matches.
    async fn which_match(&self, stream: &str, entries: &[&Value]) -> Result<Vec<bool>> {
        let is_loose = |entry: &Value| {
            entry
                .entries("/target")
                .any(|(key, text)| key.ends_with("Selector") || is_pattern(&text.text("").replace("\\.", "")))
        };
        if !entries.iter().any(|entry| is_loose(entry)) {
            return Ok(vec![true; entries.len()]);
        }
        let mark = |index: usize| format!("towpath-patch-{index}-matches");
        let marking = entries.iter().enumerate().map(|(index, entry)| {
            let patch = json!({"kind": "Any", "metadata": {"name": "any", "annotations": {mark(index): "here"}}});
            json!({"target": entry["target"], "patch": yaml::to_string(&patch)})
        });
        let output = self.run_patches(stream, &marking.collect::<Vec<_>>().iter().collect::<Vec<_>>()).await?;
        let output = String::from_utf8_lossy(&output);
        Ok((0..entries.len()).map(|index| output.contains(&mark(index))).collect())
    }
}

fn is_pattern(text: &str) -> bool {
    text.contains(['*', '+', '?', '|', '[', '(', '\\', '^', '$'])
}

/// Converts a patch document to an entry for a kustomization's `patches`, and adds what it may match to `targets`.
/// Returns `None` for a shared patch that matches none of this service's objects.
fn entry(
    mut document: Value,
    objects: &[Declared],
    is_shared: bool,
    targets: &mut HashSet<ObjectId>,
) -> Result<Option<Value>> {
    let is_targeted = document["target"].is_object() && !document["patch"].is_null();
    if !is_targeted && (document.text("/kind").is_empty() || document.name().is_empty()) {
        return Err(Problem::new("this patch does not say what it changes")
            .hint("give it the object's `kind` and `metadata.name`, or write it as `target:` and `patch:`"));
    }
    let kind = document.text(if is_targeted { "/target/kind" } else { "/kind" });
    let name = if is_targeted { document.text("/target/name") } else { document.name() };
    let namespace = document.text(if is_targeted { "/target/namespace" } else { "/metadata/namespace" });
    // A target's fields are regular expressions, which only Kustomize evaluates.
    let fits = |wanted: &str, found: &str| wanted.is_empty() || wanted == found || (is_targeted && is_pattern(wanted));
    let fits_group = |object: &Value| document.api_version().is_empty() || object.group_kind() == document.group_kind();
    let of_kind = || {
        objects
            .iter()
            .map(|object| &object.value)
            .filter(|object| fits(kind, object.text("/kind")) && fits_group(object))
    };
    let matches: Vec<&Value> = of_kind()
        .filter(|object| fits(name, object.name()) && fits(namespace, object.text("/metadata/namespace")))
        .collect();
    targets.extend(matches.iter().map(|object| object.id()));
    let Some(target) = matches.first() else {
        let problem =
            Problem::new(format!("the service renders no {} for this patch", format!("{kind} {name}").trim()));
        return if is_shared {
            Ok(None)
        } else {
            Err(problem.hint(suggest(name, of_kind().map(Object::name), "objects of that kind")))
        };
    };
    if is_targeted {
        if !document["patch"].is_string() {
            document["patch"] = yaml::to_string(&document["patch"]).into();
        }
        // A `path` would be a file for Kustomize to read.
        return Ok(Some(
            json!({"target": document["target"], "patch": document["patch"], "options": document["options"]}),
        ));
    }
    let literal = |text: &str| text.replace('.', "\\.");
    let group = literal(&target.group_kind().group);
    let selector = json!({"group": group, "kind": kind, "name": literal(name), "namespace": namespace});
    document["apiVersion"] = target.api_version().into();
    Ok(Some(json!({"target": selector, "patch": yaml::to_string(&document)})))
}

/// Puts each patched object in the place of its original. A patch may also have deleted or renamed one.
fn put_back(patched: Vec<Declared>, objects: Vec<Declared>, targets: &HashSet<ObjectId>) -> Vec<Declared> {
    let order: Vec<ObjectId> = patched.iter().map(|object| object.value.id()).collect();
    let mut patched: HashMap<ObjectId, Declared> = order.iter().cloned().zip(patched).collect();
    let replace = |mut object: Declared| {
        let id = object.value.id();
        if targets.contains(&id) {
            let value = patched.remove(&id)?.value;
            // What a patch sets is no longer generated.
            object.generated.retain(|pointer| object.value.at(pointer) == value.at(pointer));
            object.value = value;
        }
        Some(object)
    };
    let mut objects: Vec<Declared> = objects.into_iter().filter_map(replace).collect();
    objects.extend(order.iter().filter_map(|id| patched.remove(id)));
    objects
}
