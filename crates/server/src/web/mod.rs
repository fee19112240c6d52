//! The web console. Its pages are rendered on the server, and get all of their data from the API's operations.

mod assets;
mod chart;
mod drawing;
mod fields;
mod filters;
mod guard;
mod links;
mod page_request;
mod pages;
mod session;
mod sign_in;
mod sign_outs;
mod templates;

use std::sync::Arc;

use axum::Router;
use axum::middleware;
use axum::routing::{get, post};

use crate::api::Hub;
use page_request::PageRequest;
use pages::{actions, board, history, infrastructure, run, service, shipyard};
use session::Sessions;
use sign_outs::SignOuts;
use towpath_core::problem::Result;

pub use session::cookies;

pub struct Console {
    hub: Arc<Hub>,
    sign_outs: SignOuts,
}

macro_rules! page {
    ($show:path) => {
        async |request: PageRequest| request.answer($show(&request).await).await
    };
}

impl Console {
    pub fn new(hub: Arc<Hub>) -> Arc<Self> {
        Arc::new(Self { sign_outs: SignOuts::new(hub.identities.home.clone()), hub })
    }

    /// Returns the means to seal and open session cookies with the current session key.
    fn sessions(&self) -> Result<Sessions> {
        Sessions::new(&self.hub.identities.secret("sessions")?)
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let routes = Router::new()
            .route("/", get(page!(pages::projects)))
            .route("/sign-in", get(sign_in::show).post(sign_in::submit))
            .route("/sign-out", post(sign_in::leave))
            .route("/assets/{name}", get(assets::serve))
            .route("/p/{project}", get(page!(board::show)))
            .route("/p/{project}/", get(page!(board::show)))
            .route("/p/{project}/services/{service}", get(page!(service::show)))
            .route("/p/{project}/runs/{id}", get(page!(run::show)))
            .route("/p/{project}/workflows/{id}", get(page!(run::workflow)))
            .route("/p/{project}/commits/{id}", get(page!(history::commit)))
            .route("/p/{project}/history", get(page!(history::show)))
            .route("/p/{project}/infrastructure", get(page!(infrastructure::show)))
            .route("/p/{project}/infrastructure/{namespace}/{name}", get(page!(infrastructure::state)))
            .route("/p/{project}/shipyard", get(page!(shipyard::show)).post(page!(shipyard::submit)))
            .route("/p/{project}/actions/{action}", get(page!(actions::preview)).post(page!(actions::perform)))
            .route("/p/{project}/{*rest}", get(page!(pages::unknown)));
        routes.route_layer(middleware::from_fn(guard::protect)).with_state(self.clone())
    }
}
