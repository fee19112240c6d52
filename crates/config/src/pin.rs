//! Reads and writes a pin: the `metadata.yaml` in which a stage says which version of a service it runs.

use super::folders::staged_folder;
use super::view::{View, child};
use super::{StagedServiceFile, Version, first_problem, settings::Serving};
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_core::yaml::Editor;
use towpath_git::{Edits, Entry, Snapshot};

/// The versions in a pin. Each has a commit only if the file records one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pin {
    pub version: Option<Version>,
    pub previous: Option<String>,
    pub candidate: Option<Version>,
    /// The live Services send requests to the candidate's Pods, as they do during a release.
    pub serves_candidate: bool,
}

impl Pin {
    pub fn read(snapshot: &Snapshot, id: &ServiceId) -> Result<Self> {
        Self::at(snapshot, None, id)
    }

    /// Reads the pin at `commit`, or else at the head.
    pub fn at(snapshot: &Snapshot, commit: Option<&str>, id: &ServiceId) -> Result<Self> {
        let mut view = View::new(snapshot, commit);
        view.take_from_commit(&staged_folder(id));
        let file = view.settings::<StagedServiceFile>(&staged_folder(id), "metadata").map_err(first_problem)?.value;
        let version = |name: Option<String>, resolved: Option<String>| {
            let name = name?.trim().to_owned();
            let commit = match resolved.as_deref().and_then(|resolved| resolved.rsplit_once('@')) {
                Some((resolved_name, commit)) if resolved_name == name => Some(commit.to_owned()),
                _ => None,
            };
            Some(Version { name, commit })
        };
        Ok(Self {
            version: version(file.version, file.resolved),
            previous: file.previous,
            serves_candidate: file.candidate.is_some() && matches!(file.serving, Some(Serving::Candidate)),
            candidate: version(file.candidate, file.resolved_candidate),
        })
    }

    pub fn runs(&self, version: &str) -> bool {
        self.version.as_ref().is_some_and(|pinned| pinned.name == version)
    }

    pub fn has_candidate(&self, version: &str) -> bool {
        self.candidate.as_ref().is_some_and(|candidate| candidate.name == version)
    }

    pub fn summary(&self) -> String {
        match (&self.version, &self.candidate) {
            (Some(version), Some(candidate)) => format!("{} with the candidate {}", version.name, candidate.name),
            (version, _) => version.as_ref().map_or("no version of it", |version| &version.name).to_owned(),
        }
    }

    /// Returns the change that writes this pin into its file. The file's other keys and its comments stay.
    pub fn edits(&self, snapshot: &Snapshot, id: &ServiceId) -> Result<Edits> {
        let file = View::new(snapshot, None).yaml_file(&staged_folder(id), "metadata")?;
        let path = file.as_ref().map_or_else(|| child(&staged_folder(id), "metadata.yaml"), |file| file.path.clone());
        let mut editor = Editor::new(&path, file.as_ref().map_or(&[], |file| &file.blob.bytes))?;
        let name = |version: &Option<Version>| Some(version.as_ref()?.name.clone());
        let resolved =
            |version: &Option<Version>| Some(format!("{}@{}", name(version)?, version.as_ref()?.commit.as_ref()?));
        for (key, value) in [
            ("version", name(&self.version)),
            ("resolved", resolved(&self.version)),
            ("previous", self.previous.clone()),
            ("candidate", name(&self.candidate)),
            ("resolvedCandidate", resolved(&self.candidate)),
            ("serving", self.serves_candidate.then(|| "candidate".to_owned())),
        ] {
            match value {
                Some(value) => editor.set(&[key.into()], &value.into())?,
                None => editor.remove(&[key.into()])?,
            }
        }
        let mut edits = Edits::default();
        edits.put(path, Entry::file(editor.bytes()));
        Ok(edits)
    }
}
