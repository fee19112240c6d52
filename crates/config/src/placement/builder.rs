//! Makes a placement from a stage's pin: finds the version, and gathers what it reads through the layers.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Placement;
use super::source::{self, Kind};
use crate::definitions::{Component, DefinitionService};
use crate::folders::{layers, service_folder, staged_folder};
use crate::settings::Serving;
use crate::version::{self, Slot};
use crate::view::{Settings, View, child};
use crate::{
    Candidate, Chart, Inputs, OutputUses, Patch, ServiceFile, Source, Stage, StagedServiceFile, TargetService,
    TerraformService, Version, kustomization, names, unknown_service, values,
};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_git::Snapshot;

type PinFile = Settings<StagedServiceFile>;

/// `None` if the stage names no version of the service.
pub fn pinned(snapshot: &Snapshot, stage: &Stage, service: &str) -> Option<Placement> {
    let mut builder = Builder::new(snapshot, stage, service);
    let inputs = match builder.pin() {
        Ok(pin) => builder.inputs_with_candidate(pin.value.version.as_deref()?.trim(), &pin),
        Err(problems) => Err(problems),
    };
    Some(builder.finish(inputs))
}

/// As if the stage followed the head. `None` if the service's `stages` keep it out of there.
pub fn at_head(snapshot: &Snapshot, stage: &Stage, service: &str) -> Option<Placement> {
    let stages = ServiceFile::read(snapshot, service, None).ok().and_then(|settings| settings.stages);
    if stages.is_some_and(|stages| !stages.contains(&stage.name)) {
        return None;
    }
    let mut builder = Builder { is_unpinned: true, ..Builder::new(snapshot, stage, service) };
    let inputs = builder.pin().and_then(|pin| builder.inputs(Version::HEAD, Slot::Version, &pin));
    Some(builder.finish(inputs))
}

/// A service's definitions, as the stage pins them or as they are at the head. `None` if it has none there.
pub fn component(
    snapshot: &Snapshot,
    stage: &Stage,
    service: &str,
    is_at_head: bool,
) -> Option<Result<Component, Vec<Problem>>> {
    let mut builder = Builder::new(snapshot, stage, service);
    let head = View::new(snapshot, None);
    // Where the version cannot be read, the head tells whether that concerns the stage's definitions.
    let mut has_definitions = matches!(head.folder(&child(&service_folder(service), "service")), Ok(Some(_)));
    let mut gather = || {
        let pin = builder.pin()?;
        let Some(name) = (if is_at_head { Some(Version::HEAD) } else { pin.value.version.as_deref() }) else {
            return Ok(None);
        };
        let version = builder.resolve(name.trim(), Slot::Version, &pin)?;
        let opened = builder.open(&version, &pin)?;
        has_definitions = opened.kind == Kind::Definitions;
        has_definitions.then(|| builder.component(&opened)).transpose()
    };
    gather().transpose().filter(|_| has_definitions)
}

struct Builder<'a> {
    snapshot: &'a Snapshot,
    stage: &'a Stage,
    service: &'a str,
    placement: Placement,
    /// The head is wanted, whatever the stage pins.
    is_unpinned: bool,
}

/// The service at one version.
struct Opened<'v> {
    version: &'v Version,
    view: View<'v>,
    settings: Settings<ServiceFile>,
    namespace: String,
    kind: Kind,
    source_folder: String,
}

impl<'a> Builder<'a> {
    fn new(snapshot: &'a Snapshot, stage: &'a Stage, service: &'a str) -> Self {
        let placement = Placement::new(ServiceId::new(&stage.name, service), Err(Vec::new()));
        Self { snapshot, stage, service, placement, is_unpinned: false }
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
            self.placement.unusable =
                folders.iter().flat_map(|folder| view.documents(folder).unwrap_or_default()).collect();
        }
        self.placement.is_infrastructure = inputs.as_ref().ok().map(|inputs| inputs.source.is_infrastructure());
        self.placement.inputs = inputs.map(Arc::new);
        self.stage.problems.iter().for_each(|problem| self.placement.fail(problem.clone()));
        self.placement
    }

    fn inputs_with_candidate(&mut self, version: &str, pin: &PinFile) -> Result<Inputs, Vec<Problem>> {
        let mut inputs = self.inputs(version, Slot::Version, pin)?;
        if let Some(name) = &pin.value.candidate {
            let mut beside = Self::new(self.snapshot, self.stage, self.service);
            inputs.candidate = Some(Candidate {
                inputs: Arc::new(beside.inputs(name.trim(), Slot::Candidate, pin)?),
                version: beside.placement.version,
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
        let lost = version::lost_tag(self.snapshot, self.service, &version);
        self.placement.tag_warning = lost.as_ref().map(ToString::to_string);
        self.placement.warnings.extend(lost.map(|problem| problem.at(pin.locate(&["resolved"]))));
        self.placement.version = version.clone();

        let opened = self.open(&version, pin)?;
        let source = self.source(&opened, pin)?;
        let Opened { view, settings, namespace, .. } = opened;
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

    /// A service that has left the head can still run from its tag.
    fn resolve(&self, version: &str, slot: Slot, pin: &PinFile) -> Result<Version> {
        let head = View::new(self.snapshot, None);
        match version::resolve(self.snapshot, self.service, version, slot, pin) {
            Ok(version) if version.commit.is_some() => Ok(version),
            resolved if head.folder(&service_folder(self.service))?.is_some() => resolved,
            _ => Err(unknown_service(self.snapshot, self.service).at(pin.locate(&["version"]))),
        }
    }

    /// Notes the dependencies as soon as they are known, so that a placement that fails later still has them.
    fn open<'v>(&mut self, version: &'v Version, pin: &PinFile) -> Result<Opened<'v>, Vec<Problem>>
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
        Ok(Opened { version, view, settings, namespace, kind, source_folder })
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

    fn source(&mut self, opened: &Opened, pin: &PinFile) -> Result<Source, Vec<Problem>> {
        let (Opened { view, settings, namespace, source_folder: folder, .. }, id) = (opened, &self.placement.id);
        Ok(match opened.kind {
            Kind::Manifests => Source::Manifests(view.documents(folder)?),
            Kind::Kustomize => {
                // An overlay names its base, so only a layer of this one service can hold one.
                let [_, own, own_for_stage, _, staged] = layers(id);
                Source::Kustomize(kustomization::gather(view, folder, &[own, own_for_stage, staged])?)
            }
            Kind::Helm => self.release(Chart::local(view, folder)?, opened, pin)?,
            Kind::RemoteChart => self.release(Chart::named_by(settings)?, opened, pin)?,
            Kind::Terraform => Source::Terraform(TerraformService::gather(view, id, (settings, pin), folder)?.into()),
            Kind::Targets => {
                let place = (self.stage, id, namespace.as_str());
                Source::Targets(TargetService::gather(view, place, (settings, pin), folder)?.into())
            }
            Kind::Definitions => {
                let own = self.component(opened)?;
                let linked = DefinitionService::link(own, self.stage, self.is_unpinned, &mut self.placement.warnings);
                Source::Definitions(linked?.into())
            }
        })
    }

    /// Gives a chart its release's name and its values.
    fn release(&self, mut chart: Chart, opened: &Opened, pin: &PinFile) -> Result<Source, Vec<Problem>> {
        let named = pin.value.helm.release_name.as_ref().or(opened.settings.value.helm.release_name.as_ref());
        chart.release = named.cloned().unwrap_or_else(|| names::to_label(self.service));
        (chart.values, chart.values_files) = values::layered(&opened.view, &layers(&self.placement.id))?;
        let (project, stage) = (&self.stage.project, &self.stage.name);
        chart.keptn_values =
            json!({"project": project, "stage": stage, "service": self.service, "deployment": "direct"});
        Ok(Source::Helm(chart.into()))
    }

    fn component(&self, opened: &Opened) -> Result<Component, Vec<Problem>> {
        let Opened { view, version, namespace, source_folder, .. } = opened;
        let component = Component::gather(view, (&self.placement.id, *version), namespace, source_folder)?;
        Ok(self.stage.commons.adjusted(component))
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
