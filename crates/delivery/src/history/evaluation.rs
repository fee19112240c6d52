//! The result of judging a version against its objectives.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Time, Verdict};
use towpath_core::wording::figure;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Evaluation {
    pub start: Time,
    pub end: Time,
    pub result: Verdict,
    /// In percent, as are the two least scores.
    pub score: f64,
    pub pass_score: f64,
    pub warning_score: Option<f64>,
    pub objectives: Vec<ObjectiveResult>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectiveResult {
    pub sli: String,
    pub display_name: Option<String>,
    pub value: Option<f64>,
    /// Why there is no value.
    pub problem: Option<String>,
    /// What earlier evaluations measured.
    pub baseline: Option<f64>,
    /// Absent for an objective that only informs.
    pub result: Option<Verdict>,
    pub points: f64,
    pub weight: f64,
    pub key: bool,
    /// Alternatives, each of criteria that must all hold.
    pub pass: Vec<Vec<Target>>,
    pub warning: Vec<Vec<Target>>,
}

impl ObjectiveResult {
    pub fn title(&self) -> &str {
        self.display_name.as_deref().unwrap_or(&self.sli)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Target {
    pub criterion: String,
    /// Absent for a relative criterion with no baseline, which holds.
    pub target: Option<f64>,
    pub met: bool,
}

impl Target {
    /// Describes criteria, as in `<600 and <=+10% (550) or <100`. A relative criterion is followed by its target.
    /// Returns `None` if there are no criteria.
    pub fn describe(alternatives: &[Vec<Self>]) -> Option<String> {
        let one = |Self { criterion, target, .. }: &Self| match target {
            Some(target) if criterion.contains(['+', '-', '%']) => format!("{criterion} ({})", figure(*target)),
            _ => criterion.clone(),
        };
        let all_of = |targets: &Vec<Self>| targets.iter().map(one).collect::<Vec<_>>().join(" and ");
        if alternatives.is_empty() {
            return None;
        }
        Some(alternatives.iter().map(all_of).collect::<Vec<_>>().join(" or "))
    }
}
