//! Tells a change to a Terraform service's code from a change to its values.
//!
//! Terraform's plan executes the module with the stage's credentials, so new code must be allowed first.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::json;

use towpath_config::{Candidate, Inputs, Source, references};
use towpath_core::digest::Digest;
use towpath_core::object::each_string;

/// A difference that counts as a change of code.
#[derive(Debug, PartialEq)]
pub enum CodeChange {
    Source,
    /// Any file of the module counts, even a README, since the code may read or execute it.
    ModuleFile(String),
    /// A patch or an added manifest.
    OtherFile(String),
    Settings,
    Namespace,
    OutputSecrets,
    Variable(String),
}

/// The text is the subject of "changes" in a sentence about the service.
impl fmt::Display for CodeChange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Source => formatter.write_str("its source"),
            Self::ModuleFile(path) => write!(formatter, "its module's file {path}"),
            Self::OtherFile(path) => formatter.write_str(path),
            Self::Settings => formatter.write_str("its `terraform` setting"),
            Self::Namespace => formatter.write_str("its namespace"),
            Self::OutputSecrets => formatter.write_str("its `outputSecrets`"),
            Self::Variable(name) => write!(formatter, "the variable `{name}`"),
        }
    }
}

/// Returns the first difference in code between `known` and `proposed`, or `None` if only values differ.
pub fn changed_code(known: &Inputs, proposed: &Inputs) -> Option<CodeChange> {
    let Source::Terraform(after) = &proposed.source else { return None };
    let Source::Terraform(before) = &known.source else { return Some(CodeChange::Source) };
    if let Some(path) = changed_file(known, proposed) {
        if before.module.files.iter().chain(&after.module.files).any(|file| file.path == path) {
            return Some(CodeChange::ModuleFile(path.to_owned()));
        }
        return Some(CodeChange::OtherFile(path.to_owned()));
    }
    if json!(before.spec) != json!(after.spec) {
        return Some(CodeChange::Settings);
    }
    // The namespace decides which state and which Secrets the plan gets, and a Secret of outputs can stand in for those.
    if known.namespace != proposed.namespace {
        return Some(CodeChange::Namespace);
    }
    let candidate = |inputs: &Inputs| inputs.candidate.as_ref().map(Candidate::digest);
    if before.module.path != after.module.path || candidate(known) != candidate(proposed) {
        return Some(CodeChange::Source);
    }
    let has_other_source = |name: &str| known.outputs.sources.get(name) != proposed.outputs.sources.get(name);
    if known.outputs.secrets != proposed.outputs.secrets
        || proposed.outputs.secrets.values().any(|name| has_other_source(name))
    {
        return Some(CodeChange::OutputSecrets);
    }

    let has_changed = |name: &String| {
        let mut reads_other_outputs = false;
        each_string(&after.values[name], &mut |text| {
            reads_other_outputs |= references(text).any(|reference| has_other_source(reference.service));
        });
        reads_other_outputs
            || before.values[name] != after.values[name]
            || !after.module.sets_alike(&before.module, name)
    };
    let variable = after.module.code_variables().into_iter().find(has_changed)?;
    Some(CodeChange::Variable(variable))
}

/// Returns a file of the module, a patch or an added manifest that differs. Files of variables hold values, so they do
/// not count.
fn changed_file<'a>(known: &'a Inputs, proposed: &'a Inputs) -> Option<&'a str> {
    let code = |inputs: &'a Inputs| {
        let mut files: BTreeMap<&str, (Digest, bool)> =
            inputs.files().map(|file| (file.path.as_str(), (file.blob.digest, file.blob.is_executable))).collect();
        if let Source::Terraform(service) = &inputs.source {
            for file in service.module.variables_files() {
                files.remove(file.path.as_str());
            }
        }
        files
    };
    let before = code(known);
    let after = code(proposed);
    after.keys().chain(before.keys()).copied().find(|path| before.get(path) != after.get(path))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::*;
    use towpath_core::object::ServiceId;
    use towpath_git::Origin;

    const BASE: [(&str, &str); 5] = [
        ("shipyard.yaml", "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: shop}\nspec: {stages: [{name: dev}]}\n"),
        ("stages/dev/db/metadata.yaml", "version: HEAD"),
        (
            "services/db/terraform/main.tf",
            "provider \"a\" { host = var.host }\nresource \"a\" \"b\" { size = var.size }\n",
        ),
        ("services/db/terraform/terraform.tfvars", "host = \"one\"\nsize = 1\n"),
        ("services/db/values.yaml", "size: 2"),
    ];

    fn inputs(edit: Option<(&str, &str)>) -> Arc<Inputs> {
        let folder = tempfile::tempdir().unwrap();
        for (path, text) in BASE.into_iter().chain(edit) {
            let path = folder.path().join(".keptn").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let snapshot = Origin::new(folder.path().to_str().unwrap(), None, folder.path()).snapshot().unwrap();
        towpath_config::load(snapshot).unwrap().placements[&ServiceId::new("dev", "db")].inputs.clone().unwrap()
    }

    #[test]
    fn only_values_that_decide_nothing_about_what_is_executed_are_no_code() {
        let base = inputs(None);
        for (path, text, expected) in [
            ("services/db/values.yaml", "size: 3", None),
            ("stages/dev/values.yaml", "unknown: 3", None),
            ("services/db/terraform/terraform.tfvars", "host = \"one\"\nsize = 3\n", None),
            ("services/db/terraform/terraform.tfvars", "host = \"two\"\nsize = 1\n", Some("`host`")),
            ("services/db/terraform/terraform.tfvars", "/*\nhost = \"one\"\n*/\n", Some("`host`")),
            ("services/db/terraform/z.auto.tfvars.json", r#"{"h\u006fst": "two"}"#, Some("`host`")),
            ("stages/dev/db/values.yaml", "host: two", Some("`host`")),
            ("services/db/terraform/more.tf", "", Some("more.tf")),
            ("services/db/terraform/README.md", "", Some("its module's file .keptn/services/db/terraform/README.md")),
            ("services/db/terraform/script.sh", "", Some("script.sh")),
            ("services/db/terraform/.terraform.lock.hcl", "", Some(".terraform.lock.hcl")),
            ("services/db/metadata.yaml", "terraform: {timeout: 1h}", Some("`terraform`")),
            ("services/db/metadata.yaml", "namespace: other", Some("namespace")),
            ("stages/dev/db/patches/it.yaml", "kind: TerraformState", Some("patches/it.yaml")),
            ("stages/dev/db/manifests/it.yaml", "kind: Secret", Some("manifests/it.yaml")),
        ] {
            let found = changed_code(&base, &inputs(Some((path, text)))).map(|change| change.to_string());
            match expected {
                Some(words) => assert!(found.as_ref().is_some_and(|found| found.contains(words)), "{path}: {found:?}"),
                None => assert_eq!(found, None, "{path}"),
            }
        }
    }
}
