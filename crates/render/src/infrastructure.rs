//! The objects for Towpath's controllers: a service's TerraformState, the pools, and a stage's claim.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::Environment;
use super::declared::{self, Declared, Provenance};
use super::sops::Replacements;
use towpath_config::packing;
use towpath_config::{Module, Pools, TerraformService};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::{API_VERSION, ModuleSpec, PackedModule, Selector, compact};
use towpath_io::threads::blocking;
use towpath_terraform::{DECRYPTED_FILES, SENSITIVE_FILE, VALUES_FILE};

pub fn custom(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Packs a Terraform module and its variable files into Secrets.
async fn pack(
    name: &str,
    module: &Module,
    mut variables: BTreeMap<String, String>,
    reading: &Replacements,
) -> Result<(PackedModule, Vec<Declared>)> {
    // As variables, and not as files of the module, they are masked in what Terraform prints.
    let decrypted: Vec<_> = module.variables_files().filter(|file| reading.replaces(file)).collect();
    for (number, file) in decrypted.iter().enumerate() {
        let name =
            format!("{DECRYPTED_FILES}{number:03}.tfvars{}", if file.path.ends_with(".json") { ".json" } else { "" });
        variables.insert(name, String::from_utf8_lossy(&reading.file(file).normalised().blob.bytes).into_owned());
    }
    let name = name.to_owned();
    let mut module = module.clone();
    let origin = Provenance::Path(module.path.clone());
    module.files.retain(|file| decrypted.iter().all(|other| other.path != file.path));
    let (packed, secrets) =
        blocking(move || packing::to_secrets(&format!("{name}-module"), &module.files, &variables)).await??;
    Ok((packed, secrets.into_iter().map(|secret| Declared::new(secret, origin.clone())).collect()))
}

pub async fn of_service(service: &TerraformService, environment: &Environment) -> Result<Vec<Declared>> {
    let mut files: BTreeMap<&str, Map<String, Value>> = BTreeMap::new();
    for (name, value) in service.values.entries("").filter(|(_, value)| !value.is_null()) {
        let (value, is_sensitive) = environment.fill(value)?;
        files.entry(if is_sensitive { SENSITIVE_FILE } else { VALUES_FILE }).or_default().insert(name.clone(), value);
    }
    let variables =
        files.into_iter().map(|(name, values)| (name.to_owned(), format!("{:#}\n", Value::from(values)))).collect();
    let (packed, mut objects) = pack(&service.name, &service.module, variables, &environment.reading).await?;
    let spec = ModuleSpec {
        packed_module: Some(packed),
        terraform_module_path: Some(service.module.path.clone()),
        ..service.spec.clone()
    };
    objects.push(Declared::new(
        custom("TerraformState", &service.name, compact(&spec)),
        Provenance::Path(service.module.path.clone()),
    ));
    Ok(objects)
}

pub async fn of_pools(pools: &Pools, reading: &Replacements) -> Result<Vec<Declared>, Vec<Problem>> {
    let mut objects = declared::read_files(reading.files(&pools.files)).await?;
    let mut parts = Vec::new();
    let is_local = |class: &&mut Declared| {
        class.value["kind"] == "ClusterClass" && class.value["spec"]["terraformModuleGitRepository"].is_null()
    };
    for class in objects.iter_mut().filter(is_local) {
        let Some(module) = pools.modules.get(class.value.text("/spec/terraformModulePath")) else { continue };
        let (packed, mut secrets) =
            pack(&format!("{}-class", class.value.name()), module, BTreeMap::new(), reading).await?;
        for secret in &mut secrets {
            secret.value.set("/metadata/namespace", class.value.namespace().into());
        }
        class.value.set("/spec/packedModule", json!(packed));
        parts.extend(secrets);
    }
    Ok(objects.into_iter().chain(parts).collect())
}

/// Builds a stage's ClusterClaim. A claim's selector cannot change, so a new selector recreates the claim.
pub fn of_claim(secret: &str, selector: &Selector, settings_file: &str) -> Vec<Declared> {
    let mut claim = custom(
        "ClusterClaim",
        secret.trim_start_matches("claim."),
        compact(&json!({"secret": secret, "clusterLabels": selector})),
    );
    claim.set_metadata("annotations", "towpath.dev/recreate", "true");
    vec![Declared::new(claim, Provenance::Path(settings_file.to_owned()))]
}
