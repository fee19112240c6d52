//! The `evaluation` task measures the indicators over a window, and scores them.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::{Stop, TaskWorker, stop};
use crate::history::{Evaluation, TaskKind, TaskState, Time, Verdict};
use crate::machine::{End, Outcome, Report};
use crate::prometheus::QueryResult;
use crate::query::{Facts, query};
use crate::score::{Measurements, score};
use crate::{Prometheus, cloudevents};
use towpath_config::{Pin, Project, Slo, Version, first_problem, parse_duration};
use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;
use towpath_core::wording::{figure, list};
use towpath_io::threads::blocking;
use towpath_kube::read_secret;

/// The window of an evaluation that has none of its own, and follows no test.
const DEFAULT_TIMEFRAME: Duration = Duration::from_secs(300);
const MAX_CONCURRENT_QUERIES: usize = 4;
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// A partial answer is asked for again for this long, so that a store that restarts does not cost a rollback.
const PARTIAL_ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// How long objectives that only inform are retried once the scored ones are measured. They must not fail the gate.
const INFORMATIVE_RETRY_TIMEOUT: Duration = Duration::from_secs(5);

type Window = (Time, Time);

impl TaskWorker {
    pub(super) async fn evaluate(&self) -> Result<Outcome, Stop> {
        let project = self.project()?;
        let id = self.run.service_id();
        let commit = self.run.commit.clone();
        let read = blocking(move || {
            let pin = Pin::read(&project.snapshot, &id)?;
            let commit = if pin.runs(Version::HEAD) { None } else { commit.as_deref() };
            let mut problems = Vec::new();
            let slo = Slo::find(&project.snapshot, &id, commit, &mut problems);
            if problems.iter().any(Problem::is_error) { Err(first_problem(problems)) } else { Ok((project, pin, slo)) }
        });
        let (project, pin, slo) = read.await??;
        let Some(slo) = slo else { return stop(End::Skipped, "no slo.yaml applies to it") };
        let prometheus = self.prometheus(&project).await?;
        let window = self.window()?;
        let (_, end) = window;
        if let Ok(wait) = (end - Utc::now()).to_std() {
            self.report(Report::Measuring(end));
            tokio::time::sleep(wait).await;
        }
        let measurements = self.measure(&prometheus, &slo, &self.facts(&project, &pin, window), end).await;
        let earlier = self.shared.history.baselines(&self.run.service_id(), slo.comparison).await?;
        let evaluation = score(&slo, &measurements, &earlier, window);
        Ok(Outcome {
            end: End::With(evaluation.result),
            message: summary(&evaluation),
            data: cloudevents::evaluation_data(&evaluation),
            evaluation: Some(evaluation),
        })
    }

    async fn prometheus(&self, project: &Project) -> Result<Prometheus> {
        let Some(named) = &project.known_stage(&self.run.stage)?.prometheus else {
            let none = Problem::new("it has an slo.yaml, and no Prometheus to measure it");
            let hint = "set `prometheus.url` in project.yaml or stage.yaml, or give the server one: `prometheusUrl` in its config file, else --prometheus-url";
            return self.shared.delivery.settings.prometheus.clone().ok_or(none.hint(hint));
        };
        if let Some(tenant) = self.shared.context.home.tenant() {
            tenant.check_source(&named.url)?;
        }
        let token = match &named.token_secret {
            Some(secret) => Some(read_secret(&self.shared.context.home, secret, "token").await?.trim().to_owned()),
            None => None,
        };
        Ok(Prometheus { url: named.url.clone(), token })
    }

    /// Returns the window to measure: the task's own, else the one that the triggering event names, else that of the
    /// test before it, else the default.
    fn window(&self) -> Result<Window> {
        let requested = if self.run.triggered_by.is_none() { self.run.data.get("evaluation") } else { None };
        let setting = |key: &str| self.task.property(key).or_else(|| crate::non_empty(requested?[key].as_str()?));
        let time = |text: Option<String>| {
            let malformed =
                |text: &str| Problem::new(format!("`{text}` is not a time")).hint("write it like 2026-01-31T12:00:00Z");
            text.map(|text| text.parse::<Time>().map_err(|_| malformed(&text))).transpose()
        };
        let timeframe = setting("timeframe").map(|text| parse_duration(&text)).transpose()?;
        let (start, end) = match (time(setting("start"))?, time(setting("end"))?, timeframe, self.test_window()) {
            (Some(start), Some(end), None, _) => (start, end),
            (Some(start), None, Some(timeframe), _) => (start, end_of(start, timeframe)?),
            (None, None, None, Some(window)) => window,
            (None, None, timeframe, _) => {
                // No part of the window may be from before the version was in place.
                let timeframe = timeframe.unwrap_or(DEFAULT_TIMEFRAME);
                let started = self.task.started.unwrap_or(self.run.created);
                let end = self.stage_record.settled.map_or(started, |settled| started.max(settled + timeframe));
                (end - timeframe, end)
            }
            _ => {
                return Err(Problem::new("the window is ambiguous")
                    .hint("give `timeframe`, or `start` with one of `end` and `timeframe`"));
            }
        };
        if start >= end {
            return Err(
                Problem::new("the window does not end after it starts").hint("mend `start`, `end` or `timeframe`")
            );
        }
        Ok((start, end))
    }

    /// Returns when the last test ran. The times that its executor reported are preferred, if they are plausible.
    fn test_window(&self) -> Option<Window> {
        let test =
            self.run.tasks.iter().rfind(|task| task.kind() == TaskKind::Test && task.state == TaskState::Finished);
        // With no test of its own, a triggered run has only the data of an earlier run's test.
        if (test.is_some() || self.run.triggered_by.is_none())
            && let Some(reported) = self.run.data.get("test")
            && let Ok(start) = reported.text("/start").parse::<Time>()
            && let Ok(end) = reported.text("/end").parse::<Time>()
            && start < end
            && test.is_none_or(|test| Some(end) >= test.started)
        {
            return Some((start, end));
        }
        Some((test?.started?, test?.finished?))
    }

    /// Returns the values of the placeholders that queries may use.
    fn facts(&self, project: &Project, pin: &Pin, (start, end): Window) -> Facts {
        let run = &self.run;
        let placement = project.placements.get(&run.service_id());
        let namespace = placement.and_then(|placement| Some(placement.inputs.as_ref().ok()?.namespace.clone()));
        let facts = [
            ("PROJECT", project.name.clone()),
            ("STAGE", run.stage.clone()),
            ("SERVICE", run.service.clone()),
            ("VERSION", run.version.clone()),
            ("NAMESPACE", namespace.unwrap_or_default()),
            ("DEPLOYMENT", if pin.has_candidate(&run.version) { "canary" } else { "direct" }.to_owned()),
            ("DURATION_SECONDS", format!("{}s", (end - start).num_seconds().max(1))),
        ];
        let labels = run.data.get("labels").into_iter().flat_map(|labels| labels.entries(""));
        let labels = labels.filter_map(|(name, value)| Some((format!("LABEL.{name}"), value.as_str()?.to_owned())));
        facts.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(labels).collect()
    }

    /// Queries each indicator. While Prometheus is unavailable it keeps trying, until the machine times the task out.
    async fn measure(&self, prometheus: &Prometheus, slo: &Slo, facts: &Facts, at: Time) -> Measurements {
        let mut measurements = Measurements::new();
        let mut unanswered = BTreeMap::new();
        for objective in &slo.objectives {
            match query(slo, &objective.sli, facts) {
                Ok(query) => {
                    unanswered.insert(objective.sli.clone(), query);
                }
                Err(why) => {
                    measurements.insert(objective.sli.clone(), Err(why));
                }
            }
        }
        let mut backoff = RETRIES;
        let mut partial_since = None;
        let mut scored_since = None;
        loop {
            let ask = |(indicator, query): (String, String)| async move {
                (indicator, prometheus.query(&self.shared.http, &query, at).await)
            };
            let answers: Vec<_> =
                stream::iter(unanswered.clone()).map(ask).buffer_unordered(MAX_CONCURRENT_QUERIES).collect().await;
            let mut pause = backoff.next_delay();
            let mut outage = None;
            for (indicator, answer) in answers {
                match answer {
                    QueryResult::Value(value) => {
                        measurements.insert(indicator, Ok(value));
                    }
                    QueryResult::Partial(why)
                        if partial_since.get_or_insert_with(Instant::now).elapsed() < PARTIAL_ANSWER_TIMEOUT =>
                    {
                        outage = Some(why);
                    }
                    QueryResult::Missing(why) | QueryResult::Partial(why) => {
                        measurements.insert(indicator, Err(why));
                    }
                    QueryResult::Unavailable { cause, retry_after } => {
                        pause = pause.max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER));
                        outage = Some(cause);
                    }
                }
            }
            let Some(cause) = outage else { return measurements };
            unanswered.retain(|indicator, _| !measurements.contains_key(indicator));
            if has_all_scored(slo, &measurements) {
                let waited = scored_since.get_or_insert_with(Instant::now).elapsed();
                if waited + pause > INFORMATIVE_RETRY_TIMEOUT {
                    for indicator in unanswered.into_keys() {
                        measurements.insert(indicator, Err(cause.clone()));
                    }
                    return measurements;
                }
            }
            let url = redact::url(&prometheus.url);
            self.report(Report::Outage(format!("waiting for Prometheus at {url}: {cause}")));
            tokio::time::sleep(pause).await;
        }
    }
}

/// Whether some objectives count towards the score, and Prometheus has answered for all of them.
fn has_all_scored(slo: &Slo, measurements: &Measurements) -> bool {
    let mut scored = slo.objectives.iter().filter(|objective| !objective.pass.is_empty()).peekable();
    scored.peek().is_some() && scored.all(|objective| measurements.contains_key(&objective.sli))
}

/// Adds the timeframe to the start without overflowing, since an event can name any start.
fn end_of(start: Time, timeframe: Duration) -> Result<Time> {
    let end = TimeDelta::from_std(timeframe).ok().and_then(|timeframe| start.checked_add_signed(timeframe));
    end.ok_or_else(|| Problem::new(format!("the window from {start} ends too far ahead")).hint("mend `start`"))
}

/// Describes the score, and the objectives that fell short or have no value.
fn summary(evaluation: &Evaluation) -> String {
    let objectives = &evaluation.objectives;
    let mut shortfalls = Vec::new();
    for objective in objectives {
        let sli = &objective.sli;
        match objective.value {
            None => shortfalls.push(format!("{sli} has no value ({})", objective.problem.as_deref().unwrap_or(""))),
            Some(value) if objective.result > Some(Verdict::Pass) => {
                shortfalls.push(format!("{sli} is {}", figure(value)))
            }
            Some(_) => {}
        }
    }
    let rounded = (evaluation.score * 10.0).round() / 10.0;
    let mut text = format!("score {rounded}%, and {}% passes", evaluation.pass_score);
    if objectives.iter().any(|objective| objective.result.is_some() && objective.value.is_none()) {
        text = format!("evidence is missing, which fails it at any score; {text}");
    }
    if !shortfalls.is_empty() {
        text = format!("{text}: {}", list(&shortfalls, 3));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_starts_with_missing_evidence() {
        let unmeasured = crate::history::ObjectiveResult { result: Some(Verdict::Fail), ..Default::default() };
        let evaluation = Evaluation {
            start: Time::UNIX_EPOCH,
            end: Time::UNIX_EPOCH,
            result: Verdict::Fail,
            score: 95.0,
            pass_score: 90.0,
            warning_score: None,
            objectives: vec![unmeasured],
        };
        assert!(summary(&evaluation).starts_with("evidence is missing"));
    }

    #[test]
    fn an_objective_that_only_informs_is_not_waited_for() {
        use towpath_config::{Criterion, Objective};
        let informs = || Objective { sli: "informs".to_owned(), ..Objective::default() };
        let pass = vec![vec![Criterion::parse("<1").unwrap()]];
        let scored = Objective { sli: "scored".to_owned(), pass, ..Objective::default() };
        let slo = Slo { objectives: vec![informs(), scored], ..Slo::default() };
        let measured = |sli: &str| Measurements::from([(sli.to_owned(), Ok(0.0))]);
        assert!(has_all_scored(&slo, &measured("scored")));
        assert!(!has_all_scored(&slo, &measured("informs")));
        assert!(!has_all_scored(&Slo { objectives: vec![informs()], ..Slo::default() }, &Measurements::new()));
    }

    #[test]
    fn a_window_that_would_end_beyond_all_times_is_refused() {
        assert_eq!(end_of(Time::UNIX_EPOCH, DEFAULT_TIMEFRAME).unwrap().timestamp(), 300);
        assert!(end_of(Time::MAX_UTC, DEFAULT_TIMEFRAME).is_err());
    }
}
