//! The definitions of one stage, gathered once, and only if one of them is asked for.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use serde_json::Value;

use super::parameters::{Path, Shared};
use super::templates::Templates;
use super::unread_head::UnreadHead;
use super::{Component, Definition, expand};
use crate::folders::{service_folder, services_folder};
use crate::{Stage, View, placement, stage_folder};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_git::Snapshot;

pub struct Commons {
    snapshot: Snapshot,
    /// What a preview puts in place of every service's namespace.
    namespace: Option<String>,
    /// A preview's, as the strongest layer.
    values: Option<Value>,
    tables: [OnceLock<Table>; 3],
}

/// Which services count, and at which versions.
#[derive(Clone, Copy, PartialEq)]
pub enum Circle {
    /// Those that the stage pins.
    Staged,
    /// The staged ones, and at the head those that the stage does not pin.
    WithAbsent,
    /// All of them, at the head.
    AtHead,
}

#[derive(Default)]
pub struct Table {
    components: BTreeMap<String, Component>,
    shared: Shared,
    /// What any service marks as secret at the head. A stage may set a value before it has the version that marks it.
    marked_at_head: BTreeSet<Path>,
    unread_heads: Vec<UnreadHead>,
    absent: Vec<String>,
    /// The services whose parameters cannot be read, each with why.
    unreadable: Vec<(String, Vec<Problem>)>,
    /// The services whose definitions do not render, so that the names in them are unknown.
    pub broken: Vec<String>,
    /// The services of other sources, which only `dependsOn` can wait for.
    pub without_definitions: BTreeSet<String>,
    pub definitions: BTreeMap<String, Definition>,
    /// For the name of a container or a `single` command, the definitions that have one.
    pub members: BTreeMap<String, Vec<String>>,
}

impl Commons {
    pub fn new(snapshot: Snapshot) -> Self {
        Self { snapshot, namespace: None, values: None, tables: Default::default() }
    }

    pub fn for_preview(snapshot: Snapshot, namespace: Option<String>, values: Value) -> Self {
        Self { namespace, values: Some(values), ..Self::new(snapshot) }
    }

    pub fn adjusted(&self, mut component: Component) -> Component {
        component.namespace = self.namespace.clone().unwrap_or(component.namespace);
        self.values.iter().for_each(|values| component.parameters.override_with(values));
        component
    }

    pub(super) fn table(&self, stage: &Stage, circle: Circle) -> &Table {
        self.tables[circle as usize].get_or_init(|| self.gather(stage, circle))
    }

    fn gather(&self, stage: &Stage, circle: Circle) -> Table {
        let (view, mut table) = (View::new(&self.snapshot, None), Table::default());
        let folders = [services_folder(), stage_folder(&stage.name)];
        let services: BTreeSet<_> =
            folders.iter().flat_map(|folder| view.subfolders(folder).unwrap_or_default()).collect();
        for service in services {
            let at = |is_at_head| placement::component(&self.snapshot, stage, &service, is_at_head);
            let pinned = if circle == Circle::AtHead { None } else { at(false) };
            let pinned_head = pinned.iter().flatten().find(|component| component.is_at_head);
            let head = if pinned_head.is_some() { None } else { at(true) };
            if pinned.is_none() && head.is_none() && matches!(view.folder(&service_folder(&service)), Ok(Some(_))) {
                table.without_definitions.insert(service.clone());
            }
            if let Some(Err(problems)) = &head {
                let (id, version) = (ServiceId::new(&stage.name, &service), pinned.iter().flatten().next());
                table.unread_heads.push(UnreadHead::new(&self.snapshot, &id, version, problems));
            }
            let head = head.and_then(Result::ok);
            if let Some(head) = pinned_head.or(head.as_ref()) {
                table.marked_at_head.extend(head.parameters.marked_secret.iter().cloned());
            }
            match pinned {
                Some(Ok(component)) => _ = table.components.insert(service, component),
                Some(Err(problems)) => table.unreadable.push((service, problems)),
                None if circle == Circle::Staged => {}
                None => {
                    let Some(component) = head else { continue };
                    table.absent.push(service.clone());
                    table.components.insert(service, component);
                }
            }
        }
        let all: Vec<&Component> = table.components.values().collect();
        table.shared = Shared::among(&all, &table.marked_at_head, &table.unread_heads, &BTreeMap::new());
        for component in table.components.values() {
            let Ok(definitions) = expand::all(&Templates::new(component, &table.shared), &mut Vec::new()) else {
                table.broken.push(component.service.clone());
                continue;
            };
            for definition in definitions {
                for (name, _) in definition.members() {
                    table.members.entry(name.to_owned()).or_default().push(definition.name.clone());
                }
                table.definitions.entry(definition.name.clone()).or_insert(definition);
            }
        }
        table.shared.locate(&all, &table.definitions);
        table
    }
}

impl Table {
    pub fn absent_but(&self, service: &str) -> Vec<&String> {
        self.absent.iter().filter(|absent| *absent != service).collect()
    }

    /// With `own` in place of whichever version of it the stage has.
    pub fn shared_with(&self, own: &Component) -> Result<Cow<'_, Shared>, Vec<Problem>> {
        // Without them a condition could turn out otherwise, and drop what runs.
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
        Ok(Cow::Owned(Shared::among(&all, &self.marked_at_head, &self.unread_heads, &self.definitions)))
    }
}
