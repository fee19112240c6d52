//! What a render gives.

use std::collections::{BTreeSet, HashSet};

use super::{Action, ConfigFile, Declared, Scopes};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Location, Problem};
use towpath_core::redact::Redactor;

#[derive(Clone, Default)]
pub struct Rendered {
    pub objects: Vec<Declared>,
    pub actions: Vec<Action>,
    /// The namespaces of the definitions that its own wait for.
    pub awaited_namespaces: HashSet<String>,
    /// The config files of its service definitions.
    pub files: Vec<ConfigFile>,
    pub warnings: Vec<Problem>,
    /// Those of the warnings that are about a file which stayed encrypted.
    pub unread: Vec<Problem>,
    pub redactor: Redactor,
    /// Each patch from a layer that all services share, and whether it matched here.
    pub shared_patches: Vec<(Location, bool)>,
    /// A chart that uses `lookup` had to do without, since the cluster lacks one of its kinds. Only its
    /// CustomResourceDefinitions may be applied.
    pub is_provisional: bool,
    /// Whether it is of a chart that uses `lookup`, and so of the moment at which it was made.
    pub looks_up: bool,
    /// The kinds that the chart's calls of `lookup` name.
    pub looked_up_kinds: BTreeSet<String>,
    /// The API groups that the chart asks about by name.
    pub asked_groups: BTreeSet<String>,
    /// Those of them whose server did not answer. Helm has rendered the chart as if they did not exist.
    pub unavailable_groups: Vec<String>,
    /// Objects that the chart made earlier and does not render again, since they exist. They are still the service's.
    pub made_once: BTreeSet<ObjectId>,
}

impl Rendered {
    /// Objects, then the objects of actions.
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

    /// For kinds whose scope has become known since, from another service's CustomResourceDefinitions.
    pub fn rescope(&mut self, scopes: &Scopes, namespace: &str) {
        self.all_mut().for_each(|object| scopes.place(&mut object.value, namespace));
    }
}
