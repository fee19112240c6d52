//! What anyone may ask a server: whether it is alive and ready, and its metrics.

use std::env;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use chrono::Utc;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;

use crate::api::Hub;
use towpath_core::object::Object;
use towpath_crds::events::ServiceProgress;
use towpath_delivery::Delivery;
use towpath_delivery::history::{History, RunFilter};
use towpath_engine::Readiness;
use towpath_io::metrics;
use towpath_io::metrics::Labels;

const MAX_COUNTED_RUNS: u32 = 5000;
const DATABASE_PATIENCE: Duration = Duration::from_secs(3);
const GAUGES: [(&str, &str); 9] = [
    ("build_info", "The version of Towpath"),
    ("config_ok", "Whether all of the config file is in force"),
    ("database_ok", "Whether the database answers"),
    ("project_held", "Whether this replica holds the project"),
    ("repository_ok", "Whether the newest commit was fetched and loads"),
    ("services", "Services by their state, on the replica that holds them"),
    ("holds", "Services that wait for a confirmation"),
    ("runs_open", "Runs of sequences that have not ended"),
    ("tokens_expiring", "Named tokens that expire within two weeks"),
];

pub fn alive() -> Router {
    Router::new().route("/healthz", get(async || "ok\n"))
}

pub fn routes(hub: Arc<Hub>, is_config_ok: Arc<AtomicBool>) -> Router {
    let measure = async move |State(hub): State<Arc<Hub>>| {
        (
            [("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            measure(&hub, is_config_ok.load(Ordering::Relaxed)).await,
        )
    };
    Router::new().route("/readyz", get(ready)).route("/metrics", get(measure)).with_state(hub).merge(alive())
}

/// One project that is not ready must not take the others' API away.
async fn ready(State(hub): State<Arc<Hub>>) -> (StatusCode, String) {
    let states: Vec<Readiness> = hub.projects.borrow().iter().map(|hosted| hosted.readiness.borrow().clone()).collect();
    let is_ready = states.is_empty() || states.iter().any(|state| !matches!(state, Readiness::Unready(_)));
    let text = if states.is_empty() {
        "serving no project\n".to_owned()
    } else {
        states.iter().map(|state| format!("{state}\n")).collect()
    };
    (if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, text)
}

async fn measure(hub: &Hub, is_config_ok: bool) -> String {
    let (mut registry, gauges): (_, [Family<Labels, Gauge>; 9]) = (metrics::registry(), Default::default());
    GAUGES.iter().zip(&gauges).for_each(|((name, help), family)| registry.register(*name, *help, family.clone()));
    let [build, config, database, held, repository, services, holds, runs, expiring] = &gauges;
    let add = |family: &Family<Labels, Gauge>, labels: &[(&'static str, &str)], counts: bool| {
        family
            .get_or_create(&labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect())
            .inc_by(counts.into());
    };
    let (projects, mut is_database_ok) = (hub.projects.borrow().clone(), true);
    for hosted in projects {
        let (Some(name), Delivery { settings, standings, .. }) = (hosted.name(), &*hosted.api.delivery) else {
            continue;
        };
        let (project, is_held) =
            (("project", name.as_str()), matches!(*hosted.readiness.borrow(), Readiness::Reconciling { .. }));
        add(held, &[project], is_held);
        add(repository, &[project], settings.source.latest.borrow().problems.is_empty());
        let (history, open) =
            (History::new(&settings.database, &name), RunFilter { only_open: true, ..RunFilter::default() });
        if is_database_ok {
            let open = tokio::time::timeout(
                DATABASE_PATIENCE,
                history.runs(&open, None, if is_held { MAX_COUNTED_RUNS } else { 0 }),
            )
            .await;
            is_database_ok = matches!(open, Ok(Ok(_)));
            open.into_iter()
                .flatten()
                .flatten()
                .for_each(|run| add(runs, &[project, ("state", json!(run.state).text(""))], true));
        }
        if is_database_ok && let Ok(Ok(tokens)) = tokio::time::timeout(DATABASE_PATIENCE, history.tokens()).await {
            let soon = tokens.iter().filter(|token| token.view.expires_soon(Utc::now()).is_some()).count();
            expiring.get_or_create(&vec![("project", name.clone())]).set(soon as i64);
        }
        let Some(loaded) = settings.source.project().filter(|_| is_held) else { continue };

        standings.each(|ServiceProgress { service, sync, health, .. }| {
            if loaded.placements.contains_key(service) && !service.is_stage() {
                add(
                    services,
                    &[project, ("stage", &service.stage), ("sync", &sync.to_string()), ("health", &health.to_string())],
                    true,
                );
            }
        });
        let held = hosted.api.delivery.held_services();
        holds.get_or_create(&vec![("project", name.clone())]).set(held as i64);
    }
    add(build, &[("version", env!("CARGO_PKG_VERSION"))], true);
    add(config, &[], is_config_ok);
    add(database, &[], is_database_ok);
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}
