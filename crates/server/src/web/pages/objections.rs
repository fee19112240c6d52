//! Why the visitor cannot approve a run in spite of their role.

use std::collections::BTreeMap;

use crate::api::board::Board;
use crate::web::visit::Visit;
use towpath_core::object::ServiceId;
use towpath_delivery::history::{Run, RunState};

/// By the run's id.
type Objections = BTreeMap<String, String>;

pub async fn on_board(visit: &Visit, board: &Board) -> Objections {
    let mut objections = Objections::new();
    for matter in &board.attention.approvals {
        if let Some(run) = &matter.run
            && let Some(why) = visit.objection(&ServiceId::new(&matter.stage, &matter.service), &run.version).await
        {
            objections.insert(run.id.clone(), why);
        }
    }
    objections
}

pub async fn to_run(visit: &Visit, run: &Run) -> Objections {
    if run.state != RunState::WaitingForApproval {
        return Objections::new();
    }
    visit.objection(&run.lane(), &run.version).await.map(|why| (run.id.clone(), why)).into_iter().collect()
}
