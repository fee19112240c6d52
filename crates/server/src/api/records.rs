//! The operations that read runs and events from the history, a page at a time.

use std::time::Duration;

use futures::{Stream, stream};
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_core::problem::Problem;
use towpath_delivery::history::{Event, Run, RunFilter};

pub const MAX_PAGE_LENGTH: u32 = 500;
pub(super) const DEFAULT_PAGE_LENGTH: u32 = 50;
const EVENT_POLL_INTERVAL: Duration = Duration::from_secs(1);
pub const STREAM_PATH: &str = "/api/v1/projects/{project}/events/stream";

/// Checks a requested page length. `next_by` names the field that requests another page, for the refusal's hint.
pub(super) fn page_length(limit: Option<u32>, next_by: &str) -> Answer<u32> {
    match limit.unwrap_or(DEFAULT_PAGE_LENGTH) {
        length @ 1..=MAX_PAGE_LENGTH => Ok(length),
        _ => {
            let problem = Problem::new(format!("a page holds 1 to {MAX_PAGE_LENGTH}"));
            Err(problem.hint(format!("ask for the rest with `{next_by}`")).into())
        }
    }
}

/// Returns a page and the cursor of the next page. It fetches one item too many, to learn whether a next page exists.
pub(super) async fn page<T>(
    limit: Option<u32>,
    fetch: impl AsyncFnOnce(u32) -> towpath_core::problem::Result<Vec<T>>,
    number: fn(&T) -> i64,
) -> Answer<(Vec<T>, Option<i64>)> {
    let limit = page_length(limit, "before")?;
    let mut items = fetch(limit + 1).await?;
    let has_more = items.len() > limit as usize;
    items.truncate(limit as usize);
    let next = if has_more { items.last().map(number) } else { None };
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

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Runs> {
        let Self { project, context, stage, service, version, open, before, limit } = self;
        let history = api.history(&project).await?;
        let filter = RunFilter { id: None, context, stage, service, version, only_open: open };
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

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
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

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Events> {
        let history = api.history(&self.project).await?;
        let before = self.before;
        let (mut events, next) =
            page(self.limit, async move |limit| history.events_before(before, limit).await, |event| event.number)
                .await?;
        for event in &mut events {
            caller.conceal_event(event);
        }
        Ok(Events { events, next })
    }
}

impl Api {
    /// Streams pages of the events after number `after`, or else from now on. The stream ends if the database fails.
    pub async fn follow_events(
        &self,
        project: &str,
        after: Option<i64>,
    ) -> Answer<impl Stream<Item = Vec<Event>> + use<>> {
        let history = self.history(project).await?;
        let news = self.delivery.new_events.subscribe();
        let after = match after {
            Some(after) => after,
            None => history.events_before(None, 1).await?.first().map_or(0, |event| event.number),
        };
        let pages = stream::unfold((history, news, after), async |(history, mut news, after)| {
            loop {
                let events = history.events_after(after, MAX_PAGE_LENGTH).await.ok()?;
                if let Some(last) = events.last().map(|event| event.number) {
                    return Some((events, (history, news, last)));
                }
                // Another replica may store the events, and this server is not notified of those, so it also polls.
                if let Ok(Err(_closed)) = tokio::time::timeout(EVENT_POLL_INTERVAL, news.changed()).await {
                    return None;
                }
            }
        });
        Ok(pages)
    }
}
