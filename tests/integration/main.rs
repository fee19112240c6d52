//! The `towpath` command against real clusters, Helm, Kustomize and Gitea. Run it with `scripts/test`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failed helper is a failed test")]

mod adoption;
mod clusters;
mod commands;
mod corpus;
mod crashes;
mod git;
mod health;
mod holds;
mod hooks;
mod neighbours;
mod ownership;
mod pruning;
mod rendering;
mod secrets;
mod serve;
mod support;
mod sync;
mod validate;
mod yaml;
