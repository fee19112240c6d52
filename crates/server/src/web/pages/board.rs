//! The board page, which shows each service in each stage.

use serde_json::json;

use super::approval_refusals;
use crate::api::Answer;
use crate::api::board::GetBoard;
use crate::web::drawing::Drawing;
use crate::web::page_request::{Page, PageRequest};

pub async fn show(request: &PageRequest) -> Answer<Page> {
    let query = GetBoard {
        project: request.project(),
        search: request.fields.optional("search"),
        stage: request.fields.optional("stage"),
        only: request.fields.typed("only")?,
        page: request.fields.typed("page")?,
        ..GetBoard::default()
    };
    let (outline, board) = tokio::try_join!(request.outline(), request.call(query))?;
    let approval_refusals = approval_refusals::for_board(request, &board).await;
    let drawing = Drawing::of(&outline.stages);
    Ok(Page::new("board.html", json!({"board": board, "drawing": drawing, "objections": approval_refusals})))
}
