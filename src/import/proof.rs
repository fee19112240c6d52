//! Renders each stage from Keptn's files and from the new ones, and compares the objects. Its messages quote no value.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::keptn::Keptn;
use super::layout::{self, Layout, chart_folder};
use super::tree::point_to_source;
use towpath_config::{self as config, Project, Version, staged_folder};
use towpath_core::object::{Object, ServiceId, escape_segment};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_core::yaml;
use towpath_engine::offline;
use towpath_git::{Edits, Entry, Snapshot, below, is_within};
use towpath_io::threads::blocking;
use towpath_kube::Scope;
use towpath_render::{Declared, Renderer};

pub type Renders = BTreeMap<ServiceId, Vec<Declared>>;
type Attempts = BTreeMap<ServiceId, Result<Vec<Declared>, Vec<Problem>>>;

/// Renders each of Keptn's charts unchanged, with the release name and the values that Keptn gave it.
pub async fn before(renderer: &Renderer, base: &Snapshot, keptn: &Keptn) -> Result<Renders, Vec<Problem>> {
    let mut renders = Renders::new();
    let mut problems = Vec::new();
    for stage in &keptn.stages {
        let mut files = keptn.project_files();
        let mut sources = BTreeMap::new();
        for (name, service) in &stage.services {
            let Some(chart) = &service.chart else { continue };
            let id = ServiceId::new(&stage.name, name);
            let folder = chart_folder(name);
            files.extend(below(&folder, chart.files.clone()));
            if let Some(blob) = &chart.values_file {
                files.insert(format!("{folder}/values.yaml"), Entry::File(blob.clone()));
            }
            files.extend([layout::pin(&id, Version::HEAD, &keptn.release(&id))]);
            // A schema may forbid them, in a chart that something else than Keptn's Helm service installed.
            if !chart.files.contains_key("values.schema.json") || chart.mentions(".Values.keptn") {
                let given = yaml::to_string(&json!({"keptn": keptn.given_values(&id, service)}));
                files.insert(format!("{}/values.yaml", staged_folder(&id)), Entry::file(given));
            }
            sources.insert(folder, chart.place.clone());
        }
        for (id, attempt) in render(renderer, base, Edits::adding(files), &stage.name).await? {
            match attempt {
                Ok(objects) => {
                    renders.insert(id, objects);
                }
                Err(found) => problems.extend(
                    found
                        .into_iter()
                        .map(|one| keptn.locate_problem(&id, replace_version_hint(point_to_source(one, &sources)))),
                ),
            }
        }
    }
    if problems.is_empty() { Ok(renders) } else { Err(problems) }
}

/// Replaces a hint about a stage's `version`, which is no help before the import has written one.
fn replace_version_hint(problem: Problem) -> Problem {
    if problem.hint.as_ref().is_some_and(|hint| hint.contains("`version`")) {
        problem.hint("remove the chart from the stage, to import the rest")
    } else {
        problem
    }
}

/// Renders each stage from the new layout.
pub async fn after(
    renderer: &Renderer,
    base: &Snapshot,
    keptn: &Keptn,
    layout: &Layout,
) -> Result<Attempts, Vec<Problem>> {
    let mut attempts = Attempts::new();
    for stage in &keptn.stages {
        attempts.extend(render(renderer, base, layout.on_trial(Some(&stage.name)), &stage.name).await?);
    }
    Ok(attempts)
}

/// The warnings that `towpath validate` will give, or its errors.
pub async fn validate(renderer: &Renderer, base: &Snapshot, layout: &Layout) -> Result<Vec<Problem>, Vec<Problem>> {
    let project = load(base, layout.on_trial(None)).await?;
    let problems = offline::validate(renderer, project, &Scope::default()).await?;
    let (errors, warnings): (Vec<_>, Vec<_>) = problems.into_iter().partition(Problem::is_error);
    let explain = |problem| point_to_source(problem, &layout.sources).about("the result would not validate");
    if errors.is_empty() { Ok(warnings) } else { Err(errors.into_iter().map(explain).collect()) }
}

async fn load(base: &Snapshot, edits: Edits) -> Result<Arc<Project>, Vec<Problem>> {
    let base = base.clone();
    blocking(move || config::load(base.edited(&edits)?).map(Arc::new)).await?
}

async fn render(renderer: &Renderer, base: &Snapshot, edits: Edits, stage: &str) -> Result<Attempts, Vec<Problem>> {
    let project = load(base, edits).await?;
    let scope = Scope { stage: Some(stage.to_owned()), service: None };
    let renders = offline::render(renderer, &project, &scope).await.into_iter();
    let services = renders.filter(|(placement, _)| !placement.id.is_stage());
    Ok(services
        .map(|(placement, done)| (placement.id.clone(), done.map(|done| done.all().cloned().collect())))
        .collect())
}

/// Marks as generated whatever differs between two renders of the same files, since the import did not cause that.
pub fn mark_nondeterministic(before: &mut Renders, again: &Renders) {
    for (id, objects) in before {
        for (object, other) in objects.iter_mut().zip(again.get(id).into_iter().flatten()) {
            object.generated.extend(differences(&object.value, &other.value, ""));
        }
    }
}

/// The services that do not render as before.
pub fn compare(before: &Renders, after: &Attempts) -> Vec<(ServiceId, Problem)> {
    let failure = |(id, old): (&ServiceId, &Vec<Declared>)| {
        let why = match after.get(id) {
            Some(Ok(new)) => mismatch(old, new)?,
            Some(Err(problems)) => config::first_problem(problems.clone()).message,
            None => "it is missing".to_owned(),
        };
        let problem = Problem::new(format!("it would not render the same after the import: {why}"));
        Some((
            id.clone(),
            problem.hint("make the stages' values more alike there, or remove the chart and add it by hand"),
        ))
    };
    before.iter().filter_map(failure).collect()
}

/// Describes the first difference. Objects are paired by position, because Helm's order is stable and names may be random.
fn mismatch(old: &[Declared], new: &[Declared]) -> Option<String> {
    if old.len() != new.len() {
        let [old, new] = [old, new].map(|all| all.iter().map(|object| object.value.id()).collect::<BTreeSet<_>>());
        return Some(format!("only one side has {}", list(&Vec::from_iter(old.symmetric_difference(&new)), 4)));
    }
    old.iter().zip(new).find_map(|(old, new)| {
        let mut pointers = differences(&old.value, &new.value, "");
        pointers.retain(|pointer| !old.generated.iter().chain(&new.generated).any(|random| is_within(pointer, random)));
        if pointers.is_empty() {
            return None;
        }
        Some(format!("{} differs at {}", old.value.id(), list(&pointers, 4)))
    })
}

/// The pointers at which the two differ. Unlike for generated values, a key that one lacks is named by itself.
fn differences(one: &Value, other: &Value, pointer: &str) -> Vec<String> {
    match (one, other) {
        _ if one == other => Vec::new(),
        (Value::Object(ones), Value::Object(others)) => {
            let keys: BTreeSet<&String> = ones.keys().chain(others.keys()).collect();
            let under =
                |key: &String| match (ones.get(key), others.get(key), format!("{pointer}/{}", escape_segment(key))) {
                    (Some(one), Some(other), pointer) => differences(one, other, &pointer),
                    (.., pointer) => vec![pointer],
                };
            keys.into_iter().flat_map(under).collect()
        }
        (Value::Array(ones), Value::Array(others)) if ones.len() == others.len() => {
            let pairs = ones.iter().zip(others).enumerate();
            pairs.flat_map(|(index, (one, other))| differences(one, other, &format!("{pointer}/{index}"))).collect()
        }
        _ => vec![pointer.to_owned()],
    }
}
