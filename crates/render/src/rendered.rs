//! The result of rendering one service: its objects and hooks, and what was learnt on the way.

use std::collections::{BTreeSet, HashSet};

use super::{Action, ConfigFile, Declared, Scopes};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Location, Problem};
use towpath_core::redact::Redactor;

#[derive(Clone, Default)]
pub struct Rendered {
    pub objects: Vec<Declared>,
    pub actions: Vec<Action>,
    /// The namespaces of the service definitions that this service's definitions wait for.
    pub awaited_namespaces: HashSet<String>,
    /// The config files of its service definitions.
    pub files: Vec<ConfigFile>,
    pub warnings: Vec<Problem>,
    /// The warnings about files that could not be decrypted. They are in `warnings` too.
    pub unread: Vec<Problem>,
    pub redactor: Redactor,
    /// Each patch from a layer that all services share, and whether it matched here.
    pub shared_patches: Vec<(Location, bool)>,
    /// A chart that uses `lookup` had to do without, since the cluster lacks one of its kinds. Only its
    /// CustomResourceDefinitions may be applied.
    pub is_provisional: bool,
    /// The chart uses `lookup`, so the result depends on what the cluster held at the time of the render.
    pub looks_up: bool,
    /// The kinds that the chart's calls of `lookup` name.
    pub looked_up_kinds: BTreeSet<String>,
    /// The API groups that the chart asks about by name.
    pub asked_groups: BTreeSet<String>,
    /// The groups in `asked_groups` whose API server did not answer. Helm rendered the chart as if they did not exist.
    pub unavailable_groups: Vec<String>,
    /// Objects that the chart made earlier and does not render again, since they exist. They are still the service's.
    pub made_once: BTreeSet<ObjectId>,
}

impl Rendered {
    /// Returns the ordinary objects, and then the objects of hooks.
    pub fn all(&self) -> impl Iterator<Item = &Declared> {
        self.objects.iter().chain(self.actions.iter().map(|action| &action.object))
    }

    /// Everything that the service consists of.
    pub fn ids(&self) -> impl Iterator<Item = ObjectId> {
        self.all().map(|object| object.value.id()).chain(self.made_once.iter().cloned())
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Declared> {
        self.objects.iter_mut().chain(self.actions.iter_mut().map(|action| &mut action.object))
    }

    /// Sets the objects' namespaces again, after another service's CustomResourceDefinitions revealed a kind's scope.
    pub fn rescope(&mut self, scopes: &Scopes, namespace: &str) {
        for object in self.all_mut() {
            scopes.place(&mut object.value, namespace);
        }
    }
}
