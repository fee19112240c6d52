//! Lets code outside the engine render a service as it would be rendered for its stage's cluster.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::{Context, connect, outputs};
use towpath_config::{ClusterRef, Inputs, Project, Source};
use towpath_core::problem::Result;
use towpath_io::threads::lock;
use towpath_kube::{Cluster, stored_hash_key};
use towpath_render::Environment;

type Connection = Arc<OnceCell<Result<Arc<Cluster>>>>;

/// It connects to each cluster once.
pub struct Environments<'a> {
    context: &'a Context,
    connections: Mutex<HashMap<ClusterRef, Connection>>,
}

impl<'a> Environments<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, connections: Mutex::default() }
    }

    pub async fn of(&self, project: &Project, stage: &str, inputs: &Inputs) -> Result<Environment> {
        let Context { home, allow_exec_plugins, .. } = self.context;
        let outputs = Arc::new(outputs::read(home, project, inputs, true).await?.0);
        let candidate = inputs.candidate.as_ref().map(|candidate| &*candidate.inputs);
        let mut environment = Environment::default();
        if candidate.into_iter().chain([inputs]).any(|inputs| matches!(inputs.source, Source::Helm(_))) {
            let name = &project.known_stage(stage)?.cluster;
            let connection = lock(&self.connections).entry(name.clone()).or_default().clone();
            let home = home.for_planning();
            let reached = connection.get_or_init(|| connect(&home, name, *allow_exec_plugins)).await.clone()?;
            environment = Environment::on(&reached, inputs).await?;
        }
        let key = if matches!(inputs.source, Source::Definitions(_)) { stored_hash_key(home).await? } else { None };
        Ok(Environment { outputs, key, ..environment })
    }
}
