//! Backs up and restores what Git cannot bring back: the history, Towpath's own objects, and Terraform's state.
//! `objects.rs` says what is saved, and `plan.rs` decides what is restored.

mod file;
mod objects;
mod plan;
mod restore;

pub use file::{Contents, Header, Writer};
pub use objects::BackupObjects;
pub use restore::{Restored, refuse_if_served, restore};
