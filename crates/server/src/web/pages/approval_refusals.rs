//! Works out why the user cannot approve a run although they have the role, so that a page can say so.

use std::collections::BTreeMap;

use crate::api::board::Board;
use crate::web::page_request::PageRequest;
use towpath_core::object::ServiceId;
use towpath_delivery::history::{Run, RunState};

/// The reason why an approval would be refused, by the run's id.
type ApprovalRefusals = BTreeMap<String, String>;

pub async fn for_board(request: &PageRequest, board: &Board) -> ApprovalRefusals {
    let mut approval_refusals = ApprovalRefusals::new();
    for item in &board.attention.approvals {
        if let Some(run) = &item.run
            && let Some(why) = request.approval_refusal(&ServiceId::new(&item.stage, &item.service), &run.version).await
        {
            approval_refusals.insert(run.id.clone(), why);
        }
    }
    approval_refusals
}

pub async fn for_run(request: &PageRequest, run: &Run) -> ApprovalRefusals {
    let mut approval_refusals = ApprovalRefusals::new();
    if run.state == RunState::WaitingForApproval
        && let Some(why) = request.approval_refusal(&run.service_id(), &run.version).await
    {
        approval_refusals.insert(run.id.clone(), why);
    }
    approval_refusals
}
