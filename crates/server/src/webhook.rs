//! Receives a forge's webhook, and fetches the repository in response. The webhook's content is never used.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::post;
use futures::StreamExt;

use super::requests::{check_length, too_large, too_slow};
use crate::api::identity::{self, Identity};
use crate::api::projects::Refresh;
use crate::api::{Caller, Hub, Refusal};
use towpath_core::problem::Problem;
use towpath_forge::webhook::Proof;

/// GitHub and GitLab send nothing larger.
const MAX_BODY_BYTES: usize = 25 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub fn routes(hub: Arc<Hub>) -> Router {
    let named = async |hub: State<Arc<Hub>>, Path(project): Path<String>, request: Request| {
        receive(hub, project, request).await
    };
    let only = async |hub: State<Arc<Hub>>, request: Request| receive(hub, String::new(), request).await;
    Router::new().route("/webhook", post(only)).route("/webhook/{project}", post(named)).with_state(hub)
}

async fn receive(State(hub): State<Arc<Hub>>, project: String, request: Request) -> Result<StatusCode, Refusal> {
    let caller = Caller::admin("webhook".to_owned());
    let secret = hub.find(&project, caller.clone()).ok().and_then(|(hosted, _)| hosted.webhook_secret);
    let secret = secret.as_ref().ok_or_else(|| {
        let hint = "start it with TOWPATH_WEBHOOK_SECRET set; or give a project `webhookSecretFile`, and send to /webhook/PROJECT";
        Refusal::new(403, Problem::new("this server takes no webhooks here").hint(hint))
    })?;
    let unproven = || {
        let problem = Problem::new("the webhook is not signed with this server's secret");
        Refusal::new(
            401,
            problem.hint(
                "give it the secret of TOWPATH_WEBHOOK_SECRET or `webhookSecretFile`, and JSON as its content type",
            ),
        )
    };
    let mut proof = Proof::offered(request.headers(), secret).ok_or_else(unproven)?;
    check_length(request.headers(), MAX_BODY_BYTES)?;
    let mut chunks = request.into_body().into_data_stream();
    let mut length = 0;
    let read = async {
        while let Some(Ok(chunk)) = chunks.next().await {
            length += chunk.len();
            if length > MAX_BODY_BYTES {
                return Err(too_large(MAX_BODY_BYTES));
            }
            proof.add(&chunk);
        }
        Ok(())
    };
    tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(|_| too_slow())??;
    if !proof.holds() {
        return Err(unproven());
    }
    hub.call(Refresh { project }, Identity::new(caller, identity::Proof::Checked)).await?;
    Ok(StatusCode::ACCEPTED)
}
