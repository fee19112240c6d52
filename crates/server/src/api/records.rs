//! The history: runs and events, a page at a time.

use futures::{Stream, stream};
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route};
use towpath_core::problem::Problem;
use towpath_delivery::history::{Event, Run, RunFilter};

pub const LONGEST_PAGE: u32 = 500;
pub(super) const USUAL_PAGE: u32 = 50;
pub const STREAM_PATH: &str = "/api/v1/projects/{project}/events/stream";

/// `next_by` is the field that asks for another page.
pub(super) fn page_length(limit: Option<u32>, next_by: &str) -> Answer<u32> {
    match limit.unwrap_or(USUAL_PAGE) {
        length @ 1..=LONGEST_PAGE => Ok(length),
        _ => {
            let problem = Problem::new(format!("a page holds 1 to {LONGEST_PAGE}"));
            Err(problem.hint(format!("ask for the rest with `{next_by}`")).into())
        }
    }
}

/// Fetches one more than the page holds, to know whether another follows.
pub(super) async fn page<T>(
    limit: Option<u32>,
    fetch: impl AsyncFnOnce(u32) -> towpath_core::problem::Result<Vec<T>>,
    number: fn(&T) -> i64,
) -> Answer<(Vec<T>, Option<i64>)> {
    let limit = page_length(limit, "before")?;
    let mut items = fetch(limit + 1).await?;
    let has_more = items.len() > limit as usize;
    items.truncate(limit as usize);
    let next = items.last().filter(|_| has_more).map(number);
    Ok((items, next))
}

/// List runs, newest first, those of removed stages too.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListRuns {
    pub project: String,
    pub context: Option<String>,
    pub stage: Option<String>,
    pub service: Option<String>,
    pub version: Option<String>,
    /// Only those that have not ended.
    #[serde(default)]
    pub open: bool,
    /// The `next` of the page before.
    pub before: Option<i64>,
    /// By default 50, and at most 500.
    pub limit: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Runs {
    pub runs: Vec<Run>,
    /// Absent on the last page.
    pub next: Option<i64>,
}

impl Operation for ListRuns {
    type Output = Runs;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/runs", Permission::View).checking_stages()
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Runs> {
        let Self { project, context, stage, service, version, open, before, limit } = self;
        let (history, filter) =
            (api.history(&project).await?, RunFilter { id: None, context, stage, service, version, only_open: open });
        let (mut runs, next) =
            page(limit, async move |limit| history.runs(&filter, before, limit).await, |run| run.number).await?;
        caller.conceal_runs(&mut runs);
        Ok(Runs { runs, next })
    }
}

/// Show one run, with its tasks and their evaluations.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetRun {
    pub project: String,
    pub id: String,
}

impl Operation for GetRun {
    type Output = Run;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/runs/{id}", Permission::View)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Run> {
        let unknown = Problem::new(format!("there is no run `{:.100}`", self.id)).hint("`towpath history` lists them");
        let filter = RunFilter { id: Some(self.id), ..RunFilter::default() };
        let mut runs = api.history(&self.project).await?.runs(&filter, None, 1).await?;
        caller.conceal_runs(&mut runs);
        runs.pop().ok_or_else(|| Refusal::new(404, unknown))
    }
}

/// List events, newest first.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListEvents {
    pub project: String,
    /// The `next` of the page before.
    pub before: Option<i64>,
    /// By default 50, and at most 500.
    pub limit: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Events {
    pub events: Vec<Event>,
    /// Absent on the last page.
    pub next: Option<i64>,
}

impl Operation for ListEvents {
    type Output = Events;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/events", Permission::View)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Events> {
        let (history, before) = (api.history(&self.project).await?, self.before);
        let (mut events, next) =
            page(self.limit, async move |limit| history.events_before(before, limit).await, |event| event.number)
                .await?;
        events.iter_mut().for_each(|event| caller.conceal_event(event));
        Ok(Events { events, next })
    }
}

impl Api {
    /// Pages of the events after the one with this number, or else from now on. It ends if the database fails.
    pub async fn follow_events(
        &self,
        project: &str,
        after: Option<i64>,
    ) -> Answer<impl Stream<Item = Vec<Event>> + use<>> {
        let (history, news) = (self.history(project).await?, self.delivery.news.subscribe());
        let after = match after {
            Some(after) => after,
            None => history.events_before(None, 1).await?.first().map_or(0, |event| event.number),
        };
        let pages = stream::unfold((history, news, after), async |(history, mut news, after)| {
            loop {
                let events = history.events_after(after, LONGEST_PAGE).await.ok()?;
                match events.last().map(|event| event.number) {
                    Some(last) => return Some((events, (history, news, last))),
                    // Another replica may be the one that stores them.
                    None => tokio::time::timeout(std::time::Duration::from_secs(1), news.changed())
                        .await
                        .unwrap_or(Ok(()))
                        .ok()?,
                }
            }
        });
        Ok(pages)
    }
}
