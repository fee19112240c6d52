//! What Git cannot bring back, as one file: the history, Towpath's own objects, and Terraform's state.

mod choose;
mod file;
mod holdings;
mod restore;

pub use file::{Contents, Header, Writer};
pub use holdings::BackupObjects;
pub use restore::{Restored, refuse_if_served, restore};
