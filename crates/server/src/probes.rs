//! The routes that need no token: the liveness probe, the readiness probe and the metrics.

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
use prometheus_client::registry::Registry;
use serde_json::json;

use crate::api::Hub;
use crate::api::hub::HostedProject;
use towpath_core::object::Object;
use towpath_crds::events::ServiceProgress;
use towpath_delivery::Delivery;
use towpath_delivery::history::{History, RunFilter};
use towpath_engine::Readiness;
use towpath_io::metrics;
use towpath_io::metrics::Labels;

const MAX_COUNTED_RUNS: u32 = 5000;
const DATABASE_TIMEOUT: Duration = Duration::from_secs(3);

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

/// The server is ready if any project is, because one project that is not must not take the others' API away.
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

type GaugeFamily = Family<Labels, Gauge>;

/// The gauges that are computed anew for each scrape.
struct Gauges {
    build_info: GaugeFamily,
    config_ok: GaugeFamily,
    database_ok: GaugeFamily,
    project_held: GaugeFamily,
    repository_ok: GaugeFamily,
    services: GaugeFamily,
    holds: GaugeFamily,
    runs_open: GaugeFamily,
    tokens_expiring: GaugeFamily,
}

fn add(family: &GaugeFamily, labels: &[(&'static str, &str)], amount: impl Into<i64>) {
    let labels = labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
    family.get_or_create(&labels).inc_by(amount.into());
}

fn set_for_project(family: &GaugeFamily, project: &str, count: usize) {
    family.get_or_create(&vec![("project", project.to_owned())]).set(count as i64);
}

impl Gauges {
    fn register(registry: &mut Registry) -> Self {
        let mut gauge = |name: &str, help: &str| {
            let family = GaugeFamily::default();
            registry.register(name, help, family.clone());
            family
        };
        Self {
            build_info: gauge("build_info", "The version of Towpath"),
            config_ok: gauge("config_ok", "Whether all of the config file is in force"),
            database_ok: gauge("database_ok", "Whether the database answers"),
            project_held: gauge("project_held", "Whether this replica holds the project"),
            repository_ok: gauge("repository_ok", "Whether the newest commit was fetched and loads"),
            services: gauge("services", "Services by their state, on the replica that holds them"),
            holds: gauge("holds", "Services that wait for a confirmation"),
            runs_open: gauge("runs_open", "Runs of sequences that have not ended"),
            tokens_expiring: gauge("tokens_expiring", "Named tokens that expire within two weeks"),
        }
    }

    /// Counts a project's open runs and expiring tokens. Returns whether the database answered.
    async fn measure_history(&self, history: &History, is_held: bool) -> bool {
        let project = history.project();
        let open = RunFilter { only_open: true, ..RunFilter::default() };
        // Only the holder counts the runs. On other replicas the query only tests the database.
        let limit = if is_held { MAX_COUNTED_RUNS } else { 0 };
        let Ok(Ok(runs)) = tokio::time::timeout(DATABASE_TIMEOUT, history.runs(&open, None, limit)).await else {
            return false;
        };
        for run in runs {
            add(&self.runs_open, &[("project", project), ("state", json!(run.state).text(""))], 1);
        }
        if let Ok(Ok(tokens)) = tokio::time::timeout(DATABASE_TIMEOUT, history.tokens()).await {
            let expiring = tokens.iter().filter(|token| token.view.expires_soon(Utc::now()).is_some());
            set_for_project(&self.tokens_expiring, project, expiring.count());
        }
        true
    }

    fn measure_services(&self, delivery: &Delivery, project: &str) {
        let Some(loaded) = delivery.settings.source.project() else { return };
        delivery.progress_tracker.each(|ServiceProgress { service, sync, health, .. }| {
            if loaded.placements.contains_key(service) && !service.is_stage() {
                let sync = sync.to_string();
                let health = health.to_string();
                let labels = [("project", project), ("stage", &service.stage), ("sync", &sync), ("health", &health)];
                add(&self.services, &labels, 1);
            }
        });
        set_for_project(&self.holds, project, delivery.held_services());
    }
}

async fn measure(hub: &Hub, is_config_ok: bool) -> String {
    let mut registry = metrics::registry();
    let gauges = Gauges::register(&mut registry);
    let projects: Vec<HostedProject> = hub.projects.borrow().clone();
    let mut is_database_ok = true;
    for hosted in projects {
        let Some(name) = hosted.name() else { continue };
        let settings = &hosted.api.delivery.settings;
        let is_held = matches!(*hosted.readiness.borrow(), Readiness::Reconciling { .. });
        add(&gauges.project_held, &[("project", &name)], is_held);
        add(&gauges.repository_ok, &[("project", &name)], settings.source.latest.borrow().problems.is_empty());
        if is_database_ok {
            is_database_ok = gauges.measure_history(&History::new(&settings.database, &name), is_held).await;
        }
        if is_held {
            gauges.measure_services(&hosted.api.delivery, &name);
        }
    }
    add(&gauges.build_info, &[("version", env!("CARGO_PKG_VERSION"))], 1);
    add(&gauges.config_ok, &[], is_config_ok);
    add(&gauges.database_ok, &[], is_database_ok);
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}
