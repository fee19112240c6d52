//! Applies `patches/` to rendered objects, by the real Kustomize.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{Declared, Renderer, declared, kustomize, off_runtime};
use crate::config::{Patch, SourceFile};
use crate::git::Blob;
use crate::object::{Object, ObjectId};
use crate::problem::{Problem, Result, suggest};
use crate::redact::Redactor;
use crate::yaml::{self, Duplicates};

impl Renderer {
    pub(super) async fn patch(&self, objects: Vec<Declared>, patches: &[Patch]) -> Result<Vec<Declared>, Vec<Problem>> {
        let (mut redactor, mut targets) = (Redactor::default(), HashSet::new());
        let (mut entries, mut problems, mut used) = (Vec::new(), Vec::new(), Vec::new());
        for patch in patches {
            let file = patch.file.text()?;
            for document in
                file.documents(Duplicates::Refuse).map_err(|problem| problems.push(problem)).unwrap_or_default()
            {
                kustomize::learn_secrets(&document, false, &mut redactor);
                match entry(document.to_json(), &objects, patch.is_shared, &mut targets) {
                    Ok(Some(entry)) => {
                        entries.push(entry);
                        used.push(file.locate(&document));
                    }
                    Ok(None) => {}
                    Err(problem) => problems.push(problem.at(file.locate(&document))),
                }
            }
        }
        if !problems.is_empty() {
            return Err(problems);
        } else if entries.is_empty() {
            return Ok(objects);
        }
        objects.iter().for_each(|object| redactor.learn_object(&object.value));
        // The others stay out of it, and so exactly as they are.
        let affected = objects.iter().filter(|object| targets.contains(&object.value.id()));
        let stream: String = affected.map(|object| format!("---\n{}", yaml::to_string(&object.value))).collect();
        let build = |entries: &[Value]| {
            let settings = json!({"resources": ["objects.yaml"], "patches": entries, "sortOptions": {"order": "fifo"}});
            let files = [("objects.yaml", stream.clone()), ("kustomization.yaml", yaml::to_string(&settings))];
            self.build(
                "",
                files.map(|(path, text)| SourceFile { path: path.to_owned(), blob: Blob::new(text.as_bytes()) }).into(),
            )
        };
        match build(&entries).await {
            Ok(output) => {
                off_runtime(move || {
                    Ok(put_back(declared::from_output(&output, |_| used[0].file.clone())?, objects, &targets))
                })
                .await
            }
            Err(problem) => {
                // Kustomize does not say which patch failed, so find the shortest run of them that does.
                let (mut good, mut bad) = (0, entries.len());
                while bad - good > 1 {
                    let middle = (good + bad) / 2;
                    if build(&entries[..middle]).await.is_ok() { good = middle } else { bad = middle }
                }
                Err(redactor.problem(problem).at(used.swap_remove(good)).into())
            }
        }
    }
}

/// An entry for a kustomization's `patches`; `None` for a shared patch that is for other services' objects.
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
    let (kind, name) = match is_targeted {
        true => (document.text("/target/kind"), document.text("/target/name")),
        false => (document.text("/kind"), document.name()),
    };
    let namespace = document.text(if is_targeted { "/target/namespace" } else { "/metadata/namespace" });
    // A target's fields are regular expressions, which only Kustomize evaluates.
    let fits = |wanted: &str, found: &str| {
        wanted.is_empty()
            || wanted == found
            || (is_targeted && wanted.contains(['*', '+', '?', '|', '[', '(', '\\', '^', '$']))
    };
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
    let selector = json!({"group": literal(&target.group_kind().group), "kind": kind, "name": literal(name), "namespace": namespace});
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
