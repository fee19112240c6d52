//! Files, subprocesses, outgoing HTTP and blocking work, each under a deadline or a size limit. It also has the process's
//! metrics, and the store for workflows' logs.
//!
//! Start with `process/mod.rs`, which runs Helm, Kustomize, SOPS and OpenTofu.

pub mod files;
pub mod log_store;
pub mod metrics;
pub mod outbound;
pub mod process;
pub mod threads;
pub mod workers;
