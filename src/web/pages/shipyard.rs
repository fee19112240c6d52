//! The shipyard's editor. A change is previewed first, and saved only on the revision that it began from.

use serde_json::{Value, json};

use crate::api::Answer;
use crate::api::shipyard::{GetShipyard, PreviewShipyard, SaveShipyard, ShipyardChange};
use crate::web::drawing::Drawing;
use crate::web::fields::Fields;
use crate::web::visit::{Page, Visit};

async fn editor(visit: &Visit) -> Answer<Value> {
    let (outline, file) = tokio::try_join!(visit.outline(), visit.call(GetShipyard { project: visit.project() }))?;
    let based_on = visit.fields.optional("basedOn").unwrap_or(file.revision.clone());
    Ok(json!({"file": file, "basedOn": based_on, "drawing": Drawing::of(&outline.stages)}))
}

pub async fn show(visit: &Visit) -> Answer<Page> {
    Ok(Page::new("shipyard.html", editor(visit).await?))
}

fn change(fields: &Fields) -> ShipyardChange {
    match fields.get("change") {
        Some("add") => ShipyardChange::AddStage {
            name: fields.text("name"),
            neighbour: fields.text("neighbour"),
            beside: fields.get("place") == Some("beside"),
            like: fields.optional("like"),
            cluster: fields.optional("cluster"),
        },
        Some("remove") => ShipyardChange::RemoveStage(fields.text("stage")),
        // A browser ends every line of a form with CRLF.
        _ => ShipyardChange::Text(fields.get("text").unwrap_or("").replace("\r\n", "\n")),
    }
}

pub async fn submit(visit: &Visit) -> Answer<Page> {
    let (project, change, mut data) = (visit.project(), change(&visit.fields), editor(visit).await?);
    // Someone who has been shown the other edit may choose to go on from it.
    let based_on = visit.fields.optional("rebase").unwrap_or_else(|| visit.fields.text("basedOn"));
    data["basedOn"] = based_on.as_str().into();
    let outcome = match visit.fields.get("save") {
        None if visit.fields.get("edit").is_some() => Ok(()),
        None => visit.call(PreviewShipyard { project, change, based_on }).await.map(|preview| {
            (data["newDrawing"], data["preview"]) = (json!(Drawing::of(&preview.stages)), json!(preview));
        }),
        Some(how) => {
            let save = SaveShipyard { project, change, based_on, as_pull_request: how == "pull-request" };
            match visit.call(save).await {
                Ok(saved) if saved.pull_request.is_none() => {
                    return Ok(Page::Redirect(format!("{}?done=shipyard", visit.path(&["shipyard"]))));
                }
                saved => saved.map(|saved| data["pullRequest"] = saved.pull_request.into()),
            }
        }
    };
    let code = outcome.as_ref().map_or_else(|refusal| refusal.code, |()| 200);
    if let Err(refusal) = outcome {
        // The refusal may be about a commit that came only just now.
        (data["file"], data["refusal"]) = (editor(visit).await?["file"].take(), json!(refusal));
    }
    Ok(Page::Html { code, template: "shipyard.html", data })
}
