//! The workflow of each container and `single` command, and the revision that decides when it starts again.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::DefinitionRenderer;
use towpath_config::definitions::{Command, Container, Definition, Linked, Role};
use towpath_core::digest::Hasher;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_start::workflow::{self, Dependency, SecretParameter, Workflow};

/// A service definition with the workflow and revision of each of its containers and Jobs worked out.
pub struct PreparedDefinition<'a> {
    pub definition: &'a Definition,
    pub containers: Vec<ContainerSpec<'a>>,
    pub singles: Vec<ContainerSpec<'a>>,
    pub pod_revision: String,
    /// The values of the secrets that are not generated, by their keys.
    pub secrets: BTreeMap<String, String>,
}

/// One container to run: either a container of the workload, or that of a `single` command's Job.
pub struct ContainerSpec<'a> {
    pub container: &'a Container,
    pub commands: Vec<&'a Command>,
    pub role: &'a Role,
    pub workflow: Workflow,
}

impl<'a> PreparedDefinition<'a> {
    pub fn new(linked: &'a Linked, renderer: &DefinitionRenderer) -> Result<Self> {
        let definition = &linked.definition;
        let mut secrets = BTreeMap::new();
        for (key, secret) in
            linked.roles.values().flat_map(|role| &role.secrets).filter(|(_, one)| one.keeper.is_none())
        {
            secrets.insert(key.clone(), renderer.environment.fill(&secret.value)?.0);
        }
        let unit = |container: &'a Container, commands: Vec<&'a Command>, name: &String, start: Workflow| {
            let role = linked.roles.get(name)?;
            let workflow = Workflow { name: name.clone(), ..with_inputs(start, definition, role, &secrets) };
            let mut unit = ContainerSpec { container, commands, role, workflow };
            unit.workflow.revision = revision(&unit, definition, &secrets, renderer);
            Some(unit)
        };
        let mut containers = Vec::new();
        let mut singles = Vec::new();
        for container in &definition.containers {
            let start = of_container(definition, container, renderer.is_candidate);
            containers.extend(unit(container, container.own_commands().collect(), &container.name, start));
            for single in container.singles() {
                singles.extend(unit(container, vec![single], &single.name, of_single(definition, container, single)));
            }
        }
        let revisions: Vec<&String> = containers.iter().map(|unit| &unit.workflow.revision).collect();
        let pod_revision = Hasher::default().json(&json!(revisions)).finish().short(16);
        let secrets = secrets.iter().map(|(key, value)| (key.clone(), value.to_text())).collect();
        Ok(Self { definition, containers, singles, pod_revision, secrets })
    }

    pub fn all(&self) -> impl Iterator<Item = &ContainerSpec<'a>> {
        self.containers.iter().chain(&self.singles)
    }
}

impl ContainerSpec<'_> {
    pub fn image(&self) -> &str {
        self.commands.iter().find_map(|command| command.image.as_deref()).unwrap_or(&self.container.image)
    }

    pub fn dependencies(&self) -> impl Iterator<Item = &Dependency> {
        let around = self.workflow.pre.iter().chain(&self.workflow.post);
        self.workflow.dependencies.iter().chain(around.flat_map(|command| &command.dependencies))
    }

    /// The keys of the definition's `secrets` that it mounts.
    pub fn mounted_secrets(&self) -> BTreeSet<&String> {
        self.commands.iter().flat_map(|command| &command.secrets).collect()
    }
}

fn step(command: &Command, dependencies: &[Dependency]) -> workflow::Command {
    let name = command.name.clone();
    let user = command.user.clone();
    workflow::Command { name, command: command.command.clone(), user, dependencies: dependencies.to_vec() }
}

fn dependency_on(definition: &Definition) -> Dependency {
    Dependency { namespace: definition.namespace.clone(), service: definition.name.clone(), ..Dependency::default() }
}

fn of_container(definition: &Definition, container: &Container, is_candidate: bool) -> Workflow {
    let steps = |commands: &[Command]| {
        commands.iter().filter(|one| !one.is_single()).map(|one| step(one, &one.waits_for)).collect::<Vec<_>>()
    };
    let singles = container.pre.iter().filter(|pre| pre.is_single());
    let singles = singles.map(|single| Dependency { job: Some(single.name.clone()), ..dependency_on(definition) });
    let mut dependencies: Vec<Dependency> = container.daemon.waits_for.iter().cloned().chain(singles).collect();
    dependencies.retain(|one| !(is_candidate && one.job.is_some() && one.service == definition.name));
    let post = steps(&container.post);
    // The `post` commands wait for a port. With several containers, nothing says which one a port belongs to.
    let port = if !post.is_empty() && definition.containers.len() == 1 {
        definition.ports.iter().find(|port| port.protocol == "TCP").map(|port| port.container)
    } else {
        None
    };
    Workflow {
        port,
        dependencies,
        pre: steps(&container.pre),
        daemon: Some(step(&container.daemon, &[])),
        post,
        ..Workflow::default()
    }
}

fn of_single(definition: &Definition, container: &Container, single: &Command) -> Workflow {
    let is_post = container.post.iter().any(|post| std::ptr::eq(post, single));
    let mut dependencies = single.waits_for.to_vec();
    if is_post {
        dependencies.push(Dependency {
            container: Some(container.name.clone()),
            is_current: true,
            ..dependency_on(definition)
        });
    }
    Workflow { dependencies, job: Some(step(single, &[])), ..Workflow::default() }
}

/// Adds to a workflow the files, templates, macros and secrets that it reads.
fn with_inputs(start: Workflow, definition: &Definition, role: &Role, values: &BTreeMap<String, Value>) -> Workflow {
    let secrets = role.secrets.iter().map(|(key, secret)| SecretParameter {
        path: secret.path.clone(),
        key: key.clone(),
        is_json: values.get(key).is_some_and(|value| !value.is_string()),
    });
    Workflow {
        service: definition.name.clone(),
        namespace: definition.namespace.clone(),
        files: role.files.iter().map(|(file, _)| file.clone()).collect(),
        templates: role.library.templates.keys().cloned().collect(),
        macros: role.library.macros.keys().cloned().collect(),
        secrets: secrets.collect(),
        ..start
    }
}

/// Hashes what its commands read. What it waits for, and its limits, are no reason to run a `single` command again.
fn revision(
    unit: &ContainerSpec,
    definition: &Definition,
    values: &BTreeMap<String, Value>,
    renderer: &DefinitionRenderer,
) -> String {
    let ContainerSpec { workflow, role, container, .. } = unit;
    let mounts: Vec<_> = unit.mounted_secrets().into_iter().filter_map(|key| definition.secrets.get(key)).collect();
    let secrets: Vec<_> = role.secrets.iter().map(|(key, secret)| (key, values.get(key), &secret.keeper)).collect();
    let mut hasher = Hasher::default();
    hasher.json(&json!([
        unit.image(),
        container.env,
        role.files,
        role.library,
        role.parameters.values,
        secrets,
        mounts
    ]));
    let digest = hasher.json(&workflow.job.as_ref().map_or_else(|| json!(workflow), |job| json!(job))).finish();
    // Anyone may read a revision, and could try passwords against a hash that has no key.
    let covers_secrets = !secrets.is_empty() || !mounts.is_empty();
    match &renderer.environment.key {
        Some(key) if covers_secrets => key.seal(digest),
        _ => digest.short(16),
    }
}
