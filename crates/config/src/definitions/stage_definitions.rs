//! Gathers the service definitions of one stage, which share parameters and can depend on each other. That is done
//! once, and only if some service needs it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use serde_json::Value;

use super::parameters::{Path, SharedParameters};
use super::templates::Templates;
use super::unreadable_head::UnreadableHead;
use super::{Component, Definition, expand};
use crate::folders::{service_folder, services_folder};
use crate::{Stage, View, placement, stage_folder};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_git::Snapshot;

pub struct StageDefinitions {
    snapshot: Snapshot,
    /// A preview puts this in place of every service's namespace.
    namespace: Option<String>,
    /// These are a preview's values, which form the strongest layer.
    values: Option<Value>,
    /// There is one index for each `ServiceSet`.
    indexes: [OnceLock<DefinitionIndex>; 3],
}

/// Which services an index covers, and at which versions.
#[derive(Clone, Copy, PartialEq)]
pub enum ServiceSet {
    /// The services that the stage pins, at their pinned versions.
    Pinned,
    /// The pinned services, and also the head of each service that the stage does not pin.
    PinnedAndAbsent,
    /// All services, at the head.
    AtHead,
}

/// The definitions and the shared parameters of one set of services.
#[derive(Default)]
pub struct DefinitionIndex {
    components: BTreeMap<String, Component>,
    shared: SharedParameters,
    /// Some service marks these parameters as secret at the head. A stage may set a value before it has the version
    /// that marks it.
    marked_at_head: BTreeSet<Path>,
    unreadable_heads: Vec<UnreadableHead>,
    /// The stage does not pin these services, so they are read at the head.
    absent: Vec<String>,
    /// The parameters of these services cannot be read, because of these problems.
    unreadable: Vec<(String, Vec<Problem>)>,
    /// The definitions of these services do not render, so the names in them are unknown.
    pub broken: Vec<String>,
    /// These services have another kind of source, so only `dependsOn` can wait for them.
    pub without_definitions: BTreeSet<String>,
    pub definitions: BTreeMap<String, Definition>,
    /// This maps the name of a container or a `single` command to the definitions that have one of that name.
    pub members: BTreeMap<String, Vec<String>>,
}

impl StageDefinitions {
    pub fn new(snapshot: Snapshot) -> Self {
        Self { snapshot, namespace: None, values: None, indexes: Default::default() }
    }

    pub fn for_preview(snapshot: Snapshot, namespace: Option<String>, values: Value) -> Self {
        Self { namespace, values: Some(values), ..Self::new(snapshot) }
    }

    pub fn with_preview_overrides(&self, mut component: Component) -> Component {
        component.namespace = self.namespace.clone().unwrap_or(component.namespace);
        if let Some(values) = &self.values {
            component.parameters.override_with(values);
        }
        component
    }

    pub(super) fn index(&self, stage: &Stage, service_set: ServiceSet) -> &DefinitionIndex {
        self.indexes[service_set as usize].get_or_init(|| self.gather(stage, service_set))
    }

    fn gather(&self, stage: &Stage, service_set: ServiceSet) -> DefinitionIndex {
        let view = View::new(&self.snapshot, None);
        let mut index = DefinitionIndex::default();
        let folders = [services_folder(), stage_folder(&stage.name)];
        let services: BTreeSet<_> =
            folders.iter().flat_map(|folder| view.subfolders(folder).unwrap_or_default()).collect();
        for service in services {
            let component_at = |is_at_head| placement::component(&self.snapshot, stage, &service, is_at_head);
            let pinned = if service_set == ServiceSet::AtHead { None } else { component_at(false) };
            let pinned_head = pinned.iter().flatten().find(|component| component.is_at_head);
            let head = if pinned_head.is_some() { None } else { component_at(true) };
            if pinned.is_none() && head.is_none() && matches!(view.folder(&service_folder(&service)), Ok(Some(_))) {
                index.without_definitions.insert(service.clone());
            }
            if let Some(Err(problems)) = &head {
                let id = ServiceId::new(&stage.name, &service);
                let pinned_component = pinned.as_ref().and_then(|pinned| pinned.as_ref().ok());
                index.unreadable_heads.push(UnreadableHead::new(&self.snapshot, &id, pinned_component, problems));
            }
            let head = head.and_then(Result::ok);
            if let Some(head) = pinned_head.or(head.as_ref()) {
                index.marked_at_head.extend(head.parameters.marked_secret.iter().cloned());
            }
            match pinned {
                Some(Ok(component)) => {
                    index.components.insert(service, component);
                }
                Some(Err(problems)) => index.unreadable.push((service, problems)),
                None if service_set == ServiceSet::Pinned => {}
                None => {
                    let Some(component) = head else { continue };
                    index.absent.push(service.clone());
                    index.components.insert(service, component);
                }
            }
        }
        let all: Vec<&Component> = index.components.values().collect();
        index.shared = SharedParameters::among(&all, &index.marked_at_head, &index.unreadable_heads, &BTreeMap::new());
        for component in index.components.values() {
            let Ok(definitions) = expand::all(&Templates::new(component, &index.shared), &mut Vec::new()) else {
                index.broken.push(component.service.clone());
                continue;
            };
            for definition in definitions {
                for (name, _) in definition.members() {
                    index.members.entry(name.to_owned()).or_default().push(definition.name.clone());
                }
                index.definitions.entry(definition.name.clone()).or_insert(definition);
            }
        }
        index.shared.locate(&all, &index.definitions);
        index
    }
}

impl DefinitionIndex {
    pub fn absent_except(&self, service: &str) -> Vec<&String> {
        self.absent.iter().filter(|absent| *absent != service).collect()
    }

    /// Returns the shared parameters, with `own` in place of whichever version of that service the stage has.
    pub fn shared_with(&self, own: &Component) -> Result<Cow<'_, SharedParameters>, Vec<Problem>> {
        // Without another service's parameters, a condition could turn out differently and drop something that runs.
        if let Some((service, problems)) = self.unreadable.iter().find(|(service, _)| *service != own.service) {
            let problem =
                Problem::new(format!("the stage's definitions share parameters, and {service}'s cannot be read"));
            let location = problems.iter().find_map(|problem| problem.location.clone());
            return Err(Problem { location, ..problem.hint(format!("mend {service} first")) }.into());
        }
        let exports = |component: &Component| -> Vec<_> {
            component.exports.iter().map(|(name, file)| (name.clone(), file.blob.digest)).collect()
        };
        let is_same = |known: &Component| known.parameters == own.parameters && exports(known) == exports(own);
        if self.components.get(&own.service).is_some_and(is_same) {
            return Ok(Cow::Borrowed(&self.shared));
        }
        let mut all: BTreeMap<&String, &Component> = self.components.iter().collect();
        all.insert(&own.service, own);
        let all: Vec<&Component> = all.into_values().collect();
        Ok(Cow::Owned(SharedParameters::among(&all, &self.marked_at_head, &self.unreadable_heads, &self.definitions)))
    }
}
