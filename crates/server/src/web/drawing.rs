//! Lays the stages out from left to right, with an arrow for each trigger that leads from one to another.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::api::outline::StageOutline;

const WIDTH: usize = 232;
const HEIGHT: usize = 92;
const GUTTER: usize = 56;
const ROW_GAP: usize = 16;
/// The margin leaves room for a focus ring.
const MARGIN: usize = 4;
/// An arrow that goes around the stages keeps this distance from its stage, and from the arrow before it.
const DETOUR: usize = 14;

#[derive(Serialize)]
pub struct Drawing<'a> {
    left: isize,
    width: usize,
    height: usize,
    boxes: Vec<StageBox<'a>>,
    arrows: Vec<Arrow<'a>>,
}

#[derive(Serialize)]
struct StageBox<'a> {
    stage: &'a StageOutline,
    x: usize,
    y: usize,
    width: usize,
    height: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Arrow<'a> {
    from: &'a str,
    to: &'a str,
    on_failure: bool,
    path: String,
}

/// Maps each arrow, as the indices of its two stages, to whether only a failure triggers it.
type Edges = BTreeMap<(usize, usize), bool>;

fn edges(stages: &[StageOutline]) -> Edges {
    let mut edges = Edges::new();
    for (to, stage) in stages.iter().enumerate() {
        for trigger in stage.sequences.iter().flat_map(|sequence| &sequence.triggers) {
            if let Some(from) = stages.iter().position(|stage| stage.name == trigger.stage).filter(|from| *from != to) {
                *edges.entry((from, to)).or_insert(true) &= trigger.on_failure;
            }
        }
    }
    edges
}

/// Puts each stage one column to the right of all that lead to it. A cycle is broken at its first stage in the shipyard.
fn columns(count: usize, edges: &Edges) -> Vec<usize> {
    let mut sources = vec![Vec::new(); count];
    for (from, to) in edges.keys() {
        sources[*to].push(*from);
    }
    let mut columns: Vec<Option<usize>> = vec![None; count];
    for _ in 0..count {
        let mut open = (0..count).filter(|stage| columns[*stage].is_none());
        let ready = open.clone().find(|stage| sources[*stage].iter().all(|from| columns[*from].is_some()));
        let Some(stage) = ready.or_else(|| open.next()) else { break };
        columns[stage] = Some(sources[stage].iter().filter_map(|from| Some(columns[*from]? + 1)).max().unwrap_or(0));
    }
    columns.into_iter().flatten().collect()
}

/// Each column is centred beside the tallest.
fn boxes<'a>(stages: &'a [StageOutline], columns: &[usize]) -> Vec<StageBox<'a>> {
    let rows_in = |column: usize, among: &[usize]| among.iter().filter(|other| **other == column).count();
    let tallest = columns.iter().map(|column| rows_in(*column, columns)).max().unwrap_or(1);
    let place = |(index, (stage, column)): (usize, (&'a StageOutline, &usize))| {
        let half_rows = 2 * rows_in(*column, &columns[..index]) + tallest - rows_in(*column, columns);
        let x = MARGIN + column * (WIDTH + GUTTER);
        let y = MARGIN + half_rows * (HEIGHT + ROW_GAP) / 2;
        StageBox { stage, x, y, width: WIDTH, height: HEIGHT }
    };
    stages.iter().zip(columns).enumerate().map(place).collect()
}

/// The area that the drawing covers so far.
struct Extent {
    left: isize,
    right: usize,
    bottom: usize,
}

impl Extent {
    fn of(boxes: &[StageBox]) -> Self {
        let right = boxes.iter().map(|found| found.x + WIDTH).max().unwrap_or(0);
        let bottom = boxes.iter().map(|found| found.y).max().unwrap_or(MARGIN) + HEIGHT;
        Self { left: 0, right, bottom }
    }

    /// Returns the SVG path of an arrow, which stops 2 pixels short of `end` to leave room for its tip.
    fn route(&mut self, start: &StageBox, end: &StageBox) -> String {
        let x1 = start.x + WIDTH;
        let y1 = start.y + HEIGHT / 2;
        let x2 = end.x;
        let y2 = end.y + HEIGHT / 2;
        if x2 == x1 + GUTTER {
            let middle = x1 + GUTTER / 2 - 5;
            let bend_ends = x2 - 10;
            return format!("M{x1} {y1}C{middle} {y1} {middle} {y2} {bend_ends} {y2}h8");
        }
        // The arrow goes around below the stages, so that it crosses none of them.
        let before = x2 as isize - 20;
        let below = self.bottom + DETOUR;
        *self = Self { left: self.left.min(before - 2), right: self.right.max(x1 + DETOUR), bottom: below };
        format!("M{x1} {y1}h{DETOUR}V{below}H{before}V{y2}h18")
    }
}

impl<'a> Drawing<'a> {
    pub fn of(stages: &'a [StageOutline]) -> Self {
        let edges = edges(stages);
        // With no triggers, one row reads better than one column.
        let columns: Vec<usize> =
            if edges.is_empty() { (0..stages.len()).collect() } else { columns(stages.len(), &edges) };
        let boxes = boxes(stages, &columns);
        let mut extent = Extent::of(&boxes);
        let mut arrows = Vec::new();
        for ((from, to), on_failure) in edges {
            let path = extent.route(&boxes[from], &boxes[to]);
            arrows.push(Arrow { from: &stages[from].name, to: &stages[to].name, on_failure, path });
        }
        let Extent { left, right, bottom } = extent;
        Self { left, width: right + MARGIN + left.unsigned_abs(), height: bottom + MARGIN, boxes, arrows }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_is_right_of_all_that_lead_to_it_and_a_circle_is_broken() {
        let of = |count, edges: &[(usize, usize)]| columns(count, &edges.iter().map(|edge| (*edge, false)).collect());
        assert_eq!(of(4, &[(0, 1), (0, 2), (1, 3), (2, 3), (0, 3)]), [0, 1, 1, 2]);
        assert_eq!(of(2, &[(1, 0)]), [1, 0]);
        assert_eq!(of(3, &[(0, 1), (1, 2), (2, 0)]), [0, 1, 2]);
    }
}
