//! The `token` commands, which manage a project's API tokens on a server.

use chrono::Utc;
use clap::Subcommand;

use super::args::{Global, Server};
use super::output::{PLAIN, paint};
use super::table::{self, Row};
use super::{Exit, Outcome, output};
use towpath_delivery::history::{Role, TokenView, format_time};
use towpath_server::api::tokens::{CreateToken, EnableToken, ListTokens, RevokeToken, Tokens, expiry_warning};
use towpath_server::client::Client;

/// Make, list, revoke and enable a project's named tokens
#[derive(Subcommand)]
#[command(after_help = "Examples:\n  towpath token create ci --role deployer\n  towpath token revoke ci")]
pub enum Token {
    /// Print a new token, which is not shown again
    #[command(after_help = "Example:\n  towpath token create ci --role deployer --stage dev --lifetime 30d")]
    Create {
        /// The token's name
        name: String,
        /// What it may do
        #[arg(long, value_enum)]
        role: Role,
        /// Only in this stage; may be repeated
        #[arg(long = "stage", value_name = "NAME")]
        stages: Vec<String>,
        /// Up to a year, or `never` [default: 90d]
        #[arg(long, value_name = "DURATION")]
        lifetime: Option<String>,
        #[command(flatten)]
        server: Server,
    },
    /// List them, without their values
    #[command(after_help = "Example:\n  towpath token list --project shop")]
    List {
        #[command(flatten)]
        server: Server,
    },
    /// End one at once
    #[command(after_help = "Example:\n  towpath token revoke ci")]
    Revoke {
        /// The token's name
        name: String,
        #[command(flatten)]
        server: Server,
    },
    /// Let tokens work again that a restore has disabled
    #[command(after_help = "Example:\n  towpath token enable ci on-call")]
    Enable {
        /// The tokens' names
        #[arg(required_unless_present = "all")]
        names: Vec<String>,
        /// Every token of the project, even those that were revoked after the backup
        #[arg(long, conflicts_with = "names")]
        all: bool,
        #[command(flatten)]
        server: Server,
    },
}

impl Token {
    pub async fn run(self, global: &Global) -> Outcome {
        let (Self::Create { server, .. }
        | Self::List { server }
        | Self::Revoke { server, .. }
        | Self::Enable { server, .. }) = &self;
        let client = server.connect().await?;
        let project = client.project.clone();
        match self {
            Self::Create { name, role, stages, lifetime, .. } => {
                let made = client
                    .call(&CreateToken {
                        project,
                        name,
                        role,
                        stages: Some(stages).filter(|stages| !stages.is_empty()),
                        lifetime,
                    })
                    .await?;
                if global.is_json() {
                    output::json(&made);
                } else {
                    output::line(paint(PLAIN, made.token));
                    if let Some(end) = made.view.expires {
                        output::stderr_line(format!("It expires at {}.", format_time(end)));
                    }
                }
            }
            Self::List { .. } => match client.call(&ListTokens { project }).await? {
                listed if global.is_json() => output::json(&listed),
                listed if listed.tokens.is_empty() => output::line("There are none. `towpath token create` makes one."),
                listed => {
                    let header = table::header(&["NAME", "ROLE", "STAGES", "MADE", "BY", "EXPIRES", "STATE"]);
                    table::print(header, listed.tokens.iter().map(row));
                    for warning in listed.tokens.iter().filter_map(expiry_warning) {
                        output::problem(&warning);
                    }
                }
            },
            Self::Enable { names, all, .. } => return enable(global, &client, names, all).await,
            Self::Revoke { name, .. } => {
                let ended = client.call(&RevokeToken { project, name }).await?;
                if global.is_json() {
                    output::json(&ended)
                } else {
                    output::line(paint(PLAIN, format!("Revoked {}.", ended.name)))
                }
            }
        }
        Ok(Exit::Success)
    }
}

async fn enable(global: &Global, client: &Client, mut names: Vec<String>, all: bool) -> Outcome {
    if all {
        let tokens = client.call(&ListTokens { project: client.project.clone() }).await?.tokens;
        names = tokens.into_iter().filter(|token| token.disabled).map(|token| token.name).collect();
    }
    let mut enabled = Vec::new();
    for name in names {
        let token = client.call(&EnableToken { project: client.project.clone(), name }).await?;
        if !global.is_json() {
            output::line(paint(PLAIN, format!("Enabled {}.", token.name)));
        }
        enabled.push(token);
    }
    if global.is_json() {
        output::json(&Tokens { tokens: enabled });
    } else if enabled.is_empty() {
        output::line("No token is disabled.");
    }
    Ok(Exit::Success)
}

fn state(token: &TokenView) -> &'static str {
    if token.expires.is_some_and(|end| end <= Utc::now()) {
        "expired"
    } else if token.disabled {
        "disabled"
    } else {
        "active"
    }
}

fn row(token: &TokenView) -> Row {
    let stages = token.stages.as_ref().map_or("all".to_owned(), |stages| stages.join(", "));
    let expires = token.expires.map_or("never".to_owned(), format_time);
    [
        token.name.clone(),
        token.role.to_string(),
        stages,
        format_time(token.created),
        token.created_by.clone(),
        expires,
        state(token).to_owned(),
    ]
    .map(|cell| (PLAIN, cell))
    .into()
}
