//! The log, which goes to stderr. `TOWPATH_LOG` overrides its level.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

fn filter(default: &str) -> EnvFilter {
    EnvFilter::try_from_env("TOWPATH_LOG").unwrap_or_else(|_| default.into())
}

/// Sets up logging for a short-lived command, which shows only warnings, and only their text.
pub fn for_a_command() {
    let logs = tracing_subscriber::fmt().with_env_filter(filter("towpath=warn")).with_writer(io::stderr);
    logs.without_time().with_target(false).with_level(false).with_ansi(false).init();
}

pub fn for_a_server(as_json: bool) {
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter("towpath=info")).with_writer(io::stderr).with_target(false);
    if as_json {
        logs.json().flatten_event(true).init();
    } else {
        logs.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init();
    }
}
