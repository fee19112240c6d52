//! Implements `--set KEY=VALUE`, and opens a service's YAML files for editing.

use std::str::FromStr;

use serde_json::Value;

use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{Editor, Step, dotted};
use towpath_git::{Entry, Files};

const MAX_KEY_DEPTH: usize = 32;

#[derive(Clone)]
pub struct Setting {
    path: Vec<Step>,
    value: Value,
}

/// Parses `KEY=VALUE` as Helm does. The key may have dots and `[0]`, and the value is text unless it is plainly
/// something else.
impl FromStr for Setting {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let is_a_list = |part: &str| {
            part.split_once('=').is_some_and(|(key, _)| {
                !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "._-[]".contains(c))
            })
        };
        if !text.ends_with('"') && text.split(',').skip(1).any(is_a_list) {
            return Err(Problem::new("a value to set looks like several")
                .hint("give each its own --set, or put the one value in double quotes"));
        }
        let read = || {
            let (key, value) = text.split_once('=')?;
            let mut path = Vec::new();
            for part in key.replace("\\.", "\0").split('.') {
                let mut pieces = part.split('[');
                path.push(Step::Key(pieces.next().filter(|name| !name.is_empty())?.replace('\0', ".")));
                for index in pieces {
                    path.push(Step::Index(index.strip_suffix(']')?.parse().ok()?));
                }
            }
            let typed = serde_json::from_str::<Value>(value)
                .ok()
                .filter(|typed| typed.is_i64() || typed.is_boolean() || typed.is_null() || typed.is_string());
            (path.len() <= MAX_KEY_DEPTH).then(|| Self { path, value: typed.unwrap_or_else(|| value.into()) })
        };
        // The value is left out, since it may be a secret.
        read().ok_or_else(|| {
            Problem::new("a value to set is not KEY=VALUE").hint("write it like image.tag=1.4.2 or ports[0].name=http")
        })
    }
}

/// Opens `STEM.yaml` or `STEM.yml` in a folder, whichever is there. Returns its path and an editor for it.
pub(super) fn open(files: &Files, folder: &str, stem: &str) -> Result<(String, Editor)> {
    let short = format!("{folder}/{stem}.yml");
    let path = if files.contains_key(&short) { short } else { format!("{folder}/{stem}.yaml") };
    let editor = match files.get(&path) {
        Some(Entry::File(blob)) => Editor::new(&path, &blob.bytes)?,
        Some(_) => {
            return Err(Problem::new("it is not an ordinary file, so it cannot be edited")
                .in_file(&path)
                .hint("put a copy in its place"));
        }
        None => Editor::new(&path, &[])?,
    };
    Ok((path, editor))
}

impl Setting {
    /// Sets it in the chart's own values if they have the key and no stronger layer does, and otherwise in the
    /// service's `values.yaml`. Returns a warning for a key that the chart does not know.
    pub(super) fn apply(
        &self,
        files: &mut Files,
        service_folder: &str,
        base: &Files,
        base_folder: &str,
    ) -> Result<Option<Problem>> {
        let charts =
            files.keys().filter_map(|path| path.strip_suffix("/Chart.yaml").or(path.strip_suffix("/Chart.yml")));
        let chart = charts.min_by_key(|folder| folder.len()).map(|folder| open(files, folder, "values")).transpose()?;
        let is_remote = open(files, service_folder, "metadata")?.1.get(&["helm".into(), "chart".into()]).is_some();
        let has = |source: &str| files.keys().any(|path| path.starts_with(&format!("{service_folder}/{source}/")));
        let has_only_layers = has("terraform") || has("service");
        let chart = if has_only_layers { None } else { chart };
        if chart.is_none() && !is_remote && !has_only_layers {
            return Err(Problem::new("only a Helm chart, a Terraform module or a service definition takes values")
                .hint("use --image, or edit the service's files"));
        }
        let own = open(files, service_folder, "values")?;
        // A list is replaced as a whole, so it must be edited where it is.
        let first_index = self.path.iter().position(|step| matches!(step, Step::Index(_)));
        let key = &self.path[..first_index.unwrap_or(self.path.len())];
        let is_overridden = own.1.get(key).is_some() || open(base, base_folder, "values")?.1.get(key).is_some();
        let old = own.1.get(&self.path).or(chart.as_ref().and_then(|(_, chart)| chart.get(&self.path)));
        // Helm would print a long number from a file, such as a date for a tag, as a float.
        let is_text =
            self.value.is_number() && (old.is_some_and(Value::is_string) || self.path.last() == Some(&"tag".into()));
        let is_new = chart.is_some() && old.is_none() && !is_overridden;
        let (path, mut editor) = match chart {
            Some((path, editor)) if editor.get(key).is_some() && !is_overridden => (path, editor),
            _ => own,
        };
        let value = if is_text { self.value.to_string().into() } else { self.value.clone() };
        editor.set(&self.path, &value)?;
        let warning = Problem::warning(format!("the chart has no default for `{}`", dotted(&self.path)))
            .in_file(&path)
            .hint("check its spelling");
        files.insert(path, Entry::file(editor.bytes()));
        Ok(is_new.then_some(warning))
    }
}
