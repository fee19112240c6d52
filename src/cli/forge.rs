//! The flags that name a forge, and the CI variables that supply their defaults.

use clap::Args;
use serde_json::Value;

use super::environment::variable;
use towpath_core::problem::{Problem, Result};
use towpath_forge::{Credentials, Kind, Settings};

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Forge options")]
pub struct ForgeFlags {
    /// Where the pull requests are; its token comes from $TOWPATH_FORGE_TOKEN, else $TOWPATH_GIT_TOKEN
    #[arg(long, env = "TOWPATH_FORGE", value_enum, value_name = "KIND")]
    forge: Option<Kind>,
    /// The root of its API [default: the usual one on the repository's host]
    #[arg(long, env = "TOWPATH_FORGE_URL", value_name = "URL")]
    forge_url: Option<String>,
    /// The repository there [default: as in its URL]
    #[arg(long, env = "TOWPATH_FORGE_REPOSITORY", value_name = "OWNER/NAME")]
    forge_repository: Option<String>,
    /// Let people `/towpath allow` their own commits, as a team of one has to
    #[arg(long, env = "TOWPATH_FORGE_SELF_ALLOW")]
    forge_self_allow: bool,
}

impl ForgeFlags {
    /// Fills in what is not given from the variables of GitHub's, Gitea's, Forgejo's or GitLab's CI.
    pub fn with_ci_defaults(self) -> Self {
        let github = variable("GITHUB_API_URL").map(|api| {
            let kind = if api.trim_end_matches('/').ends_with("/api/v1") { Kind::Gitea } else { Kind::Github };
            (kind, api, variable("GITHUB_REPOSITORY"))
        });
        let gitlab = || Some((Kind::Gitlab, variable("CI_API_V4_URL")?, variable("CI_MERGE_REQUEST_PROJECT_PATH")));
        // One forge's token must not go to the API of another that runs the job.
        let is_that_forge = |(kind, ..): &(Kind, _, _)| {
            self.forge.is_none_or(|named| named == *kind || (named, *kind) == (Kind::Forgejo, Kind::Gitea))
        };
        let Some((kind, api, repository)) = github.or_else(gitlab).filter(is_that_forge) else { return self };
        Self {
            forge: self.forge.or(Some(kind)),
            forge_url: self.forge_url.or(Some(api)),
            forge_repository: self.forge_repository.or(repository),
            ..self
        }
    }

    pub fn names_one(&self) -> bool {
        self.forge.is_some()
    }

    /// `None` if no forge is named. `remote` is the repository's URL.
    pub fn settings(self, remote: Option<&str>) -> Result<Option<Settings>> {
        let Some(kind) = self.forge else { return Ok(None) };
        let settings = Settings::new(kind, (self.forge_url, self.forge_repository), remote, credentials(kind)?)?;
        Ok(Some(Settings { may_self_allow: self.forge_self_allow, ..settings }))
    }
}

fn credentials(kind: Kind) -> Result<Credentials> {
    if kind == Kind::Github
        && let Some(id) = variable("TOWPATH_GITHUB_APP_ID")
    {
        let key_file = variable("TOWPATH_GITHUB_APP_KEY").unwrap_or_default().into();
        return Ok(Credentials::GitHubApp { id, key_file });
    }
    match variable("TOWPATH_FORGE_TOKEN").or_else(|| variable("TOWPATH_GIT_TOKEN")) {
        Some(token) => Ok(Credentials::Token(token)),
        None => Err(Problem::new("there is no token for the forge")
            .hint("set TOWPATH_FORGE_TOKEN, or for a GitHub App, TOWPATH_GITHUB_APP_ID and TOWPATH_GITHUB_APP_KEY")),
    }
}

/// Returns the number of the pull request that this CI job runs for.
pub async fn pull_request_of_job() -> Option<u64> {
    if let Some(number) = variable("CI_MERGE_REQUEST_IID") {
        return number.parse().ok();
    }
    let event = tokio::fs::read(variable("GITHUB_EVENT_PATH").unwrap_or_default()).await.unwrap_or_default();
    let in_event =
        serde_json::from_slice::<Value>(&event).ok().and_then(|event| event["pull_request"]["number"].as_u64());
    in_event.or_else(|| variable("GITHUB_REF")?.strip_prefix("refs/pull/")?.split('/').next()?.parse().ok())
}
