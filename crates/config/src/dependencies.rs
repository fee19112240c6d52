//! Checks `dependsOn`: every name is known, and nothing waits for itself.

use std::collections::{BTreeMap, BTreeSet};

use super::{Placement, Stage};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem};
use towpath_core::wording::suggest;

pub fn check(placements: &mut BTreeMap<ServiceId, Placement>, stages: &[Stage], services: &BTreeSet<String>) {
    let mut found = absent_dependencies(placements, stages, services);
    found.extend(outputs_of_other_sources(placements));
    found.extend(cycle_problems(placements));
    for (id, problem) in found {
        match placements.get_mut(&id) {
            Some(placement) if problem.is_error() => placement.fail(problem),
            Some(placement) => placement.warnings.push(problem),
            None => {}
        }
    }
}

fn absent_dependencies(
    placements: &BTreeMap<ServiceId, Placement>,
    stages: &[Stage],
    services: &BTreeSet<String>,
) -> Vec<(ServiceId, Problem)> {
    let mut found = Vec::new();
    for placement in placements.values() {
        for (id, place) in &placement.depends_on {
            if id.is_stage() || !placements.contains_key(id) {
                found.push((placement.id.clone(), absent(id, stages, services).at(place.clone())));
            }
        }
    }
    found
}

/// Finds the services that read the outputs of a service which is known not to be a Terraform service.
fn outputs_of_other_sources(placements: &BTreeMap<ServiceId, Placement>) -> Vec<(ServiceId, Problem)> {
    let has_no_outputs = |source: &Placement| source.is_infrastructure == Some(false) || source.targets().is_some();
    let mut found = Vec::new();
    for placement in placements.values() {
        let Ok(inputs) = &placement.inputs else { continue };
        for id in inputs.outputs.sources.values() {
            if placements.get(id).is_some_and(has_no_outputs)
                && let Some(place) = place_of_dependency(placement, id)
            {
                let problem = Problem::new(format!("it reads the outputs of {id}, which is no Terraform service"));
                found.push((placement.id.clone(), problem.hint("name one that is").at(place)));
            }
        }
    }
    found
}

fn cycle_problems(placements: &BTreeMap<ServiceId, Placement>) -> Vec<(ServiceId, Problem)> {
    let mut found = Vec::new();
    for cycle in cycles(placements) {
        // A cycle within one stage is named without the stage, so that the same cycle in each stage gives one message.
        let is_one_stage = cycle.windows(2).all(|pair| pair[0].stage == pair[1].stage);
        let name = |id: &&ServiceId| if is_one_stage { id.service.clone() } else { id.to_string() };
        let names: Vec<String> = cycle.iter().chain(cycle.first()).take(12).map(name).collect();
        let message = format!("these services depend on each other: {}", names.join(" -> "));
        for (id, next) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
            if let Some(place) = place_of_dependency(&placements[*id], next) {
                let problem = Problem::new(&message).hint("remove one of these from `dependsOn`");
                found.push(((*id).clone(), problem.at(place)));
            }
        }
    }
    found
}

fn place_of_dependency(placement: &Placement, dependency: &ServiceId) -> Option<Location> {
    let (_, place) = placement.depends_on.iter().find(|(id, _)| id == dependency)?;
    Some(place.clone())
}

fn absent(id: &ServiceId, stages: &[Stage], services: &BTreeSet<String>) -> Problem {
    let stage_names = stages.iter().map(|stage| stage.name.as_str());
    if !stage_names.clone().any(|name| name == id.stage) {
        Problem::new(format!("unknown stage `{}` in `dependsOn`", id.stage)).hint(suggest(
            &id.stage,
            stage_names,
            "stages",
        ))
    } else if !services.contains(&id.service) {
        Problem::new(format!("unknown service `{}` in `dependsOn`", id.service)).hint(suggest(
            &id.service,
            services.iter().map(String::as_str),
            "services",
        ))
    } else {
        Problem::warning(format!("{} is not in stage {}, so this service will wait for it", id.service, id.stage))
            .hint("give it a version there, or set another `dependsOn` for the stage")
    }
}

/// Finds cycles by a depth-first search. It keeps its own stack, since a chain may be as long as the project.
fn cycles(placements: &BTreeMap<ServiceId, Placement>) -> Vec<Vec<&ServiceId>> {
    let mut cycles = Vec::new();
    let mut seen = BTreeSet::new();
    let mut reported = BTreeSet::new();
    for (start, placement) in placements {
        if !seen.insert(start) {
            continue;
        }
        let mut path = vec![(start, placement.dependencies())];
        let mut depths = BTreeMap::from([(start, 0)]);
        while let Some((id, edges)) = path.last_mut() {
            let Some(next) = edges.next() else {
                depths.remove(*id);
                path.pop();
                continue;
            };
            if let Some(depth) = depths.get(next) {
                if !reported.contains(*id) {
                    let cycle: Vec<_> = path[*depth..].iter().map(|(id, _)| *id).collect();
                    reported.extend(cycle.iter().copied());
                    cycles.push(cycle);
                }
            } else if let Some(placement) = placements.get(next)
                && seen.insert(next)
            {
                depths.insert(next, path.len());
                path.push((next, placement.dependencies()));
            }
        }
    }
    cycles
}
