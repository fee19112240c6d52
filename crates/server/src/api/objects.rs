//! The operation that shows a service's live objects on its cluster.

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_config::ClusterRef;
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_crds::StagedServiceSpec;
use towpath_engine::connect;
use towpath_engine::tree::{self, LiveObject};
use towpath_kube::{Record, Records};

/// Show a service's live objects in a stage as a tree down to Pods, with their health and their events.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetObjects {
    pub project: String,
    pub stage: String,
    /// By default, the stage's own objects.
    #[serde(default)]
    pub service: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ObjectTree {
    pub objects: Vec<LiveObject>,
    /// How many were left out, beyond 300.
    pub more: usize,
    /// Why some Pods or events are missing.
    pub problems: Vec<Problem>,
}

impl Operation for GetObjects {
    type Output = ObjectTree;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/stages/{stage}/objects", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, Some(&self.stage))
    }

    async fn run(self, api: &Api, _: Caller) -> Answer<ObjectTree> {
        let (project, context) = api.project_with_context(&self.project).await?;
        let id = ServiceId::new(&self.stage, &self.service);
        let Self { project: name, stage, service } = self;
        let spec = StagedServiceSpec { project: name, stage, service, ..StagedServiceSpec::default() };
        let mut query = Records::query(Some(&project.name));
        let record_name = Record::new(spec, Default::default()).name();
        query.fields = format!("metadata.name={}", record_name.replace(['\\', ',', '='], "-"));
        let absent = || {
            let problem = Problem::new(format!("nothing of {:.200} has been applied", id.to_string()));
            Refusal::new(404, problem.hint("deploy a version there"))
        };
        let record = Records(&context.home).find(&query).await?.pop().ok_or_else(absent)?;
        let cluster = ClusterRef::of_secret(record.spec.cluster.kubeconfig_secret.as_deref());
        let cluster = connect(&context.home, &cluster, context.allow_exec_plugins).await?;
        let (objects, problems) = tree::read(&cluster, &record.status.inventory, &project.health_rules).await?;
        Ok(ObjectTree { objects, more: record.status.inventory.len().saturating_sub(tree::MAX_OBJECTS), problems })
    }
}
