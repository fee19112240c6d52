//! Adds a stage to a shipyard or takes one out, so that versions still flow through all that remain.

use serde_json::{Value, json};

use super::Place;
use towpath_config::{DELIVERY, Trigger};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{Editor, Step};

/// A trigger that waits for a stage, and where it is written.
struct DownstreamTrigger {
    /// The path of its `triggeredOn`.
    list: Vec<Step>,
    index: usize,
    trigger: Value,
    /// The sequence that it waits for.
    sequence: String,
}

impl DownstreamTrigger {
    fn at(&self, key: &str) -> Vec<Step> {
        self.list.iter().cloned().chain([self.index.into(), key.into()]).collect()
    }
}

fn stages_path() -> Vec<Step> {
    vec!["spec".into(), "stages".into()]
}

/// Returns a stage's index in the shipyard, and its definition.
fn find(editor: &Editor, name: &str) -> (usize, Value) {
    let stages = editor.get(&stages_path()).map_or(&[][..], |stages| stages.items(""));
    let is_it = |stage: &Value| stage["name"].to_string().trim_matches('"') == name;
    stages.iter().position(is_it).map(|index| (index, stages[index].clone())).unwrap_or_default()
}

fn finished(stage: &str, sequence: &str) -> Value {
    format!("{stage}.{sequence}.finished").into()
}

fn sequence_in<'a>(trigger: &'a Value, stage: &str) -> Option<&'a str> {
    trigger.text("/event").strip_prefix(stage)?.strip_prefix('.')?.strip_suffix(".finished")
}

fn is_for_failure(trigger: &Value) -> bool {
    serde_json::from_value::<Trigger>(trigger.clone()).is_ok_and(|trigger| trigger.is_for_failure())
}

/// Returns the triggers in other stages that wait for this one. The last comes first, so that changing one moves none
/// of the rest.
fn downstream_triggers(editor: &Editor, stage: &str) -> Vec<DownstreamTrigger> {
    let mut downstream_triggers = Vec::new();
    let (own, _) = find(editor, stage);
    let stages = editor.get(&stages_path()).into_iter().flat_map(|stages| stages.items(""));
    for (place, other) in stages.enumerate().filter(|(place, _)| *place != own) {
        for (number, sequence) in other.items("/sequences").iter().enumerate() {
            let list: Vec<Step> = stages_path()
                .into_iter()
                .chain([place.into(), "sequences".into(), number.into(), "triggeredOn".into()])
                .collect();
            for (index, trigger) in sequence.items("/triggeredOn").iter().enumerate() {
                let downstream = |sequence: &str| DownstreamTrigger {
                    list: list.clone(),
                    index,
                    trigger: trigger.clone(),
                    sequence: sequence.to_owned(),
                };
                downstream_triggers.extend(sequence_in(trigger, stage).map(downstream));
            }
        }
    }
    downstream_triggers.reverse();
    downstream_triggers
}

/// Copies the sequences of the stage `model`. Those that wait for each other there do so in the new stage too.
fn copied_sequences(editor: &Editor, model: &str, name: &str) -> Vec<Value> {
    let mut sequences = find(editor, model).1.items("/sequences").to_vec();
    let triggers =
        sequences.iter_mut().filter_map(|sequence| sequence.get_mut("triggeredOn")?.as_array_mut()).flatten();
    for trigger in triggers {
        if let Some(event) = sequence_in(trigger, model).map(|sequence| finished(name, sequence)) {
            trigger["event"] = event;
        }
    }
    sequences
}

fn waits_for_any(sequence: &Value) -> bool {
    sequence["waitFor"] == "any"
}

/// Gives a follower the `waitFor` of a removed sequence, several of whose triggers it inherits.
fn inherit_wait_for(
    editor: &mut Editor,
    downstream: &DownstreamTrigger,
    removed: &Value,
    has_other_triggers: bool,
) -> Result<()> {
    let mut path = downstream.list.clone();
    path.pop();
    if editor.get(&path).is_some_and(waits_for_any) == waits_for_any(removed) {
        return Ok(());
    }
    if has_other_triggers {
        return Err(cannot_rewire("one sequence waits for all of its triggers, and the other for any"));
    }
    path.push("waitFor".into());
    if waits_for_any(removed) { editor.set(&path, &json!("any")) } else { editor.remove(&path) }
}

fn deploys(sequence: &Value) -> bool {
    sequence.items("/tasks").iter().any(|task| task["name"] == "deployment")
}

pub fn add(editor: &mut Editor, name: &str, place: &Place, like: Option<&str>) -> Result<()> {
    let (Place::After(neighbour) | Place::Beside(neighbour)) = place;
    let (index, beside) = find(editor, neighbour);
    let mut downstream_triggers = downstream_triggers(editor, neighbour);
    downstream_triggers.retain(|downstream| !is_for_failure(&downstream.trigger));
    let model = match place {
        Place::Beside(_) => like.or(Some(neighbour.as_str())),
        Place::After(_) => like,
    };
    let mut sequences = model.map(|model| copied_sequences(editor, model, name)).unwrap_or_default();

    // These sequences carry versions through the neighbour, and so must carry them through the new stage.
    let is_followed = |sequence: &Value| {
        downstream_triggers.iter().any(|downstream| sequence["name"] == downstream.sequence.as_str())
    };
    let mut delivering_sequences: Vec<Value> = beside
        .items("/sequences")
        .iter()
        .filter(|sequence| deploys(sequence) || is_followed(sequence))
        .cloned()
        .collect();
    if delivering_sequences.is_empty() {
        delivering_sequences.push(json!({"name": DELIVERY}));
    }
    let is_own = |trigger: &Value| sequence_in(trigger, name).is_some();
    let is_delivering =
        |sequence: &Value| delivering_sequences.iter().any(|delivering| delivering["name"] == sequence["name"]);
    sequences.retain(|sequence| {
        is_delivering(sequence) || !deploys(sequence) || sequence.items("/triggeredOn").iter().any(is_own)
    });
    for delivering in &delivering_sequences {
        let sequence = delivering.text("/name");
        let triggers = match place {
            Place::Beside(_) => delivering
                .items("/triggeredOn")
                .iter()
                .filter(|trigger| sequence_in(trigger, neighbour).is_none())
                .cloned()
                .collect(),
            Place::After(_) => vec![redirect_to_new_stage(
                editor,
                downstream_triggers.iter().filter(|downstream| downstream.sequence == sequence),
                finished(neighbour, sequence),
                finished(name, sequence),
            )?],
        };
        if !sequences.iter().any(|found| found["name"] == sequence) {
            sequences.push(json!({"name": sequence, "tasks": [{"name": "deployment", "properties": {"deploymentstrategy": "direct"}}]}));
        }
        for own in sequences.iter_mut().filter(|found| found["name"] == sequence) {
            let all: Vec<Value> = triggers
                .iter()
                .chain(own.items("/triggeredOn").iter().filter(|trigger| is_own(trigger)))
                .cloned()
                .collect();
            if all.is_empty() {
                own.remove("/triggeredOn");
            } else {
                own["triggeredOn"] = all.into();
            }
            // `waitFor` belongs to the triggers, which are the neighbour's and not the model's.
            own.remove("/waitFor");
            if matches!(place, Place::Beside(_)) && waits_for_any(delivering) {
                own["waitFor"] = "any".into();
            }
        }
    }
    editor.insert_after(&stages_path(), index, &json!({"name": name, "sequences": sequences}))
}

/// Makes the followers wait for the new stage, and returns that stage's trigger. A selector that they share is about
/// the old stage's result, so it moves along with the event.
fn redirect_to_new_stage<'a>(
    editor: &mut Editor,
    downstream_triggers: impl Iterator<Item = &'a DownstreamTrigger> + Clone,
    old: Value,
    new: Value,
) -> Result<Value> {
    let first = downstream_triggers.clone().next().map(|downstream| &downstream.trigger["selector"]);
    let shared = first.filter(|first| !first.is_null());
    if downstream_triggers.clone().any(|downstream| Some(&downstream.trigger["selector"]) != first) {
        return Err(cannot_rewire(&format!(
            "the stages that wait for {old} have different selectors, so one would lose its gate"
        )));
    }
    for downstream in downstream_triggers {
        editor.set(&downstream.at("event"), &new)?;
        if shared.is_some() {
            editor.remove(&downstream.at("selector"))?;
        }
    }
    Ok(shared.map_or_else(|| json!({"event": old}), |selector| json!({"event": old, "selector": selector})))
}

fn cannot_rewire(why: &str) -> Problem {
    Problem::new(format!("the triggers cannot be rewired safely: {why}"))
        .hint("edit a copy of the shipyard, and run `towpath project update --shipyard FILE`")
}

pub fn remove(editor: &mut Editor, name: &str) -> Result<()> {
    let (index, stage) = find(editor, name);
    for downstream in downstream_triggers(editor, name) {
        let awaited =
            stage.items("/sequences").iter().find(|sequence| sequence["name"] == downstream.sequence.as_str());
        let own = awaited.map_or(&[][..], |sequence| sequence.items("/triggeredOn"));
        let listed = editor.get(&downstream.list).map(|list| list.items("").to_vec()).unwrap_or_default();
        // A parallel stage still brings the follower what came through this one.
        let is_parallel = |other: &Value| {
            let (stage, sequence) =
                other.text("/event").trim_end_matches(".finished").split_once('.').unwrap_or_default();
            let is_alike = |theirs: &Value| theirs["name"] == sequence && theirs.items("/triggeredOn") == own;
            stage != name && find(editor, stage).1.items("/sequences").iter().any(is_alike)
        };
        let has_parallel_stage = listed.iter().any(is_parallel);
        let inherited_triggers: Vec<&Value> =
            own.iter().filter(|trigger| sequence_in(trigger, name).is_none() && !has_parallel_stage).collect();
        let item: Vec<Step> = downstream.list.iter().cloned().chain([downstream.index.into()]).collect();
        let follows_failure = is_for_failure(&downstream.trigger);
        match inherited_triggers.split_first() {
            Some((first, rest)) if !follows_failure => {
                let selector = downstream.trigger.get("selector");
                if inherited_triggers.iter().any(|inherited| {
                    is_for_failure(inherited)
                        || inherited.get("selector").zip(selector).is_some_and(|(theirs, own)| theirs != own)
                }) {
                    return Err(cannot_rewire(&format!(
                        "{name} and a stage that follows it start on different results"
                    )));
                }
                if let Some(removed) = awaited
                    && !rest.is_empty()
                {
                    inherit_wait_for(editor, &downstream, removed, listed.len() > 1)?;
                }
                editor.set(&downstream.at("event"), &first["event"])?;
                if let Some(selector) = first.get("selector") {
                    editor.set(&downstream.at("selector"), selector)?;
                }
                for mut inherited in rest.iter().rev().map(|inherited| Value::clone(inherited)) {
                    if let Some(selector) = selector {
                        inherited["selector"] = selector.clone();
                    }
                    editor.insert_after(&downstream.list, downstream.index, &inherited)?;
                }
            }
            _ if listed.len() > 1 => editor.remove(&item)?,
            // With no trigger, a `delivery` starts at every tag. That is right only behind a stage where it did.
            _ if awaited.is_some() && own.is_empty() && !follows_failure => editor.remove(&downstream.list)?,
            _ => {}
        }
    }
    editor.remove(&stages_path().into_iter().chain([index.into()]).collect::<Vec<_>>())
}
