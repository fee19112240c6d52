//! The `unlock` command, which releases the lock on a Terraform state.

use clap::Args;
use serde_json::json;

use super::args::Global;
use super::{Exit, Outcome, output};
use towpath_controllers as controllers;
use towpath_core::object::Object;
use towpath_core::problem::Problem;

/// Release the lock on a Terraform state, and run it again
#[derive(Args)]
#[command(after_help = "Example:\n  towpath unlock 6c2f1b1e-53a8-4c0e-9d57-0a3e1c9b7f42")]
pub struct Unlock {
    /// The lock's id, from status
    id: String,
}

impl Unlock {
    pub async fn run(self, global: &Global) -> Outcome {
        let unknown = || {
            Problem::new(format!("no state is kept waiting by the lock {}", self.id))
                .hint("`towpath status` shows the current ones")
        };
        let state = controllers::unlock(&*global.home().await?, &self.id).await?.ok_or_else(unknown)?;
        if global.is_json() {
            output::json(&json!({"id": self.id, "namespace": state.namespace(), "name": state.name()}));
        } else {
            output::line(format!(
                "The next run of {} releases the lock: at once under a server, or else at `towpath sync`.",
                state.id()
            ));
        }
        Ok(Exit::Success)
    }
}
