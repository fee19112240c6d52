//! Makes a placement from a stage's pin: finds the version, and gathers what it reads through the layers.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Placement;
use super::source::{self, Kind};
use crate::definitions::{Component, DefinitionService};
use crate::folders::{layers, service_folder, staged_folder};
use crate::settings::Serving;
use crate::settings_file::Settings;
use crate::version::{self, Slot};
use crate::view::{View, child};
use crate::{
    Candidate, Chart, Inputs, OutputUses, Patch, ServiceFile, Source, Stage, StagedServiceFile, TargetService,
    TerraformService, Version, kustomization, names, unknown_service, values,
};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_git::Snapshot;

type PinFile = Settings<StagedServiceFile>;

/// Returns the service as the stage pins it, or `None` if the stage names no version of it.
pub fn pinned(snapshot: &Snapshot, stage: &Stage, service: &str) -> Option<Placement> {
    let mut builder = PlacementBuilder::new(snapshot, stage, service);
    let inputs = match builder.pin() {
        Ok(pin) => builder.inputs_with_candidate(pin.value.version.as_deref()?.trim(), &pin),
        Err(problems) => Err(problems),
    };
    Some(builder.finish(inputs))
}

/// Returns the service as if the stage followed the head, or `None` if its `stages` setting keeps it out of the stage.
pub fn at_head(snapshot: &Snapshot, stage: &Stage, service: &str) -> Option<Placement> {
    let stages = ServiceFile::read(snapshot, service, None).ok().and_then(|settings| settings.stages);
    if stages.is_some_and(|stages| !stages.contains(&stage.name)) {
        return None;
    }
    let mut builder =
        PlacementBuilder { ignores_pinned_version: true, ..PlacementBuilder::new(snapshot, stage, service) };
    let inputs = builder.pin().and_then(|pin| builder.inputs(Version::HEAD, Slot::Version, &pin));
    Some(builder.finish(inputs))
}

/// Returns a service's definitions, as the stage pins them or as they are at the head. The result is `None` if the
/// service has no definitions there.
pub fn component(
    snapshot: &Snapshot,
    stage: &Stage,
    service: &str,
    is_at_head: bool,
) -> Option<Result<Component, Vec<Problem>>> {
    let mut builder = PlacementBuilder::new(snapshot, stage, service);
    let head = View::new(snapshot, None);
    // If the version cannot be read, the head tells whether that concerns the stage's definitions.
    let mut has_definitions = matches!(head.folder(&child(&service_folder(service), "service")), Ok(Some(_)));
    let mut gather = || {
        let pin = builder.pin()?;
        let name = if is_at_head { Some(Version::HEAD) } else { pin.value.version.as_deref() };
        let Some(name) = name else { return Ok(None) };
        let version = builder.resolve(name.trim(), Slot::Version, &pin)?;
        let service_version = builder.read_version(&version, &pin)?;
        has_definitions = service_version.kind == Kind::Definitions;
        if !has_definitions {
            return Ok(None);
        }
        builder.component(&service_version).map(Some)
    };
    let gathered = gather();
    if has_definitions { gathered.transpose() } else { None }
}

struct PlacementBuilder<'a> {
    snapshot: &'a Snapshot,
    stage: &'a Stage,
    service: &'a str,
    placement: Placement,
    /// The service is read at the head, whichever version the stage pins.
    ignores_pinned_version: bool,
}

/// A service's settings and source at one version.
struct ServiceVersion<'v> {
    version: &'v Version,
    view: View<'v>,
    settings: Settings<ServiceFile>,
    namespace: String,
    kind: Kind,
    source_folder: String,
}

impl<'a> PlacementBuilder<'a> {
    fn new(snapshot: &'a Snapshot, stage: &'a Stage, service: &'a str) -> Self {
        let placement = Placement::new(ServiceId::new(&stage.name, service), Err(Vec::new()));
        Self { snapshot, stage, service, placement, ignores_pinned_version: false }
    }

    fn pin(&self) -> Result<PinFile, Vec<Problem>> {
        let pin: PinFile = View::new(self.snapshot, None).settings(&staged_folder(&self.placement.id), "metadata")?;
        pin.refuse_empty(&["version"], "name a version, or delete the line to remove the service from the stage")?;
        refuse_empty_names(&pin)?;
        Ok(pin)
    }

    fn finish(mut self, inputs: Result<Inputs, Vec<Problem>>) -> Placement {
        if inputs.is_err() {
            let view = View::new(self.snapshot, None);
            let folders = [service_folder(self.service), staged_folder(&self.placement.id)];
            self.placement.files_of_failed_inputs =
                folders.iter().flat_map(|folder| view.documents(folder).unwrap_or_default()).collect();
        }
        self.placement.is_infrastructure = inputs.as_ref().ok().map(|inputs| inputs.source.is_infrastructure());
        self.placement.inputs = inputs.map(Arc::new);
        for problem in &self.stage.problems {
            self.placement.fail(problem.clone());
        }
        self.placement
    }

    fn inputs_with_candidate(&mut self, version: &str, pin: &PinFile) -> Result<Inputs, Vec<Problem>> {
        let mut inputs = self.inputs(version, Slot::Version, pin)?;
        if let Some(name) = &pin.value.candidate {
            let mut candidate_builder = Self::new(self.snapshot, self.stage, self.service);
            inputs.candidate = Some(Candidate {
                inputs: Arc::new(candidate_builder.inputs(name.trim(), Slot::Candidate, pin)?),
                version: candidate_builder.placement.version,
                is_serving: matches!(pin.value.serving, Some(Serving::Candidate)),
                named_at: pin.locate(&["candidate"]),
            });
        }
        Ok(inputs)
    }

    fn inputs(&mut self, version: &str, slot: Slot, pin: &PinFile) -> Result<Inputs, Vec<Problem>> {
        self.placement.version.name = version.to_owned();
        names::check_service(self.service).map_err(|problem| problem.in_file(&staged_folder(&self.placement.id)))?;
        let version = self.resolve(version, slot, pin)?;
        if let Some(warning) = version::lost_tag(self.snapshot, self.service, &version) {
            self.placement.tag_warning = Some(warning.to_string());
            self.placement.warnings.push(warning.at(pin.locate(&["resolved"])));
        }
        self.placement.version = version.clone();

        let service_version = self.read_version(&version, pin)?;
        let source = self.source(&service_version, pin)?;
        let ServiceVersion { view, settings, namespace, .. } = service_version;
        let (values, values_files) = source.values().unwrap_or((&Value::Null, &[]));
        let dependencies = self.placement.depends_on.iter().map(|(id, _)| id);
        let outputs = OutputUses::new(values, settings.value.output_secrets.clone(), dependencies)
            .map_err(|problem| problem.at(settings.locate(&["dependsOn"])))?;
        let encrypted = match &source {
            Source::Definitions(service) => service.encrypted.clone(),
            _ => values::encrypted_among(&view, values_files),
        };

        let layers = layers(&self.placement.id);
        let [base, _, own_for_stage, stage, staged] = &layers;
        let mut patches = Vec::new();
        for layer in &layers {
            let is_shared = layer == base || layer == stage;
            patches.extend(view.documents(&child(layer, "patches"))?.into_iter().map(|file| Patch { file, is_shared }));
        }
        let manifests = |layer: &str| view.documents(&child(layer, "manifests"));
        let overrides = vec![manifests(own_for_stage)?, manifests(staged)?];
        Ok(Inputs::new(namespace, source, overrides, patches).with_outputs(outputs).with_encrypted_values(encrypted))
    }

    /// Finds the commit of a version. A service that was removed from the head can still run from its tag.
    fn resolve(&self, version: &str, slot: Slot, pin: &PinFile) -> Result<Version> {
        let head = View::new(self.snapshot, None);
        match version::resolve(self.snapshot, self.service, version, slot, pin) {
            Ok(version) if version.commit.is_some() => Ok(version),
            resolved if head.folder(&service_folder(self.service))?.is_some() => resolved,
            _ => Err(unknown_service(self.snapshot, self.service).at(pin.locate(&["version"]))),
        }
    }

    /// Reads the service's settings at a version, and finds its source. It records the dependencies as soon as they are
    /// known, so that a placement that fails later still has them.
    fn read_version<'v>(&mut self, version: &'v Version, pin: &PinFile) -> Result<ServiceVersion<'v>, Vec<Problem>>
    where
        'a: 'v,
    {
        let mut view = View::of_service(self.snapshot, self.service, version.commit.as_deref());
        let settings = view.service_settings(self.service)?;
        self.placement.depends_on = self.dependencies(&settings, pin);
        // A tag's files cannot be corrected, so only the head's are checked.
        if version.commit.is_none() {
            refuse_empty_names(&settings)?;
        }
        let namespace = match (&pin.value.namespace, &settings.value.namespace) {
            (Some(name), _) => checked_namespace(name, pin)?,
            (_, Some(name)) => checked_namespace(name, &settings)?,
            _ => self.stage.namespace.clone(),
        };
        let (kind, source_folder) = source::find(&mut view, self.service, &settings)?;
        Ok(ServiceVersion { version, view, settings, namespace, kind, source_folder })
    }

    fn dependencies(&self, settings: &Settings<ServiceFile>, pin: &PinFile) -> Vec<(ServiceId, Location)> {
        let names = pin.value.depends_on.as_ref().unwrap_or(&settings.value.depends_on);
        let dependency = |(index, name): (usize, &String)| {
            let (stage, service) = name.split_once('/').unwrap_or((&self.stage.name, name));
            let place = match pin.value.depends_on {
                Some(_) => pin.locate_item("dependsOn", index),
                None => settings.locate_item("dependsOn", index),
            };
            (ServiceId::new(stage, service), place)
        };
        names.iter().enumerate().map(dependency).collect()
    }

    fn source(&mut self, service_version: &ServiceVersion, pin: &PinFile) -> Result<Source, Vec<Problem>> {
        let ServiceVersion { view, settings, namespace, source_folder: folder, .. } = service_version;
        let id = &self.placement.id;
        Ok(match service_version.kind {
            Kind::Manifests => Source::Manifests(view.documents(folder)?),
            Kind::Kustomize => {
                // An overlay names its base, so only a layer of this one service can hold one.
                let [_, own, own_for_stage, _, staged] = layers(id);
                Source::Kustomize(kustomization::gather(view, folder, &[own, own_for_stage, staged])?)
            }
            Kind::Helm => self.helm_source(Chart::local(view, folder)?, service_version, pin)?,
            Kind::RemoteChart => self.helm_source(Chart::named_by(settings)?, service_version, pin)?,
            Kind::Terraform => Source::Terraform(TerraformService::gather(view, id, settings, pin, folder)?.into()),
            Kind::Targets => {
                Source::Targets(TargetService::gather(view, self.stage, id, namespace, settings, pin, folder)?.into())
            }
            Kind::Definitions => {
                let own = self.component(service_version)?;
                let linked =
                    DefinitionService::link(own, self.stage, self.ignores_pinned_version, &mut self.placement.warnings);
                Source::Definitions(linked?.into())
            }
        })
    }

    /// Gives a chart its release's name and its values.
    fn helm_source(
        &self,
        mut chart: Chart,
        service_version: &ServiceVersion,
        pin: &PinFile,
    ) -> Result<Source, Vec<Problem>> {
        let named = pin.value.helm.release_name.as_ref().or(service_version.settings.value.helm.release_name.as_ref());
        chart.release = named.cloned().unwrap_or_else(|| names::to_label(self.service));
        (chart.values, chart.values_files) = values::layered(&service_version.view, &layers(&self.placement.id))?;
        chart.keptn_values = json!({
            "project": self.stage.project,
            "stage": self.stage.name,
            "service": self.service,
            "deployment": "direct",
        });
        Ok(Source::Helm(chart.into()))
    }

    fn component(&self, service_version: &ServiceVersion) -> Result<Component, Vec<Problem>> {
        let ServiceVersion { view, version, namespace, source_folder, .. } = service_version;
        let component = Component::gather(view, &self.placement.id, version, namespace, source_folder)?;
        Ok(self.stage.stage_definitions.with_preview_overrides(component))
    }
}

fn refuse_empty_names<T>(settings: &Settings<T>) -> Result<()> {
    settings.refuse_empty(&["namespace"], "name a namespace, or delete the line to use the default")?;
    settings.refuse_empty(&["helm", "releaseName"], "name the release, or delete the line to use the default")
}

fn checked_namespace<T>(name: &str, settings: &Settings<T>) -> Result<String> {
    names::check_label(name, "namespace").map_err(|problem| problem.at(settings.locate(&["namespace"])))?;
    Ok(name.to_owned())
}
