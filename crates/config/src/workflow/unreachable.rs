//! Finds the sequences that wait for several triggers which can never all fire.
//!
//! Only validation reports these. The project still loads, so that its services keep being reconciled.

use super::unrunnable::locate_in_sequence;
use crate::triggers::{Prerequisite, SequenceId};
use crate::{Placement, Project, Shipyard};
use towpath_core::problem::Problem;

/// Returns the problems of the sequences in those stages where one of `at_head` would be delivered.
pub fn unreachable_sequences(project: &Project, at_head: &[&Placement]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (stage, sequence) in project.shipyard.sequences() {
        if !at_head.iter().any(|placement| placement.id.stage == stage) {
            continue;
        }
        let id = SequenceId::new(stage, &sequence.name);
        if let Some(problem) = why_unreachable(&project.shipyard, &id) {
            problems.push(match locate_in_sequence(project, stage, &sequence.name, "triggeredOn", 0) {
                Some(location) => problem.at(location),
                None => problem,
            });
        }
    }
    problems
}

fn why_unreachable(shipyard: &Shipyard, id: &SequenceId) -> Option<Problem> {
    let prerequisites = shipyard.prerequisites(id);
    if prerequisites.len() < 2 {
        return None;
    }
    for Prerequisite { id: awaited, .. } in &prerequisites {
        if shipyard.sequence(&awaited.stage, &awaited.sequence).is_none() {
            let message =
                format!("no version can start {id}: it waits for {awaited}, which the shipyard does not have");
            return Some(Problem::new(message).hint("correct or remove that trigger"));
        }
    }
    for (index, first) in prerequisites.iter().enumerate() {
        for second in &prerequisites[index + 1..] {
            if let Some(source) = exclusive_branches_of(shipyard, &first.id, &second.id) {
                let message = format!(
                    "{id} waits for both {} and {}, but no result of {source} starts both",
                    first.id, second.id
                );
                return Some(Problem::warning(message).hint("set `waitFor: any` if either of them is enough"));
            }
        }
    }
    None
}

/// Returns the sequence that alone triggers both of these, if none of its results starts them both.
fn exclusive_branches_of(shipyard: &Shipyard, first: &SequenceId, second: &SequenceId) -> Option<SequenceId> {
    let first = shipyard.sequence(&first.stage, &first.sequence)?.triggered_on;
    let second = shipyard.sequence(&second.stage, &second.sequence)?.triggered_on;
    let source = first.first()?.source();
    if second.is_empty() || first.iter().chain(&second).any(|trigger| trigger.source() != source) {
        return None;
    }
    let tasks = shipyard.sequence(&source.stage, &source.sequence)?.tasks;
    let task_names: Vec<String> = tasks.into_iter().map(|task| task.name).collect();
    let starts_both = |result: &str| {
        [&first, &second].iter().all(|triggers| triggers.iter().any(|trigger| trigger.selects_any(result, &task_names)))
    };
    if ["pass", "warning", "fail"].into_iter().any(starts_both) { None } else { Some(source) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::triggers::tests::shipyard_of;

    fn problem_of_prod(stages: &[&str]) -> Option<Problem> {
        why_unreachable(&shipyard_of(stages), &SequenceId::new("prod", "delivery"))
    }

    #[test]
    fn a_misspelt_trigger_is_an_error_beside_another_trigger() {
        let problem = problem_of_prod(&["eu:", "prod: eu typo"]).unwrap();
        assert!(problem.is_error() && problem.message.contains("waits for typo.delivery"));
        assert!(problem_of_prod(&["eu:", "prod: typo"]).is_none());
    }

    #[test]
    fn waiting_for_branches_that_exclude_each_other_gets_a_warning() {
        let problem = problem_of_prod(&["dev:", "fast: dev=pass", "slow: dev=warning", "prod: fast slow"]).unwrap();
        assert!(!problem.is_error() && problem.message.contains("no result of dev.delivery starts both"));
        assert!(problem_of_prod(&["dev:", "eu: dev", "us: dev=pass", "prod: eu us"]).is_none());
        assert!(problem_of_prod(&["dev:", "eu: dev=pass", "us:", "prod: eu us"]).is_none());
    }
}
