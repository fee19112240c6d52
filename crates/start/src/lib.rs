//! `towpath-start`, the small program that runs first in every container that a service definition describes.
//!
//! Start with `program/mod.rs`. The other modules are shared with Towpath itself, so that a config file reads the same
//! in a plan and in a container. The crate depends on no other of Towpath's, and has no async runtime.

pub mod address;
pub mod mentions;
pub mod program;
pub mod templates;
pub mod workflow;
