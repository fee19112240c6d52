//! Gathers a service that is deployed by script targets: scripts of its own that install, test and uninstall it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::folders::{layers, service_folder};
use super::settings::TargetSettings;
use super::settings_file::Settings;
use super::view::child;
use super::workflow::check_size;
use super::{
    Chart, Placement, ServiceFile, Source, SourceFile, Stage, StagedServiceFile, TargetBundle, View, chart_name,
    check_chart_name, names, parse_duration, values,
};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_crds::{RunTarget, variable_name};

pub struct TargetService {
    /// The names of the service's objects start with this. They share one namespace with those of all projects.
    pub name: String,
    pub bundle: TargetBundle,
    pub chart_name: String,
    /// These are the files of the chart that the repository supplies, if any, with paths from the chart's root.
    pub chart: Vec<SourceFile>,
    pub examples: Vec<SourceFile>,
    pub values: Value,
    pub values_files: Vec<String>,
    pub settings: TargetSettings,
    pub target: RunTarget,
    pub env: BTreeMap<String, String>,
    /// These are all of the service's files, with their paths in the repository.
    pub files: Vec<SourceFile>,
    pub origin: String,
    pub warnings: Vec<Problem>,
}

impl TargetService {
    pub(super) fn gather(
        view: &View,
        stage: &Stage,
        id: &ServiceId,
        namespace: &str,
        settings: &Settings<ServiceFile>,
        pin: &Settings<StagedServiceFile>,
        origin: &str,
    ) -> Result<Self, Vec<Problem>> {
        let layers = layers(id);
        let [_, _, own_for_stage, _, staged] = &layers;
        let mut bundle = TargetBundle::default();
        for folder in [origin.to_owned(), child(own_for_stage, "targets"), child(staged, "targets")] {
            bundle.add(&folder, view.files_within(&folder)?);
        }
        let mut files: Vec<SourceFile> = bundle.files.values().cloned().collect();
        let mut chart = bundle.chart_files();
        let helm_folder = child(&service_folder(&id.service), "helm");
        if view.folder(&helm_folder)?.is_some() {
            let local = Chart::local(view, &helm_folder)?;
            chart = local.files;
            files.extend(chart.iter().map(|file| file.clone().below(&local.origin)));
        }
        let (errors, warnings): (Vec<Problem>, _) = bundle.problems(&chart).into_iter().partition(Problem::is_error);
        if !errors.is_empty() {
            return Err(errors);
        }
        let all: Vec<SourceFile> = bundle.files.values().chain(&chart).cloned().collect();
        check_size(&all)
            .map_err(|problem| problem.in_file(origin).hint("have the target `chart` download what is large"))?;

        let place = if pin.has("targets") { pin.locate(&["targets"]) } else { settings.locate(&["targets"]) };
        let at_setting = |problem: Problem| problem.at(place.clone());
        let settings = settings.value.targets.overridden_by(&pin.value.targets);
        let chart_name =
            settings.chart_name.clone().or_else(|| chart_name(&chart)).unwrap_or_else(|| id.service.clone());
        check_chart_name(&chart_name).map_err(at_setting)?;
        if let Some(timeout) = &settings.timeout {
            parse_duration(timeout).map_err(at_setting)?;
        }
        let examples =
            bundle.example_values(settings.example_values.as_deref().unwrap_or_default()).map_err(at_setting)?;
        let (values, values_files) = values::layered(view, &layers)?;

        let mut target = stage.run_target(namespace);
        if settings.service_account_name.is_none() {
            target.as_admin = Some(true);
        }
        Ok(Self {
            name: object_name_prefix(&stage.project, id),
            env: script_environment(stage, id, namespace, &chart_name),
            origin: origin.to_owned(),
            bundle,
            chart_name,
            chart,
            examples,
            values,
            values_files,
            settings,
            target,
            files,
            warnings,
        })
    }

    pub(super) fn hash_settings<'h>(&self, hasher: &'h mut Hasher) -> &'h mut Hasher {
        for file in &self.files {
            hasher.part([u8::from(file.blob.is_executable)]);
        }
        hasher.part(&self.name).json(&self.values).json(&json!([self.settings, self.target, self.env]))
    }
}

/// A service's name that is not a DNS label gets a hash too, since two such names could give the same label.
fn object_name_prefix(project: &str, id: &ServiceId) -> String {
    let label = names::to_label(&id.service);
    let suffix = if label == id.service { String::new() } else { format!("-{}", Digest::of(&id.service).short(8)) };
    format!("{project}.{}.{label}{suffix}", id.stage)
}

fn script_environment(stage: &Stage, id: &ServiceId, namespace: &str, chart_name: &str) -> BTreeMap<String, String> {
    let mut env = facts(&stage.project, id, namespace);
    env.insert("TOWPATH_CHART_NAME".to_owned(), chart_name.to_owned());
    for (key, value) in &stage.cap_values {
        // `ingress-key` is a private key, and would show wherever the run does.
        if key != "ingress-key" {
            env.insert(format!("CAP_{}", variable_name(key)), value.clone());
        }
    }
    env
}

/// Returns the environment variables that tell a step its project, stage, service and namespace.
pub fn facts(project: &str, id: &ServiceId, namespace: &str) -> BTreeMap<String, String> {
    let facts = [("PROJECT", project), ("STAGE", &id.stage), ("SERVICE", &id.service), ("NAMESPACE", namespace)];
    facts.into_iter().map(|(name, value)| (format!("TOWPATH_{name}"), value.to_owned())).collect()
}

impl TargetSettings {
    /// Merges these settings with `stronger`, each of whose settings replaces the one here.
    fn overridden_by(&self, stronger: &Self) -> Self {
        let weaker = self.clone();
        let stronger = stronger.clone();
        Self {
            image: stronger.image.or(weaker.image),
            service_account_name: stronger.service_account_name.or(weaker.service_account_name),
            chart_name: stronger.chart_name.or(weaker.chart_name),
            example_values: stronger.example_values.or(weaker.example_values),
            secrets: stronger.secrets.or(weaker.secrets),
            timeout: stronger.timeout.or(weaker.timeout),
            clobber: stronger.clobber.or(weaker.clobber),
        }
    }
}

impl Placement {
    pub fn targets(&self) -> Option<&TargetService> {
        if let Source::Targets(service) = &self.inputs.as_ref().ok()?.source { Some(service) } else { None }
    }
}

/// Makes each service of script targets depend on its stage. Its runs are on Towpath's own cluster, so nothing else
/// shows that they need the stage's cluster, up to and including the run that uninstalls it.
pub(super) fn depend_on_stages(placements: &mut BTreeMap<ServiceId, Placement>) {
    for placement in placements.values_mut() {
        let Some(service) = placement.targets() else { continue };
        let stage = (ServiceId::new(&placement.id.stage, ""), Location::file(&service.origin));
        placement.depends_on.push(stage);
    }
}
