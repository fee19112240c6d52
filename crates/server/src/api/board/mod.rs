//! The board, which shows every service in every stage, a page at a time, and what needs a person's attention.

mod attention;
mod cells;

use std::collections::BTreeMap;

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use attention::Attention;
pub use cells::{Cell, Mark};

use super::records::{DEFAULT_PAGE_LENGTH, page_length};
use super::{Answer, Api, Caller, Operation, Permission, Route, Target};
use cells::{BoardData, Grid};
use towpath_core::problem::Problem;
use towpath_delivery::history::RunFilter;
use towpath_io::threads::blocking;
use towpath_kube::Suspension;

const MAX_OPEN_RUNS: u32 = 5000;
/// Failed runs and repairs are looked for among this many of the newest runs and events.
const MAX_RECENT: u32 = 200;

/// Show services against stages. Those that need a person come first, and the rest by name.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetBoard {
    pub project: String,
    /// A part of a service's name or version.
    pub search: Option<String>,
    /// Exactly this service. Empty for the stages' own objects.
    pub service: Option<String>,
    pub stage: Option<String>,
    /// Only the services that have this mark.
    pub only: Option<Mark>,
    /// From 1. One past the end gives the last.
    pub page: Option<usize>,
    /// By default 50, and at most 500.
    pub limit: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Board {
    /// The shipyard's, and then previews, and those that were removed and still have something running.
    pub stages: Vec<StageTally>,
    pub attention: Attention,
    pub suspensions: Vec<Suspension>,
    pub rows: Vec<Row>,
    /// The rows on all pages.
    pub total: usize,
    /// How many rows each value of `only` would leave.
    pub marks: BTreeMap<Mark, usize>,
    pub page: usize,
    pub pages: usize,
    /// Why some of this may be missing or old.
    pub problems: Vec<Problem>,
}

/// Of the whole stage, whatever is searched for.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct StageTally {
    pub name: String,
    pub removed: bool,
    pub preview: bool,
    pub services: usize,
    pub marks: BTreeMap<Mark, usize>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Row {
    /// Empty for the stages' own objects, which are listed only while something is the matter with them.
    pub service: String,
    /// By stage.
    pub cells: BTreeMap<String, Cell>,
}

impl Row {
    fn is_urgent(&self) -> bool {
        self.cells.values().flat_map(|cell| &cell.runs).any(|run| run.urgent)
    }

    fn marks(&self) -> std::collections::BTreeSet<Mark> {
        self.cells.values().flat_map(|cell| cell.marks.iter().copied()).collect()
    }
}

impl Operation for GetBoard {
    type Output = Board;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/board", Permission::View).checking_stages()
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Board> {
        let project = api.project(&self.project).await?;
        let history = api.history(&self.project).await?;
        page_length(self.limit, "page")?;
        let any = RunFilter { service: self.service.clone(), ..RunFilter::default() };
        let open = RunFilter { only_open: true, ..any.clone() };
        let past = async {
            tokio::try_join!(
                history.runs(&open, None, MAX_OPEN_RUNS),
                history.runs(&any, None, MAX_RECENT),
                history.events_before(None, MAX_RECENT)
            )
        };
        let (statuses, past) = tokio::join!(api.delivery.statuses.read(), past);
        let mut problems = Vec::new();
        if let Err(problem) = &past {
            problems.push(problem.clone().about("runs are not shown"));
        }
        if !statuses.is_current {
            let problem = Problem::warning("this server is not watching its cluster, so these states may be old");
            problems.push(problem.hint("see its /readyz and its log"));
        }
        let (mut open, mut recent, events) = past.unwrap_or_default();
        caller.conceal_runs(&mut open);
        caller.conceal_runs(&mut recent);
        let data = BoardData { statuses, open, recent, events, now: chrono::Utc::now() };
        let board = blocking(move || {
            let stages: Vec<&str> = project.stages.iter().map(|stage| stage.name.as_str()).collect();
            let grid = cells::grid(&project, &data, &caller);
            let mut board = self.select(&stages, grid);
            for stage in board.stages.iter_mut().filter(|stage| data.statuses.previews.contains(&stage.name)) {
                stage.removed = false;
                stage.preview = true;
            }
            Board { suspensions: data.statuses.suspensions, problems, ..board }
        });
        Ok(board.await?)
    }
}

impl GetBoard {
    fn select(&self, stages: &[&str], grid: Grid) -> Board {
        let stages = tally(stages, &grid);
        let search = self.search.as_deref().unwrap_or("").trim().to_lowercase();
        let mut rows: Vec<Row> = grid.into_iter().filter_map(|row| self.filter_row(row, &search)).collect();
        let attention = Attention::of(&rows);
        let mut marks = BTreeMap::new();
        for mark in rows.iter().flat_map(Row::marks) {
            *marks.entry(mark).or_default() += 1;
        }
        rows.retain(|row| self.only.is_none_or(|mark| row.marks().contains(&mark)));
        rows.sort_by_cached_key(|row| (!row.is_urgent(), !row.marks().iter().any(|mark| mark.needs_a_person())));
        let total = rows.len();
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_LENGTH) as usize;
        let pages = total.div_ceil(limit).max(1);
        let page = self.page.unwrap_or(1).clamp(1, pages);
        let rows = rows.into_iter().skip((page - 1) * limit).take(limit).collect();
        Board { stages, attention, rows, total, marks, page, pages, suspensions: Vec::new(), problems: Vec::new() }
    }

    fn filter_row(&self, (service, mut cells): (String, BTreeMap<String, Cell>), search: &str) -> Option<Row> {
        cells.retain(|stage, _| self.stage.as_ref().is_none_or(|wanted| wanted == stage));
        let is_wanted = match &self.service {
            Some(wanted) => *wanted == service,
            None if service.is_empty() => cells.values().any(|cell| !cell.marks.is_empty()),
            None => self.stage.is_none() || !cells.is_empty(),
        };
        let mut words = cells.values().flat_map(Cell::versions).chain([service.as_str()]);
        let is_found = search.is_empty() || words.any(|word| word.to_lowercase().contains(search));
        drop(words);
        if is_wanted && is_found { Some(Row { service, cells }) } else { None }
    }
}

fn tally(declared: &[&str], grid: &Grid) -> Vec<StageTally> {
    let blank = |name: &str, removed| StageTally { name: name.to_owned(), removed, ..StageTally::default() };
    let mut tallies: Vec<StageTally> = declared.iter().map(|name| blank(name, false)).collect();
    for (service, cells) in grid {
        for (stage, cell) in cells.iter().filter(|(stage, _)| !stage.is_empty()) {
            let index = tallies.iter().position(|tally| tally.name == *stage).unwrap_or_else(|| {
                tallies.push(blank(stage, true));
                tallies.len() - 1
            });
            tallies[index].services += usize::from(!service.is_empty() && cell.status.is_some());
            for mark in &cell.marks {
                // A stage's own objects are not a service, so they are not counted among the suspended services.
                if service.is_empty() && *mark == Mark::Suspended {
                    continue;
                }
                *tallies[index].marks.entry(*mark).or_default() += 1;
            }
        }
    }
    tallies
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Selects from 120 services in `dev`, of which `app-119` fails and `app-007` is also in the removed stage `old`.
    fn board(query: GetBoard) -> Board {
        let name = |number| format!("app-{number:03}");
        let mut grid: Grid = (0..120).map(|number| (name(number), [("dev".into(), Cell::default())].into())).collect();
        grid.get_mut("app-119").unwrap().get_mut("dev").unwrap().marks.push(Mark::Failing);
        grid.get_mut("app-007").unwrap().insert("old".into(), Cell::default());
        query.select(&["dev"], grid)
    }

    fn names(board: &Board) -> Vec<&str> {
        board.rows.iter().map(|row| row.service.as_str()).collect()
    }

    #[test]
    fn trouble_comes_first_and_a_page_past_the_end_is_the_last() {
        let first = board(GetBoard::default());
        assert_eq!((&names(&first)[..2], first.rows.len(), first.pages), (&["app-119", "app-000"][..], 50, 3));
        let last = board(GetBoard { page: Some(usize::MAX), ..GetBoard::default() });
        assert_eq!((last.page, last.rows.len(), last.total), (3, 20, 120));
    }

    #[test]
    fn a_stage_counts_its_own_objects_as_held_but_not_as_suspended() {
        let row = |service: &str, marks: Vec<Mark>| {
            (service.to_owned(), BTreeMap::from([("dev".to_owned(), Cell { marks, ..Cell::default() })]))
        };
        let grid = Grid::from([row("", vec![Mark::Held, Mark::Suspended]), row("web", vec![Mark::Suspended])]);
        assert_eq!(tally(&["dev"], &grid)[0].marks, BTreeMap::from([(Mark::Held, 1), (Mark::Suspended, 1)]));
    }

    #[test]
    fn filters_narrow_the_rows_and_leave_the_stages() {
        assert_eq!(names(&board(GetBoard { only: Some(Mark::Failing), ..GetBoard::default() })), ["app-119"]);
        assert_eq!(board(GetBoard { search: Some(" APP-01".into()), ..GetBoard::default() }).total, 10);
        let old = board(GetBoard { stage: Some("old".into()), ..GetBoard::default() });
        assert_eq!(names(&old), ["app-007"]);
        assert_eq!(old.stages.iter().map(|stage| stage.removed).collect::<Vec<_>>(), [false, true]);
    }
}
