//! Scores measured values against objectives, as Keptn's lighthouse does, except that missing data fails.

use std::collections::BTreeMap;

use crate::history::{Evaluation, ObjectiveResult, Target, Time, Verdict};
use towpath_config::{Criterion, Objective, Slo};

/// Each indicator's value, or the reason why it has none.
pub type Measurements = BTreeMap<String, Result<f64, String>>;

pub fn score(slo: &Slo, measurements: &Measurements, earlier: &[Evaluation], (start, end): (Time, Time)) -> Evaluation {
    let judged = |objective: &Objective| {
        let value_in =
            |evaluation: &Evaluation| evaluation.objectives.iter().find(|found| found.sli == objective.sli)?.value;
        let baseline = aggregate(earlier.iter().filter_map(value_in).collect(), slo.comparison.percentile);
        judge(
            objective,
            measurements.get(&objective.sli).cloned().unwrap_or_else(|| Err("it was not measured".to_owned())),
            baseline,
        )
    };
    let objectives: Vec<ObjectiveResult> = slo.objectives.iter().map(judged).collect();
    let (score, result) = total(&objectives, slo.pass, slo.warning);
    Evaluation { start, end, result, score, pass_score: slo.pass, warning_score: slo.warning, objectives }
}

/// Combines earlier values into a baseline: their average, or a percentile that is interpolated as Keptn does it.
fn aggregate(mut values: Vec<f64>, percentile: Option<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let count = values.len() as f64;
    let largest = *values.last()?;
    let Some(percentile) = percentile else { return Some(values.iter().sum::<f64>() / count) };
    let rank = (percentile * (count + 1.0)).max(1.0);
    match (values.get(rank as usize - 1), values.get(rank as usize)) {
        (Some(lower), Some(upper)) => Some(lower + rank.fract() * (upper - lower)),
        _ => Some(largest),
    }
}

fn judge(objective: &Objective, measure: Result<f64, String>, baseline: Option<f64>) -> ObjectiveResult {
    let value = measure.as_ref().ok().copied();
    let target = |criterion: &Criterion| Target {
        criterion: criterion.text.clone(),
        target: criterion.target(baseline),
        met: value.is_some_and(|value| criterion.is_met(value, baseline)),
    };
    let targets = |alternatives: &[Vec<Criterion>]| -> Vec<Vec<Target>> {
        alternatives.iter().map(|all| all.iter().map(target).collect()).collect()
    };
    let pass = targets(&objective.pass);
    let warning = targets(&objective.warning);
    let holds = |alternatives: &[Vec<Target>]| alternatives.iter().any(|all| all.iter().all(|target| target.met));
    let (result, points) = if pass.is_empty() {
        (None, 0.0)
    } else if holds(&pass) {
        (Some(Verdict::Pass), objective.weight)
    } else if holds(&warning) {
        (Some(Verdict::Warning), objective.weight / 2.0)
    } else {
        (Some(Verdict::Fail), 0.0)
    };
    ObjectiveResult {
        sli: objective.sli.clone(),
        display_name: objective.display_name.clone(),
        problem: measure.err(),
        weight: objective.weight,
        key: objective.is_key,
        value,
        baseline,
        result,
        points,
        pass,
        warning,
    }
}

/// Returns the score in percent, and the result. `pass` and `warning` are the least scores for those results.
fn total(objectives: &[ObjectiveResult], pass: f64, warning: Option<f64>) -> (f64, Verdict) {
    let scored = || objectives.iter().filter(|objective| objective.result.is_some());
    let mut points = 0.0;
    let mut max_points = 0.0;
    for objective in scored() {
        points += objective.points;
        max_points += objective.weight;
    }
    if objectives.iter().all(|objective| objective.value.is_none()) {
        return (0.0, Verdict::Fail);
    }
    if max_points == 0.0 {
        return (100.0, Verdict::Pass);
    }
    let score = 100.0 * (points / max_points);
    let has_failed_key_objective = scored().any(|objective| objective.key && objective.result == Some(Verdict::Fail));
    let lacks_evidence = scored().any(|objective| objective.value.is_none());
    let result = if has_failed_key_objective || lacks_evidence {
        Verdict::Fail
    } else if score >= pass {
        Verdict::Pass
    } else if warning.is_some_and(|warning| score >= warning) {
        Verdict::Warning
    } else {
        Verdict::Fail
    };
    (score, result)
}

#[cfg(test)]
mod tests {
    use Verdict::*;

    use super::*;

    /// Parses an objective in which `|` separates alternatives, and `&` separates criteria.
    fn objective(pass: &str, warning: &str) -> Objective {
        let read = |text: &str| {
            text.split('|')
                .filter(|all| !all.is_empty())
                .map(|all| all.split('&').map(|one| Criterion::parse(one).unwrap()).collect())
                .collect()
        };
        Objective { pass: read(pass), warning: read(warning), weight: 1.0, ..Objective::default() }
    }

    #[test]
    fn criteria_hold_as_in_keptns_worked_cases() {
        let tens = vec![10.0, 10.0];
        let median = Some(0.5);
        for (case, value, criteria, earlier, percentile, is_met) in [
            (1, 10.0, "<=+10%", &tens, None, true),
            (2, 11.01, "<=+10%", &tens, None, false),
            (3, 10.0, "<+0%", &tens, None, false),
            (4, 10.0, ">+0%", &tens, None, false),
            (5, 11.0, "=+1", &tens, None, true),
            (6, 9.0, "=-1", &tens, None, true),
            (7, 10.0, ">=-10%", &tens, median, true),
            (8, 10.0, "<=+10%", &tens, median, true),
            (9, 10.0, "<=10", &Vec::new(), None, true),
            (10, 10.0, "<=+10%&<=10.0", &tens, None, true),
            (11, 11.0, "<=+10%&<=10.0", &tens, None, false),
            (12, 10.0, "<=10.0|<=+10%", &tens, None, true),
            (13, 11.0, "<=10.0|<= +10 %", &tens, None, true),
            (14, 20.0, "<=10.0|<=+10%", &tens, None, false),
        ] {
            let judged = judge(&objective(criteria, ""), Ok(value), aggregate(earlier.clone(), percentile));
            assert_eq!(judged.result == Some(Pass), is_met, "A{case}");
        }
        assert!(["==1", "!=1", "<", "<NaN", "600"].iter().all(|text| Criterion::parse(text).is_err()));
    }

    #[test]
    fn percentiles_interpolate_as_keptns_do() {
        for (percentile, expected) in [(0.5, 5.0), (0.9, 9.8), (0.95, 10.0)] {
            let found = aggregate((0..=10).rev().map(f64::from).collect(), Some(percentile)).unwrap();
            assert!((found - expected).abs() < 1e-9, "{percentile}: {found}");
        }
    }

    #[test]
    fn objectives_score_as_in_keptns_worked_cases() {
        let usual = objective("<=15.0|<=+10%", "<=20.0|<=+15%");
        for (case, value, objective, baseline, result, points) in [
            ("B1, B3, B4", Some(10.0), &usual, Some(10.0), Some(Pass), 1.0),
            ("B2", Some(16.0), &usual, Some(10.0), Some(Warning), 0.5),
            ("B3, B4", Some(30.0), &objective("", ""), None, None, 0.0),
            ("B5", Some(1011.07), &objective("<=+20%&<500", ""), None, Some(Fail), 0.0),
            ("B6", Some(100.0), &objective("<=+20%", ""), None, Some(Pass), 1.0),
            ("B7", None, &usual, Some(5.0), Some(Fail), 0.0),
            ("B9, B10", None, &usual, Some(10.0), Some(Fail), 0.0),
            ("no data and no baseline", None, &usual, None, Some(Fail), 0.0),
        ] {
            let judged = judge(objective, value.ok_or_else(String::new), baseline);
            assert_eq!((judged.result, judged.points), (result, points), "{case}");
        }
        assert_eq!(total(&[], 90.0, None), (0.0, Fail), "B8");
    }

    fn scored(points: f64, result: Option<Verdict>) -> ObjectiveResult {
        ObjectiveResult { points, result, weight: 1.0, value: Some(1.0), ..ObjectiveResult::default() }
    }

    #[test]
    fn totals_are_as_in_keptns_worked_cases() {
        let good = scored(1.0, Some(Pass));
        let info = scored(0.0, None);
        for (case, objectives, score, result) in [
            (1, vec![good.clone()], 100.0, Pass),
            (2, vec![good.clone(), ObjectiveResult { key: true, ..scored(0.0, Some(Fail)) }], 50.0, Fail),
            (3, vec![good.clone(), scored(0.506, Some(Pass))], 75.3, Warning),
            (4, vec![good.clone(), scored(0.48, Some(Fail))], 74.0, Fail),
            (5, vec![info.clone(), info.clone()], 100.0, Pass),
            (6, vec![good, info], 100.0, Pass),
        ] {
            let found = total(&objectives, 90.0, Some(75.0));
            assert!((found.0 - score).abs() < 1e-9 && found.1 == result, "C{case}: {found:?}");
        }
    }

    #[test]
    fn weights_and_key_objectives_count_and_missing_data_fails() {
        let heavy = ObjectiveResult { weight: 19.0, ..scored(19.0, Some(Pass)) };
        let with = |other: ObjectiveResult, warning| total(&[heavy.clone(), other], 90.0, warning);
        assert_eq!(with(scored(0.0, Some(Fail)), None), (95.0, Pass));
        assert_eq!(with(ObjectiveResult { key: true, ..scored(0.0, Some(Fail)) }, Some(50.0)).1, Fail);
        assert_eq!(with(ObjectiveResult { value: None, ..scored(0.0, Some(Fail)) }, Some(50.0)).1, Fail);
        assert_eq!(with(ObjectiveResult { value: None, ..scored(0.0, Some(Fail)) }, None).1, Fail);
        assert_eq!(total(&[ObjectiveResult { value: None, ..scored(0.0, None) }], 90.0, None).1, Fail);
    }
}
