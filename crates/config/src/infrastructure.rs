//! What lives on Towpath's own cluster, wherever a stage runs: Terraform services, pools, and a stage's claim.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::folders::{layers, stage_file};
use super::settings::TerraformSettings;
use super::settings_file::Settings;
use super::view::{View, join};
use super::{
    Inputs, Module, Placement, ServiceFile, Source, SourceFile, Stage, StagedServiceFile, Window, parse_duration,
    to_label, values,
};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_core::yaml::{Duplicates, Node};
use towpath_crds::{ClusterClassSpec, ModuleSpec, SYSTEM_NAMESPACE, Selector, class_spec_fields};
use towpath_git::CONFIG_FOLDER;

pub struct TerraformService {
    /// This is the name of the service's TerraformState.
    pub name: String,
    pub module: Module,
    /// These are the module's variables.
    pub values: Value,
    pub values_files: Vec<String>,
    pub spec: ModuleSpec,
}

pub struct Pools {
    pub files: Vec<SourceFile>,
    /// These are the modules of this repository that classes use, by the path that the class gives.
    pub modules: BTreeMap<String, Module>,
}

impl TerraformService {
    pub(super) fn gather(
        view: &View,
        id: &ServiceId,
        settings: &Settings<ServiceFile>,
        pin: &Settings<StagedServiceFile>,
        folder: &str,
    ) -> Result<Self, Vec<Problem>> {
        // A version includes every module that it uses, wherever in the repository that lies.
        let mut at_version = view.clone();
        at_version.take_from_commit("");
        let module = Module::gather(&at_version, folder)?;
        let (values, values_files) = values::layered(view, &layers(id))?;
        let spec = settings.value.terraform.spec(&pin.value.terraform);
        let place = if pin.has("terraform") { pin.locate(&["terraform"]) } else { settings.locate(&["terraform"]) };
        check_durations(&spec).map_err(|problem| problem.at(place))?;
        Ok(Self { name: to_label(&id.service), module, values, values_files, spec })
    }
}

impl TerraformSettings {
    /// Merges these settings with `stronger`, each of whose settings replaces the one here.
    fn spec(&self, stronger: &Self) -> ModuleSpec {
        let pick = |field: fn(&Self) -> &Option<String>| field(stronger).clone().or(field(self).clone());
        let list = |field: fn(&Self) -> &Option<Vec<String>>| {
            field(stronger).clone().or(field(self).clone()).unwrap_or_default()
        };
        ModuleSpec {
            terraform_variables_secrets: list(|settings| &settings.variables_secrets),
            environment_secrets: list(|settings| &settings.environment_secrets),
            service_account_name: pick(|settings| &settings.service_account_name),
            drift_interval: pick(|settings| &settings.drift_interval),
            timeout: pick(|settings| &settings.timeout),
            ..ModuleSpec::default()
        }
    }
}

impl Placement {
    /// Returns the namespace and the module, if this is a Terraform service.
    pub fn terraform(&self) -> Option<(&str, &TerraformService)> {
        let inputs = self.inputs.as_ref().ok()?;
        if let Source::Terraform(service) = &inputs.source { Some((&inputs.namespace, service)) } else { None }
    }
}

pub fn check_durations(spec: &ModuleSpec) -> Result<()> {
    for text in spec.drift_interval.iter().chain(&spec.timeout) {
        parse_duration(text)?;
    }
    Ok(())
}

pub(super) fn of_claim(stage: &Stage, selector: Selector) -> Placement {
    let secret = stage.cluster.secret().unwrap_or_default().to_owned();
    let source = Source::Claim { secret, selector, settings_file: stage_file(&stage.name) };
    let inputs = Inputs::new(SYSTEM_NAMESPACE.to_owned(), source, Vec::new(), Vec::new());
    let inputs = if stage.problems.is_empty() { Ok(Arc::new(inputs)) } else { Err(stage.problems.clone()) };
    Placement::new(ServiceId::new(&stage.name, ServiceId::CLAIM), inputs)
}

/// Makes the placement of the objects in `cluster-classes/`, or returns `None` if there are none.
pub(super) fn of_pools(view: &View) -> Option<Placement> {
    let inputs = pool_inputs(view).transpose()?;
    Some(Placement::new(ServiceId::of_pools(), inputs.map(Arc::new).map_err(Vec::from)))
}

fn pool_inputs(view: &View) -> Result<Option<Inputs>> {
    let files = view.documents(&format!("{CONFIG_FOLDER}/cluster-classes"))?;
    let mut modules = BTreeMap::new();
    let mut has_objects = false;
    for source in &files {
        let file = source.text()?;
        for object in file.documents(Duplicates::Refuse)? {
            has_objects = true;
            let locate = |(keys, problem): ProblemAtKeys| problem.or_at(|| file.locate(object.closest(&keys)));
            if object.get("kind").and_then(Node::as_typed) == Some("ClusterClass") {
                modules.extend(read_class(view, &object).map_err(locate)?);
            }
        }
    }
    if !has_objects {
        return Ok(None);
    }
    let source = Source::Pools(Pools { files, modules });
    Ok(Some(Inputs::new(SYSTEM_NAMESPACE.to_owned(), source, Vec::new(), Vec::new())))
}

/// A problem in a ClusterClass, after the keys that lead to its place.
type ProblemAtKeys<'a> = (Vec<&'a str>, Problem);

/// Checks a ClusterClass, and returns its module with the module's path if that is in this repository.
fn read_class<'a>(view: &View, class: &'a Node) -> Result<Option<(String, Module)>, ProblemAtKeys<'a>> {
    let node = class.closest(&["spec"]);
    let known = class_spec_fields();
    if let Some(key) =
        node.entries().iter().filter_map(|(key, _)| key.as_typed()).find(|key| !known.iter().any(|known| known == key))
    {
        let hint = suggest(key, known.iter().map(String::as_str), "keys here");
        return Err((vec!["spec", key], Problem::new(format!("unknown key `{key}`")).hint(hint)));
    }
    let invalid_spec = |error: serde_json::Error| {
        Problem::new(format!("this is no ClusterClass's spec: {error}")).hint("compare it with `towpath crds`")
    };
    let spec: ClusterClassSpec =
        serde_json::from_value(node.to_json()).map_err(|error| (vec!["spec"], invalid_spec(error)))?;
    for entry in &spec.schedule {
        Window::new(&entry.from, &entry.until, &entry.time_zone)
            .map_err(|problem| (vec!["spec", "schedule"], problem))?;
    }
    check_durations(&spec.module).map_err(|problem| (vec!["spec"], problem))?;
    match (spec.module.terraform_module_git_repository, spec.module.terraform_module_path) {
        (Some(_), _) => Ok(None),
        (None, Some(path)) => {
            let module = join("", &path).and_then(|folder| Module::gather(view, &folder));
            Ok(Some((path, module.map_err(|problem| (vec!["spec", "terraformModulePath"], problem))?)))
        }
        (None, None) => {
            let hint =
                "set `terraformModuleGitRepository`, or `terraformModulePath` alone for a folder of this repository";
            Err((vec!["spec"], Problem::new("the class names no module").hint(hint)))
        }
    }
}
