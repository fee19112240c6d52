//! Adds a stage to a shipyard or takes one out, so that versions still flow through all that remain.

use serde_json::{Value, json};

use super::Place;
use towpath_config::{DELIVERY, Trigger};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{Editor, Step};

/// A trigger that waits for a stage, and where it is written.
struct Follower {
    /// The path of its `triggeredOn`.
    list: Vec<Step>,
    index: usize,
    trigger: Value,
    /// The sequence that it waits for.
    sequence: String,
}

impl Follower {
    fn at(&self, key: &str) -> Vec<Step> {
        self.list.iter().cloned().chain([self.index.into(), key.into()]).collect()
    }
}

fn stages_path() -> Vec<Step> {
    vec!["spec".into(), "stages".into()]
}

/// Its place in the list, and the stage.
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

/// The triggers in other stages that wait for this one. Last first, so that changing one moves none of the rest.
fn followers(editor: &Editor, stage: &str) -> Vec<Follower> {
    let (mut followers, own) = (Vec::new(), find(editor, stage).0);
    let stages = editor.get(&stages_path()).into_iter().flat_map(|stages| stages.items(""));
    for (place, other) in stages.enumerate().filter(|(place, _)| *place != own) {
        for (number, sequence) in other.items("/sequences").iter().enumerate() {
            let list: Vec<Step> = stages_path()
                .into_iter()
                .chain([place.into(), "sequences".into(), number.into(), "triggeredOn".into()])
                .collect();
            for (index, trigger) in sequence.items("/triggeredOn").iter().enumerate() {
                let follower = |sequence: &str| Follower {
                    list: list.clone(),
                    index,
                    trigger: trigger.clone(),
                    sequence: sequence.to_owned(),
                };
                followers.extend(sequence_in(trigger, stage).map(follower));
            }
        }
    }
    followers.reverse();
    followers
}

/// The sequences of `model`, with those that wait for each other waiting in the new stage.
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
fn inherit_wait_for(editor: &mut Editor, follower: &Follower, removed: &Value, has_other_triggers: bool) -> Result<()> {
    let mut path = follower.list.clone();
    path.pop();
    if editor.get(&path).is_some_and(waits_for_any) == waits_for_any(removed) {
        return Ok(());
    }
    if has_other_triggers {
        return Err(by_hand("one sequence waits for all of its triggers, and the other for any"));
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
    let mut followers = followers(editor, neighbour);
    followers.retain(|follower| !is_for_failure(&follower.trigger));
    let model = like.or(Some(neighbour.as_str()).filter(|_| matches!(place, Place::Beside(_))));
    let mut sequences = model.map(|model| copied_sequences(editor, model, name)).unwrap_or_default();

    // The sequences that carry versions through the neighbour, and so through the new stage.
    let is_followed =
        |sequence: &Value| followers.iter().any(|follower| sequence["name"] == follower.sequence.as_str());
    let mut carriers: Vec<Value> = beside
        .items("/sequences")
        .iter()
        .filter(|sequence| deploys(sequence) || is_followed(sequence))
        .cloned()
        .collect();
    if carriers.is_empty() {
        carriers.push(json!({"name": DELIVERY}));
    }
    let is_own = |trigger: &Value| sequence_in(trigger, name).is_some();
    let is_carrier = |sequence: &Value| carriers.iter().any(|carrier| carrier["name"] == sequence["name"]);
    sequences.retain(|sequence| {
        is_carrier(sequence) || !deploys(sequence) || sequence.items("/triggeredOn").iter().any(is_own)
    });
    for carrier in &carriers {
        let sequence = carrier.text("/name");
        let triggers = match place {
            Place::Beside(_) => carrier
                .items("/triggeredOn")
                .iter()
                .filter(|trigger| sequence_in(trigger, neighbour).is_none())
                .cloned()
                .collect(),
            Place::After(_) => vec![take_over(
                editor,
                followers.iter().filter(|follower| follower.sequence == sequence),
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
                _ = own.remove("/triggeredOn")
            } else {
                own["triggeredOn"] = all.into()
            }
            // `waitFor` belongs to the triggers, which are the neighbour's and not the model's.
            own.remove("/waitFor");
            if matches!(place, Place::Beside(_)) && waits_for_any(carrier) {
                own["waitFor"] = "any".into();
            }
        }
    }
    editor.insert_after(&stages_path(), index, &json!({"name": name, "sequences": sequences}))
}

/// Makes the followers wait for the new stage, and returns that stage's trigger. A selector that they share is about
/// the old stage's result, so it moves along with the event.
fn take_over<'a>(
    editor: &mut Editor,
    followers: impl Iterator<Item = &'a Follower> + Clone,
    old: Value,
    new: Value,
) -> Result<Value> {
    let first = followers.clone().next().map(|follower| &follower.trigger["selector"]);
    let shared = first.filter(|first| !first.is_null());
    if followers.clone().any(|follower| Some(&follower.trigger["selector"]) != first) {
        return Err(by_hand(&format!(
            "the stages that wait for {old} have different selectors, so one would lose its gate"
        )));
    }
    for follower in followers {
        editor.set(&follower.at("event"), &new)?;
        shared.map_or(Ok(()), |_| editor.remove(&follower.at("selector")))?;
    }
    Ok(shared.map_or_else(|| json!({"event": old}), |selector| json!({"event": old, "selector": selector})))
}

fn by_hand(why: &str) -> Problem {
    Problem::new(format!("the triggers cannot be rewired safely: {why}"))
        .hint("edit a copy of the shipyard, and run `towpath project update --shipyard FILE`")
}

pub fn remove(editor: &mut Editor, name: &str) -> Result<()> {
    let (index, stage) = find(editor, name);
    for follower in followers(editor, name) {
        let awaited = stage.items("/sequences").iter().find(|sequence| sequence["name"] == follower.sequence.as_str());
        let own = awaited.map_or(&[][..], |sequence| sequence.items("/triggeredOn"));
        let listed = editor.get(&follower.list).map(|list| list.items("").to_vec()).unwrap_or_default();
        // A parallel stage still brings the follower what came through this one.
        let is_parallel = |other: &Value| {
            let (stage, sequence) =
                other.text("/event").trim_end_matches(".finished").split_once('.').unwrap_or_default();
            let is_alike = |theirs: &Value| theirs["name"] == sequence && theirs.items("/triggeredOn") == own;
            stage != name && find(editor, stage).1.items("/sequences").iter().any(is_alike)
        };
        let has_a_twin = listed.iter().any(is_parallel);
        let heirs: Vec<&Value> =
            own.iter().filter(|trigger| sequence_in(trigger, name).is_none() && !has_a_twin).collect();
        let item: Vec<Step> = follower.list.iter().cloned().chain([follower.index.into()]).collect();
        match heirs.split_first().filter(|_| !is_for_failure(&follower.trigger)) {
            Some((first, rest)) => {
                let selector = follower.trigger.get("selector");
                if heirs.iter().any(|heir| {
                    is_for_failure(heir)
                        || heir.get("selector").zip(selector).is_some_and(|(theirs, own)| theirs != own)
                }) {
                    return Err(by_hand(&format!("{name} and a stage that follows it start on different results")));
                }
                if let Some(removed) = awaited
                    && !rest.is_empty()
                {
                    inherit_wait_for(editor, &follower, removed, listed.len() > 1)?;
                }
                editor.set(&follower.at("event"), &first["event"])?;
                first.get("selector").map_or(Ok(()), |selector| editor.set(&follower.at("selector"), selector))?;
                for mut heir in rest.iter().rev().map(|heir| Value::clone(heir)) {
                    selector.into_iter().for_each(|selector| heir["selector"] = selector.clone());
                    editor.insert_after(&follower.list, follower.index, &heir)?;
                }
            }
            None if listed.len() > 1 => editor.remove(&item)?,
            // With no trigger, a `delivery` starts at every tag. That is right only behind a stage where it did.
            None if awaited.is_some() && own.is_empty() && !is_for_failure(&follower.trigger) => {
                editor.remove(&follower.list)?
            }
            None => {}
        }
    }
    editor.remove(&stages_path().into_iter().chain([index.into()]).collect::<Vec<_>>())
}
