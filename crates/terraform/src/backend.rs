//! The default backend: a server on loopback, for one run, that speaks the protocol of Terraform's `http` backend.
//!
//! The runner itself reads and writes the state. So no variable that is meant for a provider, such as `KUBE_HOST`, can
//! send the state elsewhere, and a run needs no right to list Secrets.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::StateStore;
use super::state_secret::{Locking, MAX_STATE_BYTES, StateSecret};
use towpath_core::digest::random_hex;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::lock;
use towpath_kube::Cluster;

/// A running backend server. It stops when this value is dropped.
pub struct Backend {
    url: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    ReadAndWrite,
}

struct Shared {
    home: Cluster,
    namespace: String,
    key: String,
    refusals: Mutex<Refusals>,
}

/// Why requests were refused. Terraform itself reports only their status codes.
#[derive(Clone, Default)]
pub struct Refusals {
    /// The id of the lock that was in the way.
    pub lock: Option<String>,
    pub problem: Option<Problem>,
}

impl Backend {
    pub async fn start(state_store: StateStore<'_>, access: Access) -> Result<Self> {
        let failed = |error: std::io::Error| {
            Problem::new(format!("cannot listen on 127.0.0.1 to serve the state: {error}"))
                .hint("check that the loopback interface is up")
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
        // Other users of the machine can reach the port, so the path is a secret.
        let path = format!("/{}", random_hex(24)?);
        let url = format!("http://{}{path}", listener.local_addr().map_err(failed)?);
        let shared = Arc::new(Shared {
            home: state_store.home.with_own_queue(),
            namespace: state_store.namespace.to_owned(),
            key: state_store.key.to_owned(),
            refusals: Mutex::default(),
        });

        let mut routes = Router::new().route(&path, get(read_state));
        if access == Access::ReadAndWrite {
            routes = routes
                .route(&path, post(write_state))
                .route(&format!("{path}/lock"), post(take_lock))
                .route(&format!("{path}/unlock"), post(release_lock));
        }
        let routes = routes.layer(DefaultBodyLimit::max(MAX_STATE_BYTES)).with_state(shared.clone());
        let server = tokio::spawn(async move { axum::serve(listener, routes).await });
        Ok(Self { url, shared, _server: AbortOnDropHandle::new(server) })
    }

    /// The settings to add to the module. A saved plan keeps these, so the addresses are not among them.
    pub fn settings() -> Value {
        let http = json!({"update_method": "POST", "lock_method": "POST", "unlock_method": "POST"});
        json!({"terraform": {"backend": {"http": http}}})
    }

    /// Points Terraform at this server, whatever the module's own environment says.
    pub fn add_to(&self, environment: &mut BTreeMap<String, String>) {
        let variables = [
            ("TF_HTTP_ADDRESS", self.url.clone()),
            ("TF_HTTP_LOCK_ADDRESS", format!("{}/lock", self.url)),
            ("TF_HTTP_UNLOCK_ADDRESS", format!("{}/unlock", self.url)),
            ("TF_WORKSPACE", "default".to_owned()),
        ];
        environment.extend(variables.map(|(name, value)| (name.to_owned(), value)));
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn state(&self) -> StateSecret<'_> {
        self.shared.state()
    }

    pub fn refusals(&self) -> Refusals {
        lock(&self.shared.refusals).clone()
    }
}

impl Shared {
    fn state(&self) -> StateSecret<'_> {
        StateSecret(StateStore { home: &self.home, namespace: &self.namespace, key: &self.key })
    }

    fn fail(&self, problem: Problem) -> Response {
        lock(&self.refusals).problem = Some(problem);
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }

    fn answer(&self, outcome: Result<()>) -> Response {
        match outcome {
            Ok(()) => StatusCode::OK.into_response(),
            Err(problem) => self.fail(problem),
        }
    }
}

async fn read_state(State(shared): State<Arc<Shared>>) -> Response {
    match shared.state().read().await {
        Ok(Some(state)) => state.into_response(),
        Ok(None) => StatusCode::NO_CONTENT.into_response(),
        Err(problem) => shared.fail(problem),
    }
}

async fn write_state(State(shared): State<Arc<Shared>>, state: Bytes) -> Response {
    shared.answer(shared.state().write(state.into()).await)
}

async fn take_lock(State(shared): State<Arc<Shared>>, Json(info): Json<Value>) -> Response {
    match shared.state().lock(&info).await {
        Ok(Locking::Taken) => StatusCode::OK.into_response(),
        Ok(Locking::HeldAs(id)) => {
            lock(&shared.refusals).lock = Some(id.clone());
            (StatusCode::LOCKED, Json(json!({"ID": id}))).into_response()
        }
        Err(problem) => shared.fail(problem),
    }
}

async fn release_lock(State(shared): State<Arc<Shared>>, Json(info): Json<Value>) -> Response {
    shared.answer(shared.state().unlock(info.text("/ID")).await)
}
