//! The graph that a shipyard's triggers form: what a sequence waits for, and what follows from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Shipyard, Trigger};

/// One sequence of one stage.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct SequenceId {
    pub stage: String,
    pub sequence: String,
}

impl SequenceId {
    pub fn new(stage: &str, sequence: &str) -> Self {
        Self { stage: stage.to_owned(), sequence: sequence.to_owned() }
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.stage, self.sequence)
    }
}

/// A sequence that must have passed before another starts. One of its triggers must select the result.
pub struct Prerequisite {
    pub id: SequenceId,
    pub triggers: Vec<Trigger>,
}

/// Which triggers a walk through the graph follows.
#[derive(Clone, Copy, PartialEq)]
pub enum TriggerFilter {
    AllTriggers,
    /// The walk follows only the triggers that do not select a failure.
    Passes,
}

type Edges = BTreeMap<SequenceId, Vec<SequenceId>>;

impl Trigger {
    /// Returns the sequence whose end the trigger listens for. The shipyard need not have that sequence.
    pub fn source(&self) -> SequenceId {
        let name = self.event.strip_suffix(".finished").unwrap_or(&self.event);
        let (stage, sequence) = name.split_once('.').unwrap_or((name, ""));
        SequenceId::new(stage, sequence)
    }
}

impl Shipyard {
    /// The sequences that a version must have passed. A run has to wait only if there are several.
    ///
    /// A trigger that selects a failure, or that loops back, starts the sequence by itself and is not among them.
    pub fn prerequisites(&self, id: &SequenceId) -> Vec<Prerequisite> {
        let Some(sequence) = self.sequence(&id.stage, &id.sequence) else { return Vec::new() };
        if sequence.waits_for_any() {
            return Vec::new();
        }
        let loops = self.loops_of(id);
        let mut by_source: BTreeMap<SequenceId, Vec<Trigger>> = BTreeMap::new();
        for trigger in sequence.triggered_on {
            let source = trigger.source();
            if !trigger.is_for_failure() && !loops.contains(&source) {
                by_source.entry(source).or_default().push(trigger);
            }
        }
        by_source.into_iter().map(|(id, triggers)| Prerequisite { id, triggers }).collect()
    }

    /// The sequences that this one can lead to, directly or through others.
    pub fn downstream_of(&self, id: &SequenceId, along: TriggerFilter) -> BTreeSet<SequenceId> {
        reachable(&self.edges(along), vec![id.clone()])
    }

    /// The sequences whose passing leads to this one, directly or through others.
    pub fn upstream_of(&self, id: &SequenceId) -> BTreeSet<SequenceId> {
        let mut reversed = Edges::new();
        for (source, followers) in self.edges(TriggerFilter::Passes) {
            for follower in followers {
                reversed.entry(follower).or_default().push(source.clone());
            }
        }
        reachable(&reversed, vec![id.clone()])
    }

    /// The sequences that come after this one, so that waiting for them would never end.
    ///
    /// One that a new version reaches anyway does not count merely because a failure here leads back to it.
    fn loops_of(&self, id: &SequenceId) -> BTreeSet<SequenceId> {
        let mut edges = self.edges(TriggerFilter::AllTriggers);
        let after = reachable(&edges, vec![id.clone()]);
        edges.remove(id);
        let starts = self.sequences().filter(|(_, sequence)| sequence.triggered_on.is_empty());
        let starts = starts.map(|(stage, sequence)| SequenceId::new(stage, &sequence.name));
        let reached_anyway = reachable(&edges, starts.collect());

        let mut loops = self.downstream_of(id, TriggerFilter::Passes);
        loops.extend(after.difference(&reached_anyway).cloned());
        loops
    }

    /// Maps each sequence to the sequences that its end triggers.
    fn edges(&self, along: TriggerFilter) -> Edges {
        let mut edges = Edges::new();
        for (stage, sequence) in self.sequences() {
            for trigger in &sequence.triggered_on {
                if along == TriggerFilter::AllTriggers || !trigger.is_for_failure() {
                    edges.entry(trigger.source()).or_default().push(SequenceId::new(stage, &sequence.name));
                }
            }
        }
        edges
    }
}

/// Everything that is at least one edge away from one of the starts.
fn reachable(edges: &Edges, mut starts: Vec<SequenceId>) -> BTreeSet<SequenceId> {
    let mut found = BTreeSet::new();
    while let Some(id) = starts.pop() {
        for next in edges.get(&id).into_iter().flatten() {
            if found.insert(next.clone()) {
                starts.push(next.clone());
            }
        }
    }
    found
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Each stage is `NAME: TRIGGER TRIGGER`, where a trigger is a stage, or `STAGE=RESULT`.
    pub fn shipyard_of(stages: &[&str]) -> Shipyard {
        let trigger = |text: &str| match text.split_once('=') {
            Some((stage, result)) => {
                json!({"event": format!("{stage}.delivery.finished"), "selector": {"match": {"result": result}}})
            }
            None => json!({"event": format!("{text}.delivery.finished")}),
        };
        let stage = |text: &&str| {
            let (name, triggers) = text.split_once(':').unwrap();
            let triggers: Value = triggers.split_whitespace().map(trigger).collect();
            json!({"name": name, "sequences": [{"name": "delivery", "triggeredOn": triggers}]})
        };
        let stages: Value = stages.iter().map(stage).collect();
        serde_json::from_value(json!({"apiVersion": "", "spec": {"stages": stages}})).unwrap()
    }

    fn prerequisites_of_prod(stages: &[&str]) -> Vec<String> {
        let found = shipyard_of(stages).prerequisites(&SequenceId::new("prod", "delivery"));
        found.into_iter().map(|prerequisite| prerequisite.id.stage).collect()
    }

    #[test]
    fn only_triggers_that_can_fire_together_are_prerequisites() {
        let cases: [(&[&str], &[&str]); 8] = [
            (&["eu:", "us:", "prod: eu us"], &["eu", "us"]),
            (&["eu:", "prod: eu typo"], &["eu", "typo"]),
            (&["eu:", "us:", "prod: eu us=fail"], &["eu"]),
            (&["eu:", "prod: eu=pass eu=warning"], &["eu"]),
            (&["eu:", "prod: eu prod"], &["eu"]),
            (&["eu:", "prod: eu check", "check: prod"], &["eu"]),
            (&["eu:", "prod: eu fix", "fix: prod=fail"], &["eu"]),
            (&["dev:", "eu: dev prod=fail", "us: dev", "prod: eu us"], &["eu", "us"]),
        ];
        for (stages, expected) in cases {
            assert_eq!(prerequisites_of_prod(stages), expected, "{stages:?}");
        }
    }
}
