//! Finds and checks the workflow that runs a task.

mod unreachable;
mod unrunnable;

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Deserialize;

use super::folders::{layers, service_folder, yaml_stem};
use super::units::is_quantity;
use super::view::child;
use super::{SourceFile, View, names, parse_duration};
use towpath_core::digest::Digest;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_core::yaml::UnknownKeys;
use towpath_crds::{ExecutorKind, Selector, Step, WorkflowRunSpec};
use towpath_git::{CONFIG_FOLDER, Snapshot};

pub use unrunnable::unrunnable_tasks;

const MAX_STEPS: usize = 50;
const MAX_STEP_NAME_LENGTH: usize = 24;
const MAX_RETRIES: u32 = 10;
/// A WorkflowRun holds the whole workflow, beside its status.
const MAX_WORKFLOW_BYTES: usize = 256 << 10;
/// Towpath or a person carries out these tasks, so no workflow runs them.
pub const OWN_TASKS: [&str; 6] = ["deployment", "evaluation", "release", "rollback", "approval", "get-action"];

/// .keptn/workflows/TASK.yaml: the steps that run a task.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct WorkflowFile {
    pub steps: Vec<Step>,
    /// Variables for every step.
    pub env: BTreeMap<String, String>,
    /// In the service's namespace. With none, the steps have no rights in the cluster.
    pub service_account_name: Option<String>,
    /// How long all steps may take together. By default, 30m.
    pub timeout: Option<String>,
    /// Takes an environment from a pool with these labels, for as long as it runs.
    pub claim: Option<Selector>,
    /// Whether the steps can read the service's files. By default, they can.
    pub files: Option<bool>,
    /// By default, the server's.
    pub executor: Option<ExecutorKind>,
}

pub struct Workflow {
    pub spec: WorkflowRunSpec,
    pub wants_files: bool,
}

/// A problem in a workflow, after the index of its step, if it is in one, and its key.
pub type WorkflowProblem = (Option<usize>, &'static str, Problem);

fn folders(id: &ServiceId) -> impl DoubleEndedIterator<Item = String> {
    std::iter::once(CONFIG_FOLDER.to_owned()).chain(layers(id)).map(|layer| child(&layer, "workflows"))
}

impl Workflow {
    /// Finds the workflow file for a task in the strongest layer that has one.
    pub fn file(snapshot: &Snapshot, id: &ServiceId, commit: Option<&str>, task: &str) -> Result<Option<SourceFile>> {
        if task.contains('/') {
            return Ok(None);
        }
        let view = View::of_service(snapshot, &id.service, commit);
        for folder in folders(id).rev() {
            if let Some(file) = view.yaml_file(&folder, task)? {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }

    pub fn names(snapshot: &Snapshot, id: &ServiceId, commit: Option<&str>) -> BTreeSet<String> {
        let view = View::of_service(snapshot, &id.service, commit);
        let found = folders(id).filter_map(|folder| view.folder(&folder).ok().flatten());
        found
            .flat_map(|folder| {
                folder.entries.keys().filter_map(|name| task_of(name).map(str::to_owned)).collect::<Vec<_>>()
            })
            .collect()
    }

    pub fn read(source: &SourceFile) -> Result<Self, Vec<Problem>> {
        if source.blob.bytes.len() > MAX_WORKFLOW_BYTES {
            let problem = Problem::new(format!("the workflow is over the limit of {} KiB", MAX_WORKFLOW_BYTES >> 10));
            return Err(problem.in_file(&source.path).hint("keep long scripts among the service's files").into());
        }
        let file = source.text()?;
        let mut problems = Vec::new();
        let root = file.document()?.ok_or_else(|| no_steps().in_file(&source.path))?;
        let Some(read) = file.read::<WorkflowFile>(&root, UnknownKeys::Refuse, &mut problems) else {
            return Err(problems);
        };
        let WorkflowFile { steps, env, service_account_name, timeout, claim, files, executor } = read;
        let mut spec =
            WorkflowRunSpec { steps, env, service_account_name, timeout, claim, executor, ..Default::default() };
        spec.workflow_hash = Some(Digest::of(spec.to_json().to_string()).short(32));
        for (step, key, problem) in check(&spec) {
            let node = step.and_then(|index| root.list("steps").get(index)).unwrap_or(&root);
            problems.push(problem.at(file.locate(node.closest(&[key]))));
        }
        if problems.is_empty() { Ok(Self { spec, wants_files: files != Some(false) }) } else { Err(problems) }
    }

    /// Guesses whether a service whose config cannot be read has script targets.
    pub fn may_have_targets(snapshot: &Snapshot, id: &ServiceId, commit: Option<&str>) -> bool {
        let view = View::of_service(snapshot, &id.service, commit);
        let own = service_folder(&id.service);
        !matches!(view.folder(&child(&own, "targets")), Ok(None))
            || !view.service_settings(&id.service).is_ok_and(|settings| settings.value.source.is_none())
    }

    /// Returns the files in the service's folder at a version, with those of its `source.path` under `source/`.
    pub fn service_files(
        snapshot: &Snapshot,
        id: &ServiceId,
        commit: Option<&str>,
    ) -> Result<Vec<SourceFile>, Vec<Problem>> {
        let mut view = View::of_service(snapshot, &id.service, commit);
        let own = service_folder(&id.service);
        let elsewhere = view.service_settings(&id.service)?.value.source_folder()?;
        if let Some(path) = &elsewhere {
            view.take_from_commit(path);
        }
        let mut files = view.files_within(&own)?;
        if let Some(path) = elsewhere {
            files.extend(view.files_within(&path)?.into_iter().map(|file| file.below("source")));
        }
        check_size(&files).map_err(|problem| problem.in_file(&own).hint("set `files: false` in the workflow"))?;
        Ok(files)
    }
}

/// Steps get their files from Secrets, each of which holds 1 MiB.
pub const MAX_STEP_FILE_BYTES: usize = 900 << 10;
const MAX_STEP_FILES: usize = 2000;
const MAX_STEP_BYTES: usize = 16 << 20;

pub fn check_size(files: &[SourceFile]) -> Result<()> {
    let size = |file: &SourceFile| file.blob.bytes.len();
    let message = match files.iter().find(|file| size(file) > MAX_STEP_FILE_BYTES) {
        Some(file) => format!("{} is over the limit of {} KiB for a step's file", file.path, MAX_STEP_FILE_BYTES >> 10),
        None if files.len() > MAX_STEP_FILES || files.iter().map(size).sum::<usize>() > MAX_STEP_BYTES => {
            format!("a step's files are over the limit of {MAX_STEP_FILES}, or of {} MiB", MAX_STEP_BYTES >> 20)
        }
        None => return Ok(()),
    };
    Err(Problem::new(message).hint("have a step download what is large"))
}

pub(super) fn task_of(file_name: &str) -> Option<&str> {
    yaml_stem(file_name).filter(|task| !task.starts_with('.'))
}

fn no_steps() -> Problem {
    Problem::new("the workflow has no steps").hint("list some under `steps`, each with a `name` and a `script`")
}

pub fn check(spec: &WorkflowRunSpec) -> Vec<WorkflowProblem> {
    if spec.steps.is_empty() {
        return vec![(None, "steps", no_steps())];
    } else if spec.steps.len() > MAX_STEPS {
        return vec![(
            None,
            "steps",
            Problem::new(format!("it has more than the limit of {MAX_STEPS} steps")).hint("join some"),
        )];
    }
    let mut problems: Vec<WorkflowProblem> =
        check_variables(spec.env.keys()).map(|problem| (None, "env", problem)).collect();
    problems.extend(check_timeout(spec.timeout.as_deref()).map(|problem| (None, "timeout", problem)));
    for index in 0..spec.steps.len() {
        problems.extend(check_step(spec, index).into_iter().map(|(key, problem)| (Some(index), key, problem)));
    }
    problems
}

fn check_timeout(text: Option<&str>) -> Option<Problem> {
    match parse_duration(text?) {
        Ok(timeout) => {
            timeout.is_zero().then(|| Problem::new("a timeout of 0 leaves no time").hint("write one like 10m"))
        }
        Err(problem) => Some(problem),
    }
}

fn check_variables<'a>(names: impl Iterator<Item = &'a String>) -> impl Iterator<Item = Problem> {
    let is_valid = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    names
        .filter(move |name| !is_valid(name))
        .map(|name| Problem::new(format!("`{name:.100}` is not a variable's name")).hint("use letters, digits and `_`"))
}

fn check_step(spec: &WorkflowRunSpec, index: usize) -> Vec<(&'static str, Problem)> {
    let step = &spec.steps[index];
    let names = || spec.steps.iter().map(|step| step.name.as_str());
    let mut found = Vec::new();
    let mut report = |key, message: String, hint: &str| found.push((key, Problem::new(message).hint(hint)));
    if !names::is_label(&step.name) || step.name.len() > MAX_STEP_NAME_LENGTH {
        let hint =
            format!("give it a `name` of up to {MAX_STEP_NAME_LENGTH} lower-case letters, digits and inner hyphens");
        report("name", format!("`{:.100}` is not a step's name", step.name), &hint);
    } else if names().take(index).any(|name| name == step.name) {
        report("name", format!("two steps are named `{}`", step.name), "rename one");
    }
    let has_command = !step.command.is_empty();
    if step.script.is_some() && has_command {
        report("command", format!("step `{}` has both a script and a command", step.name), "keep one");
    }
    if step.script.is_none() && !has_command && step.image.is_none() {
        let hint = "give it a `script`, a `command` or an `image`";
        report("name", format!("step `{}` has nothing to run", step.name), hint);
    }
    for name in step.depends_on.iter().flatten().filter(|name| !names().any(|known| known == *name)).take(10) {
        report("dependsOn", format!("there is no step `{name:.100}`"), &suggest(name, names(), "steps"));
    }
    if spec.all_needs(index).contains(&index) {
        report(
            "dependsOn",
            format!("step `{}` waits for itself", step.name),
            "take one step of the circle out of `dependsOn`",
        );
    }
    if step.retries > Some(MAX_RETRIES) {
        report("retries", format!("a step gets at most {MAX_RETRIES} retries"), "ask for fewer");
    }
    for amount in
        step.resources.requests.values().chain(step.resources.limits.values()).filter(|amount| !is_quantity(amount))
    {
        report("resources", format!("`{amount:.100}` is not a quantity"), "write it like 500m or 256Mi");
    }
    for secret in &step.secrets {
        if !names::is_secret_name(&secret.name) || (secret.env.is_some() && secret.key.is_none()) {
            report(
                "secrets",
                "this does not name a Secret, or one of its keys".to_owned(),
                "write {name: db}, or {name: db, key: password, env: DB_PASSWORD}",
            );
        }
    }
    found.extend(check_variables(step.env.keys()).map(|problem| ("env", problem)));
    found.extend(
        check_variables(step.secrets.iter().flat_map(|secret| &secret.env)).map(|problem| ("secrets", problem)),
    );
    found.extend(check_timeout(step.timeout.as_deref()).map(|problem| ("timeout", problem)));
    found
}
