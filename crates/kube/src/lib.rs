//! A connection to one cluster, and what Towpath keeps in its own.
//!
//! Start with `api.rs`, which makes every request.

mod api;
mod catalog;
mod conduct;
mod connect;
mod error;
mod install;
mod large_records;
mod latest_ledger;
mod lease;
mod ledger;
mod objects;
mod pace;
mod records;
mod resource;
pub mod tenant;
mod watch;

pub use api::{Cluster, FIELD_MANAGER};
pub use catalog::{Catalog, Lookup};
pub use connect::{Access, HomeOptions, read_kubeconfig, read_secret};
pub use error::ApiError;
pub use install::{KEY_SECRET, hash_key, install, install_all, stored_hash_key};
pub use latest_ledger::LatestLedger;
pub use lease::{Attempt, Holder, Lease};
pub use ledger::{Confirmation, Ledger, PreviewTerm, Scope, Suspension};
pub use objects::Objects;
pub use records::{Record, Records};
pub use resource::{Query, Resource};
pub use watch::Seen;
