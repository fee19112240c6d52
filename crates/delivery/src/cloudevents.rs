//! Keptn's CloudEvents, as its outside executors read and send them.

use chrono::SecondsFormat;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::machine::is_run_by_towpath;
use super::{Order, TaskAnswer};
use crate::history::{Evaluation, ObjectiveResult, Run, Target, Time, Verdict};
use crate::non_empty;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};

const PREFIX: &str = "sh.keptn.event.";
/// These fields of `data` belong to every event, so they are not passed on from one task to the next.
const COMMON_FIELDS: [&str; 7] = ["project", "stage", "service", "version", "status", "result", "message"];
const MAX_TRIGGER_BYTES: usize = 64 << 10;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CloudEvent {
    pub specversion: String,
    pub id: String,
    /// `sh.keptn.event.STAGE.SEQUENCE.triggered`, or `sh.keptn.event.TASK.` and `triggered`, `started`,
    /// `status.changed`, `finished` or `invalidated`.
    #[serde(rename = "type")]
    pub kind: String,
    pub source: String,
    pub time: Option<String>,
    pub contenttype: String,
    pub shkeptncontext: String,
    pub shkeptnspecversion: String,
    /// In an answer, the `id` of the task's `triggered` event.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub triggeredid: String,
    pub gitcommitid: Option<String>,
    pub data: Value,
}

/// What an incoming event asks Towpath to do.
pub enum Meaning {
    Trigger(Order),
    Answer {
        task: String,
        answer: TaskAnswer,
    },
    /// An evaluation must no longer serve as a baseline.
    Invalidation,
}

fn timestamp(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

/// Returns the name of the task that a `triggered` event type is about.
pub fn task_of(kind: &str) -> Option<&str> {
    kind.strip_prefix(PREFIX)?
        .strip_suffix(".triggered")
        .filter(|task| task.len() <= 200 && !task.contains(char::is_control))
}

impl CloudEvent {
    /// Builds the `triggered` event of the run's running task, unless Towpath runs that task itself.
    pub fn triggered(project: &str, run: &Run) -> Option<Self> {
        let task = run.running_task().filter(|task| !is_run_by_towpath(task))?;
        let mut data = Value::from(run.data.clone());
        for (key, value) in [
            ("project", project),
            ("stage", &run.stage),
            ("service", &run.service),
            ("version", &run.version),
            ("message", ""),
        ] {
            data[key] = value.into();
        }
        if let Some(result) = run.result_so_far() {
            data["result"] = result.as_str().into();
            data["status"] = "succeeded".into();
        }
        let mut own = data[&task.name].as_object().cloned().unwrap_or_default();
        own.extend(task.properties.clone());
        data[&task.name] = own.into();
        Some(Self {
            specversion: "1.0".to_owned(),
            id: task.id.clone(),
            kind: format!("{PREFIX}{}.triggered", task.name),
            source: "towpath".to_owned(),
            time: task.started.map(timestamp),
            contenttype: "application/json".to_owned(),
            shkeptncontext: run.context.clone(),
            shkeptnspecversion: "0.2.4".to_owned(),
            triggeredid: String::new(),
            gitcommitid: run.commit.clone(),
            data,
        })
    }

    pub fn meaning(&self, actor: &str) -> Result<Meaning> {
        let name = self.kind.strip_prefix(PREFIX).unwrap_or("");
        let message = self.data.text("/message").to_owned();
        let mut passed_on: Map<String, Value> = self.data.as_object().cloned().unwrap_or_default();
        passed_on.retain(|key, _| !COMMON_FIELDS.contains(&key.as_str()));
        let (task, answer) = match (name.strip_suffix(".status.changed"), name.rsplit_once('.')) {
            (Some(task), _) => (task, TaskAnswer::Status(message)),
            (_, Some((task, "started"))) => (task, TaskAnswer::Started),
            (_, Some((task, "finished"))) => {
                (task, TaskAnswer::Finished { result: self.result(), message, data: passed_on })
            }
            (_, Some(("evaluation", "invalidated"))) => return Ok(Meaning::Invalidation),
            (_, Some((place, "triggered"))) if place.contains('.') => {
                return self.order(place, actor, passed_on).map(Meaning::Trigger);
            }
            _ => {
                return Err(Problem::new(format!("`{:.100}` is not an event that Towpath takes", self.kind))
                    .hint(format!("send {PREFIX}STAGE.SEQUENCE.triggered, or {PREFIX}TASK.started or .finished")));
            }
        };
        Ok(Meaning::Answer { task: task.to_owned(), answer })
    }

    /// As in Keptn, anything but a clear success is a failure.
    fn result(&self) -> Verdict {
        match (self.data.text("/status"), self.data.text("/result")) {
            ("succeeded" | "", "pass") => Verdict::Pass,
            ("succeeded" | "", "warning") => Verdict::Warning,
            _ => Verdict::Fail,
        }
    }

    fn order(&self, place: &str, actor: &str, data: Map<String, Value>) -> Result<Order> {
        if self.data.entries("/configurationChange/values").next().is_some() {
            return Err(Problem::new("`configurationChange` would deploy what no version holds")
                .hint("make a version with `towpath publish --image` or `--set`, and name it in `data.version`"));
        }
        if self.data.to_string().len() > MAX_TRIGGER_BYTES
            || self.shkeptncontext.len() > 100
            || self.shkeptncontext.contains(char::is_control)
        {
            return Err(Problem::new(format!(
                "`data` is over {} KiB, or `shkeptncontext` is no id",
                MAX_TRIGGER_BYTES >> 10
            ))
            .hint("send less"));
        }
        if self.data["version"].is_number() {
            return Err(Problem::new("`data.version` is a number, so 1.10 would be 1.1").hint("put it in quotes"));
        }
        let (stage, sequence) = place.split_once('.').unwrap_or_default();
        Ok(Order {
            permitted: None,
            service: self.data.text("/service").to_owned(),
            version: non_empty(self.data.text("/version")).or_else(|| non_empty(self.data.text("/labels/version"))),
            stage: Some(stage.to_owned()),
            sequence: Some(sequence.to_owned()),
            only: false,
            actor: actor.to_owned(),
            reason: format!("an event from {:.200}", self.source),
            context: non_empty(&self.shkeptncontext),
            data,
        })
    }
}

/// Converts an evaluation to the form that Keptn's executors expect of it.
pub fn evaluation_data(evaluation: &Evaluation) -> Value {
    let targets = |alternatives: &[Vec<Target>]| -> Value {
        let target = |target: &Target| {
            let value = target.target.unwrap_or(0.0);
            json!({"criteria": target.criterion, "targetValue": value, "violated": !target.met})
        };
        alternatives.iter().flatten().map(target).collect()
    };
    let indicator = |objective: &ObjectiveResult| {
        let value = json!({
            "metric": objective.sli,
            "value": objective.value.unwrap_or(0.0),
            "comparedValue": objective.baseline.unwrap_or(0.0),
            "success": objective.value.is_some(),
            "message": objective.problem.as_deref().unwrap_or(""),
        });
        json!({
            "score": objective.points,
            "status": objective.result.map_or("info", Verdict::as_str),
            "displayName": objective.display_name.as_deref().unwrap_or(""),
            "keySli": objective.key,
            "value": value,
            "passTargets": targets(&objective.pass),
            "warningTargets": targets(&objective.warning),
        })
    };
    json!({
        "timeStart": timestamp(evaluation.start),
        "timeEnd": timestamp(evaluation.end),
        "result": evaluation.result,
        "score": evaluation.score,
        "indicatorResults": evaluation.objectives.iter().map(indicator).collect::<Value>(),
    })
}
