//! Reads Keptn's shipyard, the file that lists the stages and their sequences. It is as lenient as Keptn is.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{names, parse_duration};
use towpath_core::problem::{Problem, Severity};
use towpath_core::wording::suggest;
use towpath_core::yaml::{File, Node, UnknownKeys};

/// A new tag starts this sequence, and so does a request that names no sequence.
pub const DELIVERY: &str = "delivery";

/// .keptn/shipyard.yaml: the stages, and the sequences that run in each.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Shipyard {
    /// `spec.keptn.sh/0.2.0` or later.
    pub api_version: String,
    #[allow(dead_code, reason = "Keptn does not look at it either")]
    pub kind: Option<String>,
    #[serde(default)]
    pub metadata: Metadata,
    pub spec: Spec,
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct Metadata {
    /// Names the project, unless project.yaml does.
    #[serde(default)]
    pub name: String,
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct Spec {
    pub stages: Vec<Stage>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Stage {
    pub name: String,
    #[serde(default)]
    pub sequences: Vec<Sequence>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sequence {
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub triggered_on: Vec<Trigger>,
    /// With several triggers, whether it waits for `all` of them, which is the default, or starts on `any`.
    #[serde(default)]
    #[schemars(with = "Option<WaitFor>")]
    pub wait_for: WaitFor,
    #[serde(default)]
    pub tasks: Vec<Task>,
}

/// How many of a sequence's triggers must fire before it starts.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WaitFor {
    /// It starts once, when the version has passed in every sequence that its triggers name.
    #[default]
    All,
    /// It starts once for each trigger that fires, as in Keptn.
    Any,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
pub struct Trigger {
    /// `STAGE.SEQUENCE.finished`
    #[serde(default)]
    pub event: String,
    pub selector: Option<Selector>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
pub struct Selector {
    #[serde(default, rename = "match")]
    pub matches: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    #[serde(default)]
    pub name: String,
    /// A delay, such as `10m`.
    pub triggered_after: Option<String>,
    pub properties: Option<serde_json::Value>,
}

impl Sequence {
    pub fn of_one_task(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            triggered_on: Vec::new(),
            wait_for: WaitFor::default(),
            tasks: vec![Task { name: name.to_owned(), ..Task::default() }],
        }
    }

    pub fn waits_for_any(&self) -> bool {
        self.wait_for == WaitFor::Any
    }

    pub fn has_task(&self, name: &str) -> bool {
        self.tasks.iter().any(|task| task.name == name)
    }
}

impl Trigger {
    /// Returns whether the trigger fires for a sequence that ended with `result` after `last_task`.
    pub fn selects(&self, result: &str, last_task: &str) -> bool {
        let Some(selector) = self.selector.as_ref().filter(|selector| !selector.matches.is_empty()) else {
            return result != "fail";
        };
        let wanted = ["result".to_owned(), format!("{last_task}.result")].map(|key| selector.matches.get(&key));
        wanted.into_iter().flatten().any(|wanted| wanted == result || (wanted == "failed" && result == "fail"))
    }

    /// Returns whether the trigger fires for a sequence that ended with `result`, where a selector may name any of
    /// `last_tasks`.
    pub fn selects_any(&self, result: &str, last_tasks: &[String]) -> bool {
        self.selects(result, "") || last_tasks.iter().any(|task| self.selects(result, task))
    }

    pub fn is_for_failure(&self) -> bool {
        self.selector.iter().flat_map(|selector| selector.matches.values()).any(|wanted| wanted.starts_with("fail"))
    }
}

impl Shipyard {
    /// Finds a sequence. Every stage has an `evaluation` sequence, even if it is not written. Of two sequences with one
    /// name, the first counts.
    pub fn sequence(&self, stage: &str, name: &str) -> Option<Sequence> {
        let sequences = &self.spec.stages.iter().find(|found| found.name == stage)?.sequences;
        let written = sequences.iter().find(|sequence| sequence.name == name).cloned();
        written.or_else(|| (name == "evaluation").then(|| Sequence::of_one_task(name)))
    }

    /// Lists all sequences, each after the name of its stage.
    pub fn sequences(&self) -> impl Iterator<Item = (&str, &Sequence)> {
        self.spec.stages.iter().flat_map(|stage| {
            let mut seen = BTreeSet::new();
            stage
                .sequences
                .iter()
                .filter(move |sequence| seen.insert(&sequence.name))
                .map(|sequence| (stage.name.as_str(), sequence))
        })
    }

    /// Returns the stages in which the sequence has no trigger, so that a new version starts there.
    pub fn first_stages(&self, name: &str) -> Vec<&str> {
        let first = self.sequences().filter(|(_, sequence)| sequence.name == name && sequence.triggered_on.is_empty());
        first.map(|(stage, _)| stage).collect()
    }

    /// Returns `None` if the file cannot be understood at all. Otherwise the caller must still look for errors in
    /// `problems`.
    pub(super) fn read(file: &File, root: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
        if root.get("apiVersion").is_none() && root.get("stages").is_some() {
            let problem = Problem::new("this is a shipyard of Keptn's 0.1 format, and Towpath reads 0.2")
                .hint("run `towpath import keptn` on the repository as Keptn kept it, which converts the shipyard too");
            problems.push(problem.at(file.locate(root)));
            return None;
        }
        let mut shipyard: Self = file.read(root, UnknownKeys::Warn, problems)?;
        let mut report = |problem: Problem, node: &Node| problems.push(problem.at(file.locate(node)));
        if !is_supported(&shipyard.api_version) {
            let problem =
                Problem::new(format!("`{}` is not a shipyard version that Towpath reads", shipyard.api_version));
            report(problem.hint("write `spec.keptn.sh/0.2.0` or later"), root.closest(&["apiVersion"]));
        }
        let stages = root.closest(&["spec", "stages"]);
        if shipyard.spec.stages.is_empty() {
            report(Problem::new("the shipyard has no stages").hint("add one, such as `- name: dev`"), stages);
        }
        let events = shipyard.finished_events();
        let mut seen = BTreeSet::new();
        for (stage, node) in shipyard.spec.stages.iter().zip(stages.items()) {
            if let Err(problem) = names::check_label(&stage.name, "stage name") {
                report(problem, node.closest(&["name"]));
            } else if !seen.insert(stage.name.clone()) {
                let problem = Problem::warning(format!("stage `{}` is here twice, and the first counts", stage.name));
                report(problem.hint("remove or rename one"), node.closest(&["name"]));
            }
            for trigger in node.list("sequences").iter().flat_map(|sequence| sequence.list("triggeredOn")) {
                let event = trigger.get("event").and_then(Node::as_typed).unwrap_or("");
                if !events.contains(event) {
                    let problem =
                        Problem::warning(format!("the trigger `{event}` names no sequence, so it never fires"));
                    report(problem.hint(suggest(event, events.iter().map(String::as_str), "events")), trigger);
                }
                check_selector(trigger, &mut report);
            }
            let tasks = node.list("sequences").iter().flat_map(|sequence| sequence.list("tasks"));
            for task in tasks.clone() {
                check_task(task, &mut report);
            }
            check_release(tasks, &mut report);
        }
        shipyard.spec.stages.retain(|stage| seen.remove(&stage.name));
        Some(shipyard)
    }

    /// Returns the events that a trigger can name. Every stage has an `evaluation` sequence, even if it is not written.
    fn finished_events(&self) -> BTreeSet<String> {
        let of_stage = |stage: &'_ Stage| {
            let sequences = stage.sequences.iter().map(|sequence| sequence.name.as_str()).chain(["evaluation"]);
            sequences.map(|sequence| format!("{}.{sequence}.finished", stage.name)).collect::<Vec<_>>()
        };
        self.spec.stages.iter().flat_map(of_stage).collect()
    }
}

fn check_selector(trigger: &Node, report: &mut impl FnMut(Problem, &Node)) {
    for (key, value) in
        trigger.get("selector").and_then(|selector| selector.get("match")).map_or(&[][..], Node::entries)
    {
        let name = key.as_typed().unwrap_or("");
        let wanted = value.as_typed().unwrap_or("");
        if !(name == "result" || name.ends_with(".result")) || !matches!(wanted, "pass" | "warning" | "fail" | "failed")
        {
            let hint = "match `result` or `TASK.result` with pass, warning or fail";
            report(Problem::warning(format!("the selector `{name}: {wanted}` never matches")).hint(hint), key);
        }
    }
}

const STRATEGY_KEYS: [&str; 2] = ["deploymentstrategy", "strategy"];

/// Reports only warnings, because Keptn accepts a shipyard with these mistakes. They fail nothing but the task.
fn check_task(task: &Node, report: &mut impl FnMut(Problem, &Node)) {
    let property = |key: &str| task.get("properties")?.get(key);
    for node in [task.get("triggeredAfter"), property("timeout"), property("timeframe")].into_iter().flatten() {
        if let Some(Err(problem)) = node.as_typed().map(parse_duration) {
            report(Problem { severity: Severity::Warning, ..problem }, node);
        }
    }
    let name = task.get("name").and_then(Node::as_typed);
    let is_near = |known: &&str| {
        name.is_some_and(|name| {
            name != *known && name.len() < 20 && strsim::osa_distance(&name.to_lowercase(), known) <= 1
        })
    };
    if let Some(meant) = ["deployment", "evaluation", "approval", "release", "rollback"].into_iter().find(is_near) {
        report(
            Problem::warning("only an outside executor could run a task of this name")
                .hint(format!("did you mean `{meant}`?")),
            task,
        );
    }
    let (keys, choices): (&[&str], &[&str]) = match name {
        Some("deployment") => (&STRATEGY_KEYS, &["direct", "blue_green_service", "user_managed"]),
        Some("approval") => (&["pass", "warning"], &["automatic", "manual"]),
        _ => return,
    };
    for node in keys.iter().filter_map(|key| property(key)) {
        if let Some(text) = node.as_typed().filter(|text| !choices.contains(text)) {
            report(
                Problem::warning(format!("`{text}` is not a choice here")).hint(suggest(
                    text,
                    choices.iter().copied(),
                    "choices",
                )),
                node,
            );
        }
    }
}

/// Warns if the tasks of one stage deploy a blue/green candidate and never release it.
fn check_release<'a>(mut tasks: impl Iterator<Item = &'a Node> + Clone, report: &mut impl FnMut(Problem, &Node)) {
    let is_named = |task: &Node, name| task.get("name").and_then(Node::as_typed) == Some(name);
    let is_blue_green = |task: &&Node| {
        let strategy = |key: &&str| task.get("properties")?.get(key)?.as_typed();
        is_named(task, "deployment") && STRATEGY_KEYS.iter().find_map(strategy) == Some("blue_green_service")
    };
    if let Some(task) = tasks.clone().find(is_blue_green)
        && !tasks.any(|task| is_named(task, "release"))
    {
        let problem = Problem::warning("no task of this stage releases the candidate, so the old version stays live");
        report(problem.hint("add a `release` task, or use the strategy `direct`"), task);
    }
}

fn is_supported(api_version: &str) -> bool {
    let version = api_version.strip_prefix("spec.keptn.sh/").unwrap_or(api_version);
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    let Some(major) = numbers.next().flatten() else { return false };
    let Some(minor) = numbers.next().flatten() else { return false };
    (major, minor) >= (0, 2)
}
