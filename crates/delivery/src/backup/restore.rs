//! Carries out a restore. It holds the controllers' Lease meanwhile, so that no controller acts on half of the objects.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::BackupObjects;
use super::plan::{RestorePlan, Write};
use towpath_controllers::CLAIM_ANNOTATION;
use towpath_core::digest::random_hex;
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_kube::{Attempt, Cluster, Holder, Lease, ProjectState, Records, Resource, install_all};
use towpath_terraform::{StateSecret, StateStore};

const STOP_SERVER_HINT: &str = "stop it first; with the chart, set `maintenance` to true";

#[derive(Default)]
pub struct Restored {
    pub added: Vec<ObjectId>,
    pub warnings: Vec<Problem>,
}

pub async fn refuse_if_served(home: &Cluster, projects: &BTreeSet<String>) -> Result<()> {
    for project in projects {
        if Lease::is_served(home, project).await? {
            return Err(Problem::new(format!("a server holds project {project}")).hint(STOP_SERVER_HINT));
        }
    }
    Ok(())
}

pub async fn restore(home: &Cluster, saved: &BackupObjects, stop: &CancellationToken) -> Result<Restored> {
    install_all(home).await?;
    let mut lease = Lease::of_controllers(home, Holder::Command(random_hex(6)?));
    let work = async {
        while let Attempt::HeldBy { holder, is_alive } = lease.try_take().await? {
            if is_alive {
                return Err(
                    Problem::new(format!("{holder} looks after Terraform states and pools")).hint(STOP_SERVER_HINT)
                );
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let live = BackupObjects::read(home).await?;
        let RestorePlan { writes, warnings, .. } = RestorePlan::new(saved, &live)?;
        let added = tokio::select! { added = write_all(home, writes) => added, lost = lease.keep() => Err(lost) };
        Ok(Restored { added: added.map_err(unfinished)?, warnings })
    };
    let restored = stop.run_until_cancelled(work).await;
    lease.release().await;
    restored.unwrap_or_else(|| Err(unfinished(Problem::new("the restore was interrupted"))))
}

fn unfinished(problem: Problem) -> Problem {
    problem.hint("restore again, before any server starts")
}

async fn write_all(home: &Cluster, writes: Vec<Write>) -> Result<Vec<ObjectId>> {
    let mut writer = ObjectWriter { home, namespaces: BTreeSet::new(), added: Vec::new() };
    for write in writes {
        match write {
            Write::Add(object) => {
                writer.add(&object).await?;
            }
            Write::Replace(object) => {
                home.objects(resource_of(&object)?).replace(&object, object.clone()).await?;
            }
            Write::Bind { mut member, claim } => {
                let claim = writer.add(&claim).await?;
                // A claim that outlived its member names the UID that this one no longer has.
                if !claim["status"].is_null() {
                    home.objects(Resource::cluster_claims()).set_status(&claim, json!({})).await?;
                }
                member.set_metadata("annotations", CLAIM_ANNOTATION, claim.uid());
                writer.add(&member).await?;
            }
        }
    }
    Ok(writer.added)
}

fn resource_of(object: &Value) -> Result<Resource> {
    let known = [
        Resource::secrets(),
        ProjectState::resource(),
        Records::resource(),
        Resource::terraform_states(),
        Resource::cluster_classes(),
        Resource::cluster_claims(),
    ];
    let found = known.into_iter().find(|resource| object["kind"] == resource.kind.as_str());
    found.ok_or_else(|| Problem::new(format!("{} does not belong in a backup", object.id())).hint("use another backup"))
}

struct ObjectWriter<'a> {
    home: &'a Cluster,
    /// The namespaces that are known to exist.
    namespaces: BTreeSet<String>,
    added: Vec<ObjectId>,
}

impl ObjectWriter<'_> {
    /// Creates an object, and returns it as it is live. An object that exists already is left as it is.
    async fn add(&mut self, object: &Value) -> Result<Value> {
        let resource = resource_of(object)?;
        let id = object.id();
        if self.namespaces.insert(id.namespace.clone()) {
            self.create_namespace_of(&id).await?;
        }
        let objects = self.home.objects(resource.clone());
        match objects.get(&id.namespace, &id.name).await? {
            Some(live) if StateSecret::is_empty(&live) => objects.delete(&live).await?,
            Some(live) => return Ok(live),
            None => {}
        }
        // What a service declares is applied, as the engine does, so that a field that leaves Git is still removed.
        let is_declared =
            object.label(PROJECT_LABEL).is_some() && !["StagedService", "ConfigMap"].contains(&resource.kind.as_str());
        let written = if is_declared {
            self.home.apply(&resource, object, false).await
        } else {
            self.home.create(&resource, object, false).await
        };
        self.added.push(id);
        written.map_err(|error| error.about_object(object, &Redactor::of([object])))
    }

    async fn create_namespace_of(&self, id: &ObjectId) -> Result<()> {
        if StateStore::is_namespace(&id.namespace) {
            StateStore::install(self.home, &id.namespace).await?;
        } else {
            let created = self.home.ensure_namespace(&id.namespace).await;
            created.map_err(|error| error.while_trying(format_args!("create the namespace of {id}")))?;
        }
        Ok(())
    }
}
