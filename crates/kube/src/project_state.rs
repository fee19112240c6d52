//! What the cluster keeps about a project as a whole: suspensions, confirmations, previews and the last commit applied.
//!
//! It is one ConfigMap with a key for each fact, changed by merge patches, so writers never undo each other.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Cluster, Query, Resource};
use towpath_core::object::{Object, PROJECT_LABEL, ServiceId};
use towpath_core::problem::Result;
use towpath_crds::SYSTEM_NAMESPACE;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProjectState {
    facts: BTreeMap<String, Value>,
}

/// A part of a project. What is not named is not narrowed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Scope {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
}

impl Scope {
    /// Returns a text that identifies the scope. It is empty for the whole project.
    pub fn key(&self) -> String {
        let parts = [("stage", &self.stage), ("service", &self.service)];
        parts.into_iter().filter_map(|(part, name)| Some(format!("{part} {} ", name.as_ref()?))).collect()
    }

    pub fn covers(&self, id: &ServiceId) -> bool {
        self.stage.as_ref().is_none_or(|stage| *stage == id.stage)
            && self.service.as_ref().is_none_or(|service| *service == id.service)
    }

    pub fn contains(&self, other: &Scope) -> bool {
        (self.stage.is_none() || self.stage == other.stage) && (self.service.is_none() || self.service == other.service)
    }

    pub fn overlaps(&self, other: &Scope) -> bool {
        let agree = |one: &Option<String>, other: &Option<String>| one.is_none() || other.is_none() || one == other;
        agree(&self.stage, &other.stage) && agree(&self.service, &other.service)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.stage, &self.service) {
            (Some(stage), Some(service)) => write!(f, "{stage}/{service}"),
            (Some(stage), None) => write!(f, "stage {stage}"),
            (None, Some(service)) => write!(f, "{service} in every stage"),
            (None, None) => f.write_str("the whole project"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Suspension {
    #[serde(flatten)]
    pub scope: Scope,
    pub reason: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<DateTime<Utc>>,
}

impl fmt::Display for Suspension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let until = self.until.map(|end| format!(" until {}", end.to_rfc3339_opts(SecondsFormat::Secs, true)));
        write!(f, "{} is suspended{}: {}", self.scope, until.unwrap_or_default(), self.reason)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Confirmation {
    pub steps: BTreeSet<String>,
    /// Each service is stored as `[stage, service]`. The confirmation lapses once they are all in sync.
    pub services: BTreeSet<(String, String)>,
}

/// How long a preview stage stays. While the project state has one, only the preview's own engine touches that stage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreviewTerm {
    pub pull_request: u64,
    /// The preview's lifetime counts from this commit.
    pub head: String,
    pub expires: DateTime<Utc>,
}

impl ProjectState {
    pub const APPLIED: &str = "applied";
    /// This key holds the last commit that was followed by one that does not descend from it.
    pub const ABANDONED: &str = "abandoned";
    /// This key holds the reason why the server cannot follow the repository, while that lasts.
    pub const PROBLEM: &str = "problem";
    pub const STAGES: &str = "stages";
    pub const HEALTH_RULES: &str = "healthRules";
    /// This key holds a hash of the config repository's address, by which a renamed project is recognised.
    pub const REPOSITORY: &str = "repository";
    /// This key holds the project's new name in the repository, while that rename is held.
    pub const RENAMED_TO: &str = "renamedTo";

    pub fn resource() -> Resource {
        Resource::config_maps()
    }

    fn name(project: &str) -> String {
        format!("project.{project}")
    }

    pub fn query(project: &str) -> Query {
        Query::within(SYSTEM_NAMESPACE).named(&Self::name(project))
    }

    pub fn suspension_key(scope: &Scope) -> String {
        format!("suspended.{}.{}", scope.stage.as_deref().unwrap_or("_"), scope.service.as_deref().unwrap_or("_"))
    }

    pub fn confirmation_key(hold: &str) -> String {
        format!("confirmed.{hold}")
    }

    pub fn preview_key(stage: &str) -> String {
        format!("preview.{stage}")
    }

    pub fn of_object(config_map: &Value) -> Self {
        let facts = config_map
            .entries("/data")
            .filter_map(|(key, text)| Some((key.clone(), serde_json::from_str(text.as_str()?).ok()?)));
        Self { facts: facts.collect() }
    }

    pub async fn read(home: &Cluster, project: &str) -> Result<Self> {
        let id = Self::resource().id(SYSTEM_NAMESPACE, &Self::name(project));
        let found =
            home.get(&Self::resource(), &id).await.map_err(|error| error.while_trying(format_args!("read {id}")))?;
        Ok(found.as_ref().map(Self::of_object).unwrap_or_default())
    }

    /// Reads the state of every project on the cluster, by the project's name.
    pub async fn read_all(home: &Cluster) -> Result<BTreeMap<String, Self>> {
        let query = Query::within(SYSTEM_NAMESPACE).labelled(PROJECT_LABEL);
        let mut project_states = BTreeMap::new();
        for config_map in home.objects(Self::resource()).list(&query).await? {
            let project = config_map.label(PROJECT_LABEL).unwrap_or_default();
            if config_map.name() == Self::name(project) {
                project_states.insert(project.to_owned(), Self::of_object(&config_map));
            }
        }
        Ok(project_states)
    }

    /// Sets each fact, and removes those that are `null`.
    pub async fn write(home: &Cluster, project: &str, facts: Vec<(String, Value)>) -> Result<()> {
        let resource = Self::resource();
        let name = Self::name(project);
        let id = resource.id(SYSTEM_NAMESPACE, &name);
        let text = |fact: Value| if fact.is_null() { fact } else { fact.to_string().into() };
        let patch = json!({"data": facts.into_iter().map(|(key, fact)| (key, text(fact))).collect::<Value>()});
        let mut written = home.merge(&resource, &id, &patch).await;
        if written.as_ref().is_err_and(|error| error.is(404)) {
            let metadata = json!({"name": name, "namespace": SYSTEM_NAMESPACE, "labels": {PROJECT_LABEL: project}});
            written = match home
                .create(&resource, &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}), false)
                .await
            {
                Err(error) if !error.is(409) => Err(error),
                _ => home.merge(&resource, &id, &patch).await,
            };
        }
        written.map(drop).map_err(|error| error.while_trying(format_args!("write {id}")))
    }

    pub fn fact<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(self.facts.get(key)?).ok()
    }

    pub fn remove(&mut self, key: &str) {
        self.facts.remove(key);
    }

    pub fn has(&self, key: &str, fact: &Value) -> bool {
        self.facts.get(key).unwrap_or(&Value::Null) == fact
    }

    fn facts_under<'a, T: DeserializeOwned>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, T)> {
        self.facts.iter().filter_map(move |(key, fact)| Some((key.strip_prefix(prefix)?, T::deserialize(fact).ok()?)))
    }

    /// Returns the suspensions that have not ended.
    pub fn suspensions(&self, now: DateTime<Utc>) -> Vec<Suspension> {
        let all = self.facts_under::<Suspension>("suspended.").map(|(_, suspension)| suspension);
        all.filter(|suspension| suspension.until.is_none_or(|end| end > now)).collect()
    }

    pub fn previews(&self) -> impl Iterator<Item = PreviewTerm> {
        self.facts_under("preview.").map(|(_, term)| term)
    }

    pub fn has_preview(&self, stage: &str) -> bool {
        self.facts.contains_key(&Self::preview_key(stage))
    }

    /// Returns each confirmation with the id of the hold that it confirms.
    pub fn confirmations(&self) -> impl Iterator<Item = (&str, Confirmation)> {
        self.facts_under("confirmed.")
    }
}
