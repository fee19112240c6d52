//! Plots one objective over the versions that were evaluated in a stage, against its targets.

use serde::Serialize;

use towpath_delivery::history::{Evaluation, ObjectiveResult, Run, Target, Verdict};

const LEFT: f64 = 52.0;
const RIGHT: f64 = 392.0;
const TOP: f64 = 16.0;
const BOTTOM: f64 = 112.0;

#[derive(Serialize)]
pub struct Chart<'a> {
    left: f64,
    right: f64,
    points: Vec<Point<'a>>,
    targets: Vec<Level<'a>>,
    /// The lowest and the highest value on the vertical axis.
    range: [Level<'a>; 2],
}

#[derive(Serialize)]
struct Point<'a> {
    run: &'a str,
    version: &'a str,
    value: f64,
    result: Option<Verdict>,
    x: f64,
    y: f64,
}

#[derive(Serialize)]
struct Level<'a> {
    /// This is `pass` or `warning` for a target, and empty for an end of the axis.
    kind: &'a str,
    value: f64,
    y: f64,
}

impl<'a> Chart<'a> {
    /// `series` is oldest first, and ends with the evaluation that `objective` is from.
    pub fn of(objective: &ObjectiveResult, series: &[(&'a Run, &'a Evaluation)]) -> Self {
        let measure = |(run, evaluation): &(&'a Run, &'a Evaluation)| {
            let found = evaluation.objectives.iter().find(|found| found.sli == objective.sli)?;
            Some((*run, found.value?, found.result))
        };
        let measured: Vec<_> = series.iter().filter_map(measure).collect();
        let limits = |kind, criteria: &[Vec<Target>]| -> Vec<(&str, f64)> {
            criteria.iter().flatten().filter_map(|target| Some((kind, target.target?))).collect()
        };
        let targets = [limits("pass", &objective.pass), limits("warning", &objective.warning)].concat();
        let values = || measured.iter().map(|(_, value, _)| *value).chain(targets.iter().map(|(_, value)| *value));
        let least = values().fold(0.0, f64::min);
        let greatest = values().fold(0.0, f64::max);
        let greatest = if greatest > least { greatest } else { least + 1.0 };
        let height = |value: f64| (BOTTOM - (value - least) / (greatest - least) * (BOTTOM - TOP)).round();
        let level = |(kind, value)| Level { kind, value, y: height(value) };
        let step = (RIGHT - LEFT) / measured.len().max(1) as f64;
        let point = |(index, (run, value, result)): (usize, &(&'a Run, f64, Option<Verdict>))| Point {
            run: &run.id,
            version: &run.version,
            value: *value,
            result: *result,
            x: (LEFT + step * (index as f64 + 0.5)).round(),
            y: height(*value),
        };
        Self {
            left: LEFT,
            right: RIGHT,
            points: measured.iter().enumerate().map(point).collect(),
            targets: targets.iter().copied().map(level).collect(),
            range: [("", least), ("", greatest)].map(level),
        }
    }
}
