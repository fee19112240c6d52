//! The operations that read, preview and save the shipyard. A save is refused if someone else has changed it meanwhile.

use std::sync::Arc;

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::outline::{StageOutline, stages_of};
use super::plans::{PlanView, plan_edits};
use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_config::{self as config, Project, View};
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_delivery::authoring::{Place, StageChange, Updated};
use towpath_delivery::history::{Event, EventKind};
use towpath_delivery::review::markdown::text::code;
use towpath_git::{Author, CONFIG_FOLDER, Draft, Snapshot};
use towpath_io::threads::blocking;

pub(super) fn text_of(snapshot: &Snapshot) -> Result<String> {
    let file = View::new(snapshot, None).yaml_file(CONFIG_FOLDER, "shipyard")?;
    Ok(file.map(|file| String::from_utf8_lossy(&file.normalised().blob.bytes).into_owned()).unwrap_or_default())
}

pub(super) fn update_event(caller: &Caller, updated: &Updated) -> Event {
    let message = format!("{} updated the shipyard, whose stages are now {}", caller.name, list(&updated.stages, 20));
    Event::new(EventKind::ShipyardUpdated, message)
}

pub(super) fn revision_of(text: &str) -> String {
    Digest::of(text).short(16)
}

fn edit_conflict() -> Refusal {
    let problem = Problem::new("someone else has changed the shipyard since this edit began, so nothing was saved");
    Refusal::new(409, problem.hint("make the edit again on the newest one"))
}

impl Api {
    /// Returns the project in force and the repository's head. The head is newer if its commit does not load.
    pub(super) async fn head(&self, project: &str) -> Answer<(Arc<Project>, Snapshot)> {
        let project = self.project(project).await?;
        let source = &self.delivery.settings.source;
        if source.latest.borrow().problems.is_empty() {
            return Ok((project.clone(), project.snapshot.clone()));
        }
        let origin = source.origin.clone();
        Ok((project, blocking(move || origin.snapshot()).await??))
    }
}

/// Read the shipyard, to edit it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetShipyard {
    pub project: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ShipyardFile {
    pub text: String,
    /// The `basedOn` of a change to this text.
    pub revision: String,
    /// Whether the server has a forge to open a pull request on.
    pub can_propose: bool,
}

impl Operation for GetShipyard {
    type Output = ShipyardFile;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/shipyard", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<ShipyardFile> {
        let (_, head) = api.head(&self.project).await?;
        let text = blocking(move || text_of(&head)).await??;
        Ok(ShipyardFile { revision: revision_of(&text), text, can_propose: api.delivery.settings.pulls.is_some() })
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub enum ShipyardChange {
    /// The whole new file.
    Text(String),
    AddStage {
        name: String,
        /// The stage that it follows, or stands in parallel to.
        neighbour: String,
        #[serde(default)]
        beside: bool,
        /// Copy this stage's sequences, config and versions.
        like: Option<String>,
        /// A Secret in towpath-system with the kubeconfig of its cluster.
        cluster: Option<String>,
    },
    RemoveStage(String),
}

impl ShipyardChange {
    /// Drafts the commit. Returns `None` if `base` no longer has the shipyard that the change was made from.
    fn draft(&self, base: &Snapshot, based_on: &str) -> Result<Option<(Draft, Updated)>> {
        let change = match self.clone() {
            Self::Text(text) => StageChange::Shipyard(text.into_bytes()),
            Self::AddStage { name, neighbour, beside, like, cluster } => {
                let place = if beside { Place::Beside(neighbour) } else { Place::After(neighbour) };
                StageChange::Add { name, place, like, cluster }
            }
            Self::RemoveStage(name) => StageChange::Remove(name),
        };
        if revision_of(&text_of(base)?) != based_on {
            return Ok(None);
        }
        change.draft(base).map(Some)
    }
}

/// Show what a change to the shipyard would do. It saves nothing, and answers 409 if `basedOn` is out of date.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PreviewShipyard {
    pub project: String,
    pub change: ShipyardChange,
    pub based_on: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ShipyardPreview {
    /// Of the file. Empty if it stays as it is.
    pub diff: String,
    pub stages: Vec<StageOutline>,
    pub outcome: Updated,
    pub plan: PlanView,
}

impl Operation for PreviewShipyard {
    type Output = ShipyardPreview;

    fn route() -> Route {
        Route {
            is_action: false,
            ..Route::new(Method::POST, "/api/v1/projects/{project}/shipyard/previews", Permission::Admin)
        }
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<ShipyardPreview> {
        let (_, context) = api.project_with_context(&self.project).await?;
        api.delivery.settings.source.refresh().await;
        let (project, head) = api.head(&self.project).await?;
        let tried = blocking(move || {
            let (draft, outcome) = self.change.draft(&head, &self.based_on)?.ok_or_else(edit_conflict)?;
            let after = config::load(head.edited(&draft.edits)?)?;
            let old = text_of(&head)?;
            let new = text_of(&after.snapshot)?;
            let diff = similar::TextDiff::from_lines(&old, &new).unified_diff().to_string();
            let preview = ShipyardPreview { diff, stages: stages_of(&after), outcome, plan: PlanView::default() };
            Answer::Ok((preview, draft.edits))
        });
        let (preview, edits) = tried.await??;
        Ok(ShipyardPreview { plan: plan_edits(context, project, edits).await?, ..preview })
    }
}

/// Change the shipyard and the stages' folders, by a commit or a pull request. It answers 409 if `basedOn` is out of
/// date.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SaveShipyard {
    pub project: String,
    pub change: ShipyardChange,
    pub based_on: String,
    #[serde(default)]
    pub as_pull_request: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SavedShipyard {
    pub outcome: Updated,
    /// Its URL.
    pub pull_request: Option<String>,
}

impl Operation for SaveShipyard {
    type Output = SavedShipyard;

    fn route() -> Route {
        Route::new(Method::POST, "/api/v1/projects/{project}/shipyard", Permission::Admin)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<SavedShipyard> {
        api.project(&self.project).await?;
        if self.as_pull_request { self.propose(api, caller).await } else { self.commit(api, caller).await }
    }
}

impl SaveShipyard {
    async fn commit(self, api: &Api, caller: Caller) -> Answer<SavedShipyard> {
        let origin = api.delivery.settings.source.origin.clone();
        let author = Author::named(&caller.name);
        // The revision is checked against each head that the writer tries, so no race gets past it.
        let decide = move |base: &Snapshot| {
            let drafted = self.change.draft(base, &self.based_on)?;
            Ok(drafted.map_or((Draft::default(), None), |(draft, outcome)| (draft, Some(outcome))))
        };
        let written = blocking(move || origin.write(&author, decide)).await??;
        api.delivery.settings.source.refresh().await;
        let changed = written.has_changed;
        let outcome = written.verdict.ok_or_else(edit_conflict)?;
        if changed {
            api.record(update_event(&caller, &outcome)).await;
        }
        let commit = if changed { written.head } else { None };
        let outcome = Updated { commit, changed, ..outcome };
        Ok(SavedShipyard { outcome, pull_request: None })
    }

    async fn propose(self, api: &Api, caller: Caller) -> Answer<SavedShipyard> {
        let no_forge = || {
            Problem::new("this server has no forge")
                .hint("name one with --forge or the config's `forge`, or save as a commit")
        };
        let pulls = api.delivery.settings.pulls.as_ref().ok_or_else(no_forge)?;
        let origin = api.delivery.settings.source.origin.clone();
        let author = Author::named(&caller.name);
        let body = format!("Proposed through Towpath by {}.", code(&caller.name));
        let pushed = blocking(move || {
            let base = origin.snapshot()?;
            let (draft, outcome) = self.change.draft(&base, &self.based_on)?.ok_or_else(edit_conflict)?;
            let target = base.followed_branch()?.to_owned();
            // Saving the same change twice finds the same branch, and so the same pull request.
            let identity = serde_json::json!([base.head, self.change]).to_string();
            let branch = format!("shipyard/{}-{}", self.project, Digest::of(identity).short(10));
            let commit = origin.branch_off(&base, &branch, &draft, &author)?;
            Answer::Ok((branch, target, draft.message, Updated { commit: Some(commit), changed: true, ..outcome }))
        });
        let (branch, target, title, outcome) = pushed.await??;
        let pull = pulls.forge.open_pull((&branch, &target), &format!("{:.200}", title.trim()), &body).await?;
        pulls.hint();
        let message = format!("{} proposed a change to the shipyard in {}", caller.name, pull.url);
        api.record(Event::new(EventKind::ShipyardProposed, message)).await;
        Ok(SavedShipyard { outcome, pull_request: Some(pull.url) })
    }
}
