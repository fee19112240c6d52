//! `towpath serve`: its data folder, its HTTP routes, and the engine behind them.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::digest::random_hex;
use crate::engine::{self, Readiness, ServeOptions};
use crate::problem::{Problem, Result};

/// Locked for as long as it is held, so that two servers never share an identity.
pub struct DataFolder {
    pub identity: String,
    _lock: File,
}

impl DataFolder {
    pub fn open(path: &Path) -> Result<Self> {
        let fresh = random_hex(6)?;
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::create(path.join("lock"))?;
            lock.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => io::Error::other("another server is using it"),
                TryLockError::Error(error) => error,
            })?;
            let identity = match fs::read_to_string(path.join("identity")) {
                Ok(stored) if !stored.trim().is_empty() => stored.trim().to_owned(),
                _ => fs::write(path.join("identity"), &fresh).map(|()| fresh)?,
            };
            io::Result::Ok(Self { identity, _lock: lock })
        };
        open().map_err(|error| {
            Problem::new(format!("cannot use the data folder {}: {error}", path.display()))
                .hint("name another with --data-dir")
        })
    }
}

pub async fn run(listen: &str, options: ServeOptions, stop: CancellationToken) -> Result<()> {
    let cannot_listen = |error| {
        Problem::new(format!("cannot listen on {listen}: {error}")).hint("name another HOST:PORT with --listen")
    };
    let listener = TcpListener::bind(listen).await.map_err(cannot_listen)?;
    tracing::info!(address = %listener.local_addr().map_err(cannot_listen)?, repository = %options.origin, "listening");
    let (readiness, reader) = watch::channel(Err("starting".to_owned()));
    tokio::select! {
        ended = axum::serve(listener, routes(reader)) => ended.map_err(cannot_listen)?,
        ended = engine::serve(options, readiness, stop) => ended?,
    }
    tracing::info!("stopped");
    Ok(())
}

fn routes(readiness: watch::Receiver<Readiness>) -> Router {
    let ready = move || {
        std::future::ready(match &*readiness.borrow() {
            Ok(doing) => (StatusCode::OK, format!("{doing}\n")),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        })
    };
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready))
}
