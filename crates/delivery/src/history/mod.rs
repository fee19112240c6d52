//! What was delivered, and what is on its way: the records, and the SQL store that keeps them.
//!
//! Stored records outlive releases, so their fields are only ever added, each with a default.

mod bookmarks;
mod connect;
mod evaluation;
mod event;
mod facts;
mod lane;
mod publishers;
mod queries;
mod run;
mod store;
mod tokens;
mod transfer;
mod workflows;

use chrono::{DateTime, SecondsFormat, Utc};

pub use connect::Database;
pub use evaluation::{Evaluation, ObjectiveResult, Target};
pub use event::{Event, EventKind};
pub use lane::{Lane, SequenceResult, Stamp};
pub use publishers::Publisher;
pub use queries::RunFilter;
pub use run::{Approver, Cause, Effect, PullRequest, Run, RunState, Task, TaskState, UpstreamWait, Verdict, WaitState};
pub use store::{Changes, History, SeenTag};
pub use tokens::{Role, StoredToken, TokenView};
pub use transfer::{Dump, Piece, Restoring};
pub use workflows::{WorkflowFilter, WorkflowRecord};

pub type Time = DateTime<Utc>;

/// As messages and tables show a time: in UTC, to the second.
pub fn format_time(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}
