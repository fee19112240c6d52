//! A connection to one cluster, and what Towpath keeps in its own.
//!
//! Start with `api.rs`, which makes every request.

mod api;
mod connect;
mod discovery;
mod error;
mod install;
mod large_records;
mod latest_project_state;
mod lease;
mod limiter;
mod objects;
mod project_state;
mod records;
mod resource;
pub mod tenant;
mod tenant_namespaces;
mod watch;
mod write_guard;

pub use api::{Cluster, FIELD_MANAGER};
pub use connect::{Access, HomeOptions, read_kubeconfig, read_secret};
pub use discovery::{Discovery, Lookup};
pub use error::ApiError;
pub use install::{KEY_SECRET, hash_key, install, install_all, stored_hash_key};
pub use latest_project_state::LatestProjectState;
pub use lease::{Attempt, Holder, Lease};
pub use objects::Objects;
pub use project_state::{Confirmation, PreviewTerm, ProjectState, Scope, Suspension};
pub use records::{Record, Records};
pub use resource::{Query, Resource};
pub use watch::WatchEvent;
