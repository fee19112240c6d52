//! Checks `dependsOn`: every name is known, and nothing waits for itself.

use std::collections::{BTreeMap, BTreeSet};

use super::{Placement, Stage};
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_core::wording::suggest;

pub fn check(placements: &mut BTreeMap<ServiceId, Placement>, stages: &[Stage], services: &BTreeSet<String>) {
    let mut found = Vec::new();
    for placement in placements.values() {
        for (id, place) in placement.depends_on.iter().filter(|(id, _)| id.is_stage() || !placements.contains_key(id)) {
            found.push((placement.id.clone(), absent(id, stages, services).at(place.clone())));
        }
    }
    for placement in placements.values() {
        let sources = placement.inputs.iter().flat_map(|inputs| inputs.outputs.sources.values());
        for id in sources.filter(|id| {
            placements
                .get(id)
                .is_some_and(|source| source.is_infrastructure == Some(false) || source.targets().is_some())
        }) {
            let problem = Problem::new(format!("it reads the outputs of {id}, which is no Terraform service"))
                .hint("name one that is");
            let named = placement.depends_on.iter().filter(|(dependency, _)| dependency == id).take(1);
            found.extend(named.map(|(_, place)| (placement.id.clone(), problem.clone().at(place.clone()))));
        }
    }
    for cycle in cycles(placements) {
        // Without the stage where they share it, so that the same cycle in each stage is one message.
        let is_one_stage = cycle.windows(2).all(|pair| pair[0].stage == pair[1].stage);
        let name = |id: &&ServiceId| if is_one_stage { id.service.clone() } else { id.to_string() };
        let names: Vec<String> = cycle.iter().chain(cycle.first()).take(12).map(name).collect();
        let message = format!("these services depend on each other: {}", names.join(" -> "));
        for (id, next) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
            let edge = placements[*id].depends_on.iter().filter(|(dependency, _)| dependency == *next).take(1);
            let problem = Problem::new(&message).hint("remove one of these from `dependsOn`");
            found.extend(edge.map(|(_, place)| ((*id).clone(), problem.clone().at(place.clone()))));
        }
    }
    for (id, problem) in found {
        match placements.get_mut(&id) {
            Some(placement) if problem.is_error() => placement.fail(problem),
            Some(placement) => placement.warnings.push(problem),
            None => {}
        }
    }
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

/// A depth-first search with its own stack, since a chain may be as long as the project.
fn cycles(placements: &BTreeMap<ServiceId, Placement>) -> Vec<Vec<&ServiceId>> {
    let (mut cycles, mut seen, mut reported) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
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
            } else if let Some(placement) = placements.get(next).filter(|_| seen.insert(next)) {
                depths.insert(next, path.len());
                path.push((next, placement.dependencies()));
            }
        }
    }
    cycles
}
