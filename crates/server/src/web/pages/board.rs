//! Services against stages.

use serde_json::json;

use super::objections;
use crate::api::Answer;
use crate::api::board::GetBoard;
use crate::web::drawing::Drawing;
use crate::web::visit::{Page, Visit};

pub async fn show(visit: &Visit) -> Answer<Page> {
    let query = GetBoard {
        project: visit.project(),
        search: visit.fields.optional("search"),
        stage: visit.fields.optional("stage"),
        only: visit.fields.typed("only")?,
        page: visit.fields.typed("page")?,
        ..GetBoard::default()
    };
    let (outline, board) = tokio::try_join!(visit.outline(), visit.call(query))?;
    let (objections, drawing) = (objections::on_board(visit, &board).await, Drawing::of(&outline.stages));
    Ok(Page::new("board.html", json!({"board": board, "drawing": drawing, "objections": objections})))
}
