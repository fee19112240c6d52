//! Picks from the board's rows the approvals, holds and failures that need a person's attention.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Row;
use super::cells::{RunSummary, is_failing};

const MAX_ITEMS_PER_LIST: usize = 6;

/// Each list has the first six.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Attention {
    /// The longest waiting first.
    pub approvals: Vec<AttentionItem>,
    /// Each once, however many services it spans.
    pub holds: Vec<AttentionItem>,
    /// The rollbacks that wait for a merge, then what is broken now, and then the runs that failed.
    pub failures: Vec<AttentionItem>,
    /// With those that the lists leave out.
    pub total: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Matter")]
pub struct AttentionItem {
    pub stage: String,
    pub service: String,
    pub message: String,
    pub run: Option<RunSummary>,
    /// The hold's id.
    pub hold: Option<String>,
}

impl Attention {
    pub(super) fn of(rows: &[Row]) -> Self {
        let mut approvals = Vec::new();
        let mut holds = BTreeMap::new();
        let mut failures = Vec::new();
        for Row { service, cells } in rows {
            for (stage, cell) in cells.iter().filter(|(_, cell)| !cell.marks.is_empty()) {
                let item = |message: &str| AttentionItem {
                    stage: stage.clone(),
                    service: service.clone(),
                    message: message.to_owned(),
                    run: None,
                    hold: None,
                };
                let of_run = |run: &RunSummary| AttentionItem { run: Some(run.clone()), ..item(&run.message) };
                approvals.extend(cell.runs.iter().filter(|run| run.awaits_a_person() && !run.urgent).map(of_run));
                failures.extend(cell.runs.iter().filter(|run| run.urgent).map(of_run));
                for hold in cell.statuses().flat_map(|status| &status.holds) {
                    holds
                        .entry(&hold.id)
                        .or_insert_with(|| AttentionItem { hold: Some(hold.id.clone()), ..item(&hold.reason) });
                }
                failures
                    .extend(cell.statuses().filter(|status| is_failing(status)).map(|status| item(&status.message)));
                failures.extend(cell.failed_run.iter().map(of_run));
            }
        }
        approvals.sort_by_key(|item| item.run.as_ref().map(|run| run.since));
        failures.sort_by_key(|item| {
            let is_urgent = item.run.as_ref().is_some_and(|run| run.urgent);
            (!is_urgent, item.run.as_ref().map(|run| std::cmp::Reverse(run.since)))
        });
        let total = approvals.len() + holds.len() + failures.len();
        approvals.truncate(MAX_ITEMS_PER_LIST);
        failures.truncate(MAX_ITEMS_PER_LIST);
        Self { approvals, holds: holds.into_values().take(MAX_ITEMS_PER_LIST).collect(), failures, total }
    }
}
