//! A pull request's temporary stage, as a project that has only that stage.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::definitions::StageDefinitions;
use super::settings::{ClusterSettings, PreviewSettings};
use super::settings_file::Settings;
use super::{
    Inputs, Patch, Pin, Placement, Project, ProjectFile, Shipyard, Source, SourceFile, Stage, Version, infrastructure,
    names, parse_duration, placement, stage, values,
};
use towpath_core::digest::Hasher;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_git::{CONFIG_FOLDER, Snapshot};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(72 * 3600);

#[derive(Clone)]
pub struct Previews {
    pub label: String,
    pub lifetime: Duration,
    pub maximum: usize,
    settings: PreviewSettings,
}

#[derive(Default)]
pub struct PreviewOf {
    pub stage: String,
    /// The preview may read the outputs of these Terraform services of other stages. It runs no Terraform itself.
    pub borrowed: BTreeMap<ServiceId, Arc<Placement>>,
}

/// Marks a render whose objects must stay within the preview's namespace.
#[derive(Clone, Copy)]
pub struct PreviewLimits {
    pub pull_request: u64,
}

pub fn preview_stage(pull_request: u64) -> String {
    format!("pr-{pull_request}")
}

fn with_pull_request_number(text: &str, pull_request: u64) -> String {
    text.replace("$NUMBER", &pull_request.to_string())
}

fn setting_as_file(key: &str, text: &str) -> SourceFile {
    SourceFile::new(format!("{CONFIG_FOLDER}/project.yaml#{key}"), text)
}

impl Previews {
    pub(super) fn read(
        file: &Settings<ProjectFile>,
        stages: &[Stage],
        services: &BTreeSet<String>,
        problems: &mut Vec<Problem>,
    ) -> Option<Self> {
        let settings = file.value.previews.clone()?;
        let mut report = |problem: Problem, key| problems.push(problem.at(file.locate(&["previews", key])));
        match stages.iter().find(|stage| stage.name == settings.like) {
            Some(like) => {
                if let Some(cluster) = &settings.cluster
                    && let Err(problem) = like.clone().set_cluster(cluster)
                {
                    report(problem, "cluster");
                }
            }
            None => report(stage::unknown(&settings.like, stages), "like"),
        }
        for (_, problem) in settings.quota.iter().flat_map(stage::check_quota) {
            report(problem, "quota");
        }
        for name in settings.services.iter().flatten().filter(|name| !services.contains(*name)) {
            let hint = suggest(name, services.iter().map(String::as_str), "services");
            report(Problem::warning(format!("unknown service `{name}`")).hint(hint), "services");
        }
        let mut lifetime = DEFAULT_LIFETIME;
        if let Some(text) = &settings.lifetime {
            match parse_duration(text) {
                Ok(duration) => lifetime = duration,
                Err(problem) => report(problem, "lifetime"),
            }
        }
        let label = settings.label.clone().unwrap_or_else(|| "preview".to_owned());
        let maximum = settings.maximum.unwrap_or(5);
        let previews = Self { label, lifetime, maximum, settings };
        if previews.settings.url.is_some() && previews.url(1).is_none() {
            let problem = Problem::new("`url` is not an http:// or https:// URL");
            report(problem.hint("write it like https://pr-$NUMBER.preview.example.com"), "url");
        }
        Some(previews)
    }

    pub fn url(&self, pull_request: u64) -> Option<url::Url> {
        let url = url::Url::parse(&with_pull_request_number(self.settings.url.as_ref()?, pull_request)).ok()?;
        matches!(url.scheme(), "http" | "https").then_some(url)
    }

    /// Makes the project of one pull request's preview. `base` gives the settings and the stage's own objects, and
    /// `merged` gives the services. The services that are `edited` run at the commit `head`.
    pub fn project(
        &self,
        number: u64,
        (base, merged): (&Project, &Project),
        edited: &BTreeSet<String>,
        head: &str,
    ) -> Result<Project> {
        let like = base.known_stage(&self.settings.like)?;
        let stage = self.stage(base, like, number)?;
        let builder = PreviewBuilder { previews: self, number, base, stage: &stage };
        let at_head = Pin {
            version: Some(Version { name: stage.name.clone(), commit: Some(head.to_owned()) }),
            ..Pin::default()
        };

        // Services are read through the folders of the stage that the preview is like. Objects with no namespace go
        // into the preview's namespace.
        let like_in_preview = Stage {
            namespace: stage.namespace.clone(),
            quota: stage.quota.clone(),
            owns_cap_values_config_map: false,
            stage_definitions: Arc::new(self.stage_definitions(number, &stage, &merged.snapshot, edited, &at_head)?),
            ..like.clone()
        };
        let mut chosen = BTreeMap::new();
        for service in edited {
            let is_meant = merged.stages_of(service, &Version::head()).is_none_or(|stages| stages.contains(&like.name));
            if is_meant && let Some(placement) = merged.under_pin(&like_in_preview, service, &at_head)? {
                chosen.insert(service.clone(), placement);
            }
        }
        for (id, placement) in merged.placements.iter().filter(|(id, _)| id.stage == like.name) {
            let is_asked_for = self.settings.services.as_ref().is_none_or(|names| names.contains(&id.service))
                || base.placements.get(id).is_none_or(|before| !before.is_same_as(placement));
            if is_asked_for && !id.is_stage() && !id.is_claim() && !chosen.contains_key(&id.service) {
                let placed = placement::pinned(&merged.snapshot, &like_in_preview, &id.service);
                chosen.extend(placed.map(|placement| (id.service.clone(), placement)));
            }
        }
        chosen.retain(|_, placement| placement.is_infrastructure != Some(true));

        let services: BTreeSet<String> = chosen.keys().cloned().collect();
        let own = chosen.into_values().chain([placement::of_stage(&base.snapshot, &like_in_preview)]);
        let claim = stage.claim.clone().map(|selector| infrastructure::of_claim(&stage, selector));
        let placements = own.map(|placement| builder.move_into_preview(placement, &services)).chain(claim);
        let placements = placements.map(|placement| (placement.id.clone(), Arc::new(placement))).collect();
        let borrowed = base.placements.iter().filter(|(_, placement)| placement.terraform().is_some());
        let borrowed = borrowed.map(|(id, placement)| (id.clone(), placement.clone())).collect();
        let preview_of = Some(PreviewOf { stage: stage.name.clone(), borrowed });
        Ok(Project { placements, services, preview_of, stages: vec![stage], ..base.without_preview(number) })
    }

    fn values(&self, number: u64) -> Value {
        let values = with_pull_request_number(&Value::from(self.settings.values.clone()).to_string(), number);
        serde_json::from_str(&values).unwrap_or_else(|_| json!({}))
    }

    /// Returns what the preview's service definitions share, with the edited services under `pin`.
    fn stage_definitions(
        &self,
        number: u64,
        stage: &Stage,
        snapshot: &Snapshot,
        edited: &BTreeSet<String>,
        pin: &Pin,
    ) -> Result<StageDefinitions> {
        let mut snapshot = snapshot.clone();
        for service in edited {
            snapshot = snapshot.edited(&pin.edits(&snapshot, &ServiceId::new(&self.settings.like, service))?)?;
        }
        // A preview with a cluster of its own keeps each service's namespace.
        let namespace = if stage.claim.is_none() { Some(stage.namespace.clone()) } else { None };
        Ok(StageDefinitions::for_preview(snapshot, namespace, self.values(number)))
    }

    fn stage(&self, base: &Project, like: &Stage, number: u64) -> Result<Stage> {
        let name = preview_stage(number);
        if base.stage(&name).is_some() {
            return Err(Problem::new(format!("the shipyard has a stage {name} of its own")).hint("rename that"));
        }
        let quota = self.settings.quota.clone().unwrap_or_else(|| like.quota.clone());
        let mut stage = Stage { name, quota, has_folder: true, ..like.clone() };
        let own_claim = like.claim.clone().map(|claim| ClusterSettings { claim: Some(claim), kubeconfig_secret: None });
        if let Some(cluster) = self.settings.cluster.clone().or(own_claim) {
            stage.set_cluster(&cluster)?;
        }
        if stage.claim.is_none() {
            stage.namespace = format!("{}-{}", base.name, stage.name);
            names::check_label(&stage.namespace, "namespace")?;
        }
        Ok(stage)
    }
}

impl Project {
    /// Returns what a pull request's preview is once it has ended: a project with no stage.
    pub fn without_preview(&self, pull_request: u64) -> Self {
        let preview_of = Some(PreviewOf { stage: preview_stage(pull_request), ..PreviewOf::default() });
        Self { preview_of, ..self.emptied() }
    }

    pub fn emptied(&self) -> Self {
        Self {
            name: self.name.clone(),
            snapshot: self.snapshot.clone(),
            health_rules: self.health_rules.clone(),
            preview_of: None,
            shipyard: Shipyard::default(),
            executors: None,
            previews: None,
            notifications: Vec::new(),
            stages: Vec::new(),
            stray_stages: BTreeSet::new(),
            services: BTreeSet::new(),
            placements: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }
}

struct PreviewBuilder<'a> {
    previews: &'a Previews,
    number: u64,
    base: &'a Project,
    stage: &'a Stage,
}

impl PreviewBuilder<'_> {
    /// Moves a placement that was just made for the stage that the preview is like into the preview. It keeps only its
    /// dependencies among `services`.
    fn move_into_preview(&self, mut placement: Placement, services: &BTreeSet<String>) -> Placement {
        let in_preview = |service: &str| ServiceId::new(&self.stage.name, service);
        let from = std::mem::replace(&mut placement.id, in_preview(""));
        placement.id.service.clone_from(&from.service);
        placement.depends_on.retain(|(id, _)| id.stage == from.stage && services.contains(&id.service));
        for (id, _) in &mut placement.depends_on {
            *id = in_preview(&id.service);
        }
        if !from.is_stage() {
            // Nothing runs before the namespace has its quota and its limits on Pods.
            placement.depends_on.push((in_preview(""), towpath_core::problem::Location::file(CONFIG_FOLDER)));
        }
        let inputs = std::mem::replace(&mut placement.inputs, Err(Vec::new()));
        let inputs = inputs.and_then(|inputs| Arc::into_inner(inputs).ok_or_else(Vec::new));
        placement.inputs = inputs.and_then(|inputs| Ok(Arc::new(self.inputs(&from, inputs)?)));
        placement
    }

    fn inputs(&self, from: &ServiceId, inputs: Inputs) -> Result<Inputs> {
        let Inputs { mut namespace, mut source, mut overrides, mut patches, outputs, encrypted_values, .. } = inputs;
        let settings = &self.previews.settings;
        let on_base = self.base.placements.get(from).and_then(|placement| placement.inputs.as_ref().ok());
        let may_read_outputs_of = |id: &ServiceId| {
            (id.stage == from.stage && self.base.placements.get(id).is_some_and(|own| own.terraform().is_some()))
                || on_base.is_some_and(|inputs| inputs.output_sources().any(|(_, source)| source == id))
        };
        if let Some(id) = outputs.sources.values().find(|id| !may_read_outputs_of(id)) {
            let problem = Problem::new(format!("it reads the outputs of {id}, which the base branch does not give it"));
            return Err(problem.hint("merge that first"));
        }
        if let Source::Helm(chart) = &mut source {
            values::merge(&mut chart.values, self.previews.values(self.number));
            chart.keptn_values["stage"] = self.stage.name.as_str().into();
        }
        if !from.is_stage() {
            for patch in &settings.patches {
                let text = with_pull_request_number(&towpath_core::yaml::to_string(patch), self.number);
                patches.push(Patch { file: setting_as_file("previews.patches", &text), is_shared: true });
            }
        }

        let fence = self.stage.claim.is_none().then_some(PreviewLimits { pull_request: self.number });
        if fence.is_some() {
            namespace.clone_from(&self.stage.namespace);
            let metadata = json!({"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "baseline"}});
            let namespace_object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}).to_string();
            if from.is_stage() {
                overrides.push(vec![setting_as_file("previews", &namespace_object)]);
            }
        }
        let inputs = Inputs::new(namespace, source, overrides, patches)
            .with_outputs(outputs)
            .with_encrypted_values(encrypted_values);
        let digest = Hasher::default().part(inputs.digest).part([u8::from(fence.is_some())]).finish();
        Ok(Inputs { fence, digest, ..inputs })
    }
}
