//! The records of past and open deliveries, and the SQL store that keeps them.
//!
//! Stored records outlive releases, so their fields are only ever added, each with a default.

mod bookmarks;
mod connect;
mod evaluation;
mod event;
mod facts;
mod publishers;
mod queries;
mod run;
mod stage_record;
mod store;
mod task_kind;
mod tokens;
mod transfer;
mod workflows;

use chrono::{DateTime, SecondsFormat, Utc};

pub use connect::Database;
pub use evaluation::{Evaluation, ObjectiveResult, Target};
pub use event::{Event, EventKind};
pub use publishers::Publisher;
pub use queries::RunFilter;
pub use run::{Approver, Cause, Effect, PullRequest, Run, RunState, Task, TaskState, UpstreamWait, Verdict, WaitState};
pub use stage_record::{DatedVersion, SequenceResult, StageRecord};
pub use store::{Changes, History, SeenTag};
pub use task_kind::TaskKind;
pub use tokens::{Role, StoredToken, TokenView};
pub use transfer::{Dump, Piece, Restoring};
pub use workflows::{IfExists, WorkflowFilter, WorkflowRecord};

pub type Time = DateTime<Utc>;

/// Formats a time as messages and tables show it: in UTC, to the second.
pub fn format_time(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}
