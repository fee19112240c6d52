//! The shipyard's editor. A change is previewed first, and saved only on the revision that it began from.

use serde_json::{Value, json};

use crate::api::Answer;
use crate::api::shipyard::{GetShipyard, PreviewShipyard, SaveShipyard, ShipyardChange};
use crate::api::shipyard_merge::MergeShipyard;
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
    let project = visit.project();
    let mut change = change(&visit.fields);
    let mut based_on = visit.fields.text("basedOn");
    let mut merged_text = None;
    let mut has_conflicts = false;
    match (visit.fields.optional("rebase"), &mut change) {
        // The text is the whole file, so it would replace the other edit unless the two are merged.
        (Some(_), ShipyardChange::Text(text)) => {
            let merged = visit.call(MergeShipyard { project: project.clone(), text: text.clone(), based_on }).await?;
            merged_text = Some(merged.text.clone());
            *text = merged.text;
            based_on = merged.revision;
            has_conflicts = merged.has_conflicts;
        }
        (Some(newest), _) => based_on = newest,
        (None, _) => {}
    }
    let mut data = editor(visit).await?;
    data["basedOn"] = based_on.as_str().into();
    data["mergedText"] = merged_text.into();
    data["hasConflicts"] = has_conflicts.into();
    let outcome = match visit.fields.get("save") {
        _ if has_conflicts => Ok(()),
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
