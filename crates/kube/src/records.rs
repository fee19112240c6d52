//! Reads and writes `StagedService` records.

use serde_json::json;

use super::{Cluster, Query, Resource, large_records};
use towpath_core::digest::Digest;
use towpath_core::object::{GroupKind, Object, ObjectId, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{SYSTEM_NAMESPACE, StagedService, StagedServiceSpec, Status};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub spec: StagedServiceSpec,
    pub status: Status,
    /// The UID is empty until the record is stored.
    pub uid: String,
    version: String,
    /// Whether it is stored in compressed form, and so may have ConfigMaps that continue it.
    is_large: bool,
}

impl Record {
    pub fn new(spec: StagedServiceSpec, status: Status) -> Self {
        Self { spec, status, ..Self::default() }
    }

    /// Returns `project.stage.service`. A hash is added if the service's name had to be changed to fit an object's
    /// name.
    pub fn name(&self) -> String {
        let StagedServiceSpec { project, stage, service, .. } = &self.spec;
        let sanitized = service.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let sanitized = sanitized.trim_matches('-');
        let mut parts = vec![project.clone(), stage.clone(), sanitized.chars().take(63).collect()];
        if sanitized != service {
            parts.push(format!("x{}", Digest::of(service).short(8)));
        }
        if self.spec.departed {
            parts.extend(["departed".to_owned(), Digest::of(&self.spec.cluster.uid).short(8)]);
        }
        parts.retain(|part| !part.is_empty());
        parts.join(".")
    }

    fn id(&self) -> ObjectId {
        Records::resource().id(SYSTEM_NAMESPACE, &self.name())
    }
}

pub struct Records<'a>(pub &'a Cluster);

impl Records<'_> {
    pub fn resource() -> Resource {
        Resource::known("towpath.dev/v1alpha1", "StagedService", "stagedservices", true)
    }

    pub fn query(project: Option<&str>) -> Query {
        Query::within(SYSTEM_NAMESPACE)
            .labelled(project.map(|name| format!("{PROJECT_LABEL}={name}")).unwrap_or_default())
    }

    /// Lists one project's records, or all. The list is empty on a cluster that has never seen Towpath.
    pub async fn list(&self, project: Option<&str>) -> Result<Vec<Record>> {
        self.find(&Self::query(project)).await
    }

    pub async fn find(&self, query: &Query) -> Result<Vec<Record>> {
        let resource = Self::resource();
        let mut records = Vec::new();
        let read = |object: serde_json::Value| {
            let id = object.id();
            let uid = object.uid().to_owned();
            let version = object.resource_version().to_owned();
            records.push(match serde_json::from_value::<StagedService>(object) {
                Ok(stored) => {
                    let status = stored.status.unwrap_or_default();
                    Ok(Record { spec: stored.spec, is_large: status.compressed.is_some(), status, uid, version })
                }
                Err(error) => {
                    Err(Problem::new(format!("cannot read {id}: {error}")).hint("use the Towpath that wrote it"))
                }
            });
        };
        let is_served = !self.0.discovery().versions(&GroupKind::new(&resource.api_version, &resource.kind)).is_empty();
        if let Err(error) = self.0.list_each(&resource, query, read).await
            && (is_served || !error.is(404))
        {
            return Err(error.while_trying("list Towpath's records"));
        }
        let mut records = records.into_iter().collect::<Result<Vec<Record>>>()?;
        for record in &mut records {
            if let Some(compressed) = record.status.compressed.take() {
                let status = large_records::load(self.0, compressed).await;
                record.status = status.map_err(|problem| problem.about(format_args!("cannot read {}", record.id())))?;
            }
        }
        Ok(records)
    }

    /// Fails if the record was deleted since it was read, so that `forget` is never undone.
    pub async fn save(&self, record: &mut Record) -> Result<()> {
        let StagedServiceSpec { project, stage, service, .. } = &record.spec;
        let labels = json!({PROJECT_LABEL: project, STAGE_LABEL: stage, SERVICE_LABEL: label_value(service)});
        let resource = Self::resource();
        let status = large_records::store(self.0, record).await?;
        let mut object = json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            // An empty entry turns off field tracking, which for one writer only costs time.
            "metadata": {"name": record.name(), "namespace": SYSTEM_NAMESPACE, "labels": labels, "managedFields": [{}]},
            "spec": record.spec,
            "status": status,
        });
        let saved = if record.uid.is_empty() {
            self.0.create(&resource, &object, false).await
        } else {
            object.set("/metadata/uid", record.uid.as_str().into());
            object.set("/metadata/resourceVersion", record.version.as_str().into());
            self.0.replace(&resource, &object, false).await
        };
        // The Lease leaves one writer: a conflict is someone's annotation, or an earlier write whose answer was lost.
        let saved = match saved {
            Err(error) if error.is(409) => match self.0.get(&resource, &record.id()).await {
                Ok(Some(current)) if record.uid.is_empty() || record.uid == current.uid() => {
                    object.set("/metadata/resourceVersion", current.resource_version().into());
                    self.0.replace(&resource, &object, false).await
                }
                _ => Err(error),
            },
            saved => saved,
        };
        let saved = saved.map_err(|error| error.while_trying(format_args!("save {}", record.id())))?;
        record.uid = saved.uid().to_owned();
        record.version = saved.resource_version().to_owned();
        let was_large = std::mem::replace(&mut record.is_large, status.compressed.is_some());
        if was_large {
            large_records::delete_parts(self.0, record, &status.compressed.unwrap_or_default().continued_in).await?;
        }
        Ok(())
    }

    pub async fn delete(&self, record: &Record) -> Result<()> {
        if !record.uid.is_empty() {
            let deleted = self.0.delete(&Self::resource(), &record.id(), &record.uid).await;
            deleted.map_err(|error| error.while_trying(format_args!("delete {}", record.id())))?;
        }
        if record.is_large {
            large_records::delete_parts(self.0, record, &[]).await?;
        }
        Ok(())
    }
}

/// A service with an invalid name still gets a record, which says so.
fn label_value(name: &str) -> &str {
    let is_valid = name.len() <= 63
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && name.trim_matches(['-', '_', '.']) == name;
    if is_valid { name } else { "" }
}
