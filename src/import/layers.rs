//! Lifts what services and stages share into wide layers, so that each still ends up with what it had.

use std::collections::BTreeSet;

use towpath_config::{base_folder, service_folder, stage_folder, staged_folder};
use towpath_core::object::ServiceId;

/// Returns the most frequent value and how often it occurs. The first one wins a tie.
pub fn most_common<'a, T: PartialEq>(values: &[&'a T]) -> Option<(&'a T, usize)> {
    let counted = values.iter().map(|value| (*value, values.iter().filter(|other| *other == value).count()));
    counted.rev().max_by_key(|(_, count)| *count)
}

struct Cell<'a, T> {
    id: &'a ServiceId,
    wanted: Option<&'a T>,
    /// What the layers so far give it.
    given: Option<&'a T>,
}

/// The folders to put values in, weakest first, so that each id gets what it wants and one that wants nothing gets
/// nothing. A stage's own id stands for the services that it may get later.
pub fn lift<'a, T: PartialEq>(wanted: &'a [(ServiceId, Option<&'a T>)]) -> Vec<(String, &'a T)> {
    let mut cells: Vec<_> = wanted.iter().map(|(id, wanted)| Cell { id, wanted: *wanted, given: None }).collect();
    let services: BTreeSet<&str> = wanted.iter().filter(|(id, _)| !id.is_stage()).map(|(id, _)| &*id.service).collect();
    let stages: BTreeSet<&str> = wanted.iter().map(|(id, _)| &*id.stage).collect();
    let mut layers = vec![(base_folder(), None, None)];
    layers.extend(services.into_iter().map(|service| (service_folder(service), None, Some(service))));
    layers.extend(stages.into_iter().map(|stage| (stage_folder(stage), Some(stage), None)));

    let mut placed = Vec::new();
    for (folder, stage, service) in layers {
        let is_covered = |cell: &&mut Cell<T>| {
            stage.is_none_or(|stage| cell.id.stage == stage) && service.is_none_or(|name| cell.id.service == name)
        };
        let mut covered: Vec<_> = cells.iter_mut().filter(is_covered).collect();
        let own = covered.iter().find(|cell| stage.is_some() && cell.id.is_stage() && cell.wanted != cell.given);
        if let Some(value) = own.and_then(|cell| cell.wanted).or_else(|| worth_sharing(&covered, service.is_some())) {
            for cell in &mut covered {
                cell.given = Some(value);
            }
            placed.push((folder, value));
        }
    }
    let rest = cells.iter().filter(|cell| cell.wanted != cell.given && !cell.id.is_stage());
    placed.extend(rest.filter_map(|cell| Some((staged_folder(cell.id), cell.wanted?))));
    placed
}

/// Returns the value to put in a layer: one that most of the covered cells want, if more cells are then correct.
fn worth_sharing<'a, T: PartialEq>(covered: &[&mut Cell<'a, T>], is_one_services: bool) -> Option<&'a T> {
    // No layer can take back what a weaker one gives.
    let wanted: Vec<&T> = covered.iter().map(|cell| cell.wanted).collect::<Option<_>>()?;
    let (value, count) = most_common(&wanted)?;
    let already_correct = covered.iter().filter(|cell| cell.given == cell.wanted).count();
    let holders = covered.iter().filter(|cell| cell.wanted == Some(value));
    let holders: BTreeSet<&str> = holders.map(|cell| &*cell.id.service).collect();
    // What one service alone has must not come to judge every later one.
    let is_general = is_one_services || holders.len() > 1 || holders.contains("");
    let is_majority = 2 * count > covered.len();
    if is_general && is_majority && count > already_correct { Some(value) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: [(&str, &str); 6] = [("dev", "a"), ("dev", "b"), ("qa", "a"), ("qa", "b"), ("live", "a"), ("live", "b")];

    fn lifted(values: [usize; 6]) -> Vec<(String, usize)> {
        let cell = |((stage, service), value)| (ServiceId::new(stage, service), Some(value).filter(|n: &&_| **n > 0));
        let wanted: Vec<_> = IDS.into_iter().zip(&values).map(cell).collect();
        lift(&wanted).into_iter().map(|(folder, value)| (folder.replace(".keptn/", ""), *value)).collect()
    }

    #[test]
    fn shared_content_goes_to_the_widest_layer() {
        let folders = |values| lifted(values).into_iter().map(|(folder, _)| folder).collect::<Vec<_>>();
        assert_eq!(folders([1, 1, 1, 1, 1, 1]), ["base"]);
        assert_eq!(folders([1, 1, 1, 1, 2, 2]), ["base", "stages/live"]);
        assert_eq!(folders([1, 0, 1, 0, 2, 0]), ["services/a", "stages/live/a"]);
        assert_eq!(folders([0, 0, 1, 1, 2, 0]), ["stages/qa", "stages/live/a"]);
    }

    #[test]
    fn every_service_ends_up_with_what_it_had() {
        for case in 0..4_usize.pow(6) {
            let values = std::array::from_fn(|index| (case >> (2 * index)) & 3);
            let placed = lifted(values);
            for ((stage, service), wanted) in IDS.into_iter().zip(values) {
                let own = format!("services/{service}");
                let stages = format!("stages/{stage}");
                let strongest_first = [&format!("{stages}/{service}"), &stages, &own, "base"];
                let found = strongest_first.iter().find_map(|layer| placed.iter().find(|(folder, _)| folder == layer));
                assert_eq!(found.map_or(0, |(_, value)| *value), wanted, "{values:?}");
            }
        }
    }
}
