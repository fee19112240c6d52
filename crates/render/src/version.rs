//! Renders one version of a service: its source, the stage's manifests over that, and then the patches.

use std::collections::{HashMap, HashSet};

use super::{
    Declared, Environment, Rendered, Renderer, Scopes, declared, definitions, hooks, infrastructure, sops, stage,
    targets, tenant_limits,
};
use towpath_config::{Chart, Inputs, Patch, Source, SourceFile};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;

/// A service's record lists its objects, and is written whole at each change.
const MAX_OBJECTS: usize = 5_000;

const MAX_DUPLICATES_REPORTED: usize = 50;

/// Which side of a blue/green deployment a version is rendered for. Any other service has only a live version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VersionRole {
    Live,
    Candidate,
}

impl Renderer {
    pub(super) async fn render_version(
        &self,
        inputs: &Inputs,
        environment: &Environment,
        role: VersionRole,
    ) -> Result<Rendered, Vec<Problem>> {
        if let Some(tenant) = &self.tenant {
            tenant_limits::check_inputs(tenant, inputs)?;
        }
        let mut rendered = Rendered::default();
        let reading = &environment.reading;
        let mut source = self.render_source(inputs, environment, role, &mut rendered).await?;
        if source.is_empty() {
            return Err(renders_nothing(inputs).into());
        }
        source.extend(environment.output_secrets(&inputs.outputs));

        let mut layers = vec![source];
        for files in inputs.overrides.iter().filter(|files| !files.is_empty()) {
            layers.push(self.parse(reading.files(files)).await?);
        }
        let mut scopes = Scopes::new(environment.discovery());
        scopes.learn(layers.iter().flatten());
        for object in layers.iter_mut().flatten() {
            scopes.place(&mut object.value, &inputs.namespace);
        }

        // A tenant may not patch what Towpath's controllers act on, even from a layer that all services share.
        let patches =
            if self.tenant.is_some() && inputs.source.is_infrastructure() { &[][..] } else { &inputs.patches };
        // A patch may be for an object that stayed encrypted, and then need not match.
        let has_unknown = layers.iter().flatten().any(|object| object.value["kind"] == sops::UNKNOWN_KIND);
        let read = |patch: &Patch| Patch { file: reading.file(&patch.file), is_shared: patch.is_shared || has_unknown };
        let patches: Vec<Patch> = patches.iter().map(read).collect();
        let objects = self.patch(overlay(layers)?, &patches, &mut rendered).await?;
        if objects.len() > MAX_OBJECTS {
            let problem =
                Problem::new(format!("it renders {} objects, over the limit of {MAX_OBJECTS}", objects.len()));
            return Err(problem.hint("split the service").into());
        }

        rendered.redactor = Redactor::of(objects.iter().map(|object| &object.value));
        hooks::separate_hooks(objects, &mut rendered);
        if rendered.objects.is_empty() && rendered.actions.is_empty() {
            return Err(renders_nothing(inputs).into());
        }
        Ok(rendered)
    }

    /// Returns the source's objects, and puts whatever else it gives into `rendered`.
    async fn render_source(
        &self,
        inputs: &Inputs,
        environment: &Environment,
        role: VersionRole,
        rendered: &mut Rendered,
    ) -> Result<Vec<Declared>, Vec<Problem>> {
        let reading = &environment.reading;
        Ok(match &inputs.source {
            Source::Manifests(files) => self.parse(reading.files(files)).await?,
            Source::Kustomize(kustomization) => {
                self.kustomize(&kustomization.root, reading.files(&kustomization.files)).await?
            }
            Source::Helm(chart) => {
                let (values, _) = environment.fill(&chart.values)?;
                let files = reading.files(&chart.files);
                self.helm(&Chart { values, files, ..Chart::clone(chart) }, inputs, environment, rendered).await?
            }
            Source::Terraform(service) => infrastructure::of_service(service, environment).await?,
            Source::Targets(service) => {
                rendered.warnings.extend(service.warnings.iter().cloned());
                targets::objects(service, environment).await?
            }
            Source::Definitions(service) => {
                rendered.warnings.extend(service.warnings.iter().cloned());
                let is_candidate = role == VersionRole::Candidate;
                let renderer = definitions::DefinitionRenderer {
                    service,
                    environment,
                    runner_image: &self.runner_image,
                    is_candidate,
                };
                rendered.awaited_namespaces = service.awaited_namespaces().cloned().collect();
                renderer.objects(&mut rendered.files)?
            }
            Source::Pools(pools) => infrastructure::of_pools(pools, reading).await?,
            Source::Claim { secret, selector, settings_file } => {
                infrastructure::of_claim(secret, selector, settings_file)
            }
            Source::Stage { quota, cap_values, settings_file } => {
                stage::objects(&inputs.namespace, quota, cap_values, settings_file)
            }
        })
    }

    async fn parse(&self, files: Vec<SourceFile>) -> Result<Vec<Declared>, Vec<Problem>> {
        let _permit = self.parsers.acquire().await;
        declared::read_files(files).await
    }
}

fn renders_nothing(inputs: &Inputs) -> Problem {
    let problem =
        Problem::new("it renders no objects").hint("to take a service out of a stage, remove its `version` there");
    match (&inputs.source, inputs.files().next()) {
        (Source::Helm(chart), _) => problem.in_file(&chart.origin),
        (Source::Kustomize(kustomization), _) => problem.in_file(&kustomization.root),
        (_, Some(file)) => problem.in_file(&file.path),
        (_, None) => problem,
    }
}

/// Merges the layers. An object replaces one of the same identity from an earlier layer, and keeps its position.
/// Two objects of one identity within a layer are an error.
fn overlay(layers: Vec<Vec<Declared>>) -> Result<Vec<Declared>, Vec<Problem>> {
    let mut objects: Vec<Declared> = Vec::new();
    let mut problems = Vec::new();
    let mut places: HashMap<ObjectId, usize> = HashMap::new();
    for layer in layers {
        let mut in_layer = HashSet::new();
        for object in layer {
            let id = object.value.id();
            let place = *places.entry(id.clone()).or_insert(objects.len());
            match objects.get_mut(place) {
                Some(first) if in_layer.contains(&id) && problems.len() < MAX_DUPLICATES_REPORTED => {
                    let problem = Problem::new(format!("{id} is declared twice, first in {}", first.location()));
                    problems.push(problem.at(object.location()).hint("remove one"));
                }
                Some(weaker) => *weaker = object,
                None => objects.push(object),
            }
            in_layer.insert(id);
        }
    }
    if problems.is_empty() { Ok(objects) } else { Err(problems) }
}
