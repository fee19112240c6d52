//! Discovery: the server's version, and the kinds that it serves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, PoisonError};

use http::Method;
use serde_json::Value;

use super::{ApiError, Cluster, Query, Resource};
use towpath_core::object::{GroupKind, Object, ObjectId, defined_kind};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

#[derive(Default, PartialEq, Eq)]
pub struct Discovery {
    pub version: String,
    /// Each kind's versions are listed with the preferred one first.
    kinds: BTreeMap<GroupKind, Vec<Resource>>,
    listable: BTreeSet<GroupKind>,
    failed_groups: BTreeSet<String>,
}

pub enum Lookup<'a> {
    Served(&'a Resource),
    Absent,
    /// The server of the kind's group does not answer, so objects of the kind may well exist.
    Unknown,
}

impl Discovery {
    fn add(&mut self, discovery: &Value) {
        for group in discovery.items("/items") {
            for version in group.items("/versions") {
                if version.text("/freshness") == "Stale" {
                    self.failed_groups.insert(group.name().to_owned());
                    continue;
                }
                let api_version = format!("{}/{}", group.name(), version.text("/version"));
                for served in version.items("/resources") {
                    let kind = served.text("/responseKind/kind");
                    let plural = served.text("/resource");
                    let is_namespaced = served.text("/scope") == "Namespaced";
                    let resource = Resource::known(api_version.trim_start_matches('/'), kind, plural, is_namespaced);
                    let kind = GroupKind::new(&resource.api_version, kind);
                    if ["list", "delete"].iter().all(|verb| served.items("/verbs").iter().any(|served| served == verb))
                    {
                        self.listable.insert(kind.clone());
                    }
                    self.kinds.entry(kind).or_default().push(resource);
                }
            }
        }
    }

    pub fn versions(&self, kind: &GroupKind) -> &[Resource] {
        self.kinds.get(kind).map_or(&[], Vec::as_slice)
    }

    /// Returns whether the kind is served at any version.
    pub fn serves(&self, kind: &GroupKind) -> bool {
        self.kinds.contains_key(kind)
    }

    pub fn exactly(&self, api_version: &str, kind: &GroupKind) -> Option<&Resource> {
        self.versions(kind).iter().find(|resource| resource.api_version == api_version)
    }

    /// Looks up the kind at `api_version` or, if that is no longer served, at the preferred version.
    pub fn find(&self, api_version: &str, kind: &GroupKind) -> Lookup<'_> {
        match self.exactly(api_version, kind).or(self.versions(kind).first()) {
            Some(resource) => Lookup::Served(resource),
            None if self.failed_groups.contains(&kind.group) => Lookup::Unknown,
            None => Lookup::Absent,
        }
    }

    /// Returns the API groups that are registered, but whose server does not answer.
    pub fn unavailable_groups(&self) -> &BTreeSet<String> {
        &self.failed_groups
    }

    pub fn is_namespaced(&self, kind: &GroupKind) -> Option<bool> {
        self.versions(kind).first().map(|resource| resource.is_namespaced)
    }

    /// Returns whether deleting `container`, a Namespace or a custom resource definition, deletes `object` too.
    pub fn takes_along(&self, container: &ObjectId, object: &ObjectId) -> bool {
        let defines = |(plural, group): (&str, &str)| {
            let versions = self.versions(&object.kind);
            group == object.kind.group
                && (versions.is_empty() || versions.iter().any(|resource| resource.plural == plural))
        };
        (container.kind.is_namespace() && object.namespace == container.name)
            || (container.kind.is_definition() && container.name.split_once('.').is_some_and(defines))
    }

    /// Returns the kinds whose objects are deleted with their Namespace.
    pub fn namespace_contents(&self) -> impl Iterator<Item = &Resource> {
        let preferred = self.listable.iter().filter_map(|kind| self.versions(kind).first());
        preferred.filter(|resource| resource.is_namespaced && resource.kind != "Event")
    }

    /// Returns the served APIs in the two forms that charts test for: `apps/v1` and `apps/v1/Deployment`.
    pub fn api_versions(&self) -> BTreeSet<String> {
        let forms =
            |resource: &Resource| [resource.api_version.clone(), format!("{}/{}", resource.api_version, resource.kind)];
        self.kinds.values().flatten().flat_map(forms).collect()
    }
}

impl Cluster {
    /// Refreshes the discovery. It keeps the same `Arc` while nothing has changed.
    pub async fn discover(&self) -> Result<Arc<Discovery>, ApiError> {
        let get = |path, media| self.request(Method::GET, path, media, None);
        let (version, core, groups) =
            tokio::try_join!(get("/version", "application/json"), get("/api", AGGREGATED), get("/apis", AGGREGATED))?;
        let mut discovery = Discovery { version: version.text("/gitVersion").to_owned(), ..Discovery::default() };
        discovery.add(&core);
        discovery.add(&groups);
        if discovery.kinds.is_empty() {
            return Err(self.no_answer("it lists no kinds; Towpath needs Kubernetes 1.27 or later"));
        }
        let mut current = self.discovery.write().unwrap_or_else(PoisonError::into_inner);
        if **current != discovery {
            *current = Arc::new(discovery);
        }
        Ok(current.clone())
    }

    /// Returns whether the API server hands this group's requests to another server.
    pub async fn is_aggregated(&self, api_version: &str) -> Result<bool, ApiError> {
        let services = Resource::known("apiregistration.k8s.io/v1", "APIService", "apiservices", false);
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let service = self.get(&services, &services.id("", &format!("{version}.{group}"))).await?;
        Ok(service.is_some_and(|service| service.at("/spec/service").is_object()))
    }

    /// Returns whether the cluster defines a kind, without relying on discovery. Discovery can lag, and leaves out a
    /// custom resource definition that serves no version.
    pub async fn defines(&self, api_version: &str, kind: &GroupKind) -> Result<bool, ApiError> {
        if self.is_aggregated(api_version).await? {
            return Ok(true);
        }
        let definitions = Resource::definitions();
        let listed = self.list(&definitions, &Query { metadata_only: true, ..Query::default() }).await?;
        for candidate in
            listed.iter().filter(|found| found.name().split_once('.').is_some_and(|(_, group)| group == kind.group))
        {
            let definition = self.get(&definitions, &candidate.id()).await?;
            if definition.as_ref().and_then(defined_kind).is_some_and(|(defined, _)| defined == *kind) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
