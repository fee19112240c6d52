//! Turns service definitions into one checked model. A service definition is a Jinja template in a service's `service/`
//! folder that describes containers, their commands and their config files.
//!
//! A [`Component`] holds one service's files. `expand` renders its definitions with the parameters that the whole stage
//! shares, `dependencies` finds what they wait for, and `roles` renders their config files.

mod altered_values;
mod check;
mod clashes;
mod component;
mod dependencies;
mod expand;
mod forms;
mod model;
mod own_parameters;
mod parameters;
mod roles;
mod secret_placeholders;
mod stage_definitions;
mod templates;
mod unreadable_head;

use std::collections::{BTreeMap, BTreeSet};

pub use component::{Component, holds_definitions};
pub use model::{Affinity, Command, Container, Definition, Kind, Probe, ProbeType, Strategy, VolumeType};
pub use parameters::Secret;
pub use roles::Role;
use serde_json::{Value, json};
pub use stage_definitions::StageDefinitions;
use stage_definitions::{DefinitionIndex, ServiceSet};

use super::{SourceFile, Stage};
use towpath_core::digest::Hasher;
use towpath_core::problem::Problem;
use towpath_core::wording::list;

pub struct DefinitionService {
    pub definitions: Vec<Linked>,
    /// These are the keys of the secrets that this service generates, for itself and for other services.
    pub generated: BTreeSet<String>,
    pub name: String,
    pub start_image: Option<String>,
    /// These are the values of the secrets that the service reads. References to Terraform outputs are among them.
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
    /// There is one role for each container and each `single` command, by its name.
    pub roles: BTreeMap<String, Role>,
}

impl DefinitionService {
    /// Renders a service's definitions among those of its stage. A service that `is_unpinned` is being checked before
    /// its delivery, and may also rely on the other services as they are at the head.
    pub(super) fn link(
        own: Component,
        stage: &Stage,
        is_unpinned: bool,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Vec<Problem>> {
        let linked = templates::run_with_large_stack(|| Self::link_with_fallbacks(&own, stage, is_unpinned, warnings));
        linked.map_err(|problem| problem.in_file(&own.origin))?
    }

    /// Tries the pinned services first, and then wider sets. Services reach a stage one by one, so a service that needs
    /// another which is not there yet only gets a warning.
    fn link_with_fallbacks(
        own: &Component,
        stage: &Stage,
        is_unpinned: bool,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Vec<Problem>> {
        let index_of = |services| stage.stage_definitions.index(stage, services);
        let mut problems = match Self::link_among(own, index_of(ServiceSet::Pinned)) {
            Ok(linked) => return Ok(linked),
            Err(problems) => problems,
        };

        let with_absent = index_of(ServiceSet::PinnedAndAbsent);
        let absent = with_absent.absent_except(&own.service);
        if !absent.is_empty() {
            match Self::link_among(own, with_absent) {
                Ok(linked) => {
                    let message = format!("this needs a service that is not in stage {} yet", stage.name);
                    let location = problems.into_iter().find_map(|problem| problem.location);
                    let hint = format!("give it a version there; the stage lacks {}", list(&absent, 6));
                    warnings.push(Problem { location, ..Problem::warning(message).hint(hint) });
                    return Ok(linked);
                }
                Err(remaining) => problems = remaining,
            }
        }

        if is_unpinned && let Ok(linked) = Self::link_among(own, index_of(ServiceSet::AtHead)) {
            return Ok(linked);
        }
        Err(problems)
    }

    fn link_among(own: &Component, index: &DefinitionIndex) -> Result<Self, Vec<Problem>> {
        let shared = index.shared_with(own)?;
        let templates = templates::Templates::new(own, &shared);
        let mut warnings = Vec::new();
        let mut definitions = expand::all(&templates, &mut warnings)?;
        dependencies::resolve(&mut definitions, index, &templates.parameters.aliases())?;
        let mut linked = Vec::new();
        let mut problems = Vec::new();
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

    /// Hashes the rendered definitions. A change to another service's files counts only if it changes these.
    pub(super) fn hash_settings<'h>(&self, hasher: &'h mut Hasher) -> &'h mut Hasher {
        for Linked { definition, roles } in &self.definitions {
            hasher.json(&json!([definition, roles]));
        }
        hasher.json(&json!([self.name, self.generated, self.start_image]))
    }
}
