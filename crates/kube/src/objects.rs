//! Requests about one kind, whose errors are already problems that name the object.

use serde_json::{Value, json};

use super::{Cluster, Query, Resource};
use towpath_core::object::Object;
use towpath_core::problem::Result;

/// The objects of one kind.
pub struct Objects<'a> {
    cluster: &'a Cluster,
    resource: Resource,
}

impl Cluster {
    pub fn objects(&self, resource: Resource) -> Objects<'_> {
        Objects { cluster: self, resource }
    }
}

impl Objects<'_> {
    pub async fn get(&self, namespace: &str, name: &str) -> Result<Option<Value>> {
        let id = self.resource.id(namespace, name);
        self.cluster.get(&self.resource, &id).await.map_err(|error| error.while_trying(format_args!("read {id}")))
    }

    /// Lists objects. The list is empty if the cluster does not define the kind.
    pub async fn list(&self, query: &Query) -> Result<Vec<Value>> {
        match self.cluster.list(&self.resource, query).await {
            Err(error)
                if (error.is(404) || error.is(403))
                    && !self.cluster.discovery().serves(&self.resource.group_kind()) =>
            {
                Ok(Vec::new())
            }
            listed => listed.map_err(|error| error.while_trying(format_args!("list {}", self.resource.plural))),
        }
    }

    /// Creates an object, or returns `None` if its name is taken.
    pub async fn create(&self, object: &Value) -> Result<Option<Value>> {
        match self.cluster.create(&self.resource, object, false).await {
            Err(error) if error.is(409) => Ok(None),
            created => created.map(Some).map_err(|error| error.while_trying(format_args!("create {}", object.id()))),
        }
    }

    /// Puts `object` in the place of `before`, which must not have changed since it was read.
    pub async fn replace(&self, before: &Value, mut object: Value) -> Result<Value> {
        object.set("/metadata/resourceVersion", before.resource_version().into());
        self.cluster
            .replace(&self.resource, &object, false)
            .await
            .map_err(|error| error.while_trying(format_args!("write {}", object.id())))
    }

    /// Patches this object, and never a newer object of the same name.
    pub async fn patch(&self, object: &Value, mut patch: Value) -> Result<Value> {
        patch.set("/metadata/uid", object.uid().into());
        self.cluster
            .merge(&self.resource, &object.id(), &patch)
            .await
            .map_err(|error| error.while_trying(format_args!("change {}", object.id())))
    }

    /// Like `patch`, but it fails if the object has changed since it was read.
    pub async fn patch_as_read(&self, object: &Value, mut patch: Value) -> Result<Value> {
        patch.set("/metadata/resourceVersion", object.resource_version().into());
        self.patch(object, patch).await
    }

    pub async fn annotate(&self, object: &Value, key: &str, value: Option<&str>) -> Result<Value> {
        self.patch(object, json!({"metadata": {"annotations": {key: value}}})).await
    }

    pub async fn set_finalizer(&self, object: &Value, finalizer: &str, is_wanted: bool) -> Result<Value> {
        if object.has_finalizer(finalizer) == is_wanted {
            return Ok(object.clone());
        }
        let mut finalizers = object.items("/metadata/finalizers").to_vec();
        finalizers.retain(|other| other != finalizer);
        if is_wanted {
            finalizers.push(finalizer.into());
        }
        self.patch_as_read(object, json!({"metadata": {"finalizers": finalizers}})).await
    }

    /// Sets an object's status. It writes nothing if the object has that status already.
    pub async fn set_status(&self, object: &Value, status: Value) -> Result<Value> {
        if object["status"] == status {
            return Ok(object.clone());
        }
        let written = self.cluster.set_status(&self.resource, object, status).await;
        written.map_err(|error| error.while_trying(format_args!("write the status of {}", object.id())))
    }

    pub async fn delete(&self, object: &Value) -> Result<()> {
        let deleted = self.cluster.delete(&self.resource, &object.id(), object.uid()).await;
        deleted.map(drop).map_err(|error| error.while_trying(format_args!("delete {}", object.id())))
    }

    pub async fn delete_named(&self, namespace: &str, name: &str) -> Result<()> {
        match self.get(namespace, name).await? {
            Some(object) => self.delete(&object).await,
            None => Ok(()),
        }
    }
}
