//! Named tokens, and who the caller is.

use std::convert::Infallible;
use std::time::Duration;

use chrono::Utc;
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::identity::{hash_of, new_token};
use super::{Answer, Api, Caller, Hub, Operation, Permission, Refusal, Route};
use towpath_config::{check_label, parse_duration};
use towpath_core::problem::Problem;
use towpath_delivery::history::{History, Role, StoredToken, TokenView, format_time};

const MAX_TOKENS: usize = 500;
const DEFAULT_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
const WARNING_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const COPY_IS_BEHIND: &str = "the cluster's copy of the tokens is behind";

/// Show who the caller is, and their roles.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct WhoAmI {}

impl Operation for WhoAmI {
    type Output = Caller;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/whoami", Permission::View)
    }

    fn answer_for_server(&self, _: &Hub, caller: &Caller) -> Option<Caller> {
        Some(caller.clone())
    }

    async fn run(self, _: &Api, caller: Caller) -> Answer<Caller> {
        Ok(caller)
    }
}

/// Make a token for this project. It is shown only this once.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateToken {
    pub project: String,
    pub name: String,
    pub role: Role,
    /// By default, all.
    pub stages: Option<Vec<String>>,
    /// A duration of up to a year such as `30d`, or `never`. By default, 90 days.
    pub lifetime: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewToken {
    pub token: String,
    #[serde(flatten)]
    pub view: TokenView,
}

impl Operation for CreateToken {
    type Output = NewToken;

    fn route() -> Route {
        Route { success: 201, ..Route::new(Method::POST, "/api/v1/projects/{project}/tokens", Permission::Admin) }
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<NewToken> {
        let (project, history, Self { name, role, stages, .. }) =
            (api.project(&self.project).await?, api.history(&self.project).await?, &self);
        check_label(name, "token name")?;
        stages.iter().flatten().try_for_each(|stage| project.known_stage(stage).map(drop))?;
        let known = history.tokens().await?;
        if known.iter().any(|token| token.view.name == *name) || known.len() >= MAX_TOKENS {
            let problem = Problem::new(format!("the project has a token {name} already, or the limit of {MAX_TOKENS}"));
            return Err(Refusal::new(409, problem.hint("revoke one, or choose another name")));
        }
        let expires = match self.lifetime.as_deref() {
            None => Some(Utc::now() + DEFAULT_LIFETIME),
            Some("never") => None,
            Some(text) => {
                let lifetime = parse_duration(text).map_err(|problem| problem.hint("write it like 30d, or `never`"))?;
                Some(Utc::now() + lifetime)
            }
        };
        let view = TokenView {
            name: name.clone(),
            role: *role,
            stages: stages.clone(),
            created: Utc::now(),
            created_by: caller.name,
            expires,
            disabled: false,
        };
        let token = new_token(&project.name, name)?;
        let makers = if caller.identities.is_empty() { vec![Caller::ADMIN.to_owned()] } else { caller.identities };
        history.set_token(name, Some(&StoredToken { view: view.clone(), hash: hash_of(&token), makers })).await?;
        api.refresh_token_copy(&history).await;
        Ok(NewToken { token, view })
    }
}

/// List a project's tokens.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListTokens {
    pub project: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<TokenView>,
}

impl Operation for ListTokens {
    type Output = Tokens;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/tokens", Permission::Admin)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<Tokens> {
        let stored = api.history(&self.project).await?.tokens().await?;
        Ok(Tokens { tokens: stored.into_iter().map(|token| token.view).collect() })
    }
}

/// Revoke a token, at once and on every replica.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RevokeToken {
    pub project: String,
    pub name: String,
}

impl Operation for RevokeToken {
    type Output = TokenView;

    fn route() -> Route {
        Route::new(Method::POST, "/api/v1/projects/{project}/tokens/{name}/revoke", Permission::Admin)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<TokenView> {
        let history = api.history(&self.project).await?;
        // This comes first, so that it holds even if the database is away and the rest fails.
        if let Err(problem) = api.token_copy.remove(history.project(), &self.name).await {
            tracing::warn!("{}", problem.about(COPY_IS_BEHIND));
        }
        let view = history.token(&self.name).await?.ok_or_else(|| unknown(&self.name))?.view;
        history.set_token(&view.name, None).await?;
        api.refresh_token_copy(&history).await;
        Ok(view)
    }
}

/// Let a token work again that a restore has disabled.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct EnableToken {
    pub project: String,
    pub name: String,
}

impl Operation for EnableToken {
    type Output = TokenView;

    fn route() -> Route {
        Route::new(Method::POST, "/api/v1/projects/{project}/tokens/{name}/enable", Permission::Admin)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<TokenView> {
        let history = api.history(&self.project).await?;
        let mut token = history.token(&self.name).await?.ok_or_else(|| unknown(&self.name))?;
        token.view.disabled = false;
        if !history.update_token(&token).await? {
            return Err(unknown(&self.name));
        }
        api.refresh_token_copy(&history).await;
        Ok(token.view)
    }
}

fn unknown(name: &str) -> Refusal {
    Refusal::new(404, Problem::new(format!("there is no token `{name:.100}`")).hint("`towpath token list` lists them"))
}

/// `None` unless the token expires within two weeks.
pub fn expiry_warning(token: &TokenView) -> Option<Problem> {
    let end = token.expires_soon(Utc::now())?;
    let problem = Problem::warning(format!("the token {} expires at {}", token.name, format_time(end)));
    Some(problem.hint("make a new one with `towpath token create`, and revoke this one once nothing uses it"))
}

/// Logs the warnings at once, and then daily.
pub(super) async fn keep_warning_of_expiry(history: History) -> Infallible {
    loop {
        let Ok(tokens) = history.tokens().await else {
            tokio::time::sleep(RETRY_INTERVAL).await;
            continue;
        };
        for warning in tokens.iter().filter_map(|token| expiry_warning(&token.view)) {
            tracing::warn!("{warning}");
        }
        tokio::time::sleep(WARNING_INTERVAL).await;
    }
}

impl Api {
    /// The database has the change already, so a failure is not the caller's. The copy catches up by itself.
    async fn refresh_token_copy(&self, history: &History) {
        if let Err(problem) = self.token_copy.refresh(history).await {
            tracing::warn!("{}", problem.about(COPY_IS_BEHIND));
        }
    }
}
