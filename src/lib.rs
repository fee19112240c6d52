//! The `towpath` command, which keeps Kubernetes clusters equal to a `.keptn` folder in Git.
//!
//! This crate has the commands and the importers, and is the only one that prints. Start with `cli/mod.rs`.
//! `docs/architecture.md` describes the crates below it.

mod cli;
#[cfg(test)]
mod fuzz;
mod import;

pub use cli::run;
