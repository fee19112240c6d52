//! Keptn's shipyard, read as leniently as Keptn reads it.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Deserialize;

use super::names;
use crate::problem::{Problem, suggest};
use crate::yaml::{File, Node, UnknownKeys};

/// .keptn/shipyard.yaml: the stages, and the sequences that run in each.
#[derive(Deserialize, JsonSchema)]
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

#[derive(Deserialize, JsonSchema)]
pub struct Spec {
    pub stages: Vec<Stage>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Stage {
    pub name: String,
    #[serde(default)]
    pub sequences: Vec<Sequence>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[allow(dead_code, reason = "sequences are checked, but nothing runs them")]
pub struct Sequence {
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub triggered_on: Vec<Trigger>,
    #[serde(default)]
    pub tasks: Vec<Task>,
}

#[derive(Deserialize, JsonSchema)]
#[allow(dead_code)]
pub struct Trigger {
    /// `STAGE.SEQUENCE.finished`
    #[serde(default)]
    pub event: String,
    pub selector: Option<Selector>,
}

#[derive(Deserialize, JsonSchema)]
#[allow(dead_code)]
pub struct Selector {
    #[serde(default, rename = "match")]
    pub matches: BTreeMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[allow(dead_code)]
pub struct Task {
    #[serde(default)]
    pub name: String,
    /// A delay, such as `10m`.
    pub triggered_after: Option<String>,
    pub properties: Option<serde_json::Value>,
}

impl Shipyard {
    /// `None` if it cannot be understood at all. Otherwise the caller still looks for errors in `problems`.
    pub(super) fn read(file: &File, root: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
        if root.get("apiVersion").is_none() && root.get("stages").is_some() {
            let problem = Problem::new("this is a shipyard of Keptn's 0.1 format, and Towpath reads 0.2")
                .hint("add `apiVersion: spec.keptn.sh/0.2.0`, move `stages` under `spec`, and give each `sequences`");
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
            }
        }
        shipyard.spec.stages.retain(|stage| seen.remove(&stage.name));
        Some(shipyard)
    }

    /// Every stage has an `evaluation` sequence, written or not.
    fn finished_events(&self) -> BTreeSet<String> {
        let of_stage = |stage: &'_ Stage| {
            let sequences = stage.sequences.iter().map(|sequence| sequence.name.as_str()).chain(["evaluation"]);
            sequences.map(|sequence| format!("{}.{sequence}.finished", stage.name)).collect::<Vec<_>>()
        };
        self.spec.stages.iter().flat_map(of_stage).collect()
    }
}

fn is_supported(api_version: &str) -> bool {
    let version = api_version.strip_prefix("spec.keptn.sh/").unwrap_or(api_version);
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|version| version >= (0, 2))
}
