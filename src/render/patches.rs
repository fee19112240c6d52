//! Applies `patches/` to rendered objects, by the real Kustomize.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Declared, Renderer, declared, kustomize, off_runtime};
use crate::config::{Patch, SourceFile};
use crate::git::Blob;
use crate::object::Object;
use crate::problem::{Problem, Result, suggest};
use crate::redact::Redactor;
use crate::yaml::{self, Duplicates};

impl Renderer {
    pub(super) async fn patch(&self, objects: Vec<Declared>, patches: &[Patch]) -> Result<Vec<Declared>, Vec<Problem>> {
        let mut redactor = Redactor::default();
        let (mut entries, mut problems, mut used) = (Vec::new(), Vec::new(), Vec::new());
        for patch in patches {
            let file = patch.file.text()?;
            for document in
                file.documents(Duplicates::Refuse).map_err(|problem| problems.push(problem)).unwrap_or_default()
            {
                kustomize::learn_secrets(&document, false, &mut redactor);
                match entry(document.to_json(), &objects, patch.is_shared) {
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
        let stream: String = objects.iter().map(|object| format!("---\n{}", yaml::to_string(&object.value))).collect();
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
                off_runtime(move || Ok(with_origins(declared::from_output(&output, |_| String::new())?, objects))).await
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
fn entry(mut document: Value, objects: &[Declared], is_shared: bool) -> Result<Option<Value>> {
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
    let Some(target) =
        of_kind().find(|object| fits(name, object.name()) && fits(namespace, object.text("/metadata/namespace")))
    else {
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

fn with_origins(mut patched: Vec<Declared>, before: Vec<Declared>) -> Vec<Declared> {
    let mut before: HashMap<_, _> = before.into_iter().map(|object| (object.value.id(), object)).collect();
    for object in &mut patched {
        if let Some(original) = before.remove(&object.value.id()) {
            // What a patch sets is no longer generated.
            let is_untouched = |pointer: &&String| original.value.at(pointer) == object.value.at(pointer);
            object.generated = original.generated.iter().filter(is_untouched).cloned().collect();
            object.origin = original.origin;
        }
    }
    patched
}
