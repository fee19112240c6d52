//! Renders a service that is deployed by scripts (its "targets") into WorkflowRuns.
//!
//! One run installs or upgrades the service, as a post-hook. The others start only when the service is removed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::declared::Provenance;
use super::infrastructure::custom;
use super::{Declared, Environment};
use towpath_config::packing;
use towpath_config::{SourceFile, TargetService};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::{Object, each_string};
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml;
use towpath_crds::{
    PackedModule, START_ANNOTATION, SYSTEM_NAMESPACE, Step, StepSecret, TARGETS_ANNOTATION, WorkflowRunSpec,
};
use towpath_io::threads::blocking;

const RUNNER: &str = include_str!("targets.sh");
/// Named to come last, and so to win, wherever a script passes the whole folder to Helm.
const VALUES_FILE: &str = "zz-towpath.yaml";
/// Hashes of what a run reads, by which a plan tells what has changed.
pub const PARTS_ANNOTATION: &str = "towpath.dev/parts";
/// The key, in the first Secret of a run's files, that lists the values to mask in its logs.
pub const MASKS_KEY: &str = "masks.json";

/// What a run's steps read, and the values among that which are secret.
pub struct StepFiles {
    pub files: Vec<SourceFile>,
    pub masks: Vec<String>,
}

impl StepFiles {
    pub fn to_secrets(&self, name: &str) -> Result<(PackedModule, Vec<Value>)> {
        let mut extra_keys = BTreeMap::new();
        if !self.masks.is_empty() {
            extra_keys.insert(MASKS_KEY.to_owned(), json!(self.masks).to_string());
        }
        let (packed, mut secrets) = packing::to_secrets(&format!("{name}.files"), &self.files, &extra_keys)?;
        for secret in &mut secrets {
            secret.set("/metadata/namespace", SYSTEM_NAMESPACE.into());
        }
        Ok((packed, secrets))
    }
}

pub fn files(service: &TargetService, environment: &Environment) -> Result<StepFiles> {
    let values = yaml::to_string(&environment.fill(&service.values)?.0);
    let values = service.examples.iter().cloned().chain([SourceFile::new(VALUES_FILE, values)]);
    let built =
        service.chart.iter().map(|file| file.clone().below("chart")).chain(values.map(|file| file.below("values")));
    let bundle = service
        .bundle
        .files
        .iter()
        .map(|(name, file)| SourceFile { path: format!("bundle/{name}"), blob: file.blob.clone() });
    let mut masks = environment.reading.texts();
    for output in environment.outputs.values().flat_map(|outputs| outputs.0.values()).filter(|output| output.sensitive)
    {
        each_string(&output.value, &mut |text| masks.push(text.to_owned()));
    }
    Ok(StepFiles {
        files: bundle.chain(built.map(|file| file.below(&format!("build/{}", service.chart_name)))).collect(),
        masks,
    })
}

/// The targets that prepare the build folder, and then `last`.
pub fn prepared<'a>(service: &TargetService, last: &[&'a str]) -> Vec<&'a str> {
    let mut targets = Vec::new();
    if service.chart.is_empty() {
        targets.push("chart");
    }
    targets.push("configure");
    targets.extend(last);
    targets
}

/// Builds a run of the targets. One step runs all of them, since they pass files to each other.
pub fn spec(service: &TargetService, targets: &[&str]) -> Result<WorkflowRunSpec, Vec<Problem>> {
    let scripts = targets.iter().map(|target| service.bundle.scripts(target)).collect::<Result<Vec<_>, _>>()?;
    let secrets =
        service.settings.secrets.iter().flatten().map(|name| StepSecret { name: name.clone(), ..Default::default() });
    let step = Step {
        name: "targets".to_owned(),
        image: service.settings.image.clone(),
        script: Some(RUNNER.to_owned()),
        args: scripts.concat(),
        secrets: secrets.collect(),
        ..Step::default()
    };
    Ok(WorkflowRunSpec {
        workflow_hash: Some(Digest::of(json!(step).to_string()).short(32)),
        steps: vec![step],
        env: service.env.clone(),
        service_account_name: service.settings.service_account_name.clone(),
        timeout: service.settings.timeout.clone(),
        target: Some(service.target.clone()),
        ..Default::default()
    })
}

pub async fn objects(service: &TargetService, environment: &Environment) -> Result<Vec<Declared>, Vec<Problem>> {
    let files = files(service, environment)?;
    let name = service.name.clone();
    let parts = parts(&files, &service.chart_name);
    let (packed, mut objects) = blocking(move || files.to_secrets(&name)).await??;
    let run = |name: &str, targets: &[&str], wave: u8, on_request: Option<bool>| {
        let spec = WorkflowRunSpec { files: Some(packed.clone()), on_request, ..spec(service, targets)? };
        let mut run = custom("WorkflowRun", name, spec.to_json());
        run.set("/metadata/namespace", SYSTEM_NAMESPACE.into());
        run.set_metadata("annotations", TARGETS_ANNOTATION, &targets.join(", "));
        // Removal goes from the last wave to the first.
        run.set_metadata("annotations", "towpath.dev/wave", &wave.to_string());
        if on_request.is_some() {
            run.set_metadata("annotations", START_ANNOTATION, "");
        } else {
            run.set_metadata("annotations", "towpath.dev/hook", "post");
            run.set_metadata("annotations", PARTS_ANNOTATION, &parts);
        }
        Ok::<_, Vec<Problem>>(run)
    };
    // The name holds a hash of the namespace and cluster, so that a plan shows when the service moves.
    let place = Digest::of(json!([service.target.namespace, service.target.kubeconfig_secret]).to_string()).short(8);
    objects.push(run(&format!("{}.uninstall-{place}", service.name), &["uninstall"], 1, Some(true))?);
    if service.settings.clobber != Some(false) {
        objects.push(run(&format!("{}.clobber", service.name), &["clobber"], 0, Some(true))?);
    }
    let main = if environment.is_upgrade { "upgrade" } else { "install" };
    objects.push(run(&service.name, &prepared(service, &[main, "wait"]), 2, None)?);
    Ok(objects.into_iter().map(|object| Declared::new(object, Provenance::Path(service.origin.clone()))).collect())
}

/// Returns the value of [`PARTS_ANNOTATION`]: one hash each for the scripts, the chart and the values.
fn parts(StepFiles { files, .. }: &StepFiles, chart_name: &str) -> String {
    let folders = [
        ("scripts", "bundle/".to_owned()),
        ("chart", format!("build/{chart_name}/chart/")),
        ("values", format!("build/{chart_name}/values/")),
    ];
    let hash = |(part, folder): (&str, String)| {
        let mut hasher = Hasher::default();
        for file in files.iter().filter(|file| file.path.starts_with(&folder)) {
            hasher.part(&file.path).part(file.blob.digest).part([u8::from(file.blob.is_executable)]);
        }
        format!("{part}={}", hasher.finish().short(6))
    };
    folders.map(hash).join(" ")
}
