//! Towpath keeps Kubernetes clusters equal to a `.keptn` folder in Git.
//!
//! Its interface is the `towpath` command, which [`run`] is. `docs/architecture.md` describes the modules.

#![cfg(not(start_only))]

mod api;
mod authoring;
mod backoff;
mod backup;
mod cli;
mod client;
mod cluster;
mod config;
mod controllers;
mod delivery;
mod digest;
mod engine;
mod events;
mod files;
mod forge;
#[cfg(test)]
mod fuzz;
mod git;
mod history;
mod import;
mod log_store;
mod metrics;
mod notifications;
mod object;
mod outbound;
mod packing;
mod plan;
mod pod;
mod problem;
mod process;
mod redact;
mod render;
mod resources;
mod review;
mod server;
mod signing;
mod sources;
mod start;
mod sync;
mod tenant;
mod terraform;
mod threads;
mod triggers;
mod web;
mod wording;
mod workers;
mod yaml;

pub use cli::run;
