//! Everything from the repository that one render reads, and nothing else.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Chart, Kustomization, OutputUses, Pools, PreviewLimits, RemoteChart, TerraformService, Version};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::problem::{Location, Result};
use towpath_core::yaml;
use towpath_crds::Selector;
use towpath_git::Blob;

#[derive(Clone, PartialEq)]
pub struct SourceFile {
    pub path: String,
    pub blob: Blob,
}

impl SourceFile {
    pub fn new(path: impl Into<String>, bytes: impl AsRef<[u8]>) -> Self {
        Self { path: path.into(), blob: Blob::new(bytes.as_ref()) }
    }

    pub fn text(&self) -> Result<yaml::File> {
        yaml::File::new(&self.path, &self.blob.bytes)
    }

    pub fn below(self, folder: &str) -> Self {
        Self { path: super::view::child(folder, &self.path), ..self }
    }

    /// Makes the file's bytes the same whichever editor saved it. A file that is not text stays as it is, for its
    /// reader to refuse.
    pub fn normalised(self) -> Self {
        match yaml::normalise(&self.blob.bytes) {
            Ok(Cow::Owned(text)) => Self { blob: Blob::new(text.as_bytes()), ..self },
            _ => self,
        }
    }

    /// Normalises the file and removes its empty YAML documents, for a program that reads only a file's first document.
    /// Lines keep their numbers.
    pub fn into_one_document(self) -> Self {
        let file = self.normalised();
        let text = String::from_utf8_lossy(&file.blob.bytes);
        let is_marker = |line: &str| matches!(line.split(" #").next().unwrap_or("").trim_end(), "---" | "...");
        if !text.lines().any(is_marker) || file.text().and_then(|file| file.document()).is_err() {
            return file;
        }
        let blanked: String =
            text.split_inclusive('\n').map(|line| if is_marker(line) { "#\n" } else { line }).collect();
        Self { blob: Blob::new(blanked.as_bytes()), ..file }
    }
}

pub enum Source {
    Manifests(Vec<SourceFile>),
    Kustomize(Kustomization),
    Helm(Box<Chart>),
    Terraform(Box<TerraformService>),
    Targets(Box<super::TargetService>),
    Definitions(Box<super::definitions::DefinitionService>),
    Pools(Pools),
    /// A stage's claim on a cluster.
    Claim {
        secret: String,
        selector: Selector,
        settings_file: String,
    },
    /// The stage's own objects.
    Stage {
        quota: BTreeMap<String, String>,
        cap_values: BTreeMap<String, String>,
        settings_file: String,
    },
}

impl Source {
    /// Returns the merged values of all layers, and the files that they came from.
    pub fn values(&self) -> Option<(&Value, &[String])> {
        match self {
            Self::Helm(chart) => Some((&chart.values, &chart.values_files)),
            Self::Terraform(service) => Some((&service.values, &service.values_files)),
            Self::Definitions(service) => Some((&service.values, &service.values_files)),
            Self::Targets(service) => Some((&service.values, &service.values_files)),
            _ => None,
        }
    }

    /// Returns whether the source's objects are for Towpath's controllers, and so belong on Towpath's own cluster.
    pub fn is_infrastructure(&self) -> bool {
        matches!(self, Self::Terraform(_) | Self::Targets(_) | Self::Pools(_) | Self::Claim { .. })
    }
}

pub struct Patch {
    pub file: SourceFile,
    /// The patch is from a layer that every service reads, so it need not match any object.
    pub is_shared: bool,
}

pub struct Inputs {
    pub namespace: String,
    pub source: Source,
    /// These are the files in each layer's `manifests/`, weakest layer first.
    pub overrides: Vec<Vec<SourceFile>>,
    pub patches: Vec<Patch>,
    /// The digest leaves the candidate out. A candidate does not change the live version, and must not make its hooks
    /// run again.
    pub digest: Digest,
    pub candidate: Option<Candidate>,
    pub outputs: OutputUses,
    /// This is set for a preview that shares its cluster with other stages.
    pub fence: Option<PreviewLimits>,
    /// SOPS may have encrypted these files of the service. Their paths start at the repository's root.
    pub(super) encrypted: Vec<SourceFile>,
    pub(super) encrypted_values: Vec<SourceFile>,
}

/// A second version, to run beside the live one.
pub struct Candidate {
    pub version: Version,
    pub inputs: Arc<Inputs>,
    pub is_serving: bool,
    pub named_at: Location,
}

impl Candidate {
    pub fn digest(&self) -> Digest {
        Hasher::default().part(&self.version.name).part(self.inputs.digest).part([u8::from(self.is_serving)]).finish()
    }
}

impl Inputs {
    pub(super) fn new(namespace: String, source: Source, overrides: Vec<Vec<SourceFile>>, patches: Vec<Patch>) -> Self {
        let mut inputs = Self {
            namespace,
            source,
            overrides,
            patches,
            digest: Digest::default(),
            candidate: None,
            outputs: OutputUses::default(),
            fence: None,
            encrypted: Vec::new(),
            encrypted_values: Vec::new(),
        };
        inputs.encrypted = super::encrypted::among(&inputs);
        inputs.digest = inputs.digest_of_files_and_source();
        inputs
    }

    /// Clusters record this digest, so a change to what is hashed would make every service look changed.
    fn digest_of_files_and_source(&self) -> Digest {
        let mut hasher = Hasher::default();
        hasher.part(&self.namespace);
        for file in self.files() {
            hasher.part(&file.path).part(file.blob.digest);
        }
        match &self.source {
            Source::Manifests(_) => hasher.part("manifests"),
            Source::Kustomize(kustomization) => hasher.part("kustomize").part(&kustomization.root),
            Source::Helm(chart) => chart.hash_settings(hasher.part("helm")),
            Source::Stage { quota, cap_values, .. } => {
                hasher.part("stage").json(&json!(quota));
                for (key, value) in cap_values {
                    hasher.part(key).part(value);
                }
                &mut hasher
            }
            Source::Definitions(service) => service.hash_settings(hasher.part("definitions")),
            Source::Targets(service) => service.hash_settings(hasher.part("targets")),
            Source::Terraform(service) => {
                for file in &service.module.files {
                    hasher.part([u8::from(file.blob.is_executable)]);
                }
                hasher.part("terraform").part(&service.name).json(&service.values).json(&json!(service.spec))
            }
            Source::Pools(_) => hasher.part("pools"),
            Source::Claim { secret, selector, .. } => hasher.part("claim").part(secret).json(&json!(selector)),
        };
        hasher.finish()
    }

    /// Adds the encrypted values files. The merged values hold their ciphertext already, but not the SOPS metadata that
    /// says who can decrypt it.
    pub(super) fn with_encrypted_values(mut self, encrypted_values: Vec<SourceFile>) -> Self {
        for file in &encrypted_values {
            self.digest = Hasher::default().part(self.digest).part(file.blob.digest).finish();
        }
        Self { encrypted_values, ..self }
    }

    /// Returns the encrypted files of this version and of its candidate.
    pub fn encrypted_files(&self) -> impl Iterator<Item = &SourceFile> {
        let both = std::iter::once(self).chain(self.candidate.iter().map(|candidate| &*candidate.inputs));
        both.flat_map(|inputs| inputs.encrypted.iter().chain(&inputs.encrypted_values))
    }

    pub(super) fn with_outputs(mut self, outputs: OutputUses) -> Self {
        if !outputs.sources.is_empty() {
            self.digest = Hasher::default().part(self.digest).json(&json!(outputs.secrets)).finish();
        }
        Self { outputs, ..self }
    }

    /// Returns the services whose outputs this version or its candidate reads, each with the name that it goes by.
    pub fn output_sources(&self) -> impl Iterator<Item = (&String, &towpath_core::object::ServiceId)> {
        self.outputs.sources.iter().chain(self.candidate.iter().flat_map(|candidate| &candidate.inputs.outputs.sources))
    }

    /// Lists the remote charts and Kustomize bases that rendering this version or its candidate would fetch.
    pub fn remote_sources(&self) -> Vec<String> {
        let own = match &self.source {
            Source::Helm(chart) => chart.remotes().map(RemoteChart::to_string).collect(),
            Source::Kustomize(kustomization) => kustomization.remotes.clone(),
            _ => Vec::new(),
        };
        own.into_iter().chain(self.candidate.iter().flat_map(|candidate| candidate.inputs.remote_sources())).collect()
    }

    pub fn files(&self) -> impl Iterator<Item = &SourceFile> {
        let source = match &self.source {
            Source::Manifests(files) => files.as_slice(),
            Source::Kustomize(kustomization) => &kustomization.files,
            Source::Helm(chart) => &chart.files,
            Source::Terraform(service) => &service.module.files,
            Source::Definitions(service) => &service.files,
            Source::Targets(service) => &service.files,
            Source::Pools(pools) => &pools.files,
            Source::Stage { .. } | Source::Claim { .. } => &[],
        };
        let pools = if let Source::Pools(pools) = &self.source { Some(pools) } else { None };
        let modules = pools.into_iter().flat_map(|pools| pools.modules.values()).flat_map(|module| &module.files);
        source
            .iter()
            .chain(modules)
            .chain(self.overrides.iter().flatten())
            .chain(self.patches.iter().map(|patch| &patch.file))
    }
}
