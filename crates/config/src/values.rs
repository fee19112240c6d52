//! Merges the layers' `values.yaml`, for a chart or a module.

use serde_json::{Value, json};

use super::view::View;
use super::{SourceFile, encrypted};
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{Duplicates, File, Node};

/// Returns the merged values, and the files that they came from.
pub fn layered(view: &View, layers: &[String]) -> Result<(Value, Vec<String>), Vec<Problem>> {
    layered_with(view, layers, |_, _| {})
}

/// Works as `layered` does, and also passes each file to `inspect`, with its documents as they were typed.
pub fn layered_with(
    view: &View,
    layers: &[String],
    mut inspect: impl FnMut(&File, &[Node]),
) -> Result<(Value, Vec<String>), Vec<Problem>> {
    let mut values = json!({});
    let mut files = Vec::new();
    let mut add = |folder: &String| -> Result<()> {
        let Some(source) = view.yaml_file(folder, "values")? else { return Ok(()) };
        let file = source.text()?;
        let documents = file.documents(Duplicates::Refuse)?;
        inspect(&file, &documents);
        for document in documents {
            if !document.is_map() {
                let problem =
                    Problem::new("values must be a map").hint("write `key: value`, with a space after the colon");
                return Err(problem.at(file.locate(&document)));
            }
            // An encrypted value stays as its ciphertext, for the render to replace.
            let mut document = document.to_json();
            if encrypted::is_encrypted(&document) {
                encrypted::strip_metadata(&mut document);
            }
            merge(&mut values, document);
        }
        files.push(source.path);
        Ok(())
    };
    let problems: Vec<Problem> = layers.iter().filter_map(|folder| add(folder).err()).collect();
    if problems.is_empty() { Ok((values, files)) } else { Err(problems) }
}

/// Returns those of the files at `paths` that hold ciphertext.
pub fn encrypted_among(view: &View, paths: &[String]) -> Vec<SourceFile> {
    paths.iter().filter_map(|path| view.file(path).ok()?).filter(encrypted::holds_ciphertext).collect()
}

/// Merges values as Helm merges its values files. A `null` stays, so that Helm removes the chart's default.
pub fn merge(weaker: &mut Value, stronger: Value) {
    match (weaker, stronger) {
        (Value::Object(weaker), Value::Object(stronger)) => {
            for (key, value) in stronger {
                merge(weaker.entry(key).or_insert(Value::Null), value);
            }
        }
        (weaker, stronger) => *weaker = stronger,
    }
}
