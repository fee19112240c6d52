//! Spells out in the shipyard what Keptn left unsaid: the fixed workflow of a 0.1 shipyard, and how triggers combine.

use serde::Deserialize;
use serde_json::{Value, json};

use super::keptn::BLUE_GREEN;
use super::tree::Document;
use towpath_config::triggers::SequenceId;
use towpath_config::{self as config, DELIVERY, Sequence, Shipyard, SourceFile};
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{self, Editor, Step, UnknownKeys};
use towpath_git::Blob;

/// How long a remediation's action gets to work before it is judged.
const REMEDIATION_WAIT: &str = "10m";

#[derive(Deserialize)]
struct LegacyShipyard {
    stages: Vec<Stage>,
    registry: Option<String>,
}

#[derive(Deserialize)]
struct Stage {
    name: String,
    #[serde(default)]
    deployment_strategy: String,
    #[serde(default)]
    test_strategy: String,
    #[serde(default)]
    remediation_strategy: String,
    #[serde(default)]
    approval_strategy: Approval,
}

#[derive(Default, Deserialize)]
struct Approval {
    pass: Option<String>,
    warning: Option<String>,
}

/// Converts a 0.1 shipyard to the 0.2 format. A 0.2 shipyard is returned as it is.
pub fn upgrade(shipyard: Document, project: &str, warnings: &mut Vec<Problem>) -> Result<SourceFile, Vec<Problem>> {
    let Document { file, root, .. } = shipyard;
    if root.get("spec").is_some() || root.get("stages").is_none() {
        return Ok(file);
    }
    let text = file.text()?;
    let mut problems = Vec::new();
    let old: Option<LegacyShipyard> = text.read(&root, UnknownKeys::Warn, &mut problems);
    for (stage, node) in old.iter().flat_map(|old| &old.stages).zip(root.list("stages")) {
        if let Err(problem) = config::check_label(&stage.name, "stage name") {
            problems.push(problem.at(text.locate(node)));
        }
    }
    if old.as_ref().is_some_and(|old| old.stages.is_empty()) {
        problems.push(Problem::new("the shipyard has no stages").in_file(&file.path).hint("list the project's"));
    }
    if problems.iter().any(Problem::is_error) {
        return Err(problems);
    }
    let Some(old) = old else { return Err(problems) };
    warnings.extend(problems);
    if old.registry.is_some() {
        let warning = Problem::warning("`registry` is not carried").at(text.locate(root.closest(&["registry"])));
        warnings.push(warning.hint("name images in full in the charts' values"));
    }
    let mut stages = Vec::new();
    let mut previous = None;
    for stage in &old.stages {
        let delivery = stage.delivery(previous);
        if delivery.is_some() {
            previous = Some(&stage.name);
        }
        let sequences: Vec<Value> = [delivery, stage.rollback(), stage.remediation()].into_iter().flatten().collect();
        stages.push(json!({"name": stage.name, "sequences": sequences}));
    }
    let new = json!({
        "apiVersion": "spec.keptn.sh/0.2.3",
        "kind": "Shipyard",
        "metadata": {"name": format!("shipyard-{project}")},
        "spec": {"stages": stages},
    });
    Ok(SourceFile { blob: Blob::new(yaml::to_string(&new).as_bytes()), ..file })
}

/// Keptn starts a sequence once for each of its triggers. This writes `waitFor: any` where Towpath would wait for all.
pub fn keep_triggers_as_alternatives(source: SourceFile) -> Result<SourceFile> {
    let file = source.text()?;
    // A shipyard that does not read is reported when the project is loaded.
    let shipyard = file.document()?.and_then(|root| file.read::<Shipyard>(&root, UnknownKeys::Warn, &mut Vec::new()));
    let Some(shipyard) = shipyard else { return Ok(source) };
    let mut paths: Vec<[Step; 6]> = Vec::new();
    for (place, stage) in shipyard.spec.stages.iter().enumerate() {
        for (number, sequence) in stage.sequences.iter().enumerate() {
            if shipyard.prerequisites(&SequenceId::new(&stage.name, &sequence.name)).len() > 1 {
                let sequences = "sequences".into();
                paths.push(["spec".into(), "stages".into(), place.into(), sequences, number.into(), "waitFor".into()]);
            }
        }
    }
    if paths.is_empty() {
        return Ok(source);
    }
    let mut editor = Editor::new(&source.path, &source.blob.bytes)?;
    for path in paths {
        editor.set(&path, &json!("any"))?;
    }
    Ok(SourceFile { blob: Blob::new(editor.bytes().as_slice()), ..source })
}

impl Stage {
    /// Builds the stage's delivery sequence. Returns `None` for a stage that was used only for evaluations.
    fn delivery(&self, previous: Option<&String>) -> Option<Value> {
        let deploys = !self.deployment_strategy.is_empty();
        let tests = !self.test_strategy.is_empty();
        let Approval { pass, warning } = &self.approval_strategy;
        let [pass, warning] = [pass, warning].map(|choice| choice.as_deref().unwrap_or("automatic"));
        // An approval judged the stage before, and let a version into this one. The first stage's was never asked.
        let asks = previous.is_some() && [pass, warning] != ["automatic"; 2];
        let mut tasks = Vec::new();
        if asks {
            tasks.push(json!({"name": "approval", "properties": {"pass": pass, "warning": warning}}));
        }
        if deploys {
            tasks.push(json!({"name": "deployment", "properties": {"deploymentstrategy": self.deployment_strategy}}));
        }
        if tests {
            tasks.push(json!({"name": "test", "properties": {"teststrategy": self.test_strategy}}));
            // The evaluation needs no timeframe, since it covers the time of the test.
            tasks.push(json!({"name": "evaluation"}));
        }
        if deploys {
            tasks.push(json!({"name": "release"}));
        }
        if tasks.is_empty() {
            return None;
        }
        let mut sequence = json!({"name": DELIVERY, "tasks": tasks});
        if let Some(previous) = previous {
            sequence["triggeredOn"] = json!([{"event": format!("{previous}.delivery.finished")}]);
        }
        Some(sequence)
    }

    fn rollback(&self) -> Option<Value> {
        if self.deployment_strategy != BLUE_GREEN {
            return None;
        }
        let trigger = self.on_failure(DELIVERY, "result");
        Some(json!({"name": "rollback", "triggeredOn": trigger, "tasks": [{"name": "rollback"}]}))
    }

    fn remediation(&self) -> Option<Value> {
        if self.remediation_strategy != "automated" {
            return None;
        }
        let trigger = self.on_failure("remediation", "evaluation.result");
        let evaluation = json!({
            "name": "evaluation",
            "triggeredAfter": REMEDIATION_WAIT,
            "properties": {"timeframe": REMEDIATION_WAIT},
        });
        let tasks = json!([{"name": "get-action"}, {"name": "action"}, evaluation]);
        Some(json!({"name": "remediation", "triggeredOn": trigger, "tasks": tasks}))
    }

    fn on_failure(&self, sequence: &str, result: &str) -> Value {
        json!([{"event": format!("{}.{sequence}.finished", self.name), "selector": {"match": {result: "fail"}}}])
    }
}

/// How a stage deploys: as its `delivery` does, or else its first sequence that deploys.
pub fn strategy(sequences: &[Sequence]) -> &str {
    let ranked = sequences.iter().filter(|sequence| sequence.name == DELIVERY).chain(sequences);
    let deployment = ranked.flat_map(|sequence| &sequence.tasks).find(|task| task.name == "deployment");
    let properties = deployment.and_then(|task| task.properties.as_ref());
    ["deploymentstrategy", "strategy"].iter().find_map(|key| properties?.get(key)?.as_str()).unwrap_or("direct")
}
