//! Recognises the files that SOPS has encrypted. Only a render decrypts them.

use serde_json::Value;

use super::{Inputs, Source, SourceFile};
use towpath_core::object::Object;
use towpath_core::yaml::normalise;

pub const OPENING: &str = "ENC[AES256_GCM,";

pub fn is_ciphertext(text: &str) -> bool {
    text.starts_with(OPENING) && text.ends_with(']')
}

/// Returns whether Towpath has to decrypt the document. A SopsSecret is left to its operator in the cluster.
pub fn is_encrypted(document: &Value) -> bool {
    is_ciphertext(document.text("/sops/mac")) && document["kind"] != "SopsSecret"
}

/// Removes what has no counterpart in the decrypted document: SOPS's metadata, and the encrypted comments in lists.
pub fn strip_metadata(document: &mut Value) {
    fn drop_comments(value: &mut Value) {
        match value {
            Value::Array(items) => {
                items.retain(|item| !(is_ciphertext(item.text("")) && item.text("").ends_with(",type:comment]")));
                for item in items {
                    drop_comments(item);
                }
            }
            Value::Object(map) => {
                for value in map.values_mut() {
                    drop_comments(value);
                }
            }
            _ => {}
        }
    }
    document.remove("/sops");
    drop_comments(document);
}

pub(super) fn holds_ciphertext(file: &SourceFile) -> bool {
    normalise(&file.blob.bytes).is_ok_and(|text| text.contains(OPENING))
}

/// Returns the files that a render may have to decrypt. A file that only a script, a Terraform provider or the
/// application reads is left for that reader to decrypt with its own key.
pub(super) fn among(inputs: &Inputs) -> Vec<SourceFile> {
    let is_read_by_helm = |file: &&SourceFile| {
        file.path.split('/').any(|name| name == "templates") || file.path.rsplit('/').next() == Some("values.yaml")
    };
    let source: Vec<&SourceFile> = match &inputs.source {
        Source::Manifests(files) => files.iter().collect(),
        Source::Kustomize(kustomization) => kustomization.files.iter().collect(),
        Source::Helm(chart) => chart.files.iter().filter(is_read_by_helm).collect(),
        Source::Terraform(service) => service.module.variables_files().collect(),
        Source::Pools(pools) => {
            pools.files.iter().chain(pools.modules.values().flat_map(|module| module.variables_files())).collect()
        }
        _ => Vec::new(),
    };
    let others = inputs.overrides.iter().flatten().chain(inputs.patches.iter().map(|patch| &patch.file));
    let in_repository = |file: &SourceFile| match &inputs.source {
        Source::Helm(chart) => file.clone().below(&chart.origin),
        _ => file.clone(),
    };
    let source = source.into_iter().filter(|file| holds_ciphertext(file)).map(in_repository);
    source.chain(others.filter(|file| holds_ciphertext(file)).cloned()).collect()
}
