//! The operations that read a project from Git, replace its shipyard and publish versions, for callers with no clone.

use std::collections::BTreeSet;

use base64::Engine;
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Api, Caller, Hub, Operation, Permission, Refusal, Route, Target, shipyard};
use towpath_config::{DELIVERY, Pin, Project, Version};
use towpath_core::problem::{Problem, Result};
use towpath_core::sources::AllowedSource;
use towpath_delivery::authoring::{Bundle, MAX_ZIP_BYTES, Publication, Published, StageChange, Updated};
use towpath_delivery::history::{Event, EventKind};
use towpath_git::Author;
use towpath_io::threads::blocking;

const MAX_COMMITS: usize = 200;

/// List the projects that the caller may see.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListProjects {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Projects {
    pub projects: Vec<String>,
}

impl Operation for ListProjects {
    type Output = Projects;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::default()
    }

    fn answer_for_server(&self, hub: &Hub, caller: &Caller) -> Option<Projects> {
        let names: Vec<Option<String>> = hub.visible_to(caller).iter().map(|hosted| hosted.name()).collect();
        // If the only project has not loaded, `run` answers instead, and reports why.
        if names == [None] {
            return None;
        }
        Some(Projects { projects: names.into_iter().flatten().collect() })
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<Projects> {
        Ok(Projects { projects: vec![api.only_project().await?.name.clone()] })
    }
}

/// Show a project's shipyard, and what each stage pins.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetProject {
    pub project: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ProjectView {
    pub name: String,
    /// The newest that loads.
    pub commit: Option<String>,
    pub shipyard: String,
    pub stages: Vec<String>,
    pub services: BTreeSet<String>,
    pub pins: Vec<PinView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PinView {
    pub stage: String,
    pub service: String,
    pub version: String,
    pub commit: Option<String>,
    pub previous: Option<String>,
    pub candidate: Option<String>,
}

impl Operation for GetProject {
    type Output = ProjectView;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<ProjectView> {
        let project = api.project(&self.project).await?;
        Ok(blocking(move || view(&project)).await??)
    }
}

fn view(project: &Project) -> Result<ProjectView> {
    let mut pins = Vec::new();
    for placement in project.placements.values() {
        if placement.id.is_stage() || placement.id.is_claim() {
            continue;
        }
        let pin = Pin::read(&project.snapshot, &placement.id).unwrap_or_default();
        pins.push(PinView {
            stage: placement.id.stage.clone(),
            service: placement.id.service.clone(),
            version: placement.version.name.clone(),
            commit: placement.version.commit.clone(),
            previous: pin.previous,
            candidate: pin.candidate.map(|candidate| candidate.name),
        });
    }
    Ok(ProjectView {
        name: project.name.clone(),
        commit: project.snapshot.head_id().map(str::to_owned),
        shipyard: shipyard::text_of(&project.snapshot)?,
        stages: project.stages.iter().map(|stage| stage.name.clone()).collect(),
        services: project.services.clone(),
        pins,
    })
}

/// Replace the shipyard. Stages that it adds get their folders, and those that it lacks lose them, in one commit.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateProject {
    pub project: String,
    /// The file's text, as it is or in base64.
    pub shipyard: String,
}

fn from_base64(text: &str) -> Option<Vec<u8>> {
    base64::engine::general_purpose::STANDARD.decode(text.split_whitespace().collect::<String>()).ok()
}

impl Operation for UpdateProject {
    type Output = Updated;

    fn route() -> Route {
        Route::new(Method::PUT, "/api/v1/projects/{project}", Permission::Admin)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Updated> {
        api.project(&self.project).await?;
        // Every shipyard contains a colon and base64 never does, so plain text is never decoded by mistake.
        let change = StageChange::Shipyard(from_base64(&self.shipyard).unwrap_or_else(|| self.shipyard.into_bytes()));
        let origin = api.delivery.settings.source.origin.clone();
        let author = Author::named(&caller.name);
        let updated = blocking(move || change.commit(&origin, &author)).await??;
        if updated.changed {
            api.announce(shipyard::update_event(&caller, &updated)).await;
        }
        Ok(updated)
    }
}

/// Make a version of a service: commit its files and tag them. It also takes `multipart/form-data`, with the ZIP as a
/// file.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Publish {
    pub project: String,
    pub service: String,
    pub version: String,
    /// A ZIP in base64, or the URL of a Git repository, with `#REV` for a branch or tag. Only
    /// `.keptn/services/SERVICE` is taken from it. By default, the service's folder as the repository has it.
    pub config: Option<String>,
    /// Each as `NAME:TAG`.
    #[serde(default)]
    pub images: Vec<String>,
    /// Each as `KEY=VALUE`.
    #[serde(default)]
    pub set: Vec<String>,
    #[serde(default)]
    pub no_deliver: bool,
    /// Where `config` is from a clone of the config repository: its commits, newest first. What it would undo of
    /// later ones is then refused.
    #[serde(default)]
    pub based_on: Vec<String>,
}

impl Operation for Publish {
    type Output = Published;

    fn route() -> Route {
        let route = Route::new(Method::POST, "/api/v1/projects/{project}/config", Permission::Deploy);
        Route { max_body_bytes: MAX_ZIP_BYTES * 3 / 2, ..route.checking_stages() }
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Published> {
        let project = api.project(&self.project).await?;
        caller.require_in(Permission::Deploy, stages_reached_by_publishing(&project, &self.service))?;
        let origin = api.delivery.settings.source.origin.clone();
        let bundle = match self.config {
            Some(config) => Some(read_bundle(api, config, self.service.clone()).await?),
            None => None,
        };
        // A chart or a manifest can name any namespace of the project, whichever stage it runs in.
        if caller.require(Permission::Deploy, None).is_err()
            && bundle.as_ref().is_some_and(|bundle| !bundle.is_at_head(&project.snapshot, &self.service))
        {
            let problem = Problem::new(format!(
                "publishing files that the branch lacks needs the role deployer in every stage, which {} lacks",
                caller.name
            ));
            return Err(Refusal::new(
                403,
                problem.hint("merge them first, and publish from an up-to-date clone or from outside one"),
            ));
        }
        let publication = Publication {
            service: self.service,
            version: self.version,
            images: self.images.iter().map(|image| image.parse()).collect::<Result<_>>()?,
            settings: self.set.iter().map(|setting| setting.parse()).collect::<Result<_>>()?,
            delivers: !self.no_deliver,
            author: Author::named(&caller.name),
            follows_remote: false,
            lineage: self.based_on.into_iter().take(MAX_COMMITS).collect(),
            bundle,
        };
        let published = publication.publish(&origin, &api.renderer).await?;
        if published.created {
            api.note_publisher(&self.project, &published, &caller).await;
            let event = Event::new(
                EventKind::VersionPublished,
                format!("{} published it as commit {:.10}", caller.name, published.commit),
            );
            api.announce(event.of_version(&published.service, &published.version)).await;
        }
        Ok(published)
    }
}

/// Returns the stages where a delivery starts, and those that follow the branch and so get the new files at once.
fn stages_reached_by_publishing<'a>(project: &'a Project, service: &str) -> Vec<&'a str> {
    let mut stages = project.shipyard.first_stages(DELIVERY);
    for placement in project.placements.values() {
        if placement.id.service == service && placement.version.name == Version::HEAD {
            stages.push(&placement.id.stage);
        }
    }
    stages
}

/// Reads a service's files from `config`, which is a Git URL or a ZIP in base64.
async fn read_bundle(api: &Api, config: String, service: String) -> Answer<Bundle> {
    let is_url = config.contains(':');
    if is_url {
        let url = AllowedSource::check(&api.allowed_sources, &config).map_err(|problem| Refusal::new(403, problem))?;
        let origin = api.delivery.settings.source.origin.clone();
        let bundle = blocking(move || Bundle::read(&url, &service, &origin)).await?;
        return bundle.map_err(|problem| Refusal::new(422, problem));
    }
    let neither =
        || Problem::new("`config` is neither a URL nor a ZIP in base64").hint("encode the file with `base64`");
    Ok(blocking(move || Bundle::of_zip(&from_base64(&config).ok_or_else(neither)?, &service)).await??)
}

/// List a service's versions, the highest SemVer first.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListVersions {
    pub project: String,
    pub service: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Versions {
    /// Each with the commit that its tag has now.
    pub versions: Vec<Version>,
}

impl Operation for ListVersions {
    type Output = Versions;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/services/{service}/versions", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<Versions> {
        let project = api.project(&self.project).await?;
        project.known_service(&self.service).map_err(|problem| Refusal::new(404, problem))?;
        Ok(blocking(move || Versions {
            versions: Version::all_of(&project.snapshot, &self.service).into_iter().rev().collect(),
        })
        .await?)
    }
}

/// Have the server look at the repository and its pull requests now, as a webhook does.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Refresh {
    pub project: String,
}

impl Operation for Refresh {
    type Output = Refresh;

    fn route() -> Route {
        let route = Route::new(Method::POST, "/api/v1/projects/{project}/refresh", Permission::Deploy);
        Route { success: 202, is_action: false, ..route.checking_stages() }
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<Self> {
        api.delivery.settings.source.hint();
        if let Some(pulls) = &api.delivery.settings.pulls {
            pulls.hint();
        }
        Ok(self)
    }
}
