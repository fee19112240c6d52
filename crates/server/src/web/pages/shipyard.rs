//! The shipyard's editor. A change is previewed first, and saved only on the revision that it began from.

use serde_json::{Value, json};

use crate::api::shipyard::{GetShipyard, PreviewShipyard, SaveShipyard, ShipyardChange};
use crate::api::shipyard_merge::MergeShipyard;
use crate::api::{Answer, Refusal};
use crate::web::drawing::Drawing;
use crate::web::fields::Fields;
use crate::web::page_request::{Page, PageRequest};

async fn editor(request: &PageRequest) -> Answer<Value> {
    let (outline, file) =
        tokio::try_join!(request.outline(), request.call(GetShipyard { project: request.project() }))?;
    let based_on = request.fields.optional("basedOn").unwrap_or(file.revision.clone());
    Ok(json!({"file": file, "basedOn": based_on, "drawing": Drawing::of(&outline.stages)}))
}

pub async fn show(request: &PageRequest) -> Answer<Page> {
    Ok(Page::new("shipyard.html", editor(request).await?))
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

pub async fn submit(request: &PageRequest) -> Answer<Page> {
    let project = request.project();
    let mut change = change(&request.fields);
    let mut based_on = request.fields.text("basedOn");
    let mut merged_text = None;
    let mut has_conflicts = false;
    match (request.fields.optional("rebase"), &mut change) {
        // The text is the whole file, so it would replace the other edit unless the two are merged.
        (Some(_), ShipyardChange::Text(text)) => {
            let merged = request.call(MergeShipyard { project: project.clone(), text: text.clone(), based_on }).await?;
            merged_text = Some(merged.text.clone());
            *text = merged.text;
            based_on = merged.revision;
            has_conflicts = merged.has_conflicts;
        }
        (Some(newest), _) => based_on = newest,
        (None, _) => {}
    }
    let mut data = editor(request).await?;
    data["basedOn"] = based_on.as_str().into();
    data["mergedText"] = merged_text.into();
    data["hasConflicts"] = has_conflicts.into();
    let save_as = request.fields.get("save");
    let returns_to_editor = save_as.is_none() && request.fields.get("edit").is_some();
    if has_conflicts || returns_to_editor {
        return Ok(Page::new("shipyard.html", data));
    }
    if let Some(save_as) = save_as {
        let save = SaveShipyard { project, change, based_on, as_pull_request: save_as == "pull-request" };
        let saved = match request.call(save).await {
            Ok(saved) => saved,
            Err(refusal) => return refused(request, data, refusal).await,
        };
        let Some(pull_request) = saved.pull_request else {
            return Ok(Page::Redirect(format!("{}?done=shipyard", request.path(&["shipyard"]))));
        };
        data["pullRequest"] = pull_request.into();
    } else {
        let preview = match request.call(PreviewShipyard { project, change, based_on }).await {
            Ok(preview) => preview,
            Err(refusal) => return refused(request, data, refusal).await,
        };
        data["newDrawing"] = json!(Drawing::of(&preview.stages));
        data["preview"] = json!(preview);
    }
    Ok(Page::new("shipyard.html", data))
}

/// Shows the editor again with a refusal. The file is read anew, since the refusal may be about a very recent commit.
async fn refused(request: &PageRequest, mut data: Value, refusal: Refusal) -> Answer<Page> {
    data["file"] = editor(request).await?["file"].take();
    data["refusal"] = json!(refusal);
    Ok(Page::Html { code: refusal.code, template: "shipyard.html", data })
}
