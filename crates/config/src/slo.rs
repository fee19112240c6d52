//! Reads a service's objectives from Keptn's `slo.yaml`, and their queries from `prometheus/sli.yaml`, through the
//! layers.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::folders::layers;
use super::view::{View, child};
use super::{Criterion, SourceFile};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::wording::suggest;
use towpath_core::yaml::{File, Node, UnknownKeys};
use towpath_git::Snapshot;

/// These indicators need no query, since Keptn had one for each.
const BUILT_IN_INDICATORS: [&str; 5] =
    ["throughput", "error_rate", "response_time_p50", "response_time_p90", "response_time_p95"];

#[derive(Clone, Debug, Default)]
pub struct Slo {
    pub filter: BTreeMap<String, String>,
    pub comparison: Comparison,
    pub objectives: Vec<Objective>,
    /// This and `warning` are the lowest total scores for those results, in percent.
    pub pass: f64,
    pub warning: Option<f64>,
    /// This maps each indicator's name to its query.
    pub indicators: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct Objective {
    pub sli: String,
    pub display_name: Option<String>,
    /// The objective passes if all criteria of any one alternative hold. With no alternatives, it only informs.
    pub pass: Vec<Vec<Criterion>>,
    pub warning: Vec<Vec<Criterion>>,
    pub weight: f64,
    pub is_key: bool,
}

/// Which earlier evaluations make the baseline, and how.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub count: usize,
    pub takes_warnings: bool,
    pub takes_failures: bool,
    /// The baseline is this percentile of the earlier values, or their average if it is `None`.
    pub percentile: Option<f64>,
}

impl Default for Comparison {
    fn default() -> Self {
        Self { count: 1, takes_warnings: true, takes_failures: false, percentile: None }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SloFile {
    #[serde(rename = "spec_version")]
    _version: Option<String>,
    filter: BTreeMap<String, String>,
    comparison: Option<ComparisonSettings>,
    objectives: Vec<Option<ObjectiveSettings>>,
    total_score: TotalScore,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ComparisonSettings {
    compare_with: String,
    number_of_comparison_results: Option<String>,
    include_result_with_score: String,
    aggregate_function: String,
}

#[derive(Deserialize)]
struct ObjectiveSettings {
    sli: String,
    #[serde(rename = "displayName")]
    display_name: Option<String>,
    #[serde(default)]
    pass: Vec<Option<Criteria>>,
    #[serde(default)]
    warning: Vec<Option<Criteria>>,
    weight: Option<String>,
    #[serde(default)]
    key_sli: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Criteria {
    criteria: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TotalScore {
    pass: Option<String>,
    warning: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SliFile {
    #[serde(rename = "spec_version")]
    _version: Option<String>,
    indicators: BTreeMap<String, String>,
}

impl Slo {
    /// Returns the objectives of the service at `commit` in its stage. It returns `None` if there are none, or if
    /// `problems` has an error.
    pub fn find(
        snapshot: &Snapshot,
        id: &ServiceId,
        commit: Option<&str>,
        problems: &mut Vec<Problem>,
    ) -> Option<Self> {
        let view = View::of_service(snapshot, &id.service, commit);
        let mut strongest = None;
        let mut indicators = BTreeMap::new();
        for layer in layers(id) {
            strongest = view.yaml_file(&layer, "slo").transpose().or(strongest);
            let queries = view.yaml_file(&child(&layer, "prometheus"), "sli").transpose();
            if let Some((_, _, file)) = read::<SliFile>(queries, problems) {
                indicators.extend(file.indicators);
            }
        }
        let (file, root, settings) = read::<SloFile>(strongest, problems)?;
        let mut reader = Reader { file: &file, problems };
        let slo = reader.slo(settings, &root, indicators);
        (!problems.iter().any(Problem::is_error)).then_some(slo)
    }
}

fn read<T: DeserializeOwned>(
    found: Option<Result<SourceFile>>,
    problems: &mut Vec<Problem>,
) -> Option<(File, Node, T)> {
    let file = found?.and_then(|source| source.text()).map_err(|problem| problems.push(problem)).ok()?;
    let root = file.lenient_document(problems).map_err(|problem| problems.push(problem)).ok()??;
    let value = file.read(&root, UnknownKeys::Warn, problems)?;
    Some((file, root, value))
}

struct Reader<'a> {
    file: &'a File,
    problems: &'a mut Vec<Problem>,
}

impl Reader<'_> {
    fn report(&mut self, problem: Problem, node: &Node) {
        if self.problems.len() < 100 {
            self.problems.push(problem.at(self.file.locate(node)));
        }
    }

    fn number(&mut self, text: Option<&str>, node: &Node) -> Option<f64> {
        let text = text?;
        match text.trim().trim_end_matches('%').trim().parse::<f64>() {
            Ok(number) if (0.0..=super::criterion::MAX_NUMBER).contains(&number) => Some(number),
            _ => {
                self.report(Problem::new(format!("`{text}` is not a number")).hint("write one of 0 or more"), node);
                None
            }
        }
    }

    fn slo(&mut self, settings: SloFile, root: &Node, indicators: BTreeMap<String, String>) -> Slo {
        let total = root.closest(&["total_score"]);
        if settings.total_score.pass.is_none() && !settings.objectives.is_empty() {
            self.report(
                Problem::new("`total_score.pass` is missing").hint("add the least score that passes, such as 90%"),
                total,
            );
        }
        let mut objectives = Vec::new();
        for (objective, node) in settings.objectives.into_iter().zip(root.list("objectives")) {
            let Some(objective) = objective else { continue };
            if !indicators.contains_key(&objective.sli) && !BUILT_IN_INDICATORS.contains(&objective.sli.as_str()) {
                let known = suggest(&objective.sli, indicators.keys().map(String::as_str), "indicators");
                let problem =
                    Problem::warning(format!("nothing defines the indicator `{}`, so it has no data", objective.sli));
                self.report(problem.hint(format!("add its query to prometheus/sli.yaml; {known}")), node);
            }
            objectives.push(Objective {
                pass: self.alternatives(objective.pass, node.closest(&["pass"]), Severity::Error),
                warning: self.alternatives(objective.warning, node.closest(&["warning"]), Severity::Warning),
                weight: self
                    .number(objective.weight.as_deref(), node.closest(&["weight"]))
                    .filter(|weight| *weight > 0.0)
                    .unwrap_or(1.0),
                sli: objective.sli,
                display_name: objective.display_name.filter(|name| !name.is_empty()),
                is_key: objective.key_sli,
            });
        }
        if objectives.is_empty() {
            self.report(
                Problem::warning("there are no objectives, so every evaluation fails")
                    .hint("add one, or empty the file"),
                root,
            );
        }
        Slo {
            filter: settings.filter,
            comparison: settings
                .comparison
                .map(|found| self.comparison(&found, root.closest(&["comparison"])))
                .unwrap_or_default(),
            pass: self.number(settings.total_score.pass.as_deref(), total.closest(&["pass"])).unwrap_or(100.0),
            warning: self.number(
                settings.total_score.warning.as_deref().filter(|text| !text.is_empty()),
                total.closest(&["warning"]),
            ),
            objectives,
            indicators,
        }
    }

    /// An alternative with a malformed criterion is never met, so it is left out.
    fn alternatives(&mut self, listed: Vec<Option<Criteria>>, node: &Node, severity: Severity) -> Vec<Vec<Criterion>> {
        let mut alternatives = Vec::new();
        for (Criteria { criteria }, node) in listed.into_iter().map(Option::unwrap_or_default).zip(node.items()) {
            let empty = || {
                Problem::warning("this entry has no `criteria`, so it is left out")
                    .hint("list one, such as \"<600\", or remove the entry")
            };
            match criteria.iter().map(|text| Criterion::parse(text)).collect::<Result<Vec<_>>>() {
                Ok(criteria) if criteria.is_empty() => self.report(empty(), node),
                Ok(criteria) => alternatives.push(criteria),
                Err(problem) => self.report(Problem { severity, ..problem }, node.closest(&["criteria"])),
            }
        }
        alternatives
    }

    fn comparison(&mut self, settings: &ComparisonSettings, node: &Node) -> Comparison {
        let number = self
            .number(settings.number_of_comparison_results.as_deref(), node.closest(&["number_of_comparison_results"]));
        let percentile = match settings.aggregate_function.as_str() {
            "" | "avg" => None,
            "p50" => Some(0.5),
            "p90" => Some(0.9),
            "p95" => Some(0.95),
            other => {
                let problem =
                    Problem::new(format!("`{other}` is not an aggregate function")).hint("write avg, p50, p90 or p95");
                self.report(problem, node.closest(&["aggregate_function"]));
                None
            }
        };
        let included = settings.include_result_with_score.to_lowercase();
        Comparison {
            count: match settings.compare_with.as_str() {
                "single_result" => 1,
                "several_results" => {
                    number.filter(|number| *number >= 1.0).map_or(3, |number| number.min(100.0) as usize)
                }
                _ => 3,
            },
            takes_warnings: included != "pass",
            // Keptn counts failed evaluations by default, which lets a regression pass at its second try.
            takes_failures: included == "all",
            percentile,
        }
    }
}
