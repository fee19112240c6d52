//! Towpath keeps Kubernetes clusters equal to a `.keptn` folder in Git.
//!
//! Its interface is the `towpath` command, which [`run`] is. `docs/architecture.md` describes the modules.

mod cli;
mod cluster;
mod config;
mod digest;
mod engine;
mod events;
mod git;
mod object;
mod plan;
mod problem;
mod process;
mod redact;
mod render;
mod resources;
mod server;
mod sync;
mod yaml;

pub use cli::run;
