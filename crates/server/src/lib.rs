//! The server behind `towpath serve`: the HTTP API, sign-in, the web console, and the projects that they serve.
//!
//! Start with `api/mod.rs`, which defines what an operation is. Then follow a request from `routes.rs` to
//! `api/hub.rs`. `host.rs` starts and stops projects, and `web/` is the console.

pub mod api;
pub mod client;
mod config_errors;
mod config_file;
mod data_folder;
mod host;
mod memory;
mod probes;
mod project;
mod replicas;
mod requests;
mod routes;
mod sign_on;
pub mod web;
mod webhook;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use axum::Router;
use axum::routing::get;
use futures::future::OptionFuture;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use self::host::Host;
use self::replicas::Replica;
use crate::api::Hub;
use crate::api::identity::Identities;
use crate::web::Console;
use towpath_controllers as controllers;
use towpath_controllers::workflow;
use towpath_core::problem::{Problem, Result};
use towpath_io::outbound;
use towpath_io::threads::blocking;
use towpath_terraform as terraform;

pub use config_file::{ServerFile, parse_interval};
pub use data_folder::DataFolder;
pub use project::{ProjectSettings, Shared};

pub struct Options {
    pub listen: String,
    pub admin_token: String,
    /// The project that the command line names. The others come from the file `config`.
    pub project: Option<ProjectSettings>,
    pub config: Option<PathBuf>,
    pub public_url: Option<Url>,
    /// The URL at which other replicas reach this server.
    pub peer_url: Option<Url>,
}

/// Serves the projects until `stop` is cancelled, or until a failure that no retry can fix.
pub async fn run(options: Options, shared: Shared, stop: CancellationToken) -> Result<(), Vec<Problem>> {
    let Options { listen, admin_token, project, config, public_url, peer_url } = options;
    let identities = Identities::new(admin_token, shared.database.clone(), shared.home.clone());
    let hub = Arc::new(Hub::new(identities, blocking(outbound::client).await??));
    let is_config_ok = Arc::new(AtomicBool::new(true));
    let (assignment_sender, assigned_elsewhere) = watch::channel(BTreeSet::new());
    let console = Console::new(hub.clone());
    let routes = routes::api(hub.clone())
        .merge(probes::routes(hub.clone(), is_config_ok.clone()))
        .merge(webhook::routes(hub.clone()))
        .merge(console.routes())
        .merge(sign_on::routes(hub.clone(), console));
    let terraform = shared.terraform.clone();
    let identity = shared.identity.clone();
    let controllers =
        tokio::spawn(controllers::serve(terraform.clone(), shared.workflows.clone(), identity.clone(), stop.clone()));
    let replica =
        peer_url.map(|url| Replica { identity, url, hub: hub.clone(), assigned_elsewhere: assignment_sender });
    let listener_hub = hub.clone();
    let mut projects_loaded = hub.projects.subscribe();
    let mut host = Host { shared, hub, config, public_url, is_config_ok, running: BTreeMap::new(), assigned_elsewhere };
    let serve = async {
        let listen = async {
            // No request may find a server that does not know its projects yet.
            let _ = projects_loaded.changed().await;
            // If the key cannot be loaded now, `keep_loading` tries again. Tokens work without the key.
            let session_key = &listener_hub.identities.session_key;
            let _ = session_key.load().await;
            tokio::select! {
                ended = listen_on(&listen, routes) => ended,
                never = session_key.keep_loading() => match never {},
            }
        };
        let ended = stop.run_until_cancelled(async { tokio::try_join!(host.run(project), listen) }).await;
        stop.cancel();
        let _ = tokio::join!(host.stop(), controllers);
        ended.and_then(Result::err)
    };
    let announce_replica = OptionFuture::from(replica.map(|replica| replica.run(&terraform.home, &stop)));
    let (failure, _) = tokio::join!(serve, announce_replica);
    tracing::info!("stopped");
    failure.map_or(Ok(()), Err)
}

/// Runs only the controllers for Terraform states, pools and workflows. A server with no project does this.
pub async fn run_controllers(
    listen: &str,
    settings: terraform::Settings,
    workflows: workflow::Settings,
    identity: String,
    stop: CancellationToken,
) -> Result<(), Vec<Problem>> {
    let routes = probes::alive().route("/readyz", get(async || "looking after Terraform states and pools\n"));
    tokio::select! {
        Err(problems) = listen_on(listen, routes) => return Err(problems),
        () = controllers::serve(settings, workflows, identity, stop) => tracing::info!("stopped"),
    }
    Ok(())
}

async fn listen_on(listen: &str, routes: Router) -> Result<(), Vec<Problem>> {
    let cannot_listen = |error| {
        Problem::new(format!("cannot listen on {listen}: {error}")).hint("name another HOST:PORT with --listen")
    };
    let listener = TcpListener::bind(listen).await.map_err(cannot_listen)?;
    tracing::info!(address = %listener.local_addr().map_err(cannot_listen)?, "listening");
    let listener = axum::serve::ListenerExt::tap_io(listener, |stream| {
        let _ = stream.set_nodelay(true);
    });
    let _memory_trimmer = AbortOnDropHandle::new(tokio::spawn(memory::keep_trimming()));
    Ok(axum::serve(listener, routes).await.map_err(cannot_listen)?)
}
