//! Service definitions: from a `service/` folder, and what its stage shares, to one checked model.

mod check;
mod clashes;
mod commons;
mod component;
mod directory;
mod expand;
mod forms;
mod misread;
mod model;
mod parameters;
mod roles;
mod stand_ins;
mod templates;
mod unread_head;

use std::collections::{BTreeMap, BTreeSet};

pub use commons::Commons;
use commons::{Circle, Table};
pub use component::{Component, holds_definitions};
pub use model::{Affinity, Command, Container, Definition, Kind, Probe, ProbeType, Strategy, VolumeType};
pub use parameters::Secret;
pub use roles::Role;
use serde_json::{Value, json};

use super::{SourceFile, Stage};
use towpath_core::digest::Hasher;
use towpath_core::problem::Problem;
use towpath_core::wording::list;

pub struct DefinitionService {
    pub definitions: Vec<Linked>,
    /// The keys of the secrets that this service generates, for itself and for others.
    pub generated: BTreeSet<String>,
    pub name: String,
    pub start_image: Option<String>,
    /// The secrets that it reads, which is where references to outputs are.
    pub values: Value,
    pub values_files: Vec<String>,
    pub encrypted: Vec<SourceFile>,
    pub files: Vec<SourceFile>,
    pub origin: String,
    pub warnings: Vec<Problem>,
}

/// A definition with its dependencies found and its files rendered.
pub struct Linked {
    pub definition: Definition,
    /// One for each container and each `single` command, by its name.
    pub roles: BTreeMap<String, Role>,
}

impl DefinitionService {
    /// One that `is_unpinned` is being checked before its delivery, and may also rely on the others as they are at
    /// the head.
    pub(super) fn link(
        own: Component,
        stage: &Stage,
        is_unpinned: bool,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Vec<Problem>> {
        let linked = templates::on_a_deep_stack(|| Self::widening(&own, stage, is_unpinned, warnings));
        linked.map_err(|problem| problem.in_file(&own.origin))?
    }

    /// Services reach a stage one by one, so one that needs another which is not there yet only gets a warning.
    fn widening(
        own: &Component,
        stage: &Stage,
        is_unpinned: bool,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Vec<Problem>> {
        let within = |circle| Self::within(own, stage.commons.table(stage, circle));
        let problems = match within(Circle::Staged) {
            Err(problems) => problems,
            linked => return linked,
        };
        let absent = stage.commons.table(stage, Circle::WithAbsent).absent_but(&own.service);
        let wider = if absent.is_empty() { Err(problems.clone()) } else { within(Circle::WithAbsent) };
        if wider.is_ok() {
            let warning = Problem::warning(format!("this needs a service that is not in stage {} yet", stage.name));
            let location = problems.into_iter().find_map(|problem| problem.location);
            let hint = format!("give it a version there; the stage lacks {}", list(&absent, 6));
            warnings.push(Problem { location, ..warning.hint(hint) });
        }
        wider.or_else(|problems| if is_unpinned { within(Circle::AtHead).map_err(|_| problems) } else { Err(problems) })
    }

    fn within(own: &Component, table: &Table) -> Result<Self, Vec<Problem>> {
        let shared = table.shared_with(own)?;
        let templates = templates::Templates::new(own, &shared);
        let mut warnings = Vec::new();
        let mut definitions = expand::all(&templates, &mut warnings)?;
        directory::resolve(&mut definitions, table, &templates.parameters.aliases())?;
        let (mut linked, mut problems) = (Vec::new(), Vec::new());
        for definition in definitions {
            match roles::of(&definition, &templates) {
                Ok(roles) => linked.push(Linked { definition, roles }),
                Err(_) if problems.len() >= 5 => break,
                Err(problem) => problems.push(problem),
            }
        }
        if !problems.is_empty() {
            problems.sort();
            problems.dedup();
            return Err(problems);
        }
        let secrets = linked.iter().flat_map(|linked| linked.roles.values()).flat_map(|role| role.secrets.values());
        let mounted = linked.iter().flat_map(|linked| linked.definition.secrets.values());
        let values: Value =
            secrets.map(|secret| secret.value.clone()).chain(mounted.map(|mount| json!(mount.data))).collect();
        Ok(Self {
            encrypted: templates.parameters.encrypted_files(&values),
            values,
            definitions: linked,
            generated: templates.parameters.generated(),
            name: super::to_label(&own.service),
            start_image: own.parameters.setting("start_image"),
            values_files: own.parameters.files.clone(),
            files: own.files.clone(),
            origin: own.origin.clone(),
            warnings,
        })
    }

    pub fn awaited_namespaces(&self) -> impl Iterator<Item = &String> {
        let containers = self.definitions.iter().flat_map(|linked| &linked.definition.containers);
        containers.flat_map(Container::commands).flat_map(|command| &command.waits_for).map(|one| &one.namespace)
    }

    /// Of other services' files, only what these definitions take from them counts.
    pub(super) fn hash_settings<'h>(&self, hasher: &'h mut Hasher) -> &'h mut Hasher {
        for Linked { definition, roles } in &self.definitions {
            hasher.json(&json!([definition, roles]));
        }
        hasher.json(&json!([self.name, self.generated, self.start_image]))
    }
}
