//! Carries an edit of the shipyard over to a newer one, so that saving it keeps what someone else has changed.

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::shipyard::{revision_of, text_of};
use super::{Answer, Api, Caller, Operation, Permission, Route, Target};
use towpath_config::View;
use towpath_git::{CONFIG_FOLDER, Snapshot, TextMerge, merge_text};
use towpath_io::threads::blocking;

/// Merge an edited shipyard with the changes that others have made since `basedOn`. It saves nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct MergeShipyard {
    pub project: String,
    /// The whole edited file.
    pub text: String,
    pub based_on: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MergedShipyard {
    /// It has Git's markers wherever both edits changed the same lines.
    pub text: String,
    pub has_conflicts: bool,
    /// The `basedOn` of a change to this text.
    pub revision: String,
}

impl Operation for MergeShipyard {
    type Output = MergedShipyard;

    fn route() -> Route {
        let route = Route::new(Method::POST, "/api/v1/projects/{project}/shipyard/merges", Permission::Admin);
        Route { is_action: false, ..route }
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<MergedShipyard> {
        api.delivery.settings.source.refresh().await;
        let (_, head) = api.head(&self.project).await?;
        blocking(move || {
            let theirs = text_of(&head)?;
            let revision = revision_of(&theirs);
            // With no known base, every line that differs is a conflict, so nothing is overwritten unseen.
            let base = if revision == self.based_on { Some(theirs.clone()) } else { earlier(&head, &self.based_on) };
            let TextMerge { text, has_conflicts } = merge_text(&base.unwrap_or_default(), &self.text, &theirs)?;
            Ok(MergedShipyard { text, has_conflicts, revision })
        })
        .await?
    }
}

/// Finds the shipyard with that revision among the branch's recent commits.
fn earlier(head: &Snapshot, revision: &str) -> Option<String> {
    let text_at = |id: &String| {
        let commit = head.commit(id)?;
        let mut view = View::new(head, Some(&commit));
        view.take_from_commit(&format!("{CONFIG_FOLDER}/shipyard.yaml"));
        view.take_from_commit(&format!("{CONFIG_FOLDER}/shipyard.yml"));
        let file = view.yaml_file(CONFIG_FOLDER, "shipyard").ok()??;
        Some(String::from_utf8_lossy(&file.normalised().blob.bytes).into_owned())
    };
    head.lineage().iter().filter_map(text_at).find(|text| revision_of(text) == revision)
}
