//! The operations that make, list, revoke and enable named tokens, and the one that says who the caller is.

use std::convert::Infallible;
use std::time::Duration;

use chrono::Utc;
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::identity::{hash_of, new_token};
use super::{Answer, Api, Caller, Hub, Operation, Permission, Refusal, Route, Target};
use towpath_config::{check_label, parse_duration};
use towpath_core::problem::Problem;
use towpath_delivery::history::{History, Role, StoredToken, Time, TokenView, format_time};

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

    fn target(&self) -> Target<'_> {
        Target::default()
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

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<NewToken> {
        let project = api.project(&self.project).await?;
        let history = api.history(&self.project).await?;
        let Self { name, role, stages, .. } = &self;
        check_label(name, "token name")?;
        for stage in stages.iter().flatten() {
            project.known_stage(stage)?;
        }
        let known = history.tokens().await?;
        if known.iter().any(|token| token.view.name == *name) || known.len() >= MAX_TOKENS {
            let problem = Problem::new(format!("the project has a token {name} already, or the limit of {MAX_TOKENS}"));
            return Err(Refusal::new(409, problem.hint("revoke one, or choose another name")));
        }
        let expires = expiry_of_new_token(self.lifetime.as_deref(), expiry_of_maker(&caller, &known)?, Utc::now())?;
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

/// Returns when the caller's own named token expires. People and the admin token have no expiry.
fn expiry_of_maker(caller: &Caller, tokens: &[StoredToken]) -> Answer<Option<Time>> {
    let Some(name) = caller.token_name() else { return Ok(None) };
    let maker = tokens.iter().find(|token| token.view.name == name).ok_or_else(|| unknown(name))?;
    Ok(maker.view.expires)
}

/// Returns when a new token expires, which is no later than the token that makes it. `None` means never.
fn expiry_of_new_token(lifetime: Option<&str>, maker_expiry: Option<Time>, now: Time) -> Result<Option<Time>, Problem> {
    const HINT: &str = "write it like 30d, or `never`";
    let lifetime = match lifetime {
        None => DEFAULT_LIFETIME,
        Some("never") => return Ok(maker_expiry),
        Some(text) => parse_duration(text).map_err(|problem| problem.hint(HINT))?,
    };
    if lifetime.is_zero() {
        return Err(Problem::new("a token with a lifetime of zero would never work").hint(HINT));
    }
    let requested = now + lifetime;
    Ok(Some(maker_expiry.map_or(requested, |limit| requested.min(limit))))
}

fn has_expired(token: &TokenView, now: Time) -> bool {
    token.expires.is_some_and(|end| end <= now)
}

/// An expired token is not listed as disabled, because enabling it would not make it work.
fn as_listed(mut token: TokenView, now: Time) -> TokenView {
    if has_expired(&token, now) {
        token.disabled = false;
    }
    token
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

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<Tokens> {
        let stored = api.history(&self.project).await?.tokens().await?;
        Ok(Tokens { tokens: stored.into_iter().map(|token| as_listed(token.view, Utc::now())).collect() })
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

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<TokenView> {
        let history = api.history(&self.project).await?;
        // The cluster's copy comes first, so that the revocation holds even if the database is down.
        let revoked_in_copy = api.token_copy.revoke(history.project(), &self.name).await.unwrap_or_else(|problem| {
            tracing::warn!("{}", problem.about(COPY_IS_BEHIND));
            None
        });
        let deletion = delete_from_database(&history, &self.name);
        let deleted = if revoked_in_copy.is_some() {
            api.database_health.query_briefly(deletion).await
        } else {
            api.database_health.query(deletion).await
        };
        match deleted {
            Ok(deleted) => {
                api.refresh_token_copy(&history).await;
                deleted.or(revoked_in_copy).ok_or_else(|| unknown(&self.name))
            }
            Err(problem) => {
                let Some(view) = revoked_in_copy else {
                    let problem = problem.about(format_args!("the token `{:.100}` is not revoked", self.name));
                    return Err(problem.hint("check its name, and run this again when the database is back").into());
                };
                tracing::warn!("the token {} is revoked, and leaves the database later: {problem}", view.name);
                api.token_copy.request_refresh();
                Ok(view)
            }
        }
    }
}

/// Returns the deleted token, or `None` if the database has no token of that name.
async fn delete_from_database(history: &History, name: &str) -> Result<Option<TokenView>, Problem> {
    let Some(token) = history.token(name).await? else { return Ok(None) };
    history.set_token(name, None).await?;
    Ok(Some(token.view))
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

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<TokenView> {
        let history = api.history(&self.project).await?;
        let mut token = history.token(&self.name).await?.ok_or_else(|| unknown(&self.name))?;
        if has_expired(&token.view, Utc::now()) {
            let problem = Problem::new(format!("the token {} has expired, so it cannot be enabled", token.view.name));
            return Err(problem.hint("revoke it, and make a new one with `towpath token create`").into());
        }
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

/// Returns a warning if the token expires within two weeks.
pub fn expiry_warning(token: &TokenView) -> Option<Problem> {
    let end = token.expires_soon(Utc::now())?;
    let problem = Problem::warning(format!("the token {} expires at {}", token.name, format_time(end)));
    Some(problem.hint("make a new one with `towpath token create`, and revoke this one once nothing uses it"))
}

/// Logs a warning for each token that expires soon, at once and then daily.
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
    /// The database already has the change, so a failure here does not fail the request. The copy catches up later.
    async fn refresh_token_copy(&self, history: &History) {
        if let Err(problem) = self.token_copy.refresh(history).await {
            tracing::warn!("{}", problem.about(COPY_IS_BEHIND));
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use chrono::TimeDelta;

    use super::*;

    pub fn stored_token(name: &str, hash: &str) -> StoredToken {
        let view = TokenView {
            name: name.to_owned(),
            role: Role::Admin,
            stages: None,
            created: Utc::now(),
            created_by: Caller::ADMIN.to_owned(),
            expires: None,
            disabled: false,
        };
        StoredToken { view, hash: hash.to_owned(), makers: Vec::new() }
    }

    #[test]
    fn a_token_expires_no_later_than_the_token_that_made_it() {
        let now = Utc::now();
        let in_days = |days| Some(now + TimeDelta::days(days));
        for (lifetime, maker_expiry, expected) in [
            (None, None, in_days(90)),
            (Some("never"), None, None),
            (None, in_days(3), in_days(3)),
            (Some("never"), in_days(3), in_days(3)),
            (Some("30d"), in_days(3), in_days(3)),
            (Some("1d"), in_days(3), in_days(1)),
        ] {
            assert_eq!(expiry_of_new_token(lifetime, maker_expiry, now).unwrap(), expected, "{lifetime:?}");
        }
    }

    #[test]
    fn only_a_named_token_limits_the_tokens_that_it_makes() {
        let mut maker = stored_token("short", "00");
        maker.view.expires = Some(Utc::now());
        let tokens = [maker];
        let limit = |name: &str| expiry_of_maker(&Caller::admin(name.to_owned()), &tokens).ok();
        assert_eq!(limit("short (token)"), Some(tokens[0].view.expires));
        assert_eq!(limit("short (admin)"), Some(None));
        assert_eq!(limit("revoked (token)"), None);
    }

    #[test]
    fn a_lifetime_of_zero_is_refused() {
        assert!(expiry_of_new_token(Some("0s"), None, Utc::now()).is_err());
        assert!(expiry_of_new_token(Some("1ms"), None, Utc::now()).is_ok());
    }

    #[test]
    fn an_expired_token_is_not_listed_as_waiting_to_be_enabled() {
        let now = Utc::now();
        let disabled = TokenView { disabled: true, ..stored_token("ci", "00").view };
        assert!(as_listed(disabled.clone(), now).disabled);
        assert!(!as_listed(TokenView { expires: Some(now), ..disabled }, now).disabled);
    }
}
