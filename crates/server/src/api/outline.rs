//! The operations that show a project's stages, the triggers between them, and its commits.

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_config::{Project, Promotion, Sequence, Stage, Trigger};
use towpath_core::problem::Problem;
use towpath_delivery::history::Time;
use towpath_forge::repository_page;
use towpath_git::CommitDetails;
use towpath_io::threads::blocking;

/// Show a project's stages, and what triggers each of their sequences.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetOutline {
    pub project: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Outline {
    /// The newest that loads.
    pub commit: Option<String>,
    /// The repository's web page, if its URL tells.
    pub repository: Option<String>,
    /// Why the server cannot follow the repository.
    pub problems: Vec<Problem>,
    pub stages: Vec<StageOutline>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StageOutline {
    pub name: String,
    pub namespace: String,
    /// Absent for Towpath's own.
    pub cluster: Option<String>,
    pub frozen_until: Option<Time>,
    pub promotes_by_pull_request: bool,
    pub sequences: Vec<SequenceOutline>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SequenceOutline {
    pub name: String,
    pub tasks: Vec<String>,
    pub triggers: Vec<TriggerOutline>,
}

/// The sequence whose end starts this one.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TriggerOutline {
    pub stage: String,
    pub sequence: String,
    pub on_failure: bool,
    /// Whether a rejected approval is such an end.
    pub on_rejection: bool,
}

pub(super) fn stages_of(project: &Project) -> Vec<StageOutline> {
    let trigger = |trigger: &Trigger| {
        let (stage, sequence) = trigger.event.strip_suffix(".finished")?.split_once('.')?;
        Some(TriggerOutline {
            stage: stage.to_owned(),
            sequence: sequence.to_owned(),
            on_failure: trigger.is_for_failure(),
            on_rejection: trigger.selects("fail", "approval"),
        })
    };
    let sequence = |(_, sequence): (&str, &Sequence)| SequenceOutline {
        name: sequence.name.clone(),
        tasks: sequence.tasks.iter().map(|task| task.name.clone()).collect(),
        triggers: sequence.triggered_on.iter().filter_map(trigger).collect(),
    };
    let stage = |stage: &Stage| StageOutline {
        name: stage.name.clone(),
        namespace: stage.namespace.clone(),
        cluster: stage.cluster.secret().map(str::to_owned),
        frozen_until: stage.freeze(chrono::Utc::now()).map(|(end, _)| end),
        promotes_by_pull_request: stage.promotion == Promotion::PullRequest,
        sequences: project.shipyard.sequences().filter(|(of, _)| *of == stage.name).map(sequence).collect(),
    };
    project.stages.iter().map(stage).collect()
}

impl Operation for GetOutline {
    type Output = Outline;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/outline", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<Outline> {
        let project = api.project(&self.project).await?;
        let source = &api.delivery.settings.source;
        Ok(Outline {
            commit: project.snapshot.head_id().map(str::to_owned),
            repository: source.origin.url().and_then(repository_page),
            problems: source.latest.borrow().problems.clone(),
            stages: stages_of(&project),
        })
    }
}

/// Show a commit of the config repository, with the names of the files that it changes.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetCommit {
    pub project: String,
    pub id: String,
}

impl Operation for GetCommit {
    type Output = CommitDetails;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/commits/{id}", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<CommitDetails> {
        let project = api.project(&self.project).await?;
        let unknown = Problem::new(format!("the repository has no commit `{:.100}`", self.id))
            .hint("it may have been dropped by a forced push");
        let found = blocking(move || project.snapshot.describe(&self.id)).await??;
        let mut commit = found.ok_or_else(|| Refusal::new(404, unknown))?;
        caller.conceal_commit(&mut commit);
        Ok(commit)
    }
}
